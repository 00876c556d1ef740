"""Writes entries to a ledger file and to the application's log, and reads them back from either."""

import ast
import contextlib
import io
import json
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from turnbudget.harness.errors import InvalidInput, NestedTooDeeply
from turnbudget.harness.ledger.entry import Costs, LedgerEntry
from turnbudget.harness.runtime import Lock
from turnbudget.harness.text import without_colours
from turnbudget.harness.textfile import STANDARD_INPUT, FilePath, name_of, unpacked
from turnbudget.harness.validation import describe

LONGEST_LINE = 64_000_000  # with `ledger_text`, an entry can hold a whole conversation
POLL_SECONDS = 0.2
HEAD_BYTES = 512  # enough of a file's start to tell whether it is UTF-8
OPENINGS = 8  # tried in one line: a log's own prefix may hold a few braces
WRAPPINGS = 3  # as when a container's log holds a JSON logger's line, which holds ours

_ZEROS = bytes(4)  # what a crash or a rotation can leave at the start of a log; not UTF-32
_VERSION: int = LedgerEntry.model_fields["version"].default
_PADDING = "\ufeff\0 \t\n"  # a crash can leave zeros where a line was to be
_OPENING = '{"version":'
_LOGGERS_KEYS = {"event", "level", "message", "msg"}
_OBJECT = re.compile(r"""\{["']""")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_BRACKET = re.compile(rf"{_QUOTED.pattern}|[\[\]{{}}]")
_KEY = re.compile(r"(?<!\S)(\w+)(=|(?!\S))")
_WORD_END = re.compile(r"\s|\Z")
# How an entry begins, with its keys in their own order or sorted.
_TRACE = re.compile(
    r"version\W{1,6}\d+\W{1,6}time\W{1,6}[\d:.TZ-]+\W{1,6}tenant|build_ms[\W\d]{1,24}calibration"
)
_TEXT_FIELDS = {
    name for name, field in LedgerEntry.model_fields.items() if field.annotation in (str, str | None)
}
_FLAGS = {name for name, field in LedgerEntry.model_fields.items() if field.annotation is bool}
# Renderers sort the keys or keep their order, so a line that was cut short lacks one of these.
_LAST_KEYS = {"version", "texts"}


class LedgerWriter:
    """Appends entries to the file at `path`, if any. Raises `InvalidInput` if it cannot take UTF-8 lines."""

    def __init__(self, path: FilePath | None) -> None:
        self._path = None if path is None else Path(path).expanduser().absolute()
        self._lock = Lock()
        if self._path:  # found out now, and not after a model call has been paid for
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.open("ab").close()
                if self._path.is_file():
                    with self._path.open("rb") as file:
                        _require_utf8(file.read(HEAD_BYTES), self._path)
            except OSError as error:
                raise InvalidInput(f"cannot write the ledger {path}: {error.strerror}") from error

    def write(self, entry: LedgerEntry) -> None:
        """Appends the entry as one line, and logs it if the application has set up logging.

        A failure is only a warning, since the reply is paid for and must arrive.
        """
        if self._path:
            # As ASCII, so that any id can be written, even one with a lone surrogate.
            fields = entry.model_dump(mode="json", exclude_none=True)
            line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
            try:
                is_stream = self._path.is_fifo() or self._path.is_char_device()
                (self._send if is_stream else self._append)(self._path, line)
            except InvalidInput as error:  # the file was converted while we ran
                warnings.warn(str(error), stacklevel=1)
            except OSError as error:
                cause = error.strerror or error
                warnings.warn(f"a turn is missing from the ledger {self._path}: {cause}", stacklevel=1)
        try:
            self._log(entry)
        except Exception as error:  # the application's own processors and handlers may raise anything
            warnings.warn(f"a turn is missing from the log: {type(error).__name__}: {error}", stacklevel=1)

    def _log(self, entry: LedgerEntry) -> None:
        logger = logging.getLogger("turnbudget")
        if "structlog" not in sys.modules and not logger.isEnabledFor(logging.INFO):
            return  # nobody listens, so the slow import is spared
        import structlog

        if structlog.is_configured():
            structlog.get_logger("turnbudget").info("turn", **entry.model_dump(mode="json"))
        elif logger.isEnabledFor(logging.INFO):
            # Unconfigured, structlog would print on the host's standard output.
            quiet = structlog.wrap_logger(logger, processors=[structlog.processors.JSONRenderer()])
            quiet.info("turn", **entry.model_dump(mode="json"))

    def _send(self, path: Path, line: bytes) -> None:
        """To a pipe or a terminal, which has no start to check and no end to seek."""
        with self._lock, open(path, "ab", opener=_open_without_waiting) as stream:
            stream.write(line)

    def _append(self, path: Path, line: bytes) -> None:
        with self._lock, path.open("a+b", buffering=0) as file:
            if file.tell():
                file.seek(0)
                _require_utf8(file.read(HEAD_BYTES), path)
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line  # after a torn line
            written = file.write(line)  # one append, so that processes do not interleave
            if written < len(line):
                raise OSError(f"only {written:,} of its {len(line):,} bytes could be written")


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe whose reader has left would wait for ever. A slow reader is waited for."""
    if sys.platform == "win32":
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _require_utf8(head: bytes, path: Path) -> None:
    """A plain line at the end of any other file would make it unreadable."""
    is_other_form = re.search("[\0\ufffd].", head.decode(errors="replace"), re.DOTALL)
    if is_other_form and not head.startswith((b'{"', _ZEROS)):
        raise InvalidInput(f"cannot add to the ledger {path}: it is not plain UTF-8; name a new file")


class _CutShort(Exception):
    """The line holds the start of an entry, whose end is missing."""


def read_ledger(path: FilePath) -> Iterator[LedgerEntry]:
    """Streams the entries of a JSON Lines ledger, in the order written.

    `path` is a file, compressed or not, or "-" for standard input. It may be an application's log, whose
    other lines are skipped with one warning. A line that a crash cut short is skipped with its own warning.
    Iterating raises `InvalidInput` if the file cannot be read or has lines but no entry, or if an entry is
    damaged or in a newer format.
    """
    return filter(None, _entries(path, follow=False))


def follow_ledger(path: FilePath) -> Iterator[LedgerEntry | None]:
    """Every entry, then each new one as it is written. None says that there is no more for now."""
    while True:
        yield from _entries(path, follow=True)
        if str(path) == STANDARD_INPUT or not Path(path).is_file():
            return
        warnings.warn(f"{path} was replaced or emptied: reading it from its start", stacklevel=2)


def _entries(path: FilePath, follow: bool) -> Iterator[LedgerEntry | None]:
    name, number, entries, others, noted = name_of(path), 0, 0, 0, False
    for line in _lines(path, follow):
        if line is None:
            noted = noted or _note_others(name, others)
            yield None
            continue
        number += 1
        try:
            entry = _entry(line)
        except _CutShort:
            warnings.warn(f"{name}, line {number}: skipped an entry that is cut short", stacklevel=3)
        except InvalidInput as error:
            raise InvalidInput(f"{name}, line {number}: {error}") from None
        else:
            if entry:
                entries += 1
                yield _migrated(entry)
            elif line:
                others += 1
    if others and not (entries or follow):
        raise InvalidInput(
            f"{name}: no line is a ledger entry, or a log's line with turnbudget's event `turn`"
        )
    if not noted:
        _note_others(name, others)


def _note_others(name: str, count: int) -> bool:
    if count:
        lines = "1 line that is" if count == 1 else f"{count:,} lines that are"
        warnings.warn(f"{name}: skipped {lines} no ledger entry", stacklevel=4)
    return count > 0


def _lines(path: FilePath, follow: bool) -> Iterator[str | None]:
    """Each line, stripped. When following, None each time that the end of the file is reached."""
    line, growing = "", follow and str(path) != STANDARD_INPUT and Path(path).is_file()
    with unpacked(path) as file, contextlib.ExitStack() as cleanup:
        try:
            encoding = "utf-8" if (head := file.peek(4)).startswith(_ZEROS) else json.detect_encoding(head)
            text = io.TextIOWrapper(file, encoding, "replace")
            cleanup.callback(text.detach)  # or it would close standard input
            while True:
                line += text.readline(LONGEST_LINE + 1)
                if line.endswith("\n") or len(line) > LONGEST_LINE:
                    yield line.strip(_PADDING)
                    line = ""
                elif growing and not _replaced(path, file):
                    yield None  # and a line that is still being written waits for its end
                    time.sleep(POLL_SECONDS)
                else:
                    yield line.strip(_PADDING)
                    return
        except EOFError:
            cause = "its compressed data is cut short, so its last entries are missing"
            warnings.warn(f"{name_of(path)}: {cause}", stacklevel=4)


def _replaced(path: FilePath, file: io.BufferedReader) -> bool:
    """Whether the log was rotated, and all that the old file holds has been read."""
    try:
        named, opened = Path(path).stat(), os.fstat(file.fileno())
    except FileNotFoundError:
        return False
    read = os.lseek(file.fileno(), 0, os.SEEK_CUR)  # `tell` would count a compressed file's unpacked bytes
    return opened.st_size < read or (named.st_ino != opened.st_ino and opened.st_size == read)


def _entry(line: str) -> LedgerEntry | None:
    """None for a line of the application's own."""
    if len(line) > LONGEST_LINE:
        raise InvalidInput(f"longer than {LONGEST_LINE:,} characters, the limit for an entry")
    if line.startswith(f"[{_OPENING}"):  # its first entry would pass for a log's line
        raise InvalidInput("the entries are in a JSON list; write one on each line, as `jq -c '.[]'` does")
    with contextlib.suppress(ValueError):  # pydantic's parser is fast, but refuses lone surrogates
        entry = LedgerEntry.model_validate_json(line)
        if "outcome" in entry.model_fields_set:  # others may log a policy and a budget too
            return entry
    fields = _ledgers_own(line) or _fields_in(line)
    if fields is None:
        if _TRACE.search(without_colours(line)):
            raise _CutShort
        return None
    if type(fields["version"]) is int and fields["version"] > _VERSION:
        raise InvalidInput(
            f"the entry is in format {fields['version']}, and this turnbudget reads up to {_VERSION}: "
            "upgrade it"
        )
    try:
        return LedgerEntry.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(f"not a ledger entry: {describe(error)}") from None


def _migrated(entry: LedgerEntry) -> LedgerEntry:
    """Early ledgers give a turn's cost only as one sum. How it splits stays unknown, and is not estimated."""
    if entry.spend.cost and not entry.costs and not any(call.cost for call in entry.auxiliary):
        entry.costs = Costs(not_itemised=entry.spend.cost)
    return entry


def _ledgers_own(line: str) -> dict[str, Any] | None:
    """The fields of a line that begins as those of a ledger file do, in this format or a later one."""
    start = line.rstrip("\ufffd")[: len(_OPENING)]
    if len(start) < 2 or not _OPENING.startswith(start):  # a brace alone opens any indented JSON
        return None
    try:
        fields: dict[str, Any] = json.loads(line)
    except RecursionError:
        raise InvalidInput(f"not a ledger entry: {NestedTooDeeply()}") from None
    except ValueError:
        if _fields_in(line):  # a log's format has put something behind it
            return None
        raise _CutShort from None
    is_ours = type(fields["version"]) is int or "tokens_after" in fields
    return fields if is_ours and _LOGGERS_KEYS.isdisjoint(fields) else None


def _fields_in(line: str, wrappings: int = WRAPPINGS) -> dict[str, Any] | None:
    """None if the line holds no whole entry."""
    if "policy" not in line or "budget" not in line:
        return None
    line = without_colours(line)
    for found in _objects(line):
        if isinstance(found, dict) and (fields := _within(found, wrappings)):
            return fields
    pairs = _pairs(line)
    return pairs if _is_entry(pairs) and pairs.keys() >= _LAST_KEYS else None


def _is_entry(fields: dict[str, Any]) -> bool:
    """Whether the fields are meant as an entry, be it a damaged one or one of a later format."""
    return type(fields.get("version")) is int and fields.keys() >= {"policy", "budget", "outcome"}


def _within(value: Any, wrappings: int) -> dict[str, Any] | None:
    if isinstance(value, dict) and _is_entry(value):
        return value
    if wrappings and isinstance(value, dict):
        return next(filter(None, (_within(each, wrappings - 1) for each in value.values())), None)
    return _fields_in(value, wrappings) if isinstance(value, str) else None


def _objects(line: str) -> Iterator[Any]:
    """Each object in JSON or as Python prints it."""
    end = 0
    for _ in range(OPENINGS):
        if not (opening := _OBJECT.search(line, end)):
            return
        end = _closing(line, opening.start())
        text = line[opening.start() : end]
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(text) if text[1] == '"' else _literal(text)


def _pairs(line: str) -> dict[str, Any]:
    """The `key=value` of structlog's console, key-value and logfmt renderers."""
    pairs: dict[str, Any] = {}
    at = 0
    while key := _KEY.search(line, at):
        name, at = key[1], key.end()
        if not key[2]:
            if name in _FLAGS:  # logfmt writes a true value as its key alone
                pairs[name] = True
            continue
        is_text = name in _TEXT_FIELDS or name not in LedgerEntry.model_fields
        if quoted := _QUOTED.match(line, at):
            text, at = _literal(quoted[0]), quoted.end()
        else:
            is_nested = not is_text and line[at : at + 1] in ("[", "{")
            end = _closing(line, at) if is_nested else next(_WORD_END.finditer(line, at)).start()
            text, at = line[at:end] if line[at:end] not in ("", "None") else None, end
        pairs[name] = value = text if is_text or text is None else _literal(text)
        if not is_text and isinstance(value, str) and value.startswith(("[", "{", '"')):
            return {}  # the line ends within this value
    return pairs


def _closing(line: str, start: int) -> int:
    """Where the bracket at `start` is closed, or else the end of the line."""
    depth = 0
    for token in _BRACKET.finditer(line, start):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if not depth:
            return token.end()
    return len(line)


def _literal(text: str) -> Any:
    """The value that Python would print so, or else the text itself."""
    try:
        with warnings.catch_warnings(action="ignore") if "\\" in text else contextlib.nullcontext():
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text

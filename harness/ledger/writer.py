"""Writes ledger entries to a file and to the application's log."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path

import structlog

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger.entry import LedgerEntry
from turnbudget.harness.runtime.locks import Lock
from turnbudget.harness.textfile import HEAD_BYTES, kind_unless_utf8


class LedgerWriter:
    """Appends entries to the file at `path`, if any. Raises `InvalidInput` if it cannot take UTF-8 lines."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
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
        if structlog.is_configured():
            structlog.get_logger("turnbudget").info("turn", **entry.model_dump(mode="json"))
        elif (logger := logging.getLogger("turnbudget")).isEnabledFor(logging.INFO):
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
    if kind := kind_unless_utf8(head):
        raise InvalidInput(
            f"cannot add to the ledger {path}: it is {kind}; "
            "name a new file, or convert this one to plain UTF-8"
        )

"""Reads the recorded conversations in a file, or in a folder and all folders below it."""

import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TypeVar

from turnbudget.harness.conversation.records import Record
from turnbudget.harness.display import counted
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.bodies import TEXT_HINT, NoMessages, SavedConversation, conversations_in
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.files.logs import Log, read_json, read_log_text
from turnbudget.harness.files.opencode import exports_in, is_database
from turnbudget.harness.files.runs import Recording, Remark, Remarks, checked, without_copied_runs
from turnbudget.harness.textfile import MEBIBYTE, STANDARD_INPUT, FilePath, line_at, name_of

R = TypeVar("R", Recording, SavedConversation)

IDS_SHOWN = 5
MAX_RECORDS = 1_000_000

_PACKED = r"(?:\.(?:gz|zst|bz2|xz))?$"
_JSON_NAME = re.compile(rf"\.(?:jsonl?|ndjson){_PACKED}", re.IGNORECASE)
_TEXT_NAME = re.compile(rf"\.(?:txt|log|md){_PACKED}", re.IGNORECASE)
_PREAMBLE = re.compile(r"(?:\s|//.*|/\*(?s:.*?)\*/|```.*)*+")
# How a line of a log opens.
_TAG = re.compile(
    r"""(?! [][\d \t]*+ ,[ \t]*+ [\[{"] )                   # never [[], { or [1, "a"
        (?: \[++ (?![ \t]*["'“]) [^]{\n]*+ \]++ [ \t]*+ \S  # [12:00:01] or [Ann's] before more text
          | \[++ [^]{"'“\n]*+ \]                            # [section]
          | \{++ [^}{\["'“:\n]++ \} )                       # {main}""",
    re.VERBOSE,
)
_LONE_VALUE = re.compile(r'(?:\[[-\d\s.,\[\]]*+|-?[\d.]++|"(?:[^"\\\n]|\\.)*+"|true|false|null)\s*\Z')
_TRANSCRIPT_KEY = re.compile(
    r"""["'“](?:role|messages|content|lc)\\?["'”]\s*:|^[ \t]*+- role: """, re.MULTILINE
)
MAX_FOLDER_BYTES = 2048 * MEBIBYTE
SECONDS_A_DAY = 24 * 60 * 60


class FileForm(StrEnum):
    AUTO = "auto"
    JSON = "json"
    LINES = "lines"
    PARAGRAPHS = "paragraphs"


def read_recordings(path: FilePath, days: int | None = None) -> list[Recording]:
    """Every conversation in the file or folder. Plain text is one, with a record for each line.

    With `days`, only a folder's files that changed in so many days are read. One warning tells what was left
    out of a log or a folder.
    """
    if _is_folder(path):
        return read_files(_walk(Path(path), remarks := Remarks()), str(path), days, remarks)
    # A path that is not there is reported as such when it is opened.
    if days is not None and (str(path) == STANDARD_INPUT or Path(path).exists()):
        raise InvalidInput(f"--days chooses among the files of a folder, and {name_of(path)} is not one")
    found = _open(path, FileForm.AUTO)
    if isinstance(found, Log):
        found.remarks.warn(f"{name_of(path)}: read as {found.kind}")
        return found.runs
    return [each.read() for each in found]


def read_files(files: Mapping[Path, str], name: str, days: int | None, remarks: Remarks) -> list[Recording]:
    """The runs of these files, each given with the name to call it by. `name` is for them all."""
    runs = _runs_of(files, name, days, None, remarks)
    remarks.warn(f"{name}: runs read: {len(runs):,}")
    return runs


def read_recording(path: FilePath, wanted: str | None = None, form: FileForm = FileForm.AUTO) -> Recording:
    """The only conversation, or the one whose id is `wanted`. Faults in the others do not matter."""
    if _is_folder(path):
        return _from_folder(Path(path), wanted, form)
    found = _open(path, form)
    if isinstance(found, Log):
        return _from_log(found, path, wanted)
    named = [each.saved for each in found if each.id == wanted]
    if len(named) > 1:
        first = named[0].file.line(named[0].place)
        raise named[1].error(f"the conversation at line {first} also has the id {wanted!r}")
    return _choose(found, wanted, path).read()


def _from_log(log: Log, path: FilePath, wanted: str | None) -> Recording:
    """A session is meant rather than its subagents, unless one of them is named."""
    sessions = [run.id for run in log.runs if not run.is_subagent]
    if wanted is None and len(sessions) == 1:
        wanted = sessions[0]
        for run in log.runs:
            if run.is_subagent:
                log.remarks.add(Remark.OTHER_RUN, run.id)
    chosen = _choose(log.runs, wanted, path)
    log.remarks.warn(f"{name_of(path)}: read as {log.kind}")
    return chosen


def _from_folder(path: Path, wanted: str | None, form: FileForm) -> Recording:
    if form not in (FileForm.AUTO, FileForm.JSON):
        raise InvalidInput(f"--format {form} is for one file of text, and {path} is not one")
    remarks = Remarks()
    chosen = _choose(_runs_of(_walk(path, remarks), str(path), None, wanted, remarks), wanted, path)
    if told := remarks if wanted is None else chosen.remarks:
        told.warn(f"{path}: read {chosen.file}")
    return chosen


def _choose(runs: Sequence[R], wanted: str | None, path: FilePath) -> R:
    """The one whose id is `wanted`, or the only one."""
    if len(chosen := [run for run in runs if wanted in (None, run.id)]) == 1:
        return chosen[0]
    shown = [f"{run.id:.120}" for run in runs[:IDS_SHOWN]] + ["..."] * (len(runs) > IDS_SHOWN)
    held = f"{len(runs):,} conversations" if wanted is None else f"no conversation {wanted!r}"
    raise InvalidInput(f"{name_of(path)} holds {held}; choose one with --id: {', '.join(shown)}")


def _is_folder(path: FilePath) -> bool:
    """opencode's database is read as a folder, with each session for a file."""
    return str(path) != STANDARD_INPUT and (Path(path).is_dir() or is_database(Path(path)))


def _open(path: FilePath, form: FileForm) -> Log | list[SavedConversation]:
    text, name = read_log_text(path), name_of(path)
    if form is not FileForm.JSON and not (form is FileForm.AUTO and is_json(text, name)):
        records = text_records(text, name, form is FileForm.PARAGRAPHS)
        return Log("plain text", [Recording("1", [], records=records)], Remarks())
    try:
        found = read_json(text, path)
    except InvalidInput as error:
        guessed = form is FileForm.AUTO and ".json" not in name.lower() and "not valid JSON" in str(error)
        raise InvalidInput(f"{error}. {TEXT_HINT}" if guessed else str(error)) from None
    if not isinstance(found, Log):
        return conversations_in(found)
    if not found.runs:
        heading = f"{name}: it is {found.kind}, but no conversation can be read in it"
        raise InvalidInput(found.remarks.told(heading))
    return found


def is_json(text: str, name: str) -> bool:
    """Whether it is meant to be JSON. Being unreadable as JSON never makes a file plain text."""
    start = preamble.end() if (preamble := _PREAMBLE.match(text)) else 0
    opens = text.startswith(("[", "{"), start) and not _TAG.match(text, start)
    if _JSON_NAME.search(name) or opens:
        return True
    found = _TRANSCRIPT_KEY.search(text)
    if (found or _LONE_VALUE.match(text, start)) and not _TEXT_NAME.search(name):
        return True
    if found:
        where = f"{name}, line {line_at(text, found.start())}"
        warnings.warn(f"{where}: this looks like a message, but the file is read as plain text", stacklevel=1)
    return False


def text_records(text: str, name: str, paragraphs: bool) -> list[Record]:
    """Numbered by count and not by line, so that blank lines change nothing."""
    line = r"[^\S\n]*+\S.*"
    found = re.finditer(rf"^{line}(?:\n{line})*+" if paragraphs else f"^{line}", text, re.MULTILINE)
    pieces = [piece[0] for piece in islice(found, MAX_RECORDS)]
    if excess := next(found, None):
        where = f"{name}, line {line_at(text, excess.start())}"
        raise InvalidInput(f"{where}: more records than the limit of {MAX_RECORDS:,}")
    if not pieces:
        raise InvalidInput(f"{name}: the file is empty")
    trimmed = ("\n".join(map(str.rstrip, piece.split("\n"))) for piece in pieces)
    return [Record(str(number), piece) for number, piece in enumerate(trimmed, 1)]


def _runs_of(
    files: Mapping[Path, str], whole: str, days: int | None, wanted: str | None, remarks: Remarks
) -> list[Recording]:
    """The runs with a reply, in the order of their files' names.

    If a run's id is `wanted`, that one alone, even if a longer one repeats it. Raises `InvalidInput` if there
    is no run, or if the files are too large together.
    """
    since = max(0, int(time.time()) - days * SECONDS_A_DAY) if days else 0
    runs, characters = list[Recording](), 0
    sizes = _sizes_of_json(files, since, remarks)
    _check_size(whole, sum(sizes.values()))
    for path in sizes:
        for text in _texts_in(path, files[path], since, remarks):
            characters += len(text)
            _check_size(whole, characters)  # compressed files and databases show their size only now
            with _left_out_if_faulty(path, files[path], remarks):
                runs += _runs_in(read_json(text, path), files[path], remarks)

    uses = Counter(run.id for run in runs)
    runs = [replace(run, id=f"{run.file}#{run.id}") if uses[run.id] > 1 else run for run in runs]
    kept = [run for run in runs if run.id == wanted] or without_copied_runs(runs, remarks)
    for file_remarks in dict.fromkeys(run.remarks for run in kept if run.remarks):
        remarks.include(file_remarks)
    if not kept:
        recent = f" from the last {counted(days, 'day')}" if days else ""
        raise InvalidInput(remarks.told(f"{whole}: there is no conversation with a reply{recent}"))
    return kept


def _texts_in(path: Path, name: str, since: float, remarks: Remarks) -> Iterator[str]:
    with _left_out_if_faulty(path, name, remarks):
        yield from exports_in(path, since) if is_database(path) else [read_log_text(path)]


@contextmanager
def _left_out_if_faulty(path: Path, name: str, remarks: Remarks) -> Iterator[None]:
    try:
        yield
    except NoMessages:
        remarks.add(Remark.OTHER_JSON, path.name)
    except InvalidInput as error:
        remarks.add(Remark.UNREADABLE_FILE, str(error).replace(str(path), name))


def _walk(folder: Path, remarks: Remarks) -> dict[Path, str]:
    """Each file below the folder, with its path from there."""
    if not folder.is_dir():
        return {folder: folder.name}

    def remark_on(error: OSError) -> None:
        remarks.add(Remark.UNREADABLE_FILE, f"{os.path.relpath(error.filename, folder)}: {error.strerror}")

    paths = list[Path]()
    for parent, folders, names in os.walk(folder, onerror=remark_on):
        links = [name for name in folders if Path(parent, name).is_symlink()]  # they may lead in a circle
        paths += (Path(parent, name) for name in (*names, *links))
    return {path: path.relative_to(folder).as_posix() for path in paths}


def _sizes_of_json(files: Mapping[Path, str], since: float, remarks: Remarks) -> dict[Path, int]:
    sizes = {}
    for path, name in sorted(files.items()):
        try:
            status = path.stat()
        except OSError as error:
            remarks.add(Remark.UNREADABLE_FILE, f"{name}: {error.strerror}")
            continue
        if not path.is_file():
            remarks.add(Remark.UNREADABLE_FILE, f"{name}: it is not a regular file")
        elif is_database(path):  # each session in it has its own age and size
            sizes[path] = 0
        elif not _JSON_NAME.search(path.name):
            remarks.add(Remark.OTHER_FILE, f"*{path.suffix}" if path.suffix else path.name)
        elif status.st_mtime < since:
            remarks.add(Remark.OLD_FILE)
        else:
            sizes[path] = status.st_size
    return sizes


def _check_size(whole: str, size: int) -> None:
    if size > MAX_FOLDER_BYTES:
        raise InvalidInput(
            f"{whole}: the JSON files pass the limit of {MAX_FOLDER_BYTES / MEBIBYTE:g} MiB in all; "
            "give a smaller folder, or fewer --days"
        )


def _runs_in(found: Log | JsonFile, name: str, remarks: Remarks) -> Iterator[Recording]:
    if isinstance(found, Log):
        if not found.runs:
            remarks.include(found.remarks)
        for run in found.runs:
            if run.replies:
                yield _in_file(run, name, len(found.runs))
            else:
                remarks.add(Remark.SHORT_RUN, name)
        return
    conversations = conversations_in(found)
    for conversation in conversations:
        try:
            recording = conversation.read()
        except InvalidInput as error:
            if len(conversations) == 1:
                raise
            remarks.add(Remark.INVALID_RUN, str(error).replace(found.name, name))
            continue
        if not any(message.role == "assistant" for message in checked(recording.messages)):
            remarks.add(Remark.SHORT_RUN, name)
        else:
            yield _in_file(recording, name, len(conversations))


def _in_file(run: Recording, name: str, runs_in_file: int) -> Recording:
    if run.id.isdigit():  # a number means something only within its file
        run = replace(run, id=name if runs_in_file == 1 else f"{name}#{run.id}")
    return replace(run, file=name)

"""Reads the recorded conversations in a file or a folder."""

from enum import StrEnum
from pathlib import Path

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.bodies import TEXT_HINT, SavedConversation, conversations_in, read_tools
from turnbudget.harness.files.folders import read_folder
from turnbudget.harness.files.logs import Log, read_json, read_log_text
from turnbudget.harness.files.notes import Note
from turnbudget.harness.files.plain_text import is_json, text_records
from turnbudget.harness.files.runs import Recording
from turnbudget.harness.textfile import STANDARD_INPUT, FilePath, name_of

__all__ = ["Format", "Recording", "read_recording", "read_recordings", "read_tools"]

IDS_SHOWN = 5


class Format(StrEnum):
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
        folder = read_folder(Path(path), days)
        folder.notes.warn(f"{path}: runs read: {len(folder.runs):,}")
        return [run.recording for run in folder.runs]
    # A path that is not there is reported as such when it is opened.
    if days is not None and (str(path) == STANDARD_INPUT or Path(path).exists()):
        raise InvalidInput(f"--days chooses among the files of a folder, and {name_of(path)} is not one")
    found = _open(path, Format.AUTO)
    if isinstance(found, Log):
        found.notes.warn(f"{name_of(path)}: read as {found.kind}")
        return [run.recording for run in found.runs]
    return [found] if isinstance(found, Recording) else [each.read() for each in found]


def read_recording(path: FilePath, wanted: str | None = None, form: Format = Format.AUTO) -> Recording:
    """The only conversation, or the one whose id is `wanted`. Faults in the others do not matter."""
    if _is_folder(path):
        return _from_folder(Path(path), wanted, form)
    found = _open(path, form)
    if isinstance(found, Recording):
        if wanted not in (None, found.id):
            raise InvalidInput(f"{name_of(path)} is plain text, so it has no conversation {wanted!r}")
        return found
    if isinstance(found, Log):
        return _from_log(found, path, wanted)
    chosen = [each for each in found if wanted in (None, each.id)]
    if len(chosen) == 1:
        return chosen[0].read()
    if wanted is not None and chosen:
        first = chosen[0].file.line(chosen[0].place)
        raise chosen[1].file.error(
            chosen[1].place, f"the conversation at line {first} also has the id {wanted!r}"
        )
    raise _no_choice(path, wanted, [each.id for each in found])


def _from_log(log: Log, path: FilePath, wanted: str | None) -> Recording:
    """A session is meant rather than its subagents, unless one of them is named."""
    if wanted is None:
        chosen = [run for run in log.runs if not run.is_subagent] or log.runs
        for run in log.runs:
            if run not in chosen:
                log.notes.add(Note.OTHER_RUN, run.recording.id)
    else:
        chosen = [run for run in log.runs if run.recording.id == wanted]
    if len(chosen) != 1:
        raise _no_choice(path, wanted, [run.recording.id for run in log.runs])
    log.notes.warn(f"{name_of(path)}: read as {log.kind}")
    return chosen[0].recording


def _from_folder(path: Path, wanted: str | None, form: Format) -> Recording:
    if form not in (Format.AUTO, Format.JSON):
        raise InvalidInput(f"{path} is a folder, and --format {form} is for one file")
    folder = read_folder(path, wanted=wanted)
    chosen = [run for run in folder.runs if wanted in (None, run.recording.id)]
    if len(chosen) != 1:
        raise _no_choice(path, wanted, [run.recording.id for run in folder.runs])
    notes = folder.notes if wanted is None else chosen[0].notes
    notes.warn(f"{path}: read {chosen[0].file}")
    return chosen[0].recording


def _no_choice(path: FilePath, wanted: str | None, ids: list[str]) -> InvalidInput:
    shown = [f"{each:.120}" for each in ids[:IDS_SHOWN]]
    if len(ids) > IDS_SHOWN:
        shown.append("...")
    held = f"{len(ids):,} conversations" if wanted is None else f"no conversation {wanted!r}"
    return InvalidInput(f"{name_of(path)} holds {held}; choose one with --id: {', '.join(shown)}")


def _is_folder(path: FilePath) -> bool:
    return str(path) != STANDARD_INPUT and Path(path).is_dir()


def _open(path: FilePath, form: Format) -> Recording | Log | list[SavedConversation]:
    text, name = read_log_text(path), name_of(path)
    if form is not Format.JSON and not (form is Format.AUTO and is_json(text, name)):
        return Recording("1", [], records=text_records(text, name, form is Format.PARAGRAPHS))
    try:
        found = read_json(text, path)
    except InvalidInput as error:
        guessed = form is Format.AUTO and ".json" not in name.lower() and "not valid JSON" in str(error)
        raise InvalidInput(f"{error}. {TEXT_HINT}" if guessed else str(error)) from None
    if not isinstance(found, Log):
        return conversations_in(found)
    if not found.runs:
        raise InvalidInput(
            found.notes.told(f"{name}: it is {found.kind}, but no conversation can be read in it")
        )
    return found

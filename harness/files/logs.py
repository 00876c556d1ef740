"""The logs that agents and tracing libraries write. To add one, write its module and list it here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files import claude_code, cline, codex, opencode, otel, pi
from turnbudget.harness.files.bodies import outermost
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.files.log_rows import LogFile, Row, sound_lines
from turnbudget.harness.files.runs import (
    Recording,
    Remark,
    Remarks,
    checked,
    own_replies,
    without_copied_runs,
)
from turnbudget.harness.textfile import FilePath, decoded, name_of, read_bytes

ROWS_TO_TELL_BY = 20


class _LogFormat(NamedTuple):
    kind: str
    claims: Callable[[Sequence[Row]], bool]
    runs_in: Callable[[LogFile], Iterable[Recording]]


def _by_any_row(claims: Callable[[Row], bool]) -> Callable[[Sequence[Row]], bool]:
    """A file that opens with a message or a request is not such a log, whatever other keys it has."""
    return lambda rows: rows[0].keys().isdisjoint(("role", "messages")) and any(map(claims, rows))


_FORMATS = (
    _LogFormat("a Codex log", _by_any_row(codex.claims), codex.runs_in),
    _LogFormat("a Claude Code log", _by_any_row(claude_code.claims), claude_code.runs_in),
    _LogFormat("a pi log", _by_any_row(pi.claims), pi.runs_in),
    _LogFormat("an opencode session", opencode.claims, opencode.runs_in),
    _LogFormat("a Cline history", cline.claims, cline.runs_in),
    _LogFormat("an OpenTelemetry export", _by_any_row(otel.claims), otel.runs_in),
)


class Log(NamedTuple):
    kind: str
    runs: list[Recording]
    remarks: Remarks


def read_log_text(path: FilePath) -> str:
    """As `read_text`, but a crash may have cut a line of a log in the middle of a character."""
    data = read_bytes(path)
    try:
        return decoded(data, path)
    except InvalidInput:
        text = decoded(data, path, errors="replace")
        first_bad_line = next(line for line in text.split("\n") if "\ufffd" in line)
        is_log = _format_of(sound_lines(text, path, Remarks(), ROWS_TO_TELL_BY))
        if is_log and not sound_lines(first_bad_line, path, Remarks()):
            return text
        raise


def read_json(text: str, path: FilePath) -> Log | JsonFile:
    """The log in `text`, or else its JSON. Only a log may have damaged lines, as a crash leaves them."""
    remarks = Remarks()
    try:
        file = JsonFile(text, name_of(path))
    except InvalidInput:
        if not (form := _format_of(sound_lines(text, path, Remarks(), ROWS_TO_TELL_BY))):
            raise
        rows = sound_lines(text, path, remarks)
    else:
        rows = Row.each_in(values := outermost(file).value)
        if not (form := _format_of(rows)):
            return file
        remarks.add(Remark.OTHER_ROW, "not an object", len(values) - len(rows))
    runs = without_copied_runs(list(_valid(form.runs_in(LogFile(rows, path, remarks)), remarks)), remarks)
    return Log(form.kind, list(_numbered(runs)), remarks)


def _format_of(rows: Sequence[Row]) -> _LogFormat | None:
    return next((form for form in _FORMATS if rows and form.claims(rows[:ROWS_TO_TELL_BY])), None)


def _numbered(runs: Iterable[Recording]) -> Iterator[Recording]:
    uses = Counter[str]()
    for run in runs:
        uses[run.id] += 1
        yield run if uses[run.id] == 1 else replace(run, id=f"{run.id}/{uses[run.id]}")


def _valid(runs: Iterable[Recording], remarks: Remarks) -> Iterator[Recording]:
    for run in runs:
        try:
            messages = checked(run.messages)
        except InvalidInput as error:
            remarks.add(Remark.INVALID_RUN, f"{run.id}: {error}")
            continue
        if not messages:
            remarks.add(Remark.SHORT_RUN)
            continue
        if not run.system and messages[0].role != "system":
            remarks.add(Remark.NO_SYSTEM)
        if not run.tools and any(message.calls for message in messages):
            remarks.add(Remark.NO_TOOLS)
        plain_dicts = [message.fields for message in messages]  # the builder is slower with a `Row`
        yield replace(run, messages=plain_dicts, replies=own_replies(messages, run.stamps), remarks=remarks)

"""What the readers of logs share: rows and their values, the pairing of calls, and a run's history."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.files.runs import Recording, Remark, Remarks, Stamp
from turnbudget.harness.formats.base import Block
from turnbudget.harness.formats.native import field
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.textfile import FilePath, name_of

MAX_DAMAGED_LINES = 1000

ABORTED = "aborted"  # what Codex sends in the place of a missing result
NO_STAMP = Stamp()
_COUNT = TypeAdapter[int](Annotated[int, Field(ge=0, lt=2**50)])
_USAGE = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "cache_write_1h_tokens")


class Row(dict[str, Any]):
    """An object in a log. Logs change between versions, so no shape is taken on trust.

    Each method follows a path of keys, and gives an empty value if the log has none of that type there.
    """

    @staticmethod
    def of(value: Any) -> "Row":
        return Row(value) if isinstance(value, dict) else Row()

    @staticmethod
    def each_in(value: Any) -> list["Row"]:
        return [Row(each) for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    def at(self, *path: str) -> Any:
        return field(self, *path)

    def text(self, *path: str) -> str:
        return found if isinstance(found := self.at(*path), str) else ""

    def row(self, *path: str) -> "Row":
        return Row.of(self.at(*path))

    def rows(self, *path: str) -> list["Row"]:
        return Row.each_in(self.at(*path))

    def listed(self, *path: str) -> list[Any]:
        """Logs may hold one value in place of a list of them."""
        return found if isinstance(found := self.at(*path), list) else [found] if found else []

    def blocks(self, *path: str) -> list["Row"]:
        return Row.each_in(as_blocks(self.listed(*path)))

    def words(self, *path: str) -> str:
        """The text of a message's content, whether that is a string or blocks."""
        return "".join(block.text("text") for block in self.blocks(*path))

    def count(self, *path: str) -> int:
        try:
            return _COUNT.validate_python(self.at(*path) or 0)
        except ValidationError:
            return 0

    def seconds(self, *path: str) -> float | None:
        """A time that is logged in milliseconds."""
        return self.count(*path) / 1000 or None

    def timestamp(self) -> float | None:
        try:
            return datetime.fromisoformat(self.text("timestamp")).timestamp()
        except (ValueError, OverflowError, OSError):
            return None

    def usage(self, keys: Sequence[str], excludes_cache: bool = False) -> Usage | None:
        """`keys` hold the first few counts of `_USAGE`. That of input may leave out those of the cache."""
        usage = Usage.model_validate(dict(zip(_USAGE, map(self.count, keys), strict=False)))
        if excludes_cache:
            usage.input_tokens += usage.cache_read_tokens + usage.cache_write_tokens
        return usage if usage.input_tokens else None


class LogFile(NamedTuple):
    rows: list[Row]
    path: FilePath
    remarks: Remarks


def sound_lines(text: str, path: FilePath, remarks: Remarks, most: int | None = None) -> list[Row]:
    """The lines that are JSON objects, among the first `most` that are not blank."""
    rows, damaged, name = [], 0, PurePath(name_of(path)).name
    numbered = enumerate((found[0] for found in re.finditer(r"^.*", text, re.MULTILINE)), 1)
    for number, line in islice(((number, line) for number, line in numbered if line.strip()), most):
        try:
            row = JsonFile(line, name).only()
        except InvalidInput:
            row = None
        if isinstance(row, dict):
            rows.append(Row(row))
            continue
        remarks.add(Remark.DAMAGED_LINE, f"{name}, line {number}")
        if (damaged := damaged + 1) > MAX_DAMAGED_LINES:
            raise InvalidInput(f"{name_of(path)}: more than {MAX_DAMAGED_LINES:,} of its lines are damaged")
    return rows


def as_blocks(content: str | list[Any]) -> list[Any]:
    listed = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in listed]


def ids_in(content: Any, kind: str, key: str) -> list[str]:
    return [block.text(key) for block in Row.each_in(content) if block.get("type") == kind]


def base64_block(mime: str, data: str) -> Block:
    kind = "image" if mime.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": mime, "data": data}}


class TreeLink(NamedTuple):
    """A row's place in a log that is a tree."""

    own: str
    parent: str
    follows_on: bool  # it needs no parent, since it comes after the row before


def path_to(place: int, links: Sequence[TreeLink], remarks: Remarks) -> set[int]:
    """The places of the rows that lead to that one. Where a link is broken, the row before stands in."""
    place_of = {link.own: at for at, link in enumerate(links) if link.own}
    path, earliest = set[int](), place
    while place >= 0:
        path.add(place)
        link, earliest = links[place], min(earliest, place)
        if link.parent in place_of and place_of[link.parent] not in path:
            place = place_of[link.parent]
        elif link.parent or link.follows_on:
            remarks.add(Remark.MISSING_HISTORY, count=0 if link.follows_on else 1)
            place = earliest - 1
        else:
            break
    return path


@dataclass
class LoggedMessage:
    """A message, or one result, with what pairing needs to know of it."""

    native: Row
    stamp: Stamp = NO_STAMP
    calls: Sequence[str] = ()
    answers: str | None = None
    is_fragment: bool = False  # one of the items of a reply, which may stand between a call and its result


class _Step(NamedTuple):
    messages: list[LoggedMessage]  # a reply and then its results, or some other message
    unanswered: list[tuple[Row, str]]  # each call's message and id


def paired(
    entries: Sequence[LoggedMessage], aborted: Callable[[Row, str], Block], remarks: Remarks
) -> list[LoggedMessage]:
    """The messages, with each call's result right after it. `aborted` makes one from a call and its id.

    A log is written as things happen: a result may come late, or never if the call was interrupted. The
    agents mend that before they send a request, and so must a reader.
    """
    steps = [_Step([], [])]
    callers: dict[str, tuple[_Step, Row]] = {}  # of calls with one id, the latest counts
    for entry in entries:
        if not entry.is_fragment:
            steps.append(_Step([], []))
        if entry.answers is None:
            steps[-1].messages.append(entry)
            steps[-1].unanswered.extend((entry.native, call_id) for call_id in entry.calls)
            callers |= dict.fromkeys(entry.calls, (steps[-1], entry.native))
            continue
        step, caller = callers.get(entry.answers, (None, Row()))
        if step and (caller, entry.answers) in step.unanswered:
            step.unanswered.remove((caller, entry.answers))
            step.messages.append(entry)
        else:
            remarks.add(Remark.STRAY_RESULT)
    for step in steps:
        step.messages.extend(LoggedMessage(Row(aborted(*call))) for call in step.unanswered)
        remarks.add(Remark.MISSING_RESULT, count=len(step.unanswered))
    return [message for step in steps for message in step.messages]


def logged_run(
    name: str, entries: Sequence[LoggedMessage], tools: Any, system: Any, is_subagent: bool = False
) -> Recording:
    messages, stamps = [each.native for each in entries], [each.stamp for each in entries]
    return Recording(
        name or "1", messages, tools or None, system or None, stamps=stamps, is_subagent=is_subagent
    )


class History:
    """Gathers a run as Anthropic messages, whose blocks can hold all that the clients log."""

    def __init__(self, remarks: Remarks) -> None:
        self.entries: list[LoggedMessage] = []
        self.remarks = remarks
        self._compaction = NO_STAMP  # that the next message came after

    def add(self, role: str, content: str | list[Any], stamp: Stamp) -> None:
        """Each of the user's blocks is an entry of its own, since a result may have to be moved."""
        whole = role == "assistant" or isinstance(content, str)
        for piece in filter(None, [content] if whole else [[block] for block in content]):
            stamped, self._compaction = self._compaction.with_later(stamp), NO_STAMP
            calls, answered = ids_in(piece, "tool_use", "id"), ids_in(piece, "tool_result", "tool_use_id")
            message = Row(role=role, content=piece)
            self.entries.append(LoggedMessage(message, stamped, calls, next(iter(answered), None)))

    def add_result(self, call_id: Any, content: list[Block], failed: bool, stamp: Stamp) -> None:
        self.add("user", [_result(call_id, content, failed)], stamp)

    def compact(self, summary: str | None, kept_since: float | None, usage: Usage | None = None) -> None:
        """Notes that the client cut its history here. The summary is needed only if there is no history."""
        self.remarks.add(Remark.UNDONE_COMPACTION if self.entries else Remark.KEPT_COMPACTION)
        if self.entries:
            self._compaction = Stamp(summary=summary, summary_usage=usage, kept_since=kept_since)
        else:
            self.add("user", summary or "", NO_STAMP)

    def run(self, name: str, tools: Any = None, system: Any = None, is_subagent: bool = False) -> Recording:
        """The user's neighbouring messages are joined, as the results of one reply must be."""
        messages: list[LoggedMessage] = []
        for entry in paired(self.entries, _aborted, self.remarks):
            if messages and (last := messages[-1]).native["role"] == entry.native["role"] == "user":
                earlier, later = last.native["content"], entry.native["content"]
                last.native["content"] = as_blocks(earlier) + as_blocks(later)
                last.stamp = last.stamp.with_later(entry.stamp)
            else:
                messages.append(entry)
        return logged_run(name, messages, tools, system, is_subagent)


def _result(call_id: Any, content: str | list[Block], failed: bool) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": failed}


def _aborted(reply: Row, call_id: str) -> Block:
    return {"role": "user", "content": [_result(call_id, ABORTED, failed=True)]}

"""Codex's session logs, which it calls rollouts, read as the Responses items that they hold."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.log_rows import (
    ABORTED,
    NO_STAMP,
    LogFile,
    LoggedMessage,
    Row,
    logged_run,
    paired,
    sound_lines,
)
from turnbudget.harness.files.runs import Recording, Remark, Remarks, Stamp
from turnbudget.harness.formats.base import Block
from turnbudget.harness.textfile import STANDARD_INPUT, read_text

_ROW_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_UNSENT_ITEMS = ("ghost_snapshot", "other")
_UNSENT_KEYS = ("internal_chat_message_metadata_passthrough", "metadata")
_COMPACTION_ITEMS = ("compaction", "compaction_summary", "context_compaction")
_RESULT_TYPES = {
    "function_call": "function_call_output",
    "local_shell_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
}
# How the messages open that Codex adds in the user's role.
_CONTEXT = re.compile(r"\s*(?:# AGENTS\.md instructions|<(?:skill|[a-z]+(?:_[a-z]+)+)[ >])")
_INPUT_COUNTS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens")
_THREAD_ID = re.compile(r"[\w-]{1,100}")


def claims(row: Row) -> bool:
    is_wrapped = row.get("type") in _ROW_TYPES and isinstance(row.get("payload"), dict)
    return is_wrapped or row.get("record_type") == "state"


def runs_in(source: LogFile) -> Iterator[Recording]:
    for rows in _split(source.rows):
        header, history = _header(rows), _Rollout(source.remarks)
        start = next((place for place, row in enumerate(rows) if _is_subagents_own(row, header)), 0)
        for row in (*_inherited(header, source), *rows[:start]):
            history.add(row)
        history.disown()
        for row in rows[start:]:
            history.add(row)
        entries = paired(history.entries, _aborted, source.remarks)
        system = header.text("base_instructions", "text") or header.text("base_instructions")
        tools = _tools(header.listed("dynamic_tools"))
        name = header.text("id") or rows[0].text("id")
        yield logged_run(name, entries, tools, system, "subagent" in header.row("source"))


class _Rollout:
    """The items that the model would have been sent, had nothing been compacted."""

    def __init__(self, remarks: Remarks) -> None:
        self.entries: list[LoggedMessage] = []
        self._next = Stamp()  # what is known of the item to come
        self._unbilled: LoggedMessage | None = None  # the start of a reply whose usage is still to come
        self._totals: object = None  # the session's usage, as it was last logged
        self._remarks = remarks
        self._just_compacted = False

    def add(self, row: Row) -> None:
        self._stamp(row)
        match row:
            case {"metadata": {"compaction_output": True}}:
                self._remarks.add(Remark.OTHER_ROW, "compaction")
            case {"type": "response_item", "payload": dict(item)}:
                self._add_item(Row(item))
            case {"type": "inter_agent_communication", "payload": dict(letter)}:
                self._add_item(_agent_message(Row(letter)))
            case {"type": "compacted", "payload": dict(compaction)}:
                self._compact(Row(compaction))
            case {"payload": {"type": "thread_rolled_back", "num_turns": int(turns)}}:
                self._roll_back(turns)
            case {"type": str()} if "payload" not in row:  # the first versions wrote bare items
                self._add_item(row)
            case {"type": "session_meta"}:
                pass
            case _:
                self._remarks.add(Remark.OTHER_ROW, row.text("type"))

    def disown(self) -> None:
        """Marks all so far as inherited from another thread, which paid for it."""
        for entry in self.entries:
            entry.stamp = entry.stamp._replace(counted_elsewhere=True)
        self._unbilled = None

    def _stamp(self, row: Row) -> None:
        self._next = self._next._replace(time=row.timestamp())
        match row:
            case {"type": "turn_context", "payload": {"model": str(model)}}:
                self._next = self._next._replace(model=model)
            # The same counts are logged again whenever the rate limits change.
            case {"payload": {"type": "token_count", "info": dict(info)}} if (
                info.get("total_token_usage") != self._totals
            ):
                usage = Row(info).row("last_token_usage").usage(_INPUT_COUNTS)
                if self._unbilled:
                    self._unbilled.stamp = self._unbilled.stamp._replace(usage=usage)
                self._unbilled, self._totals = None, info.get("total_token_usage")

    def _add_item(self, item: Row) -> None:
        kind = item.get("type")
        if kind in _UNSENT_ITEMS or (kind in _COMPACTION_ITEMS and self.entries):
            self._remarks.add(Remark.OTHER_ROW, str(kind))
        elif self._just_compacted and _is_context(item) and self._holds(item):
            self._remarks.add(Remark.OTHER_ROW, "instructions repeated after a compaction")
        else:
            self._just_compacted = self._just_compacted and _is_context(item)
            entry = _entry(item, self._next)
            if entry.is_fragment and self._unbilled and self.entries and self.entries[-1].is_fragment:
                entry.stamp = entry.stamp._replace(counted_elsewhere=True)
            elif entry.is_fragment:
                self._unbilled = entry
            self.entries.append(entry)
            self._next = self._next._replace(summary=None)

    def _holds(self, item: Row) -> bool:
        return any(item.get("content") == earlier.native.get("content") for earlier in self.entries)

    def _compact(self, compaction: Row) -> None:
        summary = compaction.text("message")
        if all(_is_context(entry.native) for entry in self.entries):
            replacement = [_entry(item) for item in compaction.rows("replacement_history")]
            block = {"type": "input_text", "text": summary}
            message = Row(type="message", role="user", content=[block])
            self.entries = replacement or [*self.entries, _entry(message)]
            self._remarks.add(Remark.KEPT_COMPACTION)
            return
        # Older versions log the summary as a reply too, with nothing to mark it.
        last = self.entries[-1].native
        said = last.words("content")
        if last.get("role") == "assistant" and said and summary.endswith(said):
            self.entries.pop()
            while self.entries and self.entries[-1].native.get("type") == "reasoning":
                self.entries.pop()
        self._just_compacted, self._unbilled = True, None
        self._next = self._next._replace(summary=summary)
        self._remarks.add(Remark.UNDONE_COMPACTION)

    def _roll_back(self, turns: int) -> None:
        starts = [place for place, entry in enumerate(self.entries) if _starts_turn(entry.native)]
        if starts and turns > 0:
            cut = starts[-min(turns, len(starts))]
            self._remarks.add(Remark.ABANDONED, count=len(self.entries) - cut)
            del self.entries[cut:]


def _split(rows: Sequence[Row]) -> list[list[Row]]:
    """The logs that were joined into one file. A fork has its parent's header too, but before any item."""
    logs: list[list[Row]] = [[]]
    ids, has_items = set[str](), False
    for row in rows:
        if row.get("type") == "session_meta":
            own = row.text("payload", "id")
            if has_items and own not in ids:
                logs.append([])
                ids, has_items = set(), False
            ids.add(own)
        has_items = has_items or row.get("type") == "response_item"
        logs[-1].append(row)
    return logs


def _header(rows: Sequence[Row]) -> Row:
    return next((row.row("payload") for row in rows if row.get("type") == "session_meta"), Row())


def _is_subagents_own(row: Row, header: Row) -> bool:
    """A subagent's log may open with a copy of its parent's. Older ones mark the end only by the task."""
    match row, header:
        case {"ordinal": int(ordinal)}, {"subagent_history_start_ordinal": int(start)}:
            return ordinal >= start
        case {"payload": {"recipient": recipient}}, {"agent_path": own}:
            return bool(recipient == own)
    return False


def _inherited(header: Row, source: LogFile) -> list[Row]:
    """A fork does not copy its history. It names the log that holds it, and the row at which it left."""
    inherited, seen = list[Row](), set[Path]()
    while base := header.row("history_base"):
        path, end = _log_of(base.text("thread_id"), source), base.get("end_ordinal_exclusive")
        try:
            rows = sound_lines(read_text(path), path, Remarks()) if path and path not in seen else []
        except InvalidInput:
            rows = []
        if not (path and rows and isinstance(end, int)):
            source.remarks.add(Remark.MISSING_HISTORY, f"the log of {base.text('thread_id')}")
            break
        seen.add(path)
        inherited[:0] = [row for row in rows if isinstance(row.get("ordinal"), int) and row["ordinal"] < end]
        header = _header(rows)
    return inherited


def _log_of(thread: str, source: LogFile) -> Path | None:
    """Beside this log, or under another day if the folders are Codex's own: year, month and day."""
    if str(source.path) == STANDARD_INPUT or not _THREAD_ID.fullmatch(thread):
        return None
    day, name = Path(source.path).resolve().parent, f"rollout-*[-_]{thread}.jsonl*"
    found = sorted(day.glob(name))
    if not found and all(part.isdigit() for part in day.parts[-3:]):
        found = sorted(day.parents[2].glob(f"[0-9]*/[0-9]*/[0-9]*/{name}"))
    return next((path for path in found if path.is_file()), None)


def _entry(logged: Row, stamp: Stamp = NO_STAMP) -> LoggedMessage:
    item = Row({key: value for key, value in logged.items() if key not in _UNSENT_KEYS})
    if isinstance(output := item.get("output"), dict):  # one block, or in early versions a text with a flag
        item["output"] = output.get("content", [output])
    kind, call_id = item.text("type"), item.text("call_id") or item.text("id")
    if kind in _RESULT_TYPES.values():
        return LoggedMessage(item, stamp, answers=call_id)
    is_clients = kind == "agent_message" or (kind.endswith("_output") and item.get("execution") != "server")
    is_reply = item.get("role", "assistant") == "assistant" and not is_clients
    return LoggedMessage(item, stamp, [call_id] if kind in _RESULT_TYPES else [], is_fragment=is_reply)


def _agent_message(letter: Row) -> Row:
    """A task or a report from another agent, as the item that newer versions log in its place."""
    names = {key: letter.text(key) for key in ("author", "recipient")}
    block = {"type": "input_text", "text": letter.text("content")}
    if encrypted := letter.text("encrypted_content"):
        block = {"type": "encrypted_content", "encrypted_content": encrypted}
    return Row(type="agent_message", **names, content=[block])


def _aborted(call: Row, call_id: str) -> Block:
    return {"type": _RESULT_TYPES[call["type"]], "call_id": call_id, "output": ABORTED}


def _is_context(item: Row) -> bool:
    role, texts = item.get("role"), (block.text("text") for block in item.rows("content"))
    return role == "developer" or (role == "user" and any(map(_CONTEXT.match, texts)))


def _starts_turn(item: Row) -> bool:
    return item.get("type") == "agent_message" or (item.get("role") == "user" and not _is_context(item))


def _tool(logged: Row) -> Block:
    """A tool that the host application gave Codex. Its own tools are not logged."""
    named = {"name": logged.text("name"), "description": logged.text("description")}
    if "tools" in logged:
        return {"type": "namespace", **named, "tools": _tools(logged.listed("tools"))}
    deferred = {"defer_loading": True} if logged.get("deferLoading") else {}
    return {"type": "function", **named, "parameters": logged.get("inputSchema"), **deferred}


def _tools(logged: list[object]) -> list[Block]:
    return [_tool(tool) for tool in Row.each_in(logged)]

"""Claude Code's session logs, read as the Anthropic messages that they hold.

The rows form a tree by `parentUuid`, and the conversation is the path to the newest one. A reply takes a row
for each of its blocks, and parallel calls fork the tree without being a branch of the conversation.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from turnbudget.harness.files.log_rows import History, LogFile, Row, TreeLink, as_blocks, ids_in, path_to
from turnbudget.harness.files.runs import Recording, Remark, Remarks, Stamp
from turnbudget.harness.formats.replies import reported_usage

_SPEAKERS = ("user", "assistant")


def claims(row: Row) -> bool:
    is_row = "type" in row and "role" not in row
    return is_row and not row.keys().isdisjoint(("parentUuid", "sessionId", "leafUuid", "isSnapshotUpdate"))


def runs_in(source: LogFile) -> Iterator[Recording]:
    threads = _threads(source.rows, source.remarks)
    if not threads:
        source.remarks.add(Remark.SHORT_RUN)
    for rows in threads:
        history = _history(_conversation(rows, source.remarks), source.remarks)
        name, is_subagent = rows[-1].text("sessionId") or "1", bool(rows[0].get("isSidechain"))
        if is_subagent:
            name += f"/agent-{rows[0].text('agentId') or rows[0].text('uuid')[:8]}"
        yield history.run(name, *_tools_and_system(rows), is_subagent)


def _threads(rows: Sequence[Row], remarks: Remarks) -> list[list[Row]]:
    """The rows of each session and of each subagent. Older versions mix these in one file."""
    threads: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    thread_of: dict[str, tuple[str, str]] = {}
    last_subagent = ""
    for row in rows:
        uuid = row.text("uuid")
        if uuid in thread_of:
            remarks.add(Remark.OTHER_ROW, "repeated row")
            continue
        if not (uuid or _content(row) or _snapshot(row)):
            remarks.add(Remark.OTHER_ROW, _kind(row))
            continue
        parent = thread_of.get(_parent(row))
        agent = ""
        if row.get("isSidechain"):
            inherited = parent[1] if parent else last_subagent if _parent(row) else ""
            agent = last_subagent = row.text("agentId") or inherited or uuid
        # A resumed session goes on under a new id.
        thread = parent if parent and parent[1] == agent else (row.text("sessionId"), agent)
        threads[thread].append(row)
        if uuid:
            thread_of[uuid] = thread
    return list(threads.values())


def _conversation(rows: Sequence[Row], remarks: Remarks) -> Iterator[tuple[Row, Stamp]]:
    """The rows that the model would have been sent last, had nothing been compacted."""
    # A result is no end to start from, since it may be written long after its call.
    ends = (place for place, row in enumerate(rows) if row.get("type") in _SPEAKERS and not _answered(row))
    live = _with_offshoots(rows, path_to(max(ends, default=-1), list(map(_link, rows)), remarks))
    sent: list[str | list[Any]] = []
    follows_live_row = just_compacted = False
    summary = None  # that the next row which is kept came after
    for place, row in enumerate(rows):
        just_compacted = just_compacted and row.get("type") != "assistant"
        if not (content := _content(row)):
            if not _snapshot(row):
                remarks.add(Remark.OTHER_ROW, _kind(row))
        elif row.get("isCompactSummary"):
            is_needed = place in live and not follows_live_row
            remarks.add(Remark.KEPT_COMPACTION if is_needed else Remark.UNDONE_COMPACTION)
            if is_needed:
                sent.append(content)
                yield row, _stamp(row, None)
            elif place in live:
                summary = row.words("message", "content")
            just_compacted = True
        elif just_compacted and row.get("rendered") and content in sent:
            remarks.add(Remark.OTHER_ROW, "instructions repeated after a compaction")
        elif follows_live_row := place in live:
            sent.append(content)
            yield row, _stamp(row, summary)
            summary = None
        else:
            remarks.add(Remark.ABANDONED)


def _link(row: Row) -> TreeLink:
    is_compaction = bool(row.get("isCompactSummary")) or _kind(row) == "compact_boundary"
    return TreeLink(row.text("uuid"), _parent(row), is_compaction or "parentUuid" not in row)


def _with_offshoots(rows: Sequence[Row], path: set[int]) -> set[int]:
    """Adds the other blocks of the path's replies, their results, and what the harness attached to them."""
    replies = {_reply_id(rows[place]) for place in path} - {None}
    answered = {call_id for place in path for call_id in _answered(rows[place])}
    live, uuids, awaited = set[int](), set[str](), set[str]()
    for place, row in enumerate(rows):
        is_attached = row.get("type") not in _SPEAKERS or row.get("sourceToolUseID")
        hangs_on = _parent(row) in uuids or not row.get("uuid")
        belongs = _reply_id(row) in replies or not awaited.isdisjoint(_answered(row))
        if place in path or belongs or (is_attached and hangs_on):
            live.add(place)
            uuids.add(row.text("uuid"))
            awaited.update(set(ids_in(_content(row), "tool_use", "id")) - answered)
    return live


def _history(rows: Iterable[tuple[Row, Stamp]], remarks: Remarks) -> History:
    """Each reply whole, although results may lie between its rows. Claude Code joins neighbouring replies."""
    history, reply_id, reply = History(remarks), None, None
    for row, stamp in rows:
        if row.get("type") != "assistant":
            history.add("user", _content(row), stamp)
            continue
        is_same = reply_id is not None and _reply_id(row) == reply_id
        reply_id, added = _reply_id(row), as_blocks(_content(row))
        if reply and (is_same or (reply is history.entries[-1] and not reply.calls)):
            blocks = reply.native["content"]
            blocks += [block for block in added if not (is_same and block in blocks)]
            reply.stamp, reply.calls = reply.stamp.with_later(stamp), ids_in(blocks, "tool_use", "id")
        else:
            history.add("assistant", added, stamp)
            reply = history.entries[-1]
    return history


def _stamp(row: Row, summary: str | None) -> Stamp:
    message = row.row("message")
    usage = reported_usage(message) if "usage" in message else None
    return Stamp(row.timestamp(), message.text("model") or None, usage, summary)


def _content(row: Row) -> str | list[Any]:
    """What the model was sent of a row, which is nothing for most kinds."""
    match row:
        case {"isApiErrorMessage": True} | {"message": {"model": "<synthetic>"}}:
            return ""
        case {"type": "user" | "assistant", "message": {"content": str() | list() as content}}:
            return content
        case {"type": "system", "subtype": "local_command", "content": str(content)}:
            return content
        case {"type": "attachment", "rendered": [_, *_]} if not _snapshot(row):
            return [block for each in row.rows("rendered") for block in each.blocks("content")]
        case {"attachment": {"type": "queued_command", "prompt": str() | list() as content}}:
            return content  # what the user typed while the agent worked
    return ""


def _tools_and_system(rows: Sequence[Row]) -> tuple[Any, Any]:
    """The latest ones. Only newer versions log them."""
    system, tools = None, None
    for snapshot in map(_snapshot, rows):
        texts = [text for text in snapshot.listed("systemPrompt") if text and isinstance(text, str)]
        schemas = [tool.row("schema") for tool in snapshot.rows("tools")]
        system = as_blocks(texts) or system
        tools = [schema for schema in schemas if schema.text("name")] or tools
    return tools, system


def _snapshot(row: Row) -> Row:
    return row.row("attachment") if row.at("attachment", "type") == "prompt_snapshot" else Row()


def _kind(row: Row) -> str:
    if row.at("message", "model") == "<synthetic>":
        return "error or filler in place of a reply"
    return "compact_boundary" if row.get("subtype") == "compact_boundary" else row.text("type")


def _parent(row: Row) -> str:
    """A compaction starts a new tree, and names the end of the old one."""
    return row.text("parentUuid") or row.text("logicalParentUuid")


def _reply_id(row: Row) -> tuple[str, str] | None:
    own = row.text("message", "id")
    return (own, row.text("requestId")) if own and row.get("type") == "assistant" else None


def _answered(row: Row) -> list[str]:
    return ids_in(_content(row), "tool_result", "tool_use_id")

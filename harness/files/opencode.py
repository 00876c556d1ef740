"""opencode's sessions, from `opencode export` or from its database. A call and its result are one part."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.log_rows import History, LogFile, Row, base64_block
from turnbudget.harness.files.runs import Recording, Remark, Stamp
from turnbudget.harness.formats.base import Block
from turnbudget.harness.ledger.entry import Usage

_COUNTS = ("input", "read", "write", "output")
_SIGNATURES = (["anthropic", "signature"], ["openai", "reasoningEncryptedContent"])
_READ_AS_TEXT = ("text/plain", "application/x-directory")  # what such a file holds is in a text part too


def claims(rows: Sequence[Row]) -> bool:
    return any({"info", "parts"} <= each.keys() for row in rows for each in row.rows("messages"))


def is_database(path: Path) -> bool:
    return path.match("opencode*.db")


def exports_in(database: Path, since: float) -> Iterator[str]:
    """What `opencode export` would write of each session that has changed since then."""
    target = database.resolve()
    # Unless opencode has it open, even a reader would leave new journal files beside it.
    mode = "mode=ro" if Path(f"{target}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{target.as_uri()}?{mode}", uri=True)) as tables:
            query = "SELECT id, parent_id, revert FROM session WHERE time_updated >= ? ORDER BY time_created"
            for session, parent, revert in tables.execute(query, [1000 * since]):
                if messages := list(_stored_messages(tables, session)):
                    info = {"id": session, "parentID": parent, "revert": json.loads(revert or "null")}
                    yield json.dumps({"info": info, "messages": messages})
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise InvalidInput(f"{database}: it cannot be read as opencode's database: {error}") from None


def _stored_messages(tables: sqlite3.Connection, session: str) -> Iterator[dict[str, Any]]:
    query = "SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id"
    for name, info in tables.execute(query, [session]):
        parts = tables.execute("SELECT data FROM part WHERE message_id = ? ORDER BY id", [name])
        yield {"info": {**json.loads(info), "id": name}, "parts": [json.loads(part) for (part,) in parts]}


def runs_in(source: LogFile) -> Iterator[Recording]:
    for export in source.rows:
        session, logged = export.row("info"), export.rows("messages")
        messages, history = _before_revert(logged, session), History(source.remarks)
        source.remarks.add(Remark.ABANDONED, count=len(logged) - len(messages))
        times = {message.text("info", "id"): _time(message) for message in messages}
        kept_since = None
        for message in messages:
            info, parts = message.row("info"), message.rows("parts")
            first, follows_result = next(iter(parts), Row()), history.entries and history.entries[-1].answers
            if follows_result and first.at("metadata", "compaction_continue"):
                source.remarks.add(Remark.OTHER_ROW, "prompt to go on after a compaction")
            elif info.get("role") == "user":
                kept_since = times.get(first.text("tail_start_id"))
                history.add("user", _blocks(parts), Stamp(_time(message)))
            elif info.get("error") and (info.get("summary") or not _was_interrupted(info, parts)):
                source.remarks.add(Remark.OTHER_ROW, "unfinished reply")
            elif info.get("summary"):
                summary = "".join(block.get("text", "") for block in _blocks(parts))
                history.compact(summary, kept_since, _usage(info))
            else:
                _add_steps(message, parts, history)
        yield history.run(session.text("id"), is_subagent=bool(session.get("parentID")))


def _before_revert(messages: Sequence[Row], session: Row) -> list[Row]:
    """After an undo, the messages stay in the session until the next prompt."""
    undone = session.at("revert", "messageID")
    return list(takewhile(lambda message: not undone or message.at("info", "id") != undone, messages))


def _was_interrupted(info: Row, parts: Sequence[Row]) -> bool:
    """Of the replies that failed, opencode sends only those that the user stopped after they had begun."""
    has_begun = any(part.get("type") in ("text", "tool") for part in parts)
    return has_begun and info.at("error", "name") == "MessageAbortedError"


def _add_steps(message: Row, parts: Sequence[Row], history: History) -> None:
    """Each step was a model call. Older versions have several in one message."""
    model, start = message.text("info", "modelID") or None, 0
    for end, last in enumerate(parts, 1):
        if last.get("type") != "step-finish" and end < len(parts):
            continue
        step, start = parts[start:end], end
        history.add("assistant", _blocks(step), Stamp(_time(message), model, _usage(last)))
        for part in step:
            state = part.row("state")
            if state.get("status") in ("completed", "error"):
                said = state.get("output") or state.at("metadata", "output") or state.get("error")
                content = _blocks([Row(type="text", text=said), *state.rows("attachments")])
                stamp = Stamp(state.seconds("time", "end"))
                history.add_result(part.get("callID"), content, state["status"] == "error", stamp)


def _blocks(parts: Sequence[Row]) -> list[Block]:
    blocks: list[Block] = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)} if text and not part.get("ignored"):
                blocks.append({"type": "text", "text": text})
            case {"type": "reasoning", "text": str(text)}:
                signature = "".join(part.text("metadata", *path) for path in _SIGNATURES)
                blocks.append({"type": "thinking", "thinking": text, "signature": signature})
            case {"type": "tool", "callID": call_id, "tool": name, "state": dict(state)}:
                blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": state.get("input")})
            case {"type": "file", "mime": str(mime), "url": str(url)} if mime not in _READ_AS_TEXT:
                blocks.append(base64_block(mime, url.partition(",")[2]))
    return blocks


def _time(message: Row) -> float | None:
    return message.seconds("info", "time", "created")


def _usage(holder: Row) -> Usage | None:
    return Row(holder.row("tokens") | holder.row("tokens", "cache")).usage(_COUNTS, excludes_cache=True)

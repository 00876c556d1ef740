"""pi's session logs. Their rows form a tree by `parentId`, and the conversation is the path to the last."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from turnbudget.harness.files.log_rows import History, LogFile, Row, TreeLink, base64_block, path_to
from turnbudget.harness.files.runs import Recording, Remark, Remarks, Stamp
from turnbudget.harness.formats.base import Block
from turnbudget.harness.ledger.entry import Usage

_COUNTS = ("input", "cacheRead", "cacheWrite", "output", "cacheWrite1h")


def claims(row: Row) -> bool:
    return (row.get("type") == "session" and "cwd" in row) or {"type", "parentId", "message"} <= row.keys()


def runs_in(source: LogFile) -> Iterator[Recording]:
    headers = [place for place, row in enumerate(source.rows) if place and row.get("type") == "session"]
    for start, end in pairwise([0, *headers, None]):  # logs may have been joined into one file
        rows, history = source.rows[start:end], History(source.remarks)
        branch = _last_branch(rows, source.remarks)
        for row in branch:
            _add(row, rows, history)
        name = rows[0].text("id") if rows[0].get("type") == "session" else ""
        yield history.run(name, *_tools_and_system(branch))


def _last_branch(rows: Sequence[Row], remarks: Remarks) -> list[Row]:
    path = path_to(len(rows) - 1, list(map(_link, rows)), remarks)
    remarks.add(
        Remark.ABANDONED, count=sum("message" in row for at, row in enumerate(rows) if at not in path)
    )
    return [rows[place] for place in sorted(path)]


def _link(row: Row) -> TreeLink:
    """Version 1 has no links."""
    return TreeLink(row.text("id"), row.text("parentId"), "parentId" not in row)


def _add(row: Row, rows: Sequence[Row], history: History) -> None:
    message, stamp = row.row("message") or row, Stamp(row.timestamp())
    content = [_block(block) for block in message.blocks("content")]
    match message:
        case {"stopReason": "error" | "aborted"}:
            history.remarks.add(Remark.OTHER_ROW, "unfinished reply")
        case {"role": "assistant"}:
            stamp = Stamp(stamp.time, message.text("model") or None, _usage(message))
            history.add("assistant", content, stamp)
        case {"role": "toolResult"}:
            history.add_result(message.get("toolCallId"), content, bool(message.get("isError")), stamp)
        case {"role": "user" | "custom" | "hookMessage"} | {"type": "custom_message"}:
            history.add("user", content, stamp)
        case {"role": "bashExecution"} if not message.get("excludeFromContext"):
            ran = f"Ran `{message.get('command')}` (exit code {message.get('exitCode')})"
            history.add("user", f"{ran}\n{message.text('output')}", stamp)
        case {"type": "branch_summary", "summary": str(summary)}:
            history.add("user", summary, stamp)
        case {"type": "compaction", "summary": str(summary)}:
            first_kept = row.get("firstKeptEntryId", row.get("firstKeptEntryIndex"))
            times = (each.timestamp() for at, each in enumerate(rows) if each.get("id", at) == first_kept)
            history.compact(summary, next(times, None), _usage(row))
        case {"role": "system"} | {"type": "session"}:
            pass
        case _:
            history.remarks.add(Remark.OTHER_ROW, message.text("role") or row.text("type"))


def _block(block: Row) -> Block:
    match block.get("type"):
        case "text":
            return {"type": "text", "text": block.get("text")}
        case "thinking":
            signature = block.text("thinkingSignature")
            return {"type": "thinking", "thinking": block.get("thinking"), "signature": signature}
        case "toolCall":
            named = {"id": block.get("id"), "name": block.get("name")}
            return {"type": "tool_use", **named, "input": block.get("arguments")}
        case "image":
            return base64_block(block.text("mimeType"), block.text("data"))
    return block


def _usage(holder: Row) -> Usage | None:
    return holder.row("usage").usage(_COUNTS, excludes_cache=True)


def _tools_and_system(rows: Sequence[Row]) -> tuple[list[Block], str]:
    """The latest ones. Newer versions log them in system messages, of which each amends the last."""
    texts, sections, tools = list[str](), Row(), dict[str, Block]()
    for message in (row.row("message") for row in rows):
        if message.get("role") != "system":
            continue
        texts.append(message.words("content"))
        sections |= message.row("sections")
        for tool in message.rows("toolsRemoved"):
            tools.pop(tool.text("name"), None)
        for tool in message.rows("toolsAdded"):
            named = {key: tool.text(key) for key in ("name", "description")}
            tools[named["name"]] = {**named, "input_schema": tool.get("parameters")}
    return list(tools.values()), "\n\n".join(filter(None, [*texts, *map(sections.text, sections)]))

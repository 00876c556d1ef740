"""Cline's histories, which are Anthropic messages with keys of its own.

A task's folder has the messages in `api_conversation_history.json`, and their usage and cuts in
`ui_messages.json`. Newer versions keep a session as one object, with the usage on each reply.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.files.log_rows import History, LogFile, Row, base64_block
from turnbudget.harness.files.runs import SHRUNK, Recording, Remark, Stamp
from turnbudget.harness.formats.native import json_object, to_json
from turnbudget.harness.textfile import read_text

_UNSENT_KEYS = ("call_id", "reasoning_details", "summary")
_TASK_COUNTS = ("tokensIn", "cacheReads", "cacheWrites", "tokensOut")
_SESSION_COUNTS = ("inputTokens", "cacheReadTokens", "cacheWriteTokens", "outputTokens")
_RESULT = re.compile(r"\[(\w+)\b.*\] Result:")
_ASKS_FOR_SUMMARY, _SUMMARY = '<explicit_instructions type="summarize_task">', "[summarize_task] Result:"


def claims(rows: Sequence[Row]) -> bool:
    """Cline's words in another format, as a gateway may have recorded them, are not its history."""
    if not all(row.get("role") in ("user", "assistant") and "tool_calls" not in row for row in rows):
        is_stored = {"updated_at", "messages"} <= rows[0].keys()
        return is_stored and not rows[0].keys().isdisjoint(("sessionId", "source_message_count"))
    opening = rows[0].words("content")
    is_task = opening.startswith("<task>") and "<environment_details>" in opening
    return is_task or any("modelInfo" in row for row in rows)


def runs_in(source: LogFile) -> Iterator[Recording]:
    if "role" in source.rows[0]:
        yield _history(source.rows, _requests(source), _TASK_COUNTS, source).run("")
        return
    for session in source.rows:
        if "source_message_count" in session:  # what its last compaction left of the session beside it
            source.remarks.add(Remark.REPEATED_RUN, Path(source.path).name)
            continue
        messages = session.rows("messages")
        requests = [message.row("metrics") for message in messages]
        name, system = session.text("sessionId"), session.text("system_prompt")
        yield _history(messages, requests, _SESSION_COUNTS, source).run(name, system=system)


def _requests(source: LogFile) -> list[Row]:
    """By the place of its reply, the usage and time of each request, and the messages that it left out."""
    shown, beside = list[Row](), Path(source.path).parent / "ui_messages.json"
    try:
        if Path(source.path).stem.startswith("api_conversation_history") and beside.is_file():
            shown = Row.each_in(JsonFile(read_text(beside), str(beside)).only())
    except InvalidInput as error:
        source.remarks.add(Remark.UNREADABLE_FILE, str(error))
    requests, request = defaultdict[int, Row](Row), Row()
    for row in shown:
        match row:
            case {"say": "api_req_started", "conversationHistoryIndex": int(last)}:
                # The user's message and the reply were both still to be stored.
                request = requests[last + 2] = Row(json_object(row.get("text")), ts=row.get("ts"))
        request["deleted"] = row.get("conversationHistoryDeletedRange")
    return [requests[place] for place in range(len(source.rows) + 1)]


def _history(messages: Sequence[Row], requests: list[Row], counts: Sequence[str], source: LogFile) -> History:
    """`counts` are the keys of a request's usage."""
    history, stamps = History(source.remarks), list(_stamps(messages, requests, counts))
    deleted = last_size = 0
    contents = [_as_sent(message.blocks("content")) for message in messages]
    firsts = (blocks[0].words("content") or blocks[0].text("text") if blocks else "" for blocks in contents)
    summaries = {place: text for place, text in enumerate(firsts) if place and text.startswith(_SUMMARY)}
    for place, (message, blocks) in enumerate(zip(messages, contents, strict=True)):
        if place in summaries:
            history.compact(summaries[place], None, stamps[place - 1].usage)
            blocks, deleted = blocks[1:], place
        if place + 1 in summaries:  # the reply that wrote it
            continue
        match requests[place].get("deleted"):
            case [_, int(last)] if deleted < last < place:
                history.compact(None, stamps[last + 1].time)
                deleted = last
        if counts is _SESSION_COUNTS and (usage := stamps[place].usage):
            if usage.input_tokens < SHRUNK * last_size:  # a session has no other trace of a compaction
                history.compact("", None)
            last_size = usage.input_tokens
        if message.at("metadata", "displayOnly"):
            source.remarks.add(Remark.OTHER_ROW, "error or filler in place of a reply")
        elif message.get("role") == "assistant":
            history.add("assistant", blocks, stamps[place])
        else:
            history.add("user", _with_results(blocks, contents[place - 1] if place else []), stamps[place])
    return history


def _stamps(messages: Sequence[Row], requests: list[Row], counts: Sequence[str]) -> Iterator[Stamp]:
    # It depends on the provider whether the count of input includes those of the cache.
    inputs = (map(request.count, counts[:3]) for request in requests)
    excludes_cache = any(given < read + written for given, read, written in inputs)
    for message, request, following in zip(messages, requests, [*requests[1:], Row()], strict=False):
        time = message.seconds("ts") or following.seconds("ts")
        model = message.text("modelInfo", "modelId") or message.text("modelInfo", "id")
        yield Stamp(time, model or None, request.usage(counts, excludes_cache))


def _as_sent(logged: Sequence[Row]) -> list[Row]:
    blocks: list[Row] = []
    for block in logged:
        match block:
            case {"type": "image", "mediaType": str(mime), "data": str(data)}:
                blocks.append(Row(base64_block(mime, data)))
            case {"type": "file", "path": str(path), "content": str(text)}:
                blocks.append(Row(type="text", text=f"{path}\n{text}"))
            case {"type": "tool_result", "content": list()}:
                blocks.append(Row(block, content=_as_sent(block.blocks("content"))))
            case {"type": _}:
                blocks.append(Row({key: value for key, value in block.items() if key not in _UNSENT_KEYS}))
            case {"result": [{"type": "text"}, {"type": "image"}]}:
                blocks += _as_sent(block.rows("result"))
            case _:  # a tool's own object
                blocks.append(Row(type="text", text=to_json(block)))
    return blocks


def _with_results(blocks: Sequence[Row], reply: Sequence[Row]) -> list[Row]:
    """Some versions store the result of a call as a text, under the tool's name or one like it."""
    answered, read = [block.get("tool_use_id") for block in blocks], []
    calls = [block for block in reply if block.get("type") == "tool_use" and block.get("id") not in answered]
    for block in blocks:
        text = block.text("text")
        if calls and (named := _RESULT.match(text)):
            call = next((call for call in calls if call.get("name") == named[1]), calls[0])
            calls.remove(call)
            read.append(Row(type="tool_result", tool_use_id=call.get("id"), content=text))
        elif not text.startswith(_ASKS_FOR_SUMMARY):
            read.append(block)
    return read

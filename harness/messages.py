"""Reads one message of any format into its parts, and writes edits back in that format."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnbudget.harness.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.media import UNKNOWN_SIZE, is_media, media_tokens
from turnbudget.harness.native import PINNED, fields, plain, with_content

ROLES = {
    **dict.fromkeys(("system", "developer", "systemmessagechunk"), "system"),
    **dict.fromkeys(("user", "human", "humanmessagechunk"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("tool", "function", "toolmessagechunk"), "tool"),
}
TEXT_BLOCKS = ("text", "input_text", "output_text")
CALL_BLOCKS = ("tool_use", "tool_call", "invalid_tool_call", "function_call")
SEALED_CHARS_PER_TOKEN = 4  # encrypted reasoning is billed as the text that it hides
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Part:
    """A stretch of text that a policy may rewrite: a message's own words, a result or a record."""

    role: str  # system, user, assistant, tool, record or note
    text: str
    tokens: int  # what a rewrite replaces: the text, and for a result its media too
    source: str  # the id of the message or record that holds it
    call: Call | None = None  # for a result, the call that it answers
    failed: bool = False
    media: int = 0  # the share of `tokens` that is media
    block: int | None = None  # its place in the content, when it is a result block


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    calls: tuple[Call, ...]
    tokens: int
    media: int  # the share of `tokens` that is media
    overhead: int  # the share that is format overhead
    hidden: int  # the share that is in blocks other than text, calls and results
    thinking: bool  # holds reasoning that is signed against everything before it
    digest: str
    fields: dict[str, Any]  # a snapshot, to notice a later change in place


def digest_of(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=10).hexdigest()


def to_json(value: Any) -> str:
    return _ENCODER.encode(value)


def read_message(native: Any, source: str, counter: Counter) -> Message:
    try:
        return _read(plain(fields(native)), source, counter)
    except InvalidInput as error:
        raise InvalidInput(f"message {source}: {error}") from None
    except RecursionError:
        raise InvalidInput(f"message {source}: it is nested too deeply, or contains itself") from None


def read_system(system: Any, counter: Counter) -> Message:
    """System text that is given beside the messages: a string, its blocks, or a message."""
    native = {"role": "system", "content": system} if isinstance(system, str | list) else system
    return read_message(native, "system", counter)


def _read(found: dict[str, Any], source: str, counter: Counter) -> Message:
    role = ROLES.get(str(found.get("role")).lower())
    if role is None:
        problem = f"its role {found['role']!r} is unknown" if "role" in found else "it has no role"
        raise InvalidInput(f"{problem}; expected system, developer, user, assistant or tool")
    blocks = _blocks(found.get("content"))
    calls = _calls(found, blocks)
    if calls and role != "assistant":
        raise InvalidInput(f"only an assistant message can call tools, not a {role} message")

    parts: list[Part] = []
    if role == "tool":
        call_id = found.get("tool_call_id" if "tool_call_id" in found else "name")
        parts.append(_result(blocks, call_id, found.get("status") == "error", None, source, counter))
        blocks = []
    for index, block in enumerate(blocks):
        if block.get("type") == "tool_result":
            inner, failed = _blocks(block.get("content")), bool(block.get("is_error"))
            parts.append(_result(inner, block.get("tool_use_id"), failed, index, source, counter))
    results = len(parts)
    text, media, hidden = _weigh(
        [b for b in blocks if b.get("type") not in ("tool_result", *CALL_BLOCKS)], counter
    )
    if text or not (parts or calls):
        parts.append(Part(role, text, counter.text(text), source))
    hidden += sum(counter.text(str(found[key])) for key in ("refusal", "reasoning_content") if found.get(key))
    if found.get("audio"):
        media += UNKNOWN_SIZE * counter.framing.media

    framing = counter.framing
    overhead = framing.message * max(1, results) + framing.call * len(calls)
    if found.get("name") and framing.name:
        overhead += framing.name + counter.text(str(found["name"]))
    written = sum(counter.text(call.name) + counter.text(call.arguments) for call in calls)
    return Message(
        role="tool" if results else role,
        parts=tuple(parts),
        calls=calls,
        tokens=sum(part.tokens for part in parts) + written + media + hidden + overhead,
        media=media + sum(part.media for part in parts),
        overhead=overhead,
        hidden=hidden,
        thinking=any(map(_is_signed_thinking, blocks)),
        digest=_digest(found),
        fields=found,
    )


def _blocks(content: Any) -> list[dict[str, Any]]:
    if content is None:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, str | dict) for block in content):
        raise InvalidInput("its content must be a string or a list of blocks")
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    for block in blocks:
        if not isinstance(block.get("type", ""), str):
            raise InvalidInput("a block's type must be a string")
        if block.get("type") in TEXT_BLOCKS and not isinstance(block.get("text"), str):
            raise InvalidInput("a text block needs a string under 'text'")
    return blocks


def _calls(found: Mapping[str, Any], blocks: list[dict[str, Any]]) -> tuple[Call, ...]:
    listed = found.get("tool_calls") or ([found["function_call"]] if found.get("function_call") else [])
    if not isinstance(listed, list):
        raise InvalidInput("tool_calls must be a list")
    calls = [_call(entry) for entry in listed]
    known = {call.id for call in calls}  # LangChain repeats the calls among the blocks
    inline = [_call(block) for block in blocks if block.get("type") in CALL_BLOCKS]
    return (*calls, *(call for call in inline if call.id not in known))


def _call(entry: Any) -> Call:
    body = (entry.get("function") or entry.get("custom") or entry) if isinstance(entry, dict) else None
    if not isinstance(body, dict):
        raise InvalidInput("a tool call must be a dict with an id, a name and arguments")
    name = str(body.get("name") or "")
    given: Any = next((body[key] for key in ("arguments", "args", "input") if key in body), {})
    call_id = entry.get("call_id") or entry.get("id") or name  # the legacy function_call has no id
    return Call(str(call_id), name, given if isinstance(given, str) else to_json(given))


def _result(
    blocks: list[dict[str, Any]], call_id: Any, failed: bool, index: int | None, source: str, counter: Counter
) -> Part:
    if call_id is None:
        raise InvalidInput("a tool result needs the id of its call")
    text, media, hidden = _weigh(blocks, counter)
    call = Call(str(call_id), "", "")  # completed when the step is paired
    return Part("tool", text, counter.text(text) + media + hidden, source, call, failed, media, index)


def _weigh(blocks: list[dict[str, Any]], counter: Counter) -> tuple[str, int, int]:
    """The blocks' text, the price of their media, and the size of whatever else they hold."""
    texts, media, hidden = [], 0, 0

    def outline(node: Any) -> Any:
        nonlocal media, hidden
        if isinstance(node, list):
            return [outline(child) for child in node]
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("type"), str) and is_media(node):
            media += media_tokens(node) * counter.framing.media
            return None
        sealed = "data" if node.get("type") == "redacted_thinking" else "encrypted_content"
        hidden += len(str(node.get(sealed) or "")) * counter.framing.media // SEALED_CHARS_PER_TOKEN
        return {key: outline(child) for key, child in node.items() if key not in (sealed, "signature")}

    for block in blocks:
        if block.get("type") in TEXT_BLOCKS:
            texts.append(block["text"])
        elif (rest := outline(block)) is not None:
            hidden += counter.text(to_json(rest))
    return "\n".join(texts), media, hidden


def _digest(found: dict[str, Any]) -> str:
    """Cache markers move every turn and say nothing, so they do not make a message different."""
    blocks = [{k: v for k, v in b.items() if k != "cache_control"} for b in _blocks(found.get("content"))]
    return digest_of(repr({**found, "content": blocks}))


def _is_signed_thinking(block: Mapping[str, Any]) -> bool:
    inner = block.get("value") if block.get("type") == "non_standard" else block
    if not isinstance(inner, Mapping):
        return False
    if inner.get("type") == "reasoning":  # LangChain's standard block keeps the signature aside
        return "signature" in (inner.get("extras") or ())
    return inner.get("type") in ("thinking", "redacted_thinking")


def is_pinned(message: Message) -> bool:
    return bool(message.fields.get(PINNED))


def with_texts(native: Any, changes: Sequence[tuple[Part, str]]) -> Any:
    """A copy of the message with new text for some of its parts."""
    content = fields(native).get("content")
    for part, text in changes:  # results come first, so their places are still right
        if part.block is not None:
            content = list(content or ())
            content[part.block] = {**plain(content[part.block]), "content": text}
        elif part.role == "tool" or not isinstance(content, list | tuple):
            content = text
        else:
            content = _with_own_text(content, text)
    return with_content(native, content)


def _with_own_text(content: Sequence[Any], text: str) -> list[Any]:
    blocks = _blocks(plain(content))
    places = [index for index, block in enumerate(blocks) if block.get("type") in TEXT_BLOCKS]
    if not places:
        return [*content, {"type": "text", "text": text}]
    merged = {"type": blocks[places[0]]["type"], "text": text}
    return [merged if i == places[0] else block for i, block in enumerate(content) if i not in places[1:]]


def without_thinking(native: Any, filler: str) -> Any:
    found = fields(native)
    blocks = _blocks(plain(found["content"]))
    rest = [
        own for own, block in zip(found["content"], blocks, strict=True) if not _is_signed_thinking(block)
    ]
    return with_content(native, rest or ("" if found.get("tool_calls") else filler))

"""Reads a message of any format into its parts and counts it, and reads a request's list of tools."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from turnbudget.harness.conversation.items import PINNED, Call, Message, Part, ReplyLink, fingerprint_of
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.counting.media import Media, media_tokens
from turnbudget.harness.errors import InvalidInput, naming
from turnbudget.harness.formats.adapters import FORMATS, open_message
from turnbudget.harness.formats.adapters.anthropic import MARKER_KEY
from turnbudget.harness.formats.base import (
    Block,
    DeclaredTool,
    Format,
    Opaque,
    Outline,
    Piece,
    Result,
    StaysOpen,
    Text,
    media_block,
)
from turnbudget.harness.formats.native import Fields, check_json_depth, field, plain, to_json

# Encrypted reasoning is billed as the text that it hides, and base64 takes four characters for three bytes.
# So these err high for any text with more than 3 and 2.25 bytes to a token. A signature gets the dearer rate,
# because the providers that sign their thinking have shorter tokens.
ENCRYPTED_CHARS_PER_TOKEN = 4
SIGNATURE_CHARS_PER_TOKEN = 3
_MEDIA_TYPES = {name: kind for each in FORMATS for name, kind in each.media_types.items()}
_SORTED_JSON = json.JSONEncoder(sort_keys=True, default=repr)


def read_message(native: Any, source: str, counter: Counter) -> Message:
    """Raises `InvalidInput`, naming `source`, if no format claims the message or it is malformed."""
    with naming(f"message {source}"):
        return _read(*open_message(native), source, counter)


def read_system(system: Any, counter: Counter) -> Message:
    """System text that is given beside the messages: a string, its blocks, or a message of any role."""
    with naming("message system"):
        owner, fields = open_message(as_system_message(system))
        return _read(owner, {**fields, "role": "system"}, "system", counter)


def as_system_message(system: Any) -> Any:
    return {"role": "system", "content": system} if isinstance(system, str | list | None) else system


def read_block(block: Block, own: Format) -> tuple[Format, Sequence[Piece]]:
    """The format that knows a block of a message in the format `own`, and what the block holds."""
    if (pieces := own.read_block(block)) is not None:
        return own, pieces
    for other in FORMATS:
        if (pieces := other.read_block(block)) is not None:
            return other, pieces
    return own, [Opaque(block)]


@dataclasses.dataclass(slots=True)
class _ContentCount:
    """Adds up the words, the media and whatever else a message or a result holds."""

    own: Format
    counter: Counter
    texts: list[str] = dataclasses.field(default_factory=list)
    media: int = 0
    images: list[int] = dataclasses.field(default_factory=list)  # the tokens of each
    hidden: int = 0
    reasoning: int = 0
    tools: list[str] = dataclasses.field(default_factory=list)
    attachments: list[str] = dataclasses.field(default_factory=list)

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Text):
            self.texts.append(piece.text)
        elif isinstance(piece, Media):
            tokens = media_tokens(piece, self.counter.framing) * self.counter.framing.units_per_token
            self.media += tokens
            self.images += [tokens] if piece.kind == "image" else []
            self.attachments += piece.mention
        elif isinstance(piece, Opaque):
            self._add_opaque(piece)
        elif isinstance(piece, Call):
            self.add(Opaque([piece.name, piece.arguments]))
        elif isinstance(piece, Result):  # of a tool that the provider ran, so its words cannot be rewritten
            for each in _pieces(piece.content, self.own):
                self.add(Opaque(each.text) if isinstance(each, Text) else each)

    def _add_opaque(self, piece: Opaque) -> None:
        before, rest = self.hidden, self._without_media(piece.value)
        tokens = 0 if rest is None else self.counter.text(rest if isinstance(rest, str) else to_json(rest))
        # A signature holds the whole of the thinking, of which the text beside it is all or a summary.
        in_signature = piece.signature * self.counter.framing.units_per_token // SIGNATURE_CHARS_PER_TOKEN
        self.hidden += max(tokens, in_signature)
        self.reasoning += self.hidden - before if piece.is_reasoning else 0
        self.attachments += piece.attachment
        self.tools += piece.tools

    def _without_media(self, node: Any) -> Any:
        """Prices the media and the encrypted content at any depth of `node`, and returns the rest."""
        if isinstance(node, list):
            return [self._without_media(child) for child in node]
        if not isinstance(node, dict):
            return node
        kind = _MEDIA_TYPES.get(str(node.get("type")))
        if kind and isinstance(media := media_block(node, kind), Media):
            self.add(media)
            return None
        encrypted = len(str(node.get("encrypted_content") or ""))
        self.hidden += encrypted * self.counter.framing.units_per_token // ENCRYPTED_CHARS_PER_TOKEN
        unread = ("encrypted_content", "signature")
        return {key: self._without_media(child) for key, child in node.items() if key not in unread}


def _read(own: Format, fields: dict[str, Any], source: str, counter: Counter) -> Message:
    outline, framing = own.outline(fields), counter.framing
    calls, results, others = _sorted_pieces(outline, own)
    if calls and outline.role != "assistant":
        raise InvalidInput(f"only an assistant message can call tools, not a {outline.role} message")
    for call in calls:
        check_json_depth(call.arguments)

    parts, attachments, tools = [], [], []
    for place, result in results:
        content = _counted(_pieces(result.content, own), own, counter)
        text = "\n".join(content.texts)
        tokens = counter.text(text) + content.media + content.hidden
        media, images = content.media, tuple(content.images)
        parts.append(Part("tool", text, tokens, source, result.call, result.failed, media, place, images))
        attachments += content.attachments
        tools += content.tools
    content = _counted(others, own, counter)
    text = "\n".join(content.texts)
    if text or not (parts or calls or outline.blocks is None):
        images = tuple(content.images) if outline.role == "user" else ()
        parts.append(Part(outline.role, text, counter.text(text), source, images=images))

    overhead = framing.message * max(1, len(results)) + framing.call * len(calls)
    if outline.name and framing.name:
        overhead += framing.name + counter.text(outline.name)
    call_tokens = sum(counter.text(call.name) + counter.text(call.arguments) for call in calls)
    opaque = [piece for piece in others if isinstance(piece, Opaque)]
    identity = _canonical_text(own.identity(fields))
    return Message(
        role="tool" if results else outline.role,
        parts=tuple(parts),
        calls=tuple(calls),
        tokens=sum(part.tokens for part in parts) + call_tokens + content.media + content.hidden + overhead,
        media=content.media + sum(part.media for part in parts),
        overhead=overhead,
        hidden=content.hidden,
        thinking=any(piece.signed for piece in opaque),
        fingerprint=fingerprint_of(identity),
        size=len(identity),
        fields=fields,
        format=own.name,
        link=_link(outline, opaque),
        pinned=own.is_pinned(fields),
        name=outline.name if outline.role != "tool" else "",
        attachments=(*attachments, *content.attachments),
        reasoning=content.reasoning,
        compaction=next((piece.compaction for piece in opaque if piece.compaction), ""),
        open_calls=tuple([piece.call_id for piece in others if isinstance(piece, StaysOpen)]),
        tools=(*tools, *content.tools),
    )


def _sorted_pieces(
    outline: Outline, own: Format
) -> tuple[list[Call], list[tuple[int | None, Result]], list[Piece]]:
    """The calls, the results with the places of their blocks, and all else."""
    placed: list[tuple[int | None, Piece]] = [(None, piece) for piece in outline.pieces]
    listed = {piece.id for piece in outline.pieces if isinstance(piece, Call)}
    for place, block in enumerate(outline.blocks or ()):
        # LangChain repeats its listed calls among the blocks.
        pieces = read_block(block, own)[1]
        placed += ((place, each) for each in pieces if not (isinstance(each, Call) and each.id in listed))

    # A reply that holds a result shows a tool that the provider ran itself, and so makes no step.
    in_reply = outline.role == "assistant"
    hosted = {piece.call.id for _, piece in placed if in_reply and isinstance(piece, Result)}
    calls, results, others = [], [], []
    for at, piece in placed:
        if isinstance(piece, Call) and piece.id not in hosted:
            calls.append(piece)
        elif isinstance(piece, Result) and not in_reply:
            results.append((at, piece))
        else:
            others.append(piece)
    return calls, results, others


def _pieces(blocks: Iterable[Block], own: Format) -> list[Piece]:
    return [piece for block in blocks for piece in read_block(block, own)[1]]


def _counted(pieces: Iterable[Piece], own: Format, counter: Counter) -> _ContentCount:
    content = _ContentCount(own, counter)
    for piece in pieces:
        content.add(piece)
    return content


def _link(outline: Outline, opaque: Sequence[Opaque]) -> ReplyLink:
    """A tool that the provider runs may be called in one assistant message and answered in the next."""
    answered = {piece.answers for piece in opaque if piece.answers}
    if answered and outline.role == "assistant":
        started = {str(block.get("id")) for block in outline.blocks or ()}
        return "" if answered <= started else "sequel"
    return outline.link


def _canonical_text(identity: Fields) -> str:
    """It is the same for a message that was stored and loaded, which may reorder its keys or add null fields.

    Sessions in a store are tied to their histories by its fingerprint, so a change here needs a migration.
    """
    lasting = _without_noise(identity)
    if isinstance(content := lasting.get("content"), list):
        lasting["content"] = [_without_noise(each) if isinstance(each, dict) else each for each in content]
    try:
        return _SORTED_JSON.encode(lasting)
    except TypeError:  # keys that cannot be sorted, and that no JSON store would take
        return repr(lasting)


def _without_noise(fields: Fields) -> dict[str, Any]:
    """Null fields say nothing, and cache markers move on every turn."""
    return {key: value for key, value in fields.items() if value is not None and key != MARKER_KEY}


# ---- Tools ----


class ToolEntry(NamedTuple):
    """One entry of the caller's list. Most declare one tool, but some declare several or none."""

    native: Any  # without its pin
    format: Format | None  # None for the shapes that many APIs share
    tools: Sequence[DeclaredTool]

    def with_only(self, places: Collection[int]) -> list[Any]:
        """What is sent of it if only the tools at these places are."""
        if len(places) == len(self.tools):
            return [self.native]
        if not places or self.format is None:
            return []
        return [self.format.tool_with_only(self.native, [self.tools[place] for place in sorted(places)])]


def read_tool_entry(native: Any, index: int, is_reply_schema: bool = False) -> ToolEntry:
    with naming("the reply's schema" if is_reply_schema else f"tool {index}"):
        try:
            schema = _schema(native)
            pinned = bool(schema.pop(PINNED, None) or _metadata(native).get(PINNED))
            owner, tools = _declared(schema, index)
        except InvalidInput:
            raise
        except (ValueError, TypeError) as error:
            raise InvalidInput("expected a schema, a LangChain tool or a function") from error
    if isinstance(native, Mapping) and PINNED in native:
        native = {key: value for key, value in native.items() if key != PINNED}
    flags = (schema, schema.get("function"), schema.get("default_config"), field(native, "extras"))
    if any(field(holder, "defer_loading") for holder in flags):  # it costs nothing, and a search needs it
        tools = [tool._replace(deferred=True, pinned=True) for tool in tools]
    return ToolEntry(native, owner, [tool._replace(pinned=True) for tool in tools] if pinned else tools)


def chosen_names(choice: Any) -> list[str]:
    """The names of the tools that a `tool_choice` of any shape asks for."""
    with naming("tool_choice"):
        return list(_names_in(plain(choice)))


def _names_in(choice: Any) -> Iterator[str]:
    if isinstance(choice, str):
        yield choice
    elif isinstance(choice, list):
        for each in choice:
            yield from _names_in(each)
    elif isinstance(choice, Mapping):
        for key, value in choice.items():
            if key == "name" or not isinstance(value, str):
                yield from _names_in(value)


def _schema(native: Any) -> dict[str, Any]:
    is_sdk_object = isinstance(native, BaseModel) and not hasattr(native, "invoke")
    if is_sdk_object or isinstance(native, Mapping):
        return dict(plain(native))
    from langchain_core.utils.function_calling import convert_to_openai_tool  # slow to import

    return dict(plain(convert_to_openai_tool(native)))


def _metadata(native: Any) -> Mapping[str, Any]:
    metadata = getattr(native, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


def _declared(schema: dict[str, Any], index: int) -> tuple[Format | None, Sequence[DeclaredTool]]:
    for each in FORMATS:
        if (tools := each.read_tool(schema)) is not None:
            return each, tools
    body = schema["function"] if isinstance(schema.get("function"), dict) else schema
    name = field(body, "name") or field(body, "title") or field(body, "type") or index
    return None, [DeclaredTool(str(name), schema)]

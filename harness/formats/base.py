"""What the builder asks of a format, and the terms in which an adapter answers.

An adapter overrides the answers that differ for its own format.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

from turnbudget.harness.conversation.items import PINNED, Call, Compaction, ReplyLink
from turnbudget.harness.counting.media import Media, MediaKind
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.native import Fields, as_mapping, field, plain, to_json
from turnbudget.harness.ledger.entry import Usage

Block = dict[str, Any]  # one entry of a message's content, as its format writes it

_PAYLOAD_KEYS = (
    *("data", "base64", "file_data", "url", "image_url", "audio_url", "video_url"),
    *("result", "source", "input_audio", "input_video", "file"),
)


class Text(NamedTuple):
    """Words that a policy may rewrite."""

    text: str


class Result(NamedTuple):
    call: Call  # as much as the result says of the call that it answers
    content: Sequence[Block]
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Opaque:
    """Something that takes room and is never rewritten."""

    value: Any = None  # counted as its JSON, or as text if it is a string
    signature: int = 0  # the length of its signature or its redacted thinking, in base64 characters
    is_reasoning: bool = False  # the provider bills the whole of the thinking that it stands for
    signed: bool = False  # thinking that its signature may tie to everything before it
    compaction: Compaction = ""
    tools: tuple[str, ...] = ()  # the names of the tools that it refers to, and so loads if they are deferred
    answers: str = ""  # the id of a call that the provider ran itself, if this is its result
    attachment: tuple[str, ...] = ()  # the kind and the name of a document that is given as text


class StaysOpen(NamedTuple):
    """Says of a call that the conversation may go on without its result, and that results may come later."""

    call_id: str


Piece = Text | Call | Result | Media | Opaque | StaysOpen


class Outline(NamedTuple):
    """What a message holds, in terms that are the same for every format."""

    role: str  # system, user, assistant or tool
    blocks: Sequence[Block] | None  # None if the message has no place for words of its own
    pieces: Sequence[Piece] = ()  # what it holds outside its blocks
    name: str = ""
    link: ReplyLink = ""


class DeclaredTool(NamedTuple):
    """One tool that the model is offered."""

    name: str
    schema: dict[str, Any]
    pinned: bool = False
    deferred: bool = False  # it is sent, but enters the prompt only once a tool search has found it


class Reported(NamedTuple):
    """What a reply says of its own cost."""

    usage: Usage  # all that is billed
    request_tokens: int | None  # of the request alone; None if hosted tools have added an unknown amount
    reasoning_tokens: int | None = None


def tier_among(*named: object) -> str | None:
    """The first tier of service or speed that is not the ordinary one. An SDK may give it as an enum."""
    names = (str(getattr(name, "value", name)).lower().removeprefix("on_demand_") for name in named)
    return next((name for name in names if name in ("priority", "flex", "fast", "ultrafast")), None)


def host_named(provider: object) -> str | None:
    """The host that a framework names. A model maker's name says nothing, since many hosts speak its API."""
    is_host = isinstance(provider, str) and not provider.startswith(("openai", "anthropic", "google"))
    return str(provider) if is_host else None


class ReplyContent(NamedTuple):
    """What a reply, or one event of its stream, holds."""

    text: str = ""  # without any thinking
    ending: str = ""  # why it stopped, in the provider's word
    calls: bool = False  # it asks for a tool


class CacheMarkers(Protocol):
    """How an API is told where a cached prefix ends."""

    def found(self, holder: Any) -> list[Any]:
        """The markers in a message's content or in a list of tools."""

    def added(self, content: Any, ttl: str | None) -> Any | None:
        """A copy of the content with a marker at its end, or None if it cannot take one."""

    def without_first(self, content: Any) -> Any:
        """A copy of the content without the first of its markers."""


@dataclass(frozen=True)
class MarkerKey:
    """A marker that is a key of the block or tool that ends the prefix. LangChain may keep it in `extras`."""

    key: str
    marker: Mapping[str, str]
    markable: Sequence[str]  # the types of the blocks that take one, the type of text first

    def found(self, holder: Any) -> list[Any]:
        markers = []
        for block in holder if isinstance(holder, (list, tuple)) else ():
            # Every block of a request is searched on every turn, and `field` is slow.
            get = block.get if type(block) is dict else partial(field, block)
            if (content := get("content")) and type(content) is not str:
                markers += self.found(content)
            if marker := get(self.key) or ((extras := get("extras")) and field(extras, self.key)):
                markers.append(marker)
        return markers

    def added(self, content: Any, ttl: str | None) -> Any | None:
        if isinstance(content, str):
            content = [{"type": self.markable[0], "text": content}]
        for index, block in reversed(list(enumerate(blocks_of(plain(content))))):
            if block.get("type") in self.markable and str(block.get("text", "-")).strip():
                marker = {**self.marker, "ttl": ttl} if ttl else {**self.marker}
                return [*content[:index], {**block, self.key: marker}, *content[index + 1 :]]
        return None

    def without_first(self, content: Any) -> Any:
        index = next(index for index, block in enumerate(content) if self.found([block]))
        block = plain(content[index])
        if self.found(block.get("content")):
            block["content"] = self.without_first(block["content"])
        elif not block.pop(self.key, None):
            del block["extras"][self.key]
        return [*content[:index], block, *content[index + 1 :]]


class Format:
    """One provider's or framework's way to write a conversation.

    Messages are read and never converted: only an edited one is copied, in its own format. Histories mix
    formats, so one is chosen for each message. Gateways and LangChain also pass on other providers'
    blocks, so a block that a message's own format does not know is offered to the others.
    """

    name: ClassVar[str]
    is_framework: ClassVar[bool] = False  # its messages are converted to some API's before they are sent

    # ---- Reading ----

    content_key: ClassVar[str] = "content"
    roles: ClassVar[Mapping[str, str]] = {"system": "system", "user": "user", "assistant": "assistant"}
    expected_roles: ClassVar[str] = "system, developer, user, assistant or tool"  # as an error lists them
    # The values of a block's `type`, where its blocks have one.
    text_types: ClassVar[Collection[str]] = ()
    call_types: ClassVar[Collection[str]] = ()
    media_types: ClassVar[Mapping[str, MediaKind]] = {}

    def unwrap(self, native: Any) -> Fields | None:
        """What is sent of an object of this format's own classes. Dicts and SDK models need nothing here."""
        return None

    def claims(self, fields: Fields) -> bool:
        """Whether a message with these fields is in this format."""
        return False

    def outline(self, fields: Fields) -> Outline:
        return Outline(self.role_of(fields), blocks_of(fields.get(self.content_key)))

    def role_of(self, fields: Fields) -> str:
        if role := self.roles.get(str(fields.get("role")).lower()):
            return role
        problem = f"its role {fields['role']!r} is unknown" if "role" in fields else "it has no role"
        raise InvalidInput(f"{problem}; expected {self.expected_roles}")

    def read_block(self, block: Block) -> Sequence[Piece] | None:
        """What the block holds, or None if it is not one of this format's."""
        kind = block.get("type", "")
        if kind in self.text_types:
            return [Text(text_in(block))]
        if kind in self.call_types:
            return [call_from(block)]
        if kind in self.media_types:
            return [media_block(block, self.media_types[kind])]
        return None

    def reasoning_reported_in(self, native: Any) -> int | None:
        """The tokens of a reply's reasoning, if the message itself still says."""
        return None

    def identity(self, fields: Fields) -> Fields:
        """What a message's fingerprint is made of. Stored sessions depend on it, so it must not change."""
        return {**fields, "content": blocks_of(fields.get("content"))}

    def sent_values(self, model: Any) -> Iterable[Any]:
        """The attributes of a message's pydantic model that are sent, and may be changed in place."""
        return [*vars(model).values(), model.__pydantic_extra__]

    # ---- Writing ----

    kept_with_text: ClassVar[Collection[str]] = ()  # the keys that a text block keeps when its text changes

    def content(self, native: Any) -> Any:
        return (native if type(native) is dict else as_mapping(native)).get(self.content_key)

    def with_content(self, native: Any, content: Any) -> Any:
        """`content` is a list of blocks, or a text."""
        written = self.text_content(content) if isinstance(content, str) else content
        return {**as_mapping(native), self.content_key: written}

    def with_content_alone(self, native: Any, content: Any) -> Any:
        """Like `with_content`, but without the calls that the message lists beside its content."""
        return {"role": as_mapping(native)["role"], self.content_key: content}

    def text_content(self, text: str) -> Any:
        """The content of a message that holds only this text."""
        return text

    def text_block(self, text: str, role: str) -> Block:
        return {"type": "text", "text": text}

    def rewritten_apart(self, blocks: Mapping[int, Block], text: str) -> dict[int, Block] | None:
        """A message's text blocks by place, with its new text shared among them. None if they may be one."""
        return None

    def result_with_text(self, block: Block, text: str) -> Block:
        """A copy of a block that `read_block` read as a result, holding only this text."""
        raise NotImplementedError

    def new_message(self, role: str, text: str, like: Any) -> Any:
        """A message of plain text, to stand in a list with the message `like`."""
        return {"role": role, self.content_key: self.text_content(text)}

    def new_note(self, text: str, like: Any, cut: Iterable[Fields]) -> Any:
        """A message of the builder's own, such as a digest of the messages that were `cut`."""
        return self.new_message("user", text, like)

    def new_system(self, text: str) -> Any:
        """System text to send beside the messages, where the caller gave none."""
        return self.text_content(text)

    def is_pinned(self, fields: Fields) -> bool:
        return bool(fields.get(PINNED))

    def with_pin(self, native: Any) -> Any:
        return {**as_mapping(native), PINNED: True}

    def without_pin(self, native: Any) -> Any:
        return {key: value for key, value in as_mapping(native).items() if key != PINNED}

    # ---- The request as a whole ----

    system_apart: ClassVar[bool] = False  # system text goes beside the messages, and not among them
    alternates: ClassVar[bool] = False  # two neighbouring messages of one role are refused
    checks_open_turn: ClassVar[bool] = False  # every step since the last user message must be signed
    cache_markers: ClassVar[CacheMarkers | None] = None  # for a model that caches nothing without them
    cache_breakpoints: ClassVar[CacheMarkers | None] = None  # for one that marks a request's end itself
    marks_any_model: ClassVar[bool] = False  # its `cache_markers` are not for Claude alone

    def marked_content(self, native: Any) -> Any:
        """The part of a message that holds its cache markers."""
        return self.content(native)

    def with_marked_content(self, native: Any, content: Any) -> Any:
        return self.with_content(native, content)

    def content_to_mark(self, native: Any, api: "Format") -> Any:
        return self.marked_content(native)

    def written_by(self, native: Any) -> tuple[str, "Format | None"]:
        """The model and the API that a reply came from, as far as the reply itself says."""
        return "", None

    def read_tool(self, entry: dict[str, Any]) -> Sequence[DeclaredTool] | None:
        """What one entry of the list of tools declares, or None if it is not one of this format's."""
        return None

    def tool_with_only(self, entry: Any, kept: Sequence[DeclaredTool]) -> Any:
        """A copy of an entry that declares several tools, with only these."""
        raise NotImplementedError

    # ---- Replies ----

    too_long: ClassVar[Sequence[str]] = ()
    """Patterns of what it says of a request that is too long. Groups named `limit`, `sent` and `reply` give
    sizes, where `reply` is the part of the limit that was asked for the reply.
    """

    def usage(self, reply: Any, earlier: Reported | None) -> Reported | None:
        """The usage in a reply, or in an event of a stream whose other events gave `earlier`."""
        return None

    def response_id(self, reply: Any) -> object:
        """Where a reply, or an event of its stream, would hold the provider's name for it."""
        return None

    def read_reply(self, reply: Any) -> ReplyContent | None:
        """None if the reply or event is not this format's, or holds nothing of the answer."""
        return None


# ---- Helpers for the content blocks and tool calls that several formats write nearly alike ----


def blocks_of(content: Any) -> list[Block]:
    """Content as a list of blocks, where a bare string is a text block."""
    if content is None:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, str | dict) for block in content):
        raise InvalidInput("its content must be a string or a list of blocks")
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    if not all(isinstance(block.get("type", ""), str) for block in blocks):
        raise InvalidInput("a block's type must be a string")
    return blocks


def has_block(content: Any, *types: str) -> bool:
    listed = content if isinstance(content, list) else ()
    return any(isinstance(block, dict) and block.get("type") in types for block in listed)


def inner(block: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The object that a block holds under `key`."""
    if not isinstance(found := block.get(key), dict):
        raise InvalidInput(f"{key!r} must be an object, not {to_json(found):.40}")
    return found


def text_in(block: Mapping[str, Any]) -> str:
    if not isinstance(text := block.get("text"), str):
        raise InvalidInput("a text block needs a string under 'text'")
    return text


def call_from(entry: Any) -> Call:
    """A call that has no id, as in Ollama or the legacy `function_call`, goes by its name."""
    body = (entry.get("function") or entry.get("custom") or entry) if isinstance(entry, dict) else None
    if not isinstance(body, dict):
        raise InvalidInput("a tool call must be a dict with an id, a name and arguments")
    name = str(body.get("name") or "")
    arguments: Any = next((body[key] for key in ("arguments", "args", "input") if key in body), {})
    call_id = entry.get("call_id") or entry.get("id") or name
    return Call(str(call_id), name, arguments if isinstance(arguments, str) else to_json(arguments))


def call_with_id(call_id: Any) -> Call:
    """All that most results say of their call. The rest is filled in when the step is paired."""
    if call_id is None:
        raise InvalidInput("a tool result needs the id of its call")
    return Call(str(call_id), "", "")


def media_block(block: Block, kind: MediaKind) -> Piece:
    """A block with a `type` that names media. Each format nests the same few fields under another key."""
    found = dict(block)
    for key in _PAYLOAD_KEYS:
        if isinstance(block.get(key), Mapping):
            found.update(block[key])
    name = str(found.get("filename") or found.get("title") or "")
    payloads = (each for each in map(found.get, _PAYLOAD_KEYS) if each and isinstance(each, str | bytes))
    marked_as_text = found.get("type") in ("text", "content") or found.get("source_type") == "text"
    if kind not in ("image", "audio") and (marked_as_text or block.get("text")):
        # LangChain allows a document's text and its base64 side by side, and the model reads it once.
        as_text = {key: value for key, value in block.items() if key != "base64"}
        return Opaque(as_text, attachment=(kind, name) if name else (kind,))
    implied_mime = "text/plain" if block.get("type") == "text-plain" else ""
    mime = str(found.get("mime_type") or found.get("media_type") or implied_mime)
    return Media(kind, next(payloads, b""), mime, name, detail_in(found))


def detail_in(block: Mapping[str, Any]) -> str:
    """The detail or the media resolution that a block asks for, as `Media.detail` holds it."""
    resolution = block.get("media_resolution") or block.get("mediaResolution")
    detail = block.get("detail") or field(block, "extras", "detail")
    level = field(resolution, "level") or resolution or detail
    return level.lower() if isinstance(level, str) else ""

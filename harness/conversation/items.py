"""Messages of any format once they are read, and the items that they are grouped into.

An item is the unit that may be cut. A reply, its calls and all their results are one item.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from turnbudget.harness.errors import InvalidInput

PINNED = "pinned"  # the key that marks a message, a record or a tool
NO_IMAGES = "[images omitted]"  # new text that ends like this is sent without the images beside it
# A fragment is one of several items that make up a reply. A sequel finishes the reply before it.
# A chunk is one piece of a streamed reply, and belongs with the chunks next to it.
ReplyLink = Literal["", "fragment", "sequel", "chunk"]
# A provider's own summary of the history. Some providers then ignore everything that stands before it.
Compaction = Literal["", "adds", "replaces"]
UNSEEN_CALL = "*"  # among the open calls: an item that only the provider holds, which may be any call

ItemKind = Literal["system", "tool", "message", "step", "record", "note"]

NOTE_BEFORE, RECORD, MESSAGE, NOTE_AFTER = range(4)  # the layers at one message, in their order
SYSTEM_AT, TOOLS_AT = -2, -1  # system text that is given beside the messages, and the tools, come first
_SPAN = re.compile(r"m([0-9]{1,18})(?:\.\.m([0-9]{1,18}))?")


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
    images: tuple[int, ...] = ()  # the tokens of each image in a result, or beside a user's words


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
    fingerprint: str
    fields: dict[str, Any]  # a snapshot, to notice a later change in place
    size: int  # of its fields as JSON, in bytes
    format: str  # the name of the adapter that read it
    link: ReplyLink = ""
    pinned: bool = False
    name: str = ""  # of its speaker, where several share a role
    attachments: tuple[str, ...] = ()  # the kind of each image, recording or file, and a file's name
    reasoning: int = 0  # the share of `hidden` that is reasoning, which may be an estimate
    compaction: Compaction = ""
    open_calls: tuple[str, ...] = ()  # the ids of calls whose results may come in any later message
    tools: tuple[str, ...] = ()  # the names of the tools that it refers to, other than by calling them

    def with_reasoning(self, tokens: int) -> "Message":
        """A copy whose reasoning takes `tokens`, in place of the estimate."""
        more = tokens - self.reasoning
        return replace(self, reasoning=tokens, hidden=self.hidden + more, tokens=self.tokens + more)


def fingerprint_of(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=10).hexdigest()


def opening_of(messages: Iterable[Message]) -> str:
    """The fingerprint of the first message after the system text, which often holds the time."""
    return next((message.fingerprint for message in messages if message.role != "system"), "")


class Position(NamedTuple):
    """Items stand in a request in the order of their positions."""

    at: int  # the index of the message that the item is, or stands at
    layer: int = MESSAGE
    order: int = 0  # among the items in that layer


@dataclass(frozen=True, slots=True)
class Item:
    """One piece of a request, as a policy sees it.

    The id is `m7` for the message at index 7, `m8..m10` for a step, and otherwise `record:ID`,
    `tool:NAME` or `note:HASH`. If a session's history is trimmed from the front, the messages that are left
    keep their ids.
    """

    id: str
    kind: ItemKind
    parts: tuple[Part, ...]
    tokens: int
    fingerprint: str
    position: Position
    pinned: bool = False
    calls: tuple[Call, ...] = ()
    messages: tuple[Message, ...] = ()  # as the caller gave them, whatever was rewritten since

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts)

    @property
    def role(self) -> str:
        """Who speaks first in it: user, assistant, system, or else its kind."""
        return self.messages[0].role if self.messages else self.kind

    @property
    def precedes_messages(self) -> bool:
        """Whether it is sent beside the messages, as a tool or as system text."""
        return self.position.at < 0

    @property
    def holds_rules(self) -> bool:
        """Whether it is the playbook's rules in the system text, or some that joined later."""
        return self.id.startswith("playbook")

    @property
    def ledger_id(self) -> str:
        """Its id by its present place in the caller's list. It differs from `id` after a front trim."""
        if not self.messages or self.precedes_messages:
            return self.id
        return span_id(self.position.at, self.position.at + len(self.messages) - 1)

    @property
    def awaits_results(self) -> bool:
        return sum(part.call is not None for part in self.parts) < len(self.calls)


def searchable_text(holder: Item | Message) -> str:
    """Its text and then its calls, since a word may be in either."""
    calls = (f"{call.name} {call.arguments}" for call in holder.calls)
    return "\n".join([*(part.text for part in holder.parts), *calls])


def span_id(first: int, last: int) -> str:
    return f"m{first}" if first == last else f"m{first}..m{last}"


@functools.lru_cache(2**14)  # a cut asks several times for every item of the history
def span_of(item_id: str) -> range:
    """The places of the messages that an id names, if any."""
    found = _SPAN.fullmatch(item_id)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


# ---- Grouping. This is the one place that says where a conversation may be cut. ----


def group(
    messages: Sequence[Message], start: int = 0, open_calls: Mapping[str, Call] | None = None
) -> Iterator[Item]:
    """The legal cuts of a conversation. Results pair by position, since runs reuse call ids.

    A call that stays open is in a step with its first result, if any. A later result makes a step of its own,
    or joins the one that it arrives in. `open_calls` are those before `start`, by id.
    """
    still_open = dict(open_calls or {})
    while start < len(messages):
        first = messages[start]
        if first.role == "tool" and not _are_late_results(first, still_open):
            for part in first.parts:
                _require_id(part)
            raise InvalidInput(f"message m{start}: a tool result must follow the message that made its call")
        stop = _reply_end(messages, start) if first.role == "assistant" else start + 1
        item, unanswered = _item(tuple(messages[start:stop]), start, still_open)
        if unanswered and stop < len(messages):
            raise InvalidInput(f"message m{start}: a tool call has no result before message m{stop}")
        still_open.update(calls_left_open(item))
        yield item
        start = stop


def calls_left_open(item: Item) -> dict[str, Call]:
    ids = [call_id for message in item.messages for call_id in message.open_calls]
    return {call.id: call for call in item.calls if call.id in ids} if ids else {}


def _are_late_results(message: Message, still_open: Mapping[str, Call]) -> bool:
    ids = [part.call.id for part in message.parts if part.call]
    return bool(ids) and all(call_id in still_open for call_id in ids)


def _reply_end(messages: Sequence[Message], start: int) -> int:
    """Where a reply ends, with its results. It may take several messages, which are then linked."""
    waiting, called = _awaited(messages[start]), bool(messages[start].calls)
    in_fragments, answered = messages[start].link == "fragment", False
    for index in range(start + 1, len(messages)):
        message = messages[index]
        fragment = message.link == "fragment"
        goes_on = (fragment or in_fragments) and (waiting > 0 or not answered)
        is_next_chunk = message.link == messages[index - 1].link == "chunk"
        if message.role == "tool" and (called or in_fragments):
            waiting = max(0, waiting - sum(part.call is not None for part in message.parts))
            answered = not fragment
        elif message.role == "assistant" and (goes_on or is_next_chunk or message.link == "sequel"):
            waiting += _awaited(message)
            called, in_fragments = called or bool(message.calls), in_fragments or fragment
        else:
            return index
    return len(messages)


def _awaited(message: Message) -> int:
    if not message.open_calls:
        return len(message.calls)
    return sum(call.id not in message.open_calls for call in message.calls)


def _item(messages: tuple[Message, ...], start: int, still_open: Mapping[str, Call]) -> tuple[Item, bool]:
    """The item, and whether it lacks a result that had to come at once."""
    first = messages[0]
    calls = [call for message in messages for call in message.calls]
    opened = [call_id for message in messages for call_id in message.open_calls]
    waiting, parts = list(calls), []
    for part in itertools.chain.from_iterable(message.parts for message in messages):
        if part.call:
            call = _take_answered(part.call, waiting)
            if call is None:  # `calls` lists a call once for each of its results
                call = _earlier_call(part, calls, opened, still_open)
                calls.append(call)
            part = replace(part, call=call)
        parts.append(part)
    item = Item(
        id=span_id(start, start + len(messages) - 1),
        kind="step" if calls else "system" if first.role == "system" else "message",
        parts=tuple(parts) or (Part(first.role, "", 0, f"m{start}"),),
        tokens=sum([message.tokens for message in messages]),
        fingerprint="".join([message.fingerprint for message in messages]),
        position=Position(start),
        pinned=any(message.pinned for message in messages),
        calls=tuple(calls),
        messages=messages,
    )
    return item, bool(waiting) and any(call.id not in opened for call in waiting)


def _take_answered(result: Call, waiting: list[Call]) -> Call | None:
    for index, call in enumerate(waiting):
        if _answers(result, call):
            return waiting.pop(index)
    return None


def _earlier_call(
    result: Part, calls: Sequence[Call], opened: Sequence[str], still_open: Mapping[str, Call]
) -> Call:
    """The call of a result that answers none of those that its step is waiting for."""
    assert result.call
    known = {**still_open, **{call.id: call for call in calls if call.id in opened}}
    if result.call.id in known:
        return known[result.call.id]
    _require_id(result)
    if UNSEEN_CALL in opened:
        return Call(result.call.id, "stored_call", "{}")
    named = result.call.id or result.call.name
    raise InvalidInput(f"message {result.source}: the result for {named!r} answers no open call")


def _require_id(unpaired: Part) -> None:
    if unpaired.call and not (unpaired.call.id or unpaired.call.name):
        raise InvalidInput(f"message {unpaired.source}: a tool result needs the id of its call")


def _answers(result: Call, call: Call) -> bool:
    """By id where both have one. In some formats ids are optional, and names or places decide."""
    has_own_id = call.id != call.name
    if result.id == call.id:
        return True
    if result.name:
        return result.name == call.name and not (result.id and has_own_id)
    return not (result.id or has_own_id)

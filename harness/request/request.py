"""Everything that the caller gave for one turn, as items, and which of them are required."""

import collections
import itertools
import json
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from turnbudget.harness.conversation.items import (
    NOTE_BEFORE,
    RECORD,
    SYSTEM_AT,
    TOOLS_AT,
    Item,
    ItemKind,
    Message,
    Part,
    Position,
    fingerprint_of,
)
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.counting.calibration import ReportedSize
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.counting.profiles import ModelProfile, profile_of
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.adapters import BY_NAME, GENERIC
from turnbudget.harness.formats.base import Format
from turnbudget.harness.formats.native import json_object, to_json
from turnbudget.harness.formats.reading import ToolEntry, chosen_names, read_system, read_tool_entry
from turnbudget.harness.request.call import BuilderSettings, CallArguments, RuleChoice
from turnbudget.harness.request.transcript import Transcript
from turnbudget.harness.runtime import cached_property
from turnbudget.harness.stores.base import SessionState

_BY_POSITION = operator.attrgetter("position")

NOTES_HEADING = "Notes that you saved earlier with the notes tool:"
SAVED, DELETED = "Saved.", "Deleted."  # what the tool answers to a call that it has carried out


@dataclass(frozen=True)
class Toolset:
    """A request's tools as items, and the way back to the caller's own list."""

    items: list[Item]
    schemas: dict[str, Any]  # by item id
    entries: list[tuple[ToolEntry, list[str]]]  # the caller's list, with the ids of each entry's items
    offered: frozenset[str]  # the ids of the tools themselves, without the schema of a structured reply
    deferred: dict[str, int]  # by name, what each deferred tool costs once a message refers to it

    def loaded_tokens(self, messages: Iterable[Message]) -> int:
        """What the deferred tools add to a request with these messages."""
        names = {name for message in messages for name in message.tools} if self.deferred else ()
        return sum(self.deferred.get(name, 0) for name in names)

    def natives(self, present: Container[str]) -> list[Any]:
        """The caller's list, with only the tools whose ids are `present`."""
        return [
            native
            for entry, ids in self.entries
            for native in entry.with_only([place for place, item_id in enumerate(ids) if item_id in present])
        ]


def read_toolset(arguments: CallArguments, counter: Counter, referenced: Iterable[str]) -> Toolset:
    """Tools that `tool_choice` or the history names are pinned, since providers require them."""
    tools, needed = arguments.tools or (), {*chosen_names(arguments.tool_choice), *referenced}
    reply_schemas = () if arguments.reply_schema is None else (arguments.reply_schema,)
    names, items, schemas, entries, deferred = UniqueNames("tool"), list[Item](), {}, [], {}
    for index, native in enumerate((*tools, *reply_schemas)):
        is_reply = index >= len(tools)
        entry = read_tool_entry(native, index, is_reply)
        ids = [names.unique(tool.name) for tool in entry.tools]
        for item_id, tool in zip(ids, entry.tools, strict=True):
            schemas[item_id], text = tool.schema, to_json(tool.schema)
            tokens = counter.text(text) + counter.framing.tool
            if tool.deferred:
                deferred[tool.name], tokens = tokens, 0
            part = Part("tool", text, tokens, tool.name)
            position = Position(TOOLS_AT, order=len(items))
            pinned = tool.pinned or is_reply or tool.name in needed
            items.append(Item(item_id, "tool", (part,), part.tokens, fingerprint_of(text), position, pinned))
        if not is_reply:
            entries.append((entry, ids))
    offered = frozenset(item_id for _, ids in entries for item_id in ids)
    return Toolset(items, schemas, entries, offered, deferred)


class UniqueNames:
    """Makes item ids. Repeats are numbered, since the chunks of one document share its id."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._uses: collections.Counter[str] = collections.Counter()

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return f"{self._kind}:{name}" if self._uses[name] == 1 else self.unique(f"{name}#{self._uses[name]}")


@dataclass(frozen=True)
class Request:
    """A turn's request before any cut. What follows from the fields is worked out when it is first needed."""

    arguments: CallArguments
    settings: BuilderSettings  # with the budget that holds for this turn
    counter: Counter
    transcript: Transcript
    toolset: Toolset
    records: Mapping[str, Record]  # by item id
    rules: RuleChoice
    saved_notes: Mapping[str, str]  # what the model has saved with the notes tool, by title
    notes_copy: Mapping[str, str]  # those notes as the request shows them, which may be out of date
    last: SessionState  # the session's state, as far as it still holds for this history
    full_budget: int  # the caller's own, before calibration or a ceiling narrowed it
    ceiling: int | None  # the size to stay within, since the provider refused a request as too long
    calibration: float
    reported_sizes: Sequence[ReportedSize]  # of the last request and those it begins with, shortest first

    def __post_init__(self) -> None:
        if not (self.transcript.items or self.records or self.arguments.follows_cached_content):
            raise InvalidInput("there are no messages")
        if self.templated and not self.question:
            raise InvalidInput("the prompt template holds {question}, but there is no user message")

    # ---- Its items ----

    @cached_property
    def extras(self) -> list[Item]:
        """Every item that is not of the conversation."""
        return [*self._system(), *self._playbook(), *self.toolset.items, *self._records(), *self._notes()]

    @cached_property
    def items(self) -> Mapping[str, Item]:
        """Every item by its id, in the order of the request."""
        head = {item.id: item for item in self.extras if item.precedes_messages}
        if inserted := [item for item in self.extras if not item.precedes_messages]:
            rest = sorted([*self.transcript.items, *inserted], key=_BY_POSITION)
            return head | {item.id: item for item in rest}
        return {**head, **self.transcript.by_id} if head else self.transcript.by_id

    def items_without(self, gone: frozenset[str]) -> list[Item]:
        """The items whose ids are not in `gone`, in the order of the request."""
        extras, conversation = [i for i in self.extras if i.id not in gone], self.transcript.without(gone)
        if all(item.precedes_messages for item in extras):
            return [*extras, *conversation]
        return sorted([*extras, *conversation], key=_BY_POSITION)

    @cached_property
    def task(self) -> Item | None:
        return self.transcript.task

    @cached_property
    def question(self) -> Item | None:
        return next((item for item in reversed(self.transcript.items) if item.role == "user"), None)

    @cached_property
    def latest(self) -> Item | None:
        return next((item for item in reversed(self.transcript.items) if item.kind != "system"), None)

    @cached_property
    def last_reply(self) -> Item | None:
        replies = (i for i in reversed(self.transcript.items) if i.kind == "step" or i.role == "assistant")
        return next(replies, None)

    @cached_property
    def templated(self) -> bool:
        """Whether the question and the records are sent as one message, made from the prompt template."""
        return self.arguments.records is not None and self.settings.templates.holds_question

    # ---- What is required ----

    @cached_property
    def verbatim(self) -> list[Item]:
        """The system text and the pinned items, which must be sent word for word."""
        beside = (item for item in self.extras if item.pinned or item.kind == "system")
        return [*beside, *(item for item in self.transcript.verbatim if item.id not in self.repeats)]

    @cached_property
    def repeats(self) -> dict[str, Item]:
        """The system messages that say nothing new, by id. They are left out once the request overflows.

        The system text that opens the conversation always stays. Of each later text the newest copy stays, so
        that a mode which is switched from A to B and back still ends on A. Copies of the opening text need
        not stay at all, as long as no other system text has come between.
        """
        start = next((item.position for item in self.transcript.items if item.kind != "system"), None)
        system = [i for i in (*self.extras, *self.transcript.verbatim) if i.kind == "system" and i.messages]
        later = [item for item in system if start and item.position > start]
        opening = system[: len(system) - len(later)][-1:]
        copies = list(itertools.takewhile(lambda item: opening and item.text == opening[0].text, later))
        newest = {item.text: item for item in later[len(copies) :]}
        return {item.id: item for item in later if newest.get(item.text) is not item and _is_plain_text(item)}

    @cached_property
    def pinned(self) -> set[str]:
        return {item.id for item in self.verbatim if item.pinned}

    @cached_property
    def locked(self) -> dict[str, str]:
        """Items that no policy may drop, each with the reason."""
        reasons = (
            (self.items.get("notes"), "model's notes"),
            (self.thinking_opener, "step that opens the thinking"),
            (self.question if self.templated else None, "question"),
            (self.latest, "latest step"),
        )
        return {item.id: reason for item, reason in reasons if item}

    @cached_property
    def thinking_opener(self) -> Item | None:
        """The step whose thinking block an open tool loop must begin with, under manual thinking.

        If its call is too large to carry through the loop, the next step takes over where it can.
        """
        newest = itertools.takewhile(lambda item: item.kind != "message", reversed(self.transcript.items))
        loop = [item for item in newest if item.kind == "step"][::-1]
        room = self.settings.budget - self.settings.reserve - self.transcript.totals.system
        room = max(room - (self.task.tokens if self.task else 0), room // 3)  # a larger task may be cut
        for step, following in itertools.zip_longest(loop, loop[1:]):
            if not step.messages[0].thinking:
                return None
            uncuttable = step.tokens - sum(part.tokens for part in step.parts if part.call)
            replaceable = following and (following.messages[0].thinking or not self.keeps_thinking)
            if 2 * uncuttable <= room or not replaceable:
                return step
        return None

    # ---- Where it goes ----

    @cached_property
    def first_format(self) -> Format:
        """The format of the first message, in which the builder writes messages of its own."""
        first = self.transcript.messages[:1]
        return BY_NAME[first[0].format] if first else self.arguments.api or GENERIC

    @cached_property
    def api(self) -> Format:
        """The format whose rules the request as a whole must follow."""
        if stated := self.arguments.api or self._last_reply_origin[1]:
            return stated
        if self.first_format is not GENERIC:
            return self.first_format
        # Plain messages are the same in several formats, so any other message or tool decides.
        of_messages = (BY_NAME[name] for name in self.transcript.totals.formats)
        of_tools = (entry.format for entry, _ in self.toolset.entries)
        return next((each for each in (*of_messages, *of_tools) if each and each is not GENERIC), GENERIC)

    @cached_property
    def model(self) -> str:
        """Its name as the call gives it, or else as the counter or the last reply does."""
        return str(self.arguments.model or self.counter.model or self._last_reply_origin[0])

    @property
    def profile(self) -> ModelProfile:
        return profile_of(self.model)

    @property
    def cache_lapsed(self) -> bool:
        """Whether the provider has forgotten the session's last request. False where that is not known."""
        sent_at, lifetime = self.last.sent_at, self.settings.cache_lifetime or self.last.cache_lifetime
        return sent_at is not None and lifetime is not None and self.arguments.time - sent_at > lifetime

    @property
    def keeps_thinking(self) -> bool:
        chosen = self.arguments.manual_thinking or self.settings.keep_thinking
        return chosen or self.needs_all_thinking or not self.profile.binds_thinking

    @property
    def needs_all_thinking(self) -> bool:
        is_known = self.last.needs_all_thinking and self.last.model == self.arguments.model
        return is_known or self.arguments.needs_all_thinking

    @cached_property
    def _last_reply_origin(self) -> tuple[str, Format | None]:
        for item in reversed(self.transcript.items):
            if item.role == "assistant":
                return BY_NAME[item.messages[0].format].written_by(self.arguments.messages[item.position.at])
        return "", None

    # ---- The model's saved notes ----

    # Writing a note must not change the request's prefix. So the request holds a copy of the notes as they
    # once were. Each change since then shows in the call that made it, and the copy is renewed only when
    # such a call leaves the request.

    def shows_notes(self, gone: frozenset[str]) -> bool:
        """Whether the model can still read all its notes without the items in `gone`."""
        steps = _steps_since(self.notes_copy, self.saved_notes, self.transcript.items)
        return steps is not None and steps.isdisjoint(gone)

    @cached_property
    def with_current_notes(self) -> "Request":
        """This request with a current copy of the notes, which then need none of their steps."""
        return replace(self, notes_copy=self.saved_notes)

    # ---- Sizes ----

    def framing(self) -> int:
        """What the request costs apart from its items."""
        framing = self.counter.framing
        tokens = framing.request + (framing.tools if self.toolset.items else 0)
        if self.templated or self.records:
            tokens += self.counter.text(self.settings.templates.render([], ""))
            tokens += 0 if self.templated else framing.message
        return tokens

    def record_item(self, item_id: str, record: Record, position: Position) -> Item:
        line = self.settings.templates.line(record.id, record.text)
        tokens = self.counter.text(line + "\n")
        part = Part("record", record.text, tokens, record.id)
        return Item(item_id, "record", (part,), tokens, fingerprint_of(line), position, record.pinned)

    def written_item(self, item_id: str, kind: ItemKind, role: str, text: str, position: Position) -> Item:
        """A text that the builder sends as a message of its own."""
        part = Part(role, text, self.counter.text(text), item_id)
        tokens = part.tokens + self.counter.framing.message
        return Item(item_id, kind, (part,), tokens, fingerprint_of(text), position)

    def _system(self) -> Iterator[Item]:
        if self.arguments.system:
            read, position = read_system(self.arguments.system, self.counter), Position(SYSTEM_AT)
            yield Item(
                "system", "system", read.parts, read.tokens, read.fingerprint, position, messages=(read,)
            )

    def _playbook(self) -> Iterator[Item]:
        if text := self.rules.text:
            first = self.transcript.messages[:1]
            joins = self.arguments.system or (first and first[0].role == "system")
            tokens = self.counter.text(f"\n\n{text}") + (0 if joins else self.counter.framing.message)
            part, position = Part("system", text, tokens, "playbook"), Position(SYSTEM_AT, order=1)
            yield Item("playbook", "system", (part,), tokens, fingerprint_of(text), position)
        for at, text in self.rules.joined.items():
            position = Position(at, NOTE_BEFORE, order=-2)  # before the notes
            yield self.written_item(f"playbook:{at}", "system", "user", text, position)

    def _records(self) -> Iterator[Item]:
        for index, (item_id, record) in enumerate(self.records.items()):
            yield self.record_item(item_id, record, Position(self._records_at, RECORD, index))

    def _notes(self) -> Iterator[Item]:
        if self.notes_copy:
            text = f"{NOTES_HEADING}\n{notes_as_text(self.notes_copy)}"
            at = self.task.position.at if self.task else self._records_at
            position = Position(at, NOTE_BEFORE, order=-1)  # before any note that a policy puts there
            yield self.written_item("notes", "note", "note", text, position)

    @cached_property
    def _records_at(self) -> int:
        """Records stand just before the latest user message, so the history before them stays cached."""
        anchor = self.question or next((i for i in self.transcript.items if i.kind != "system"), None)
        return anchor.position.at if anchor else len(self.transcript.messages)


def _is_plain_text(item: Item) -> bool:
    return not (item.pinned or any(message.hidden or message.media for message in item.messages))


def notes_as_text(notes: Mapping[str, str]) -> str:
    return "\n".join(json.dumps({title: text}, ensure_ascii=False)[1:-1] for title, text in notes.items())


def note_changes(items: Sequence[Item]) -> Iterator[tuple[str, str]]:
    """The title and text of each call of the notes tool that was carried out, oldest first."""
    for part in (part for item in items if item.calls for part in item.parts):
        is_done = part.call and part.call.name == "notes" and part.text in (SAVED, DELETED)
        if is_done and part.call and (note := _title_and_text(part.call.arguments)):
            yield note


def notes_in(items: Sequence[Item]) -> dict[str, str]:
    """The notes as a history's own calls have left them."""
    return {title: text for title, text in dict(note_changes(items)).items() if text}


def _steps_since(copy: Mapping[str, str], notes: Mapping[str, str], items: Sequence[Item]) -> set[str] | None:
    """The ids of the steps whose calls turn `copy` into `notes`, or None if some change has no call."""
    changes = {(t, notes.get(t, "")) for t in (*copy, *notes) if copy.get(t) != notes.get(t)}
    steps = set()
    for step in reversed(items):
        if not changes:
            break
        if made := changes & {_title_and_text(call.arguments) for call in step.calls if call.name == "notes"}:
            steps.add(step.id)
            changes -= made
    return None if changes else steps


def _title_and_text(arguments: str) -> tuple[str, str] | None:
    found = json_object(arguments)
    return (str(found.get("title")), str(found.get("text", ""))) if found else None

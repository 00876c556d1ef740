"""Everything that the caller gave for one turn, as items, and which of them are required."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from turnbudget.harness.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.items import MESSAGE, RECORD, Item, Position
from turnbudget.harness.ledger import AuxiliaryCall
from turnbudget.harness.messages import Part, digest_of, read_message, to_json
from turnbudget.harness.native import plain
from turnbudget.harness.records import Record, Templates, read_records
from turnbudget.harness.transcript import Transcript


@dataclass(frozen=True)
class Settings:
    budget: int
    reserve: int
    templates: Templates
    keep_thinking: bool


@dataclass(frozen=True)
class Given:
    """The arguments of one build, untouched."""

    messages: Sequence[Any]
    tools: Sequence[Any] | None = None
    system: Any = None
    records: Iterable[Any] | None = None
    reply_schema: Any = None  # structured output: counted like a tool, never handed back as one


@dataclass
class Request:
    given: Given
    settings: Settings
    counter: Counter
    transcript: Transcript
    auxiliary: list[AuxiliaryCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        conversation = self.transcript.items
        self.latest = next((item for item in reversed(conversation) if item.kind != "system"), None)
        self.task = next((item for item in conversation if item.role == "user"), None)
        self.question = next((item for item in reversed(conversation) if item.role == "user"), None)
        self.opener = self._thinking_opener()
        self.tools: dict[str, Any] = {}  # the caller's own objects, by item id
        self.schemas: dict[str, Any] = {}
        self.records: dict[str, Record] = {}
        head = [*self._system(), *self._tools()]
        records = list(self._records())
        if not (conversation or records):
            raise InvalidInput("there are no messages")
        self.templated = self.given.records is not None and self.settings.templates.holds_question
        if self.templated and not self.question:
            raise InvalidInput("the prompt template holds {question}, but there is no user message")
        ordered = [*conversation]
        if records:
            ordered = sorted([*conversation, *records], key=lambda item: item.position)
        self.items = {item.id: item for item in (*head, *ordered)}
        self.pinned = {item.id for item in self.items.values() if item.pinned}

    @property
    def locked(self) -> dict[str, str]:
        """Items that no policy may drop, each with the reason."""
        reasons = (
            (self.opener, "step that opens the thinking"),
            (self.question if self.templated else None, "question"),
            (self.latest, "latest step"),
        )
        return {item.id: reason for item, reason in reasons if item}

    @property
    def records_at(self) -> int:
        """Records stand just before the latest user message, so the history before them stays cached."""
        anchor = self.question or next((i for i in self.transcript.items if i.kind != "system"), None)
        return anchor.position[0] if anchor else len(self.transcript.messages)

    def framing(self) -> int:
        """What the request costs apart from its items."""
        framing = self.counter.framing
        tokens = framing.request + (framing.tools if self.schemas else 0)
        if self.templated or self.records:
            tokens += self.counter.text(self.settings.templates.render([], ""))
            tokens += 0 if self.templated else framing.message
        return tokens

    def record_item(self, item_id: str, record: Record, position: Position) -> Item:
        line = self.settings.templates.line(record.id, record.text)
        tokens = self.counter.text(line + "\n")
        part = Part("record", record.text, tokens, record.id)
        return Item(item_id, "record", (part,), tokens, digest_of(line), position, record.pinned)

    def _thinking_opener(self) -> Item | None:
        """With manual thinking, an open tool loop must begin with its thinking block."""
        opener = None
        for item in reversed(self.transcript.items):
            if item.kind == "message":
                break
            opener = item if item.kind == "step" else opener
        return opener if opener and opener.messages[0].thinking else None

    def _system(self) -> Iterator[Item]:
        system = self.given.system
        if system:
            native = system if isinstance(system, BaseMessage) else {"role": "system", "content": system}
            read = read_message(native, "system", self.counter)
            yield Item(
                "system", "system", read.parts, read.tokens, read.digest, (-2, MESSAGE, 0), messages=(read,)
            )

    def _tools(self) -> Iterator[Item]:
        tools, names = self.given.tools or (), _Names("tool")
        replies = () if self.given.reply_schema is None else (self.given.reply_schema,)
        for index, tool in enumerate((*tools, *replies)):
            schema = _schema(tool, index)
            body = schema["function"] if isinstance(schema.get("function"), dict) else schema
            name = str(body.get("name") or body.get("title") or body.get("type") or index)
            item_id, text = names.unique(name), to_json(schema)
            self.schemas[item_id] = schema
            if index < len(tools):
                self.tools[item_id] = tool
            tokens = self.counter.text(text) + self.counter.framing.tool
            parts = (Part("tool", text, tokens, name),)
            yield Item(item_id, "tool", parts, tokens, digest_of(text), (-1, MESSAGE, index))

    def _records(self) -> Iterator[Item]:
        names, at = _Names("record"), self.records_at
        for index, record in enumerate(read_records(self.given.records or ())):
            item_id = names.unique(record.id)
            self.records[item_id] = record
            yield self.record_item(item_id, record, (at, RECORD, index))


def _schema(tool: Any, index: int) -> dict[str, Any]:
    try:
        return dict(plain(tool) if isinstance(tool, Mapping) else convert_to_openai_tool(tool))
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"tool {index}: expected a schema, a LangChain tool or a function") from error


class _Names:
    """Chunks of one document share its id, so repeats are numbered."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._uses: collections.Counter[str] = collections.Counter()

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return f"{self._kind}:{name}" if self._uses[name] == 1 else self.unique(f"{name}#{self._uses[name]}")

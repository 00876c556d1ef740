"""Turns a draft into the request that is sent, in the caller's format, and measures it."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from turnbudget.harness.draft import Draft
from turnbudget.harness.edits import EditLog
from turnbudget.harness.items import RECORD, Item
from turnbudget.harness.messages import Message, digest_of, read_message, read_system
from turnbudget.harness.native import PINNED, new_message, without_pin
from turnbudget.harness.records import Record
from turnbudget.harness.request import Request
from turnbudget.harness.rewriting import with_texts, without_thinking
from turnbudget.harness.store import SessionState
from turnbudget.harness.system_text import extended, takes_system_apart

GAP = "[earlier messages omitted]"
NO_THINKING = "[reasoning omitted]"
LINES = {"system": "system", "tool": "tools", "record": "records", "note": "notes"}


class Slot(NamedTuple):
    """One message of the rendered request."""

    native: Any
    message: Message
    line: str  # its line item in the ledger
    item_id: str | None = None
    as_given_at: int | None = None  # its place in the caller's list, if it is sent as given


@dataclass(frozen=True)
class Rendered:
    draft: Draft
    slots: Sequence[Slot]
    system: Any
    tools: Sequence[Any]
    records: Sequence[Record]
    lines: dict[str, int]
    exact: bool
    sent: tuple[str, ...]  # a digest for the head, then one for each slot
    unchanged: int  # how many of those are as in the session's last request
    unthinking: frozenset[str]

    @property
    def tokens(self) -> int:
        return sum(self.lines.values())


def render(draft: Draft, state: SessionState) -> Rendered:
    request, log, present = draft.request, draft.log, draft.present
    records = _presented_records(request, log, present)
    slots = list(_bridged(request, _slots(request, present, records)))

    head = [item for item in present if item.position[0] < 0]
    sent = (digest_of("".join(item.digest for item in head)), *(slot.message.digest for slot in slots))
    unchanged = next((i for i, (a, b) in enumerate(zip(sent, state.sent, strict=False)) if a != b), None)
    unchanged = min(len(sent), len(state.sent)) if unchanged is None else unchanged
    unthinking = _drop_unbound_thinking(request, log, slots, state, unchanged)

    tools = [item for item in head if item.kind == "tool"]
    tool_tokens = sum(item.tokens for item in tools) + (request.counter.framing.tools if tools else 0)
    system_text, system = _with_rules(request, slots)
    schemas = [request.schemas[item.id] for item in tools]
    size = request.counter.request([slot.message for slot in (*system, *slots)], schemas, tool_tokens)

    lines = collections.Counter(tools=sum(item.tokens for item in tools))
    for slot in (*system, *slots):
        lines[slot.line] += slot.message.tokens - slot.message.media - slot.message.overhead
        lines["media"] += slot.message.media
    lines["playbook"] = min(lines["system"], request.counter.text(request.rules.text))
    lines["system"] -= lines["playbook"]
    if request.templated:  # one message holds the question, the records and the template's own words
        lines["records"] = min(lines["messages"], sum(i.tokens for i in present if i.kind == "record"))
        lines["messages"] -= lines["records"]
    return Rendered(
        draft=draft,
        slots=slots,
        system=system_text,
        tools=[request.tools[item.id] for item in tools if item.id in request.tools],
        records=records,
        lines=itemise(lines, size.tokens, request.settings.reserve),
        exact=size.exact,
        sent=sent,
        unchanged=unchanged,
        unthinking=unthinking,
    )


def itemise(lines: collections.Counter[str], total: int, reserve: int) -> dict[str, int]:
    """Every line item, adding up to `total` plus the reserve. Overhead is what no other explains."""
    names = ("system", "playbook", "tools", "records", "notes", "messages", "media")
    listed = {name: lines[name] for name in names}
    overhead = total - sum(listed.values())
    if overhead < 0:  # joined texts, or a template's own way of writing tools, can be smaller than the parts
        for name in sorted(names, key=lambda name: (name != "tools", -listed[name])):
            share = min(listed[name], -overhead)
            listed[name], overhead = listed[name] - share, overhead + share
    return {**listed, "overhead": overhead, "reserve": reserve}


def _with_rules(request: Request, slots: list[Slot]) -> tuple[Any, list[Slot]]:
    """The system text to send beside the messages, and its slot. Rules join it, or else the first slot."""
    system, rules = request.given.system, request.rules.text
    if rules and takes_system_apart(request):
        system = extended(system, rules)
    elif rules and slots[0].message.role == "system" and not slots[0].message.link:
        native = extended(slots[0].native, rules)
        slots[0] = slots[0]._replace(native=native, message=read_message(native, "m0", request.counter))
    elif rules:
        slots.insert(0, _new_slot(request, "system", rules, "system"))
    return system, [Slot(system, read_system(system, request.counter), "system")] if system else []


def _presented_records(request: Request, log: EditLog, present: Sequence[Item]) -> list[Record]:
    rank = {item_id: place for place, item_id in enumerate(log.ranking)}
    records = []
    for item in sorted((i for i in present if i.kind == "record"), key=lambda i: rank.get(i.id, len(rank))):
        record = request.records.get(item.id) or Record(item.parts[0].source, item.text)
        records.append(record if record.text == item.text else replace(record, text=item.text))
    return records


def _slots(request: Request, present: Sequence[Item], records: Sequence[Record]) -> Iterator[Slot]:
    templates = request.settings.templates
    records_shown = request.templated
    for item in present:
        if item.position[0] < 0:
            continue
        if item.position[1] == RECORD:
            if not records_shown:
                records_shown = True
                yield _new_slot(request, "user", templates.render(records, ""), "records")
        elif item.kind == "note":
            yield _new_slot(request, "user", item.text, "notes")
        elif request.templated and request.question and item.id == request.question.id:
            prompt = replace(item.parts[0], text=templates.render(records, item.text))
            yield from _own_slots(request, replace(item, parts=(prompt,)))
        else:
            yield from _own_slots(request, item)


def _own_slots(request: Request, item: Item) -> Iterator[Slot]:
    line = LINES.get(item.kind, "messages")
    rewritten = item is not request.items[item.id]
    parts = iter(item.parts)
    for index, message in enumerate(item.messages, item.position[0]):
        native = request.given.messages[index]
        if PINNED in message.fields:
            native = without_pin(native)
        pairs = zip(message.parts, parts, strict=False) if rewritten else ()
        if changes := [
            (old, new.text) for old, new in pairs if (old.text, old.tokens) != (new.text, new.tokens)
        ]:
            native = with_texts(native, changes)
            yield Slot(native, read_message(native, f"m{index}", request.counter), line, item.id)
        else:
            yield Slot(native, message, line, item.id, index)


def _new_slot(request: Request, role: str, text: str, line: str) -> Slot:
    native = new_message(role, text, like=next(iter(request.given.messages), None))
    return Slot(native, read_message(native, line, request.counter), line)


def _bridged(request: Request, slots: Iterator[Slot]) -> Iterator[Slot]:
    """Marks a gap wherever a cut left an order of roles that a provider refuses."""
    originals = request.transcript.messages
    before = inside = None
    for slot in slots:
        role = slot.message.role
        if role == "assistant" and before in (None, "assistant") and slot.item_id != inside:
            item = request.items[slot.item_id or ""]
            start = item.position[0]
            earlier = (originals[i].role for i in range(start - 1, -1, -1) if originals[i].role != "system")
            as_given = next(earlier, None) == before
            if not as_given and (before is None or item.calls or request.counter.alternates):
                yield _new_slot(request, "user", GAP, "notes")
        elif role == before == "user" and request.counter.alternates:
            yield _new_slot(request, "assistant", "[noted]", "notes")
        yield slot
        before, inside = before if role == "system" else role, slot.item_id


def _drop_unbound_thinking(
    request: Request, log: EditLog, slots: list[Slot], state: SessionState, unchanged: int
) -> frozenset[str]:
    """Removes thinking that was signed behind another prefix than the one it would now follow."""
    if request.settings.keep_thinking or not any(slot.message.thinking for slot in slots):
        return frozenset()
    if state.edited:  # new replies were written behind the last request, so they hold if it does
        known = max(0, unchanged - 1)
        intact = unchanged == len(state.sent)
        expected = state.history[0]
    else:  # all were written behind the history as given
        known, expected = 0, 0
        intact = not (request.rules.text or any(tool_id in log.changes for tool_id in request.tools))
    stripped = set()
    for place, slot in enumerate(slots):
        if place < known:
            holds = slot.item_id not in state.unthinking
        else:
            holds = (
                intact and slot.item_id is not None and request.items[slot.item_id].position[0] == expected
            )
            intact, expected = intact and slot.as_given_at == expected, expected + 1
        if slot.message.thinking and not holds:
            native = without_thinking(slot.native, NO_THINKING)
            slots[place] = slot._replace(
                native=native, message=read_message(native, slot.line, request.counter)
            )
            stripped.add(slot.item_id or "")
            intact = intact and place < known
    return frozenset(stripped)

"""Turns a draft into the request that is sent, in the caller's format, and measures it."""

import collections
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from turnbudget.harness.conversation.items import Position, fingerprint_of
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.errors import BudgetExceeded
from turnbudget.harness.formats.reading import read_system
from turnbudget.harness.render.cache_markers import Marked, with_markers
from turnbudget.harness.render.provider_rules import (
    in_valid_order,
    stale_thinking,
    with_compaction_first,
    with_paired_late_results,
    with_unbroken_loops,
    without_thinking_of,
)
from turnbudget.harness.render.reported_size import size_by_reports
from turnbudget.harness.render.slots import LINE_ITEMS, Slot, new_slot, slots_of, with_rules
from turnbudget.harness.request.call import Sendable
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.request.request import Request


@dataclass(frozen=True)
class Rendered:
    draft: Draft
    slots: Sequence[Slot]  # without our cache markers
    system: Any
    tools: list[Any] | None  # None if the caller gave none
    records: Sequence[Record]
    lines: dict[str, int]  # the tokens of each line item in the ledger
    exact: bool
    counted: int  # our own count, before the provider's reports corrected the `lines`
    fingerprints: tuple[str, ...]  # one for the system text and the tools together, then one for each slot
    unchanged: int  # how many of those are as in the session's last request
    lost_thinking: frozenset[str]  # the ids of the items that are sent without their thinking

    @property
    def request(self) -> Request:
        return self.draft.request

    @property
    def tokens(self) -> int:
        return sum(self.lines.values())

    @property
    def size(self) -> int:
        """Without the reserve."""
        return self.tokens - self.lines["reserve"]

    def marked(self, is_aside: bool = False) -> Marked:
        """The system text and the slots as they are sent."""
        # How many leading slots the last request had too. `unchanged` counts fingerprints, of which system
        # text and tools have one without a slot, while a slot that holds only the rules has none.
        shared = self.unchanged + len(self.slots) - len(self.fingerprints) if self.unchanged else 0
        return with_markers(self.draft, self.tools or (), self.system, self.slots, shared, is_aside)


def render(draft: Draft, question: str = "") -> Rendered:
    """`question` is for a side request, and is added as the last user message."""
    request, records = draft.request, _presented_records(draft)
    present = with_unbroken_loops(request, draft.present)
    slots = with_paired_late_results(request, slots_of(request, present, draft.log.gone, records))
    if question:
        slots.append(new_slot(request, "user", question, "notes"))
    slots = list(in_valid_order(request, with_compaction_first(draft, slots)))

    head_fingerprint = fingerprint_of("".join(item.fingerprint for item in draft.head))
    fingerprints = (head_fingerprint, *[slot.message.fingerprint for slot in slots])
    unchanged = sum(itertools.takewhile(bool, map(operator.eq, fingerprints, request.last.sent)))
    if stale := stale_thinking(request, draft.log, slots, unchanged):
        slots = without_thinking_of(stale, request, slots)
    system, slots = with_rules(request, slots)
    lines, exact = _measure(draft, system, slots)
    counted = sum(lines.values()) - lines["reserve"]
    lines = corrected(lines, counted, size_by_reports(draft, slots, fingerprints, unchanged, counted))

    shown = {item.id for item in draft.head}
    tools = None if request.arguments.tools is None else request.toolset.natives(shown)
    return Rendered(
        draft, slots, system, tools, records, lines, exact, counted, fingerprints, unchanged, stale
    )


def untrimmed_lines(request: Request) -> dict[str, int]:
    """The line items before any cut, as sums of parts, since rendering a whole history is slow."""
    lines: collections.Counter[str] = collections.Counter()
    totals = request.transcript.totals
    total = request.framing() + totals.tokens + sum(item.tokens for item in request.extras)
    for item in request.extras:
        if item.messages:
            totals = totals.plus(item.messages[0])
        else:
            lines["playbook" if item.holds_rules else LINE_ITEMS[item.kind]] += item.tokens
    lines["system"], lines["media"] = totals.system, totals.media
    lines["messages"] = totals.tokens - totals.system - totals.media - totals.overhead
    return _itemised(lines, total, request.settings.reserve)


def _itemised(lines: collections.Counter[str], total: int, reserve: int) -> dict[str, int]:
    """Every line item, adding up to `total` plus the reserve. Overhead is what no other explains."""
    names = ("system", "playbook", "tools", "records", "notes", "messages", "media")
    listed = {name: lines[name] for name in names}
    overhead = total - sum(listed.values())
    if overhead < 0:  # joined texts, or a template's own way of writing tools, can be smaller than the parts
        for name in sorted(names, key=lambda name: (name != "tools", -listed[name])):
            share = min(listed[name], -overhead)
            listed[name], overhead = listed[name] - share, overhead + share
    return {**listed, "overhead": overhead, "reserve": reserve}


def _measure(draft: Draft, system: Any, slots: Sequence[Slot]) -> tuple[dict[str, int], bool]:
    """The request's line items, and whether their sum is exact."""
    request, counter = draft.request, draft.request.counter
    if system:
        slots = [Slot(system, read_system(system, counter), "system"), *slots]
    tools = [item for item in draft.head if item.kind == "tool"]
    lines = collections.Counter(tools=sum(item.tokens for item in tools))
    messages = [slot.message for slot in slots]
    lines["tools"] += request.toolset.loaded_tokens(messages)
    size = counter.request(
        messages,
        [request.toolset.schemas[item.id] for item in tools if item.tokens],
        lines["tools"] + counter.framing.tools if tools else 0,
    )
    for line, run in itertools.groupby(slots, operator.attrgetter("line")):
        of_line = [slot.message for slot in run]
        lines[line] += sum([message.tokens - message.media - message.overhead for message in of_line])
    lines["media"] = sum([message.media for message in messages])
    in_system = min(lines["system"], counter.text(request.rules.text))
    lines["playbook"] += in_system
    lines["system"] -= in_system
    if request.templated:  # one message holds the question, the records and the template's own words
        records = sum(item.tokens for item in draft.present if item.kind == "record")
        lines["records"] = min(lines["messages"], records)
        lines["messages"] -= lines["records"]
    return _itemised(lines, size.tokens, request.settings.reserve), size.exact


def corrected(lines: dict[str, int], counted: int, size: int) -> dict[str, int]:
    """The line items, where a request that we `counted` has proved to take `size`.

    The provider reports one number. A saving is shared among all items, and an excess goes to media.
    """
    if size >= counted:
        return {**lines, "media": lines["media"] + size - counted}
    smaller = collections.Counter({name: tokens * size // counted for name, tokens in lines.items()})
    return _itemised(smaller, (sum(lines.values()) - lines["reserve"]) * size // counted, lines["reserve"])


def _presented_records(draft: Draft) -> list[Record]:
    rank = {item_id: place for place, item_id in enumerate(draft.log.ranking)}
    items = [item for item in draft.present if item.kind == "record"]
    records = []
    for item in sorted(items, key=lambda item: rank.get(item.id, len(rank))):
        record = draft.request.records.get(item.id) or Record(item.parts[0].source, item.text)
        records.append(record if record.text == item.text else replace(record, text=item.text))
    return records


def side_request(draft: Draft, end: Position, question: str) -> Sendable:
    """The draft's items up to `end`, and then the question. It must fit the budget, as any request must.

    It starts as the session's last request did, so that it is read from the prompt cache.
    """
    request, rendered = draft.request, render(draft.until(end), question)
    if rendered.tokens > request.settings.budget:
        raise BudgetExceeded(request.settings.budget, rendered.lines)
    marked = rendered.marked(is_aside=True)
    messages = [slot.native for slot in marked.slots]
    return Sendable(request.arguments, messages, rendered.tools, marked.system, marked.mark_after)

"""The classic policies, which keep the task and the pins and call no model."""

import re
from collections.abc import Iterator
from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from turnbudget.harness.conversation.edits import Drop, Edit, Fold, Rewrite
from turnbudget.harness.conversation.items import Item, Part, searchable_text, span_of
from turnbudget.harness.errors import EmptySelection
from turnbudget.harness.policy import BasePolicy, View
from turnbudget.harness.text import bm25, sentences
from turnbudget.policies.digest.handover import Handover, Sizes
from turnbudget.policies.shared.choosing import (
    best_first,
    free_room,
    ids_not_fitting,
    in_stages,
    items_outside,
    outside_window,
    protected_ids,
    question_text,
    those_fitting,
    wanted_ids,
    wanted_with_preamble,
)
from turnbudget.policies.shared.quoting import arguments_of, described, quoted
from turnbudget.policies.shared.speakers import voices
from turnbudget.policies.shrink.parts import cut_marker, cut_results, shares, shrunk


class Cap(BasePolicy):
    """Cuts the results of a step that cannot fit beside what is required, to `share` of that room.

    Arguments are never cut. If they are what is too large, the latest step is folded into words.

    `keep_task` keeps the first user message. It then counts as required.
    """

    share: float = Field(default=0.5, gt=0, le=1)
    keep_task: bool = True

    def edits(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        staying = protected_ids(view, self.keep_task)
        locked = [item for item in view.items if item.id in view.locked and _cappable(item)]
        room = free_room(view, staying - {item.id for item in locked})
        if sum(item.tokens for item in locked) > room:
            for item, allowed in zip(locked, shares([item.tokens for item in locked], room), strict=True):
                edits = list(self._cap(item, allowed, view))
                yield from edits
                view = view.after(edits)
        left = free_room(view, protected_ids(view, self.keep_task))
        for item in view.items:
            if item.tokens > room and item.id not in staying and _cappable(item):
                yield from self._cap(item, left, view)

    def _cap(self, item: Item, room: int, view: View) -> Iterator[Edit]:
        if item.tokens <= room:
            return
        if cuts := cut_results(item, room, self.share, view):
            yield from cuts
        elif view.latest and item.id == view.latest.id and not item.awaits_results:
            text, quotes = _in_words(view.given[item.id], int(self.share * room), view)
            if view.count(text) + view.note_overhead < item.tokens:
                yield Fold([item.id], text, "step too large", quotes=quotes)


def _cappable(item: Item) -> bool:
    return item.kind == "step" and not item.pinned


def _in_words(step: Item, room: int, view: View) -> tuple[str, list[tuple[str, str]]]:
    """The step as one text, and what that quotes of each message."""
    lines = [f"[Step {step.id} was carried out, but is too large to show. Its results are quoted as data.]"]
    results = [(part, part.call) for part in step.parts if part.call]
    heads = [
        f"{described(call.name, arguments_of(call))} {'failed' if part.failed else 'returned'}: "
        for part, call in results
    ]
    spoken = ((part, voice) for part in step.parts if part.role == "user" for voice in voices(step, part))
    said = [(part.source, f"{voice.speaker}: {quoted(voice.text)}") for part, voice in spoken]
    room -= view.count("\n".join([*lines, *heads, *(line for _, line in said)]))
    sizes, quotes = [part.tokens for part, _ in results], [(f"m{span_of(step.id).start}", h) for h in heads]
    for (part, _), head, allowed in zip(results, heads, shares(sizes, room), strict=True):
        shown = part.text if part.tokens <= allowed and not part.media else shrunk(part, allowed, view)
        lines.append(head + quoted(shown))
        quotes += [(part.source, quoted(shown))] if shown != cut_marker(part) else []
    return "\n".join([*lines, *(line for _, line in said)]), quotes + said


class Protected(BasePolicy):
    """Required items and the task first, then the most recent.

    With `fill` below 1 it cuts deeper and so less often, which spares the prompt cache.

    `fill` is the share of the free room that is left full after a cut. `keep_task` keeps the first user
    message.
    """

    keep_task: bool = True
    fill: float = Field(default=1.0, gt=0, le=1)

    def edits(self, view: View) -> Iterator[Edit]:
        return in_stages(view, Cap(keep_task=self.keep_task).edits, self._window)

    def _window(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        if oldest := outside_window(view, wanted_with_preamble(view, self.keep_task), self.fill):
            yield Drop([item.id for item in oldest], "oldest")


class Mask(BasePolicy):
    """On overflow, all old tool results become placeholders at once, which spares the prompt cache.

    The newest `keep` steps are masked only if that is not enough. As the last policy of a chain it then goes
    on as `protected`.

    `tools` names the only tools to mask, and `exclude` those never to mask. `placeholders` gives a tool its
    own text. `fill` is the share of the free room that is left full after a cut. `keep_task` keeps the first
    user message.
    """

    keep: int = Field(default=3, ge=1)
    tools: tuple[str, ...] | None = None  # mask only these
    exclude: tuple[str, ...] = ()
    placeholders: dict[str, str] = Field(default_factory=dict)  # by tool
    keep_task: bool = True
    fill: float = Field(default=0.7, gt=0, le=1)

    def edits(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        before = view
        for keep in (self.keep, 1):
            if not view.fits:
                masked = list(self._mask(view, keep))
                yield from masked
                view = view.after(masked)
        if view.final and not view.fits:
            yield from Protected(keep_task=self.keep_task, fill=self.fill).edits(view)
        elif view.final and self._gains_too_little(before, view):
            oldest = outside_window(view, wanted_with_preamble(view, self.keep_task), self.fill)
            yield Drop([item.id for item in oldest], "oldest")

    def _gains_too_little(self, before: View, after: View) -> bool:
        """Whether masking again won so little that nearly every turn would rewrite the prefix."""
        again = any(item is not before.given.get(item.id) for item in before.items)
        return again and after.room - after.used < (1 - self.fill) * after.room / 2

    def _mask(self, view: View, keep: int) -> Iterator[Edit]:
        for step in [item for item in view.items if item.kind == "step"][:-keep]:
            for index, part in enumerate(() if step.pinned else step.parts):
                if not part.call or (name := part.call.name) in self.exclude:
                    continue
                ending = "error" if part.failed else "result"
                placeholder = self.placeholders.get(name) or f"[old {ending} masked: {part.source}]"
                if (self.tools is None or name in self.tools) and view.count(placeholder) < part.tokens:
                    yield Rewrite(step.id, placeholder, "old result masked", index)


class Retrieval(BasePolicy):
    """Required items and the task first, then the best matches for the latest user message.

    Matches are by BM25, and stay in time order. `query` is matched in place of that message. `keep_task`
    keeps the first user message.
    """

    keep_task: bool = True
    query: str | None = None

    def edits(self, view: View) -> Iterator[Edit]:
        return in_stages(view, Cap(keep_task=self.keep_task).edits, self._select)

    def _select(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        staying = wanted_with_preamble(view, self.keep_task)
        items = items_outside(view, staying)
        scores = bm25(self.query or question_text(view), list(map(searchable_text, items)))
        ranked = [items[place] for place in best_first(scores)]
        if left_out := ids_not_fitting(ranked, free_room(view, staying)):
            yield Drop(left_out, "no room after better matches", lasting=False)


Role = Literal["record", "tool", "user", "assistant"]
NO_MATCH = "[no line matches the filter]"


class Filter(BasePolicy):
    """Keeps the lines that start with `prefix` or hold `pattern`, whatever the budget.

    Of required messages, only the latest results are filtered. No match anywhere raises `EmptySelection`.

    `prefix` is a text or several, and `pattern` a regular expression: without either, `InvalidInput` is
    raised. `roles` says whose texts are filtered. `keep_task` keeps the first user message.
    """

    prefix: str | tuple[str, ...] = ()
    pattern: str | None = None
    roles: tuple[Role, ...] = get_args(Role)
    keep_task: bool = True

    @model_validator(mode="after")
    def _has_a_test(self) -> Self:
        if not (self.prefix or self.pattern):
            raise ValueError("give a prefix or a pattern, as in filter(prefix='ERROR')")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self

    def edits(self, view: View) -> Iterator[Edit]:
        spared = protected_ids(view, self.keep_task) | ({view.question.id} if view.question else set())
        candidates = [part for item in view.given.values() for _, part in self._parts(item, spared)]
        if candidates and not any(self._lines(part.text) for part in candidates):
            raise EmptySelection("no line matches")
        for item in view.items:
            for index, part in self._parts(item, spared):
                lines = self._lines(part.text)
                if not (lines or part.call):
                    yield Drop([item.id], "no line matches the filter", lasting=False)
                elif part.text != (text := "\n".join(lines) or NO_MATCH) and lines != part.text.splitlines():
                    yield Rewrite(item.id, text, "lines filtered", index, lasting=False)

    def _parts(self, item: Item, spared: frozenset[str]) -> Iterator[tuple[int, Part]]:
        whole = item.kind in ("message", "record") and item.id not in spared
        for index, part in enumerate(item.parts):
            if part.role in self.roles and (whole or (part.call and not item.pinned)):
                yield index, part

    def _lines(self, text: str) -> list[str]:
        return [
            line
            for line in text.splitlines()
            if line.strip()
            and (
                (self.prefix and line.startswith(self.prefix))
                or (self.pattern and re.search(self.pattern, line))
            )
        ]


REASON = "compacted into a summary"


class Summary(BasePolicy):
    """On overflow, compacts records into one record and older messages into excerpts, by rule.

    The messages are cut to `fill` of the free room, of which the excerpts get at least `share`.

    No model is called. `keep_task` keeps the first user message.
    """

    keep_task: bool = True
    share: float = Field(default=0.5, gt=0, le=1)
    fill: float = Field(default=0.8, gt=0, le=1)

    def edits(self, view: View) -> Iterator[Edit]:
        cap = Cap(keep_task=self.keep_task)
        return in_stages(view, cap.edits, self._compact_records, self._compact_messages)

    def _compact_records(self, view: View) -> Iterator[Edit]:
        staying = wanted_ids(view, self.keep_task)
        records = [item for item in items_outside(view, staying) if item.kind == "record"]
        size = sum(item.tokens for item in records)
        room = max(view.room - view.used + size, free_room(view, staying) // 2)
        if not records or size <= room:
            return
        sources = [source for item in records for source in view.sources(item)]
        # A repeated sentence stands where it was last said.
        found = list(dict.fromkeys(reversed([s for item in sources for s in sentences(item.text)])))[::-1]
        order = best_first(bm25(question_text(view), found))
        opening = f"Merged from {len(sources)} {'records' if len(sources) > 1 else 'record'}:"
        room -= view.rewritten(records[0], f"summary {opening}").tokens
        places = those_fitting(order, lambda place: view.count(found[place] + "\n"), room)
        chosen = [found[place] for place in sorted(places)]
        ids = [item.id for item in records]
        if not chosen:
            yield Drop(ids, "no room for a summary")
            return
        shown = set(chosen)
        quotes = [(item.id, s) for item in sources for s in dict.fromkeys(sentences(item.text)) if s in shown]
        yield Fold(ids, " ".join([opening, *chosen]), REASON, quotes=quotes)

    def _compact_messages(self, view: View) -> Iterator[Edit]:
        staying = wanted_ids(view, self.keep_task) | {item.id for item in view.items if item.kind == "record"}
        old = outside_window(view, staying, self.fill * (1 - self.share))
        if view.fits or not old:
            return
        free = free_room(view, staying)
        newer = view.used - (view.room - free) - sum(item.tokens for item in old)
        handover = Handover(old, Sizes.fixed(int(self.fill * free) - newer), view)
        handover.fill()
        yield from handover.edits(REASON)

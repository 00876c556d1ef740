"""The `digest` policy: which messages stay whole, and how much room the digest of the others gets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import Field

from turnbudget.harness.conversation.edits import Edit, ModelSummary, Rewrite
from turnbudget.harness.conversation.items import Item
from turnbudget.harness.policy import BasePolicy, View
from turnbudget.policies.digest.handover import FEW_EXCERPTS, Handover, Sizes, is_digest, quoted_in
from turnbudget.policies.digest.reading import ItemReader
from turnbudget.policies.digest.summary_note import note_size, summary_so_far
from turnbudget.policies.shared.choosing import (
    WHOLE_STEP,
    count_fitting,
    free_room,
    in_stages,
    items_outside,
    protected_ids,
    wanted_ids,
)
from turnbudget.policies.shrink.parts import cut_marker, cut_results, shares, shrunk

REASON = "folded into the digest"

# Shares of the room.
IN_HAND = 0.2  # kept for the newest steps, which stay whole; the digest never takes it
SAID = 0.1  # what the agent said and did
WORKING_SET = 0.8  # for the newest steps, once the agent has shown that it needs several results at once

LEAST_FILLED = 16_000  # tokens that a cut leaves if `fill` allows; excerpts make up any shortfall
LEAST_DIGEST = 60  # tokens, in which at least the gaps can be marked
CALL_LINE = 40  # tokens; about what a call takes in a digest, with its outcome


class Plan(NamedTuple):
    folded: list[Item]
    sizes: Sizes  # of their digests
    free: int  # the tokens of room that are left beside the items which are not folded

    @property
    def folds_more(self) -> bool:
        """Whether it would do more than write the earlier notes again."""
        return any(item.kind != "note" for item in self.folded)

    def sparing(self, items: Sequence[Item]) -> "Plan":
        """With these items left as they are."""
        ids, size = {item.id for item in items}, sum(item.tokens for item in items)
        usual = min(max(self.sizes.usual - size, self.sizes.usual // 2), self.free - size)
        sizes = Sizes(usual, *(max(usual, larger - size) for larger in self.sizes[1:]))
        return Plan([item for item in self.folded if item.id not in ids], sizes, self.free - size)


class Digest(BasePolicy):
    """On overflow, folds older messages into a digest and cuts to `fill`, leaving room to append.

    Args:
        keep_task: Keeps the first user message.
        fill: The most of the free room that is left full after a cut. What the agent was told may exceed
            that, by up to half of the room that would stay empty.
        keep: The names of tools whose results stay word for word, like what the user said.
    """

    keep_task: bool = True
    fill: float = Field(default=0.6, gt=0, le=1)
    keep: tuple[str, ...] = ()

    def edits(self, view: View) -> Iterator[Edit]:
        return in_stages(view, self.cut_oversized, self._fold)

    def _fold(self, view: View) -> Iterator[Edit]:
        if view.fits and not cuts_for_free(view):
            return
        plan = self.plan(view)
        if plan.folds_more or not view.fits:
            yield from self.handover(plan, summary_so_far(plan.folded, view), view).edits(REASON)

    def handover(self, plan: Plan, summary: ModelSummary, view: View) -> Handover:
        """Makes the digest. If a model's summary does not fit, tries all the free room, then omits it."""
        usual, limit, most = plan.sizes
        beside_summary = min(plan.free, note_size(summary, view) + usual // 2) if summary.text else 0
        for larger in (max(limit, beside_summary), plan.free):
            handover = Handover(plan.folded, Sizes(usual, larger, max(larger, most)), view, self.keep)
            handover.fill(summary)
            if handover.has_summary or not summary.text:
                return handover
        return self.handover(plan, ModelSummary(), view)

    def plan(self, view: View) -> Plan:
        staying, newest = self._staying(view), 0
        total = free_room(view, staying)
        if (step := view.unread_step) and not self._crowds(step, total, view):
            staying, newest = staying | {step.id}, step.tokens
        older = items_outside(view, staying)

        # What was just recalled counts as filled, or the next cut would come that much sooner.
        recalled = sum(item.tokens for item in _for_this_question(view) if item.kind == "note")
        filled = max(self.fill * (total + recalled) - recalled, self.fill * total / 2)
        # What the agent was told may also take half of the room that would stay empty.
        most_told = (filled + total - recalled) / 2
        least_in_hand = min(IN_HAND * total, filled / 2)
        said = _said_and_done(older, view)
        # A large room is not filled for the sake of it, since all that stays is paid for on every turn.
        filled = min(filled, max(LEAST_FILLED, least_in_hand + min(said, SAID * total) + FEW_EXCERPTS / 2))
        in_hand = max(least_in_hand, filled - said - LEAST_FILLED / 4)
        for_steps = WORKING_SET * total if _fetches_again(view) else in_hand
        whole = _newest_within(older, for_steps - newest, view)
        kept = newest + sum(item.tokens for item in whole)
        # A large newest step does not count as filled, since the next cut will take it away.
        counted, free = min(kept, in_hand), total - kept
        # Conclusions may also take half of the room that would stay empty, now that `filled` is capped.
        most_concluded = (filled + total - recalled) / 2
        usual, limit, most = (int(min(size - counted, free)) for size in (filled, most_concluded, most_told))
        # On a small budget excerpts may pass `fill` by a third, though the next cut then comes sooner.
        # An eighth of the budget stays empty, which matters where system text and tools take most of it.
        with_excerpts = min(4 / 3 * filled, LEAST_FILLED, total - view.budget / 8)
        usual = max(usual, min(limit, int(with_excerpts - counted)))
        most = max(usual, most, min(free, LEAST_DIGEST))
        return Plan(older[: len(older) - len(whole)], Sizes(usual, max(usual, limit), most), free)

    def _staying(self, view: View) -> frozenset[str]:
        """The ids that are not folded, leaving aside the unread step."""
        staying = wanted_ids(view, self.keep_task) | {item.id for item in _for_this_question(view)}
        return staying - {step.id} if (step := view.unread_step) else staying

    def _crowds(self, step: Item, room: int, view: View) -> bool:
        """Whether a step leaves no room for anything else even when cut, and so has to join the digest."""
        is_locked = step.id in view.locked
        if is_locked:
            room = free_room(view, protected_ids(view, self.keep_task)) + step.tokens
        must_stay = step.pinned or (is_locked and step.awaits_results)
        return not must_stay and step.tokens > (1 + WORKING_SET) / 2 * room

    def cut_oversized(self, view: View) -> Iterator[Edit]:
        """Cuts what must stay in the request but is too large for it: the first message, and the newest."""
        return in_stages(view, self._cut_task, self._cut_newest, self._cut_unread)

    def _cut_task(self, view: View) -> Iterator[Edit]:
        task = next((item for item in view.items if view.task and item.id == view.task.id), None)
        if view.fits or task is None or task.pinned or not (self.keep_task or task.id in view.locked):
            return
        room = free_room(view, {item.id for item in view.items if item.pinned or item.id == "notes"})
        others = view.used - (view.room - room) - task.tokens
        # The task is the user's own words, so it is cut only if it leaves no room to work at all.
        if room - task.tokens < min(others, 8 * CALL_LINE, IN_HAND / 2 * room) and 2 * task.tokens > room:
            yield from _cut_message(task, int(self.fill * room), view)

    def _cut_newest(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        newest = [i for i in view.items if i.id in view.locked and i.messages and not i.pinned]
        protected = protected_ids(view, self.keep_task)
        room = free_room(view, protected - {item.id for item in newest})
        others = sum(item.tokens for item in items_outside(view, protected))
        share = WORKING_SET if _fetches_again(view) else WHOLE_STEP
        for item, allowed in zip(newest, shares([item.tokens for item in newest], room), strict=True):
            if item.kind == "step":
                overhead = sum(message.overhead for message in item.messages)
                if item.tokens > (most := min(allowed, max(int(share * room) + overhead, room - others))):
                    yield from cut_results(item, most, 1, view) or cut_results(item, allowed, 0.5, view)
            elif item.tokens > allowed and item is not view.task:
                yield from _cut_message(item, max(int(self.fill * allowed), allowed - others), view)

    def _cut_unread(self, view: View) -> Iterator[Edit]:
        """A step that a user message follows is cut last, to the room which that message leaves."""
        if not view.fits and (step := view.unread_step) and step.id not in view.required:
            share = int(WHOLE_STEP * free_room(view, self._staying(view)))
            if step.tokens > (most := max(share, step.tokens - (view.used - view.room))):
                yield from cut_results(step, most, 1, view)


def has_digest(view: View) -> bool:
    return any(is_digest(item, view) for item in view.items)


def cuts_for_free(view: View) -> bool:
    """Whether the cache has lapsed on a session that has been cut before."""
    return view.cache_lapsed and has_digest(view)


def _cut_message(item: Item, room: int, view: View) -> Iterator[Edit]:
    part = view.given[item.id].parts[0]
    room -= item.tokens - item.parts[0].tokens
    if room > 2 * view.count(cut_marker(part)):
        yield Rewrite(item.id, shrunk(part, room, view), "message too large")


def _said_and_done(items: Sequence[Item], view: View) -> int:
    """About what a digest needs for these items: the text of their messages, and a line for each call."""
    parts = (part for item in items for source in view.sources(item) for part in source.parts)
    return sum([CALL_LINE if part.call else part.tokens for part in parts])


def _newest_within(items: Sequence[Item], room: float, view: View) -> list[Item]:
    """The last items that fit together and can stay. One that was just recalled would show twice."""
    recalled = quoted_in(_for_this_question(view), view)
    newest = list(itertools.takewhile(lambda i: i.kind != "note" and i.id not in recalled, reversed(items)))
    newest = newest[: count_fitting(newest, room)]
    # Some agents get a command's output as a user message, which must not outlast the command.
    return newest[-2::-1] if newest and ItemReader(view).is_output(newest[-1]) else newest[::-1]


def _for_this_question(view: View) -> list[Item]:
    """Records, and the passages that were brought back for a question that has just been asked."""
    asked = view.question.position.at if view.question and view.question is view.latest else None
    recalled = (i for i in view.items if i.kind == "note" and i.position.at == asked)
    return [*(item for item in view.items if item.kind == "record"), *recalled]


def _fetches_again(view: View) -> bool:
    """Whether one of the three newest steps fetched a result that a cut had just taken from this loop."""
    loop = itertools.takewhile(lambda item: item is not view.question, reversed(list(view.given.values())))
    steps = list(itertools.islice((item for item in loop if item.kind == "step"), 15))
    whole = {item.id for item in view.items if item is view.given.get(item.id)}
    lost = {
        (part.call.name, part.text)
        for step in steps[1:]
        if step.id not in whole
        for part in step.parts
        if part.call and part.tokens > view.room / 20
    }
    again = (step for place, step in enumerate(steps[:3]) if step.id in whole or not place)
    return any((part.call.name, part.text) in lost for step in again for part in step.parts if part.call)

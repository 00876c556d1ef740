"""Asks the policies for edits until the request, as it is rendered, is within the budget."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from turnbudget.harness.conversation.edits import Edit, EditLog
from turnbudget.harness.conversation.items import Item
from turnbudget.harness.counting.calibration import has_documents
from turnbudget.harness.errors import BudgetExceeded, PolicyError, TurnBudgetError
from turnbudget.harness.policy import PaidWork, Policy, View, label
from turnbudget.harness.render.render import Rendered, render
from turnbudget.harness.request.draft import (
    Draft,
    cuts_of_old_images,
    replay,
    to_save,
    without_repeats,
    without_replaced,
)
from turnbudget.harness.request.request import Request
from turnbudget.harness.runtime import in_thread
from turnbudget.harness.spending import Meter
from turnbudget.harness.turn.setup import Setup

MOST_ROUNDS = 8  # of asking the policies and counting the result
SHARE_KEPT_ON_REQUEST = 0.5  # `compact=True` aims at this share of the conversation's present size
LEAST_SHARE_OF_THRESHOLD = 0.25  # the conversation gets this much room, however large the system text is
# A request may count less than the sum of its items, by up to this factor and these few tokens.
NEARLY_FITS, NEARLY_FITS_TOKENS = 1.1, 16
MOST_DOUBLINGS = 8  # of the budget, in search of one that fits


class Fitted(NamedTuple):
    rendered: Rendered
    to_save: EditLog
    compacted_early: bool  # it was cut although it fitted, so later turns must keep its edits


def first_draft(request: Request) -> Draft:
    """The request as the policies will find it.

    Where the provider has reported the size of its start, that size corrects the room. A cut changes the
    start, so `_within` may find the result too large and ask again.
    """
    draft = _replayed(request)
    if not request.reported_sizes:
        return draft
    return draft.with_room(draft.used + request.settings.budget - render(draft).tokens)


def _replayed(request: Request) -> Draft:
    """The request with the session's edits replayed. If all its messages fit again, they are sent whole."""
    _check_required(request)
    state = request.last
    # In an edited history, a message that was dropped may have become the task.
    must_stay = [*request.locked, *([request.task.id] if request.task and state.rewound else [])]
    must_stay += (tool_id for tool_id in request.toolset.offered if tool_id in request.pinned)
    # System text may change unnoticed, so each turn decides again which system messages are repeats.
    must_stay += (item.id for item in request.verbatim if item.kind == "system")
    log = replay(request, must_stay)
    cut = without_replaced(log, request)
    # Edits that were not forced by the budget would otherwise be undone on the next turn.
    keep_edits = state.compacted_early or _threshold_share(request) < 1
    if cut.changes and (keep_edits or request.transcript.totals.tokens > 2 * request.settings.budget):
        return Draft(request, cut)
    if cut.changes and request.reported_sizes and has_documents(request.transcript.messages):
        return Draft(request, cut)  # by our own count the whole may only seem to fit
    draft = Draft(request, EditLog({i: log.changes[i] for i in request.toolset.schemas if i in log.changes}))
    if not draft.fits and draft.used <= NEARLY_FITS * draft.room + NEARLY_FITS_TOKENS:
        spare = request.settings.budget - render(draft).tokens
        draft = draft.with_room(draft.used + spare) if spare >= 0 else draft
    return draft if draft.fits or not cut.changes else Draft(request, cut)


async def fit(setup: Setup, start: Draft, meter: Meter) -> Fitted:
    """Raises `BudgetExceeded` if the policies cannot make it fit. The `meter` books their model calls."""
    request = start.request
    chain = _PolicyChain(_policies(setup, request), meter, setup.cache.paid_work)
    if (cap := request.arguments.most_images) is None:
        cap = request.profile.most_images
    if cap is not None and request.transcript.totals.media and (cuts := image_cuts(setup, start, cap)):
        fitted = await _fit(await in_thread(start.after, cuts), chain)
        return fitted._replace(compacted_early=True)
    return await _fit(start, chain)


def image_cuts(setup: Setup, draft: Draft, cap: int) -> Sequence[Edit]:
    return cuts_of_old_images(draft, cap) if _may_cut(_policies(setup, draft.request)) else ()


def _policies(setup: Setup, request: Request) -> Sequence[Policy]:
    compact = request.arguments.compact
    is_off = compact is False or (request.settings.compact_at is None and not compact)
    return () if is_off else setup.policies


def _may_cut(policies: Sequence[Policy]) -> bool:
    return any(label(policy) != "full" for policy in policies)


async def _fit(start: Draft, chain: "_PolicyChain") -> Fitted:
    request = start.request
    spare = _room_to_leave(start)
    # Leaving room free is only a wish. Less is left, or none, if it would cut a pinned item or the task.
    for aim in (spare, spare // 2) if spare > 0 else ():
        with contextlib.suppress(BudgetExceeded):
            fitted = await _within(start, aim, chain)
            log = fitted.rendered.draft.log
            task_is_as_before = _cuts_task(log, request) == _cuts_task(start.log, request)
            if task_is_as_before and request.pinned.isdisjoint(log.changes):
                return fitted._replace(compacted_early=True)
    return await _within(start, 0, chain)


def threshold_of(start: Draft) -> int:
    """The size past which the policies are to cut: the budget, unless they compact early."""
    return start.request.settings.budget - max(0, _room_to_leave(start))


def _threshold_share(request: Request) -> float:
    """How much of the budget may fill on this turn before the policies must act."""
    return 1 if request.arguments.compact is False else request.settings.compact_at or 1


def _room_to_leave(start: Draft) -> int:
    """How much of the room the policies are to leave free, to compact early or on request."""
    request, share = start.request, _threshold_share(start.request)
    usable = request.settings.budget - request.settings.reserve
    # Without a floor, system text that nearly reaches the threshold would have every turn cut to nothing.
    room = max(start.room - (1 - share) * usable, LEAST_SHARE_OF_THRESHOLD * share * usable)
    if request.arguments.compact:
        room = min(room, SHARE_KEPT_ON_REQUEST * start.used)
    spare = start.room - int(room)
    if spare > 0 and request.latest and 2 * request.latest.tokens <= start.room:
        return min(spare, start.free - 2 * request.latest.tokens)  # so that the newest step stays whole
    return spare


def _cuts_task(log: EditLog, request: Request) -> bool:
    change = log.changes.get(request.task.id) if request.task else None
    return bool(change and change.texts)


async def _within(start: Draft, spare: int, chain: "_PolicyChain") -> Fitted:
    """Asks the policies to fit the request, and to leave `spare` tokens of its room free."""
    request, draft = start.request, start.with_room(start.room - spare)
    if request.notes_copy != request.saved_notes and not (draft.fits and request.shows_notes(draft.log.gone)):
        # Any step may be cut now, so policies must leave room for all the notes.
        draft = await in_thread(_with_current_notes, draft)
    made: list[Edit] = []
    saved, uncut, overrated_room = start.log, draft, False
    for attempt in range(MOST_ROUNDS):
        if not draft.fits and request.repeats and _may_cut(chain.policies):
            saved = without_repeats(start.log, request)
            draft = await in_thread(draft.without_repeats)
        draft, edits = await chain.ask(draft)
        made += edits
        rendered = await in_thread(_render_with_saved_notes, draft, request)
        excess = rendered.tokens - request.settings.budget
        if excess <= 0:
            log = await in_thread(to_save, saved, made, request) if made else saved
            return Fitted(rendered, log, request.last.compacted_early)
        if draft.fits or edits:
            # The parts added up to less than the whole. Ask again with less room, giving up more each time.
            overrated_room |= draft.fits and bool(made)
            draft = rendered.draft.with_room(rendered.draft.used - excess * max(1, attempt))
        elif overrated_room:
            # A note sized for too much room may be impossible to shorten, so the policies start over.
            draft, made, overrated_room = Draft(uncut.request, uncut.log, draft.correction), [], False
        else:
            break
    needs = _needs(rendered.draft.request, rendered.draft.present, rendered.tokens)
    raise BudgetExceeded(request.settings.budget, needs)


def _with_current_notes(draft: Draft) -> Draft:
    return Draft(draft.request.with_current_notes, draft.log, draft.correction)


def _render_with_saved_notes(draft: Draft, request: Request) -> Rendered:
    """The old copy of the saved notes is sent for as long as it will do, since it is in the prompt cache."""
    if request.notes_copy == request.saved_notes:
        return render(draft)
    if request.shows_notes(draft.log.gone):
        rendered = render(Draft(request, draft.log, draft.correction))
        if rendered.tokens <= request.settings.budget:
            return rendered
    return render(_with_current_notes(draft))


class _PolicyChain(NamedTuple):
    policies: Sequence[Policy]
    meter: Meter
    paid_work: PaidWork

    async def ask(self, draft: Draft) -> tuple[Draft, list[Edit]]:
        """Each policy sees the draft as the one before it left it."""
        made: list[Edit] = []
        for place, policy in enumerate(self.policies, 1):
            try:
                view = View(draft, place == len(self.policies), self.meter, self.paid_work)
                edits = list(await policy.propose(view))
                draft = await in_thread(draft.after, edits) if edits else draft
                made += edits
            except PolicyError as error:
                error.args = (f"policy {label(policy)}: {error}",)
                raise
            except TurnBudgetError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise PolicyError(f"policy {label(policy)} failed: {cause}") from error
        return draft, made


def _check_required(request: Request) -> None:
    """Fails before a policy spends anything, when what cannot shrink is too big already."""
    if sum(item.tokens for item in request.verbatim) + request.settings.reserve > request.settings.budget:
        sent = (item for item in request.items.values() if item.id not in request.repeats)
        items = [i for i in sent if i.kind in ("system", "tool") or i.pinned or i is request.latest]
        total = sum(item.tokens for item in items) + request.framing() + request.settings.reserve
        raise BudgetExceeded(request.settings.budget, _needs(request, items, total))


def _needs(request: Request, items: Iterable[Item], total: int) -> dict[str, int]:
    """Itemises `total` for `BudgetExceeded`."""
    names = {request.task.id: "task"} if request.task else {}
    names |= request.locked
    needs: collections.Counter[str] = collections.Counter()
    for item in items:
        if item.kind in ("system", "tool"):
            name = "system" if item.kind == "system" else "tools"
        elif item.pinned or item.id in names:
            name = f"{names.get(item.id, 'pinned')} ({item.ledger_id})"
        else:
            name = "records" if item.kind == "record" else "other messages"
        needs[name] += item.tokens
    needs["reserve"] = request.settings.reserve
    needs["overhead"] = max(0, total - needs.total())
    return {name: tokens for name, tokens in needs.items() if tokens}


async def least_budget(
    setup: Setup, meter: Meter, read_at: Callable[[int], Request], refused: int, guess: int
) -> int | None:
    """A budget that fits where one less does not, after calibration has narrowed it. None if none is found.

    With more room a policy may cut what it had left whole, or keep what it had cut, so the only way to know
    is to try. Each try reads the request again, since the playbook's rules follow the budget.
    """

    async def narrowed_if_it_fits(budget: int) -> int | None:
        try:
            start = await in_thread(lambda: first_draft(read_at(budget)))
            log = (await fit(setup, start, meter)).rendered.draft.log
        except BudgetExceeded:
            return None
        keeps_pins = start.request.pinned.isdisjoint(log.changes)
        return start.request.settings.budget if keeps_pins or setup.settings.allow_lost_obligations else None

    enough = max(guess, refused + 1)
    for _ in range(MOST_DOUBLINGS):
        if least := await narrowed_if_it_fits(enough):
            break
        refused, enough = enough, 2 * enough
    else:
        return None
    tried = enough - 1  # the guess is often exact, which one more build shows
    while refused < tried:
        if narrowed := await narrowed_if_it_fits(tried):
            enough, least = tried, narrowed
        else:
            refused = tried
        tried = (refused + enough) // 2
    return least

"""One turn: load, read, fit and commit, and then, once the model has answered, settle and record.

The steps are functions of values, and `Turn` alone holds what they return. All that can fail comes before the
commit, and no lock is held across a policy or a model call.
"""

import asyncio
import contextlib
import itertools
import math
import threading
import time
import warnings
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from turnbudget.harness.conversation.records import Record
from turnbudget.harness.counting.calibration import calibrated, calibration_name, has_documents
from turnbudget.harness.counting.profiles import published_window
from turnbudget.harness.errors import (
    BudgetExceeded,
    InvalidInput,
    LimitReached,
    ObligationLost,
    StoreUnavailable,
    TurnBudgetError,
)
from turnbudget.harness.formats.base import Reported
from turnbudget.harness.formats.replies import reported_in, response_id_in
from turnbudget.harness.ledger.entry import (
    LedgerEntry,
    Outcome,
    Spend,
    Usage,
    milliseconds_since,
    recorded_labels,
)
from turnbudget.harness.policy import costs_nothing
from turnbudget.harness.render.render import Rendered, corrected, untrimmed_lines
from turnbudget.harness.request.call import CallArguments, Sendable
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.request.request import Request
from turnbudget.harness.runtime import finish_in_thread, in_thread
from turnbudget.harness.spending import Meter
from turnbudget.harness.stores.base import Conflict, SessionState
from turnbudget.harness.turn.accounting import account_for
from turnbudget.harness.turn.fitting import Fitted, first_draft, fit, least_budget
from turnbudget.harness.turn.reading import Loaded, load, read_request
from turnbudget.harness.turn.setup import Setup

REBUILDS = 3  # if other turns commit first this often, a turn commits regardless, so that none starves
LARGEST_SEARCHED = 500_000  # a larger request is refused at once, without a search for the least budget
LONGEST_REPLY = 128_000  # that any model writes
_OUTCOMES = {
    ObligationLost: Outcome.OBLIGATION_LOST,
    BudgetExceeded: Outcome.BUDGET_EXCEEDED,
    LimitReached: Outcome.LIMIT_REACHED,
}


@dataclass(frozen=True)
class Built:
    """What to send, in the caller's format. Whatever was not edited is the caller's own object.

    `tools` and `system` are None unless they were given, or the playbook's rules go in `system`. `records`
    are already within `messages`, and are listed as they are presented there. `ledger` is the turn's entry.
    """

    messages: list[Any]
    tools: list[Any] | None
    system: Any
    records: list[Record]
    ledger: LedgerEntry


class Turn(Sendable):
    """Send its `messages`, `tools` and `system`, and show it the reply with `saw`.

    Closing it, or leaving it as a context manager, writes its `entry`, however the model call ended.
    """

    entry: LedgerEntry

    def __init__(self, setup: Setup, arguments: CallArguments) -> None:
        names = (None if name is None else str(name) for name in (arguments.tenant, arguments.session))
        tenant, session = setup.subtask or names
        super().__init__(replace(arguments, tenant=tenant, session=session, time=setup.settings.clock()), [])
        self._setup, self._budget = setup, setup.settings.budget
        payer = setup.payer or arguments.payer or self.arguments.session_key
        self._meter = Meter(setup.store, setup.settings.limits, setup.prices, payer, arguments.model)
        self._parents = {key for key in (payer, arguments.parent) if key} - {self.arguments.session_key}
        self._began_clock = time.perf_counter()
        self._closing = threading.Lock()  # noqa: TID251 (nothing waits for it)
        self._labels: dict[str, str] = {}
        self._stateless = False  # the store was out of reach

        # What the steps have returned. The entry is written from these, however far the turn got.
        self._loaded: Loaded | None = None
        self._request: Request | None = None
        self._untrimmed: dict[str, int] = {}  # the tokens of each line item, before any cut
        self.rendered: Rendered | None = None  # None if the build failed, so the request goes as it came
        self._accounted: dict[str, Any] = {}
        self._state = SessionState()  # as it was committed
        self._number = 0  # in its session, once it is committed
        self._failure: BaseException | None = None  # of the build, and not of the model call
        self._build_ms = 0.0
        self._reported: Reported | None = None
        self._response_id: str | None = None
        self.has_our_markers = False
        self.went_untrimmed = False  # the caller sent its own request in place of this one, as a shadow does

    # ---- Building ----

    async def _build(self) -> None:
        """Builds on the session's saved state, and again if another turn has changed that meanwhile."""
        settings = self._setup.settings
        for attempt in itertools.count():
            self.rendered, self._accounted = None, {}
            try:
                loaded, start = await in_thread(self._load_and_read)
                fitted = await fit(self._setup, start, self._meter)
                # New edits may have cost a model call. Saving them is safe, since fingerprints guard each.
                regardless = attempt >= REBUILDS or fitted.to_save != start.request.last.log
                await finish_in_thread(self._commit, loaded, start, fitted, regardless)
                return
            except Conflict:
                continue
            except StoreUnavailable:
                if self._stateless or settings.limits or not settings.stateless_on_outage:
                    raise
                self._stateless = True

    def _take_the_window(self) -> None:
        """For a builder without a budget. The reply needs room in the window too, but gets half at most."""
        arguments, settings = self.arguments, self._setup.settings
        self._budget = arguments.window or published_window(str(arguments.model)) or 0
        reply = arguments.side_channel.longest_reply if arguments.side_channel else None
        if not (reply or settings.reserve or arguments.window):  # a published window is for the reply as well
            reply = min(self._budget // 3, LONGEST_REPLY)
        reserve = max(settings.reserve, min(reply or 0, self._budget // 2))
        self._setup = replace(self._setup, settings=settings.model_copy(update={"reserve": reserve}))

    def _load_and_read(self) -> tuple[Loaded, Draft]:
        """All that comes before the policies, in one go, since each trip to a thread takes time."""
        self._loaded = loaded = load(self._setup, self.arguments, self._stateless)
        self._meter.check()
        self._request = request = read_request(self._setup, self.arguments, loaded, self._budget)
        self._untrimmed = untrimmed_lines(request)
        return loaded, first_draft(request)

    def _commit(self, loaded: Loaded, start: Draft, fitted: Fitted, regardless: bool) -> None:
        """Raises `Conflict` if another turn has committed since the load, unless `regardless`."""
        setup, self.rendered = self._setup, fitted.rendered
        marked = fitted.rendered.marked()
        self._accounted, state = account_for(setup, start, fitted, marked.lifetime, loaded.key is not None)
        self._state = state
        if (missing := self._accounted["missing_required"]) and not setup.settings.allow_lost_obligations:
            raise ObligationLost(self._budget, fitted.rendered.lines, missing)
        if loaded.key:
            self._meter.charge_request(self._expected_input)
            if not self.arguments.may_share_session:
                # The history may hold calls of the notes tool that the store has not seen.
                for title, text in start.request.saved_notes.items():
                    if title not in loaded.saved_notes:
                        setup.store.set_note(loaded.key, title, text)
        if not self.arguments.retry:  # a retry's cuts are saved only once the provider has taken them
            self._save(loaded, None if regardless else loaded.state.turn or 0)
        self.messages, self.tools = [slot.native for slot in marked.slots], fitted.rendered.tools
        self.system, self.mark_after, self.has_our_markers = marked.system, marked.mark_after, marked.has_ours

    def _save(self, loaded: Loaded, expected: int | None = None) -> None:
        if loaded.key:
            self._number = self._setup.store.commit(loaded.key, self._state, expected, self._parents)
        else:
            self._setup.cache.keep_unnamed(self.arguments.tenant, self._state)

    # ---- When the build fails ----

    async def _begin(self) -> None:
        try:
            self._labels = recorded_labels(self._setup.labels, self.arguments.labels)
            self.arguments = self.arguments.with_own_lists()
            if not self._budget:
                await in_thread(self._take_the_window)
            await self._build_or_refuse()
        except BaseException as error:
            if isinstance(error, BudgetExceeded) and (self._calibration > 1 or self._ceiling):
                error.narrowed_from = self._budget
            self._build_ms, self._failure = milliseconds_since(self._began_clock), error
            await self.aclose(error)
            raise
        self._build_ms = milliseconds_since(self._began_clock)

    async def _build_or_refuse(self) -> None:
        try:
            if self._budget <= self.reserve:
                known = f"{self._budget:,}, which the reserve fills" if self._budget else "not known"
                raise InvalidInput(f"give the builder a budget: the model's window is {known}")
            await self._build()
        except (LimitReached, StoreUnavailable):
            raise
        except Exception as error:
            if isinstance(error, BudgetExceeded) and not isinstance(error, ObligationLost):
                with contextlib.suppress(TurnBudgetError):  # a fault at another budget must not hide this one
                    error.minimum = await self._least_budget(error)
            if not self.arguments.sent_regardless:
                raise
            self.rendered, self._accounted, self._failure = None, {}, error
            await finish_in_thread(self._meter.charge_request, self._expected_input)

    async def _least_budget(self, refusal: BudgetExceeded) -> int | None:
        is_cheap = all(map(costs_nothing, self._setup.policies)) and self._counted <= LARGEST_SEARCHED
        if not (self._loaded and self._untrimmed and is_cheap) or self._ceiling:  # no budget lifts a ceiling
            return None
        read_at = partial(read_request, self._setup, self.arguments, self._loaded)
        guess = math.ceil(sum(refusal.needs.values()) * self._calibration)
        return await least_budget(self._setup, self._meter, read_at, self._budget, guess)

    # ---- The request ----

    @property
    def reserve(self) -> int:
        return self._setup.settings.reserve

    @property
    def room_for_reply(self) -> int:
        return self._budget - self._counted

    @property
    def own_count(self) -> int:
        """Of the request without the reserve, before any report of the provider's corrected it."""
        return self._built.counted

    @property
    def draft(self) -> Draft:
        """The request's items, with the edits that were made."""
        return self._built.draft

    def as_built(self) -> Built:
        """For a turn that is closed."""
        return Built(self.messages, self.tools, self.system, list(self._built.records), self.entry)

    @property
    def _built(self) -> Rendered:
        assert self.rendered, "a turn that failed to build has no request"
        return self.rendered

    @property
    def _counted(self) -> int:
        """The size of the request, without the reserve. If it was not fitted, that of all of it."""
        lines = self.rendered.lines if self.rendered else self._untrimmed
        return sum(lines.values()) - lines.get("reserve", 0)

    @property
    def _expected_input(self) -> int:
        """What the provider is likely to count."""
        return round(self._counted * self._calibration)

    @property
    def _calibration(self) -> float:
        return self._loaded.calibration if self._loaded else 1

    @property
    def _ceiling(self) -> int | None:
        return self._request.ceiling if self._request else self.arguments.ceiling

    # ---- The reply ----

    def saw(self, reply: Any) -> None:
        """Takes the usage and the id, if any, from a reply or from an event of its stream."""
        self.used(reported_in(reply, self._reported), self._response_id or response_id_in(reply))

    def used(self, reported: Reported | None, response_id: str | None = None) -> None:
        """`saw` for a caller that has read the usage itself."""
        self._response_id = response_id or self._response_id
        self._reported = reported or self._reported

    def close(self, error: BaseException | None = None) -> None:
        """Only the first call counts, so a stream may close it both at its end and when it is left."""
        if not self._closing.acquire(blocking=False):
            return
        duration_ms, billed = milliseconds_since(self._began_clock), None
        # A stream that was left early has reached the model too.
        was_sent = error is None or (isinstance(error, GeneratorExit) and error is not self._failure)
        if was_sent or self._reported:  # our own count serves where the provider gave none
            usage = self._reported.usage if self._reported else Usage()
            billed = usage.model_copy(update={"input_tokens": usage.input_tokens or self._expected_input})
        spend = self._meter.total(billed)
        try:
            if self.arguments.retry and billed and self._loaded and self.rendered:
                self._save(self._loaded)
            self._settle(spend, error)
        except StoreUnavailable as outage:  # it must not cost a reply that is paid for, nor hide `error`
            warnings.warn(f"a turn's spend is in the ledger but not in the store: {outage}", stacklevel=1)
            self._stateless = True
        self.entry = self._entry(error or self._failure, billed, spend, duration_ms)
        self._setup.write(self.entry)
        if (playbook := self._setup.settings.playbook) is not None and was_sent:
            playbook.record_use(self.entry)

    def _settle(self, spend: Spend, error: BaseException | None) -> None:
        """Stores what the turn spent, and what the provider's counts have taught."""
        setup, arguments, loaded, reported = self._setup, self.arguments, self._loaded, self._reported
        if self._request and reported:
            setup.cache.keep_reply(arguments, self._request.transcript.end, reported)
        if self._stateless:
            return
        if (key := arguments.session_key) and not isinstance(error, StoreUnavailable):
            self._number = self._number or setup.store.commit(key, None, parents=self._parents)
            self._meter.settle(spend)
        if arguments.follows_cached_content:  # the provider's count is of more than we can see
            return
        if loaded and self.rendered and reported and reported.request_tokens:
            size = reported.request_tokens
            if self.went_untrimmed:  # what was built would have been counted at the same rate
                size = size * self.rendered.counted // max(1, sum(self._untrimmed.values()) - self.reserve)
            self._learn(loaded, self.rendered, size)

    def _learn(self, loaded: Loaded, rendered: Rendered, reported: int) -> None:
        """Stores the provider's count, since the next request starts with this one, and calibrates by it."""
        setup, counter, messages = self._setup, loaded.counter, [slot.message for slot in rendered.slots]
        if counter.defers_to_provider and loaded.key:
            setup.store.set_reported(loaded.key, self._number, reported)
        elif counter.defers_to_provider:
            setup.cache.keep_unnamed(self.arguments.tenant, replace(self._state, reported_tokens=reported))
        # All sessions share the factor, so one session's documents must not move it.
        # A counter of characters learns nothing from a count of tokens.
        if counter.name == "chars" or (counter.defers_to_provider and has_documents(messages)):
            return
        room, has_reasoning = self._budget - self.reserve, any(message.reasoning for message in messages)
        factor = calibrated(loaded.calibration, rendered.counted, reported, room, has_reasoning)
        if factor != loaded.calibration:
            setup.store.calibrate(calibration_name(counter.name, self.arguments.model), factor)

    def _entry(
        self, error: BaseException | None, billed: Usage | None, spend: Spend, duration_ms: float
    ) -> LedgerEntry:
        """`error` is what ended the turn, in its build or in its model call."""
        sent = self.rendered
        untrimmed = corrected(self._untrimmed, sent.counted, sent.size) if sent else self._untrimmed
        arguments, about_request = self.arguments, {"tokens_before": untrimmed, **self._accounted}
        if failure := self._failure:
            outcomes = (outcome for kind, outcome in _OUTCOMES.items() if isinstance(failure, kind))
            about_request["outcome"] = next(outcomes, Outcome.ERROR)
        if isinstance(failure, BudgetExceeded) and not isinstance(failure, ObligationLost):
            about_request |= {"needs": failure.needs, "minimum": failure.minimum}
        return LedgerEntry(
            time=datetime.fromtimestamp(arguments.time, UTC),
            tenant=arguments.tenant,
            session=arguments.session,
            labels=self._labels,
            turn=1 if arguments.session is None else self._number,
            policy=self._setup.policy_label,
            budget=self._budget,
            model=arguments.model and str(arguments.model),
            counter=self._loaded.counter.name if self._loaded else None,
            calibration=self._calibration,
            ceiling=self._ceiling,
            retry=arguments.retry,
            stateless=self._stateless,
            error=type(error).__name__ if error else None,
            auxiliary=self._meter.calls,
            usage=self._reported.usage if self._reported else None,
            response_id=self._response_id,
            spend=spend,
            costs=self._setup.prices.costs(arguments.model, billed) if billed else None,
            build_ms=self._build_ms,
            duration_ms=duration_ms,
        ).model_copy(update=about_request)  # a copy is not validated, which is slow for long lists of ids

    async def aclose(self, error: BaseException | None = None) -> None:
        try:
            await asyncio.shield(in_thread(self.close, error))
        except RuntimeError:  # the loop is shutting down, and starts no more threads
            if self._closing.locked():
                raise
            self.close(error)

    def abandon(self, error: BaseException | None) -> None:
        """`close` for a finalizer. Its thread may be holding the store's lock, so another one writes."""
        if threading.main_thread().is_alive():
            threading.Thread(target=self.close, args=(error,), daemon=False).start()
        else:
            self.close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self.aclose(error)


async def begin_turn(setup: Setup, arguments: CallArguments) -> Turn:
    """Returns a turn for the caller to send and then close. If the build fails, it closes it and raises."""
    turn = Turn(setup, arguments)
    await turn._begin()
    return turn

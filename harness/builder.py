"""The builder: one turn, from the caller's history to a request that fits and its ledger entry."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from cachetools import LRUCache

from turnbudget.harness import accounting
from turnbudget.harness.blocking import run_blocking
from turnbudget.harness.counter import Counter
from turnbudget.harness.counters import counter_loader
from turnbudget.harness.errors import BudgetExceeded, InvalidInput, ObligationLost
from turnbudget.harness.fitting import Fitted, fit
from turnbudget.harness.ledger import LedgerEntry, Outcome
from turnbudget.harness.ledger_log import LedgerWriter
from turnbudget.harness.policy import Policy, label, resolve
from turnbudget.harness.records import PROMPT_TEMPLATE, RECORD_TEMPLATE, Templates
from turnbudget.harness.request import Given, Request, Settings
from turnbudget.harness.store import MemoryStore, SessionKey, SessionState, Store
from turnbudget.harness.transcript import Transcript
from turnbudget.harness.turn import Built, Turn
from turnbudget.harness.wrap_function import wrap_function

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import Runnable

R = TypeVar("R")
CACHED_MESSAGES = 250_000


class ContextBuilder:
    """Fits each request to `budget` with `policy`, or raises. One builder serves many sessions."""

    def __init__(
        self,
        budget: int | None = None,
        policy: str | Policy | Sequence[str | Policy] | None = None,
        *,
        counter: Any = "estimate",
        reserve: int = 0,
        ledger: str | os.PathLike[str] | None = None,
        ledger_text: bool = False,
        prompt_template: str = PROMPT_TEMPLATE,
        record_template: str = RECORD_TEMPLATE,
        allow_lost_obligations: bool = False,
        keep_thinking: bool = False,
    ) -> None:
        if type(budget) is not int or budget < 1:
            raise InvalidInput(f"give a budget: a whole number of tokens above 0, not {budget!r}")
        if type(reserve) is not int or not 0 <= reserve < budget:
            raise InvalidInput(f"reserve must be a whole number from 0 to below the budget, not {reserve!r}")
        if policy is None:
            raise InvalidInput("give a policy, such as 'protected': what gets dropped is your decision")
        self._settings = Settings(budget, reserve, Templates(prompt_template, record_template), keep_thinking)
        self._policies = resolve(policy)
        self._label = "+".join(map(label, self._policies))
        self._load_counter = counter_loader(counter)
        self._counter: Counter | None = None
        self._store: Store = MemoryStore()
        self._writer = LedgerWriter(ledger)
        self._ledger_text = ledger_text
        self._allow_lost_obligations = allow_lost_obligations
        self._lock = threading.Lock()
        self._transcripts: LRUCache[SessionKey | None, Transcript] = LRUCache(
            CACHED_MESSAGES, lambda transcript: min(CACHED_MESSAGES, len(transcript.messages) + 10)
        )

    async def build(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        system: Any = None,
        records: Iterable[Any] | None = None,
        session: str | None = None,
        tenant: str | None = None,
    ) -> Built:
        """The request to send. With a `session`, earlier edits are replayed so that the prefix holds."""
        with await self._begin(Given(messages, tools, system, records), session, tenant) as turn:
            return turn.built

    def build_sync(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        system: Any = None,
        records: Iterable[Any] | None = None,
        session: str | None = None,
        tenant: str | None = None,
    ) -> Built:
        return run_blocking(self.build(messages, tools, system, records, session, tenant))

    @overload
    def wrap(
        self, model: "Runnable[Any, Any]", *, session: str | None = None, tenant: str | None = None
    ) -> "BaseChatModel": ...

    @overload
    def wrap(
        self, model: Callable[..., R], *, session: str | None = None, tenant: str | None = None
    ) -> Callable[..., R]: ...

    def wrap(self, model: Any, *, session: str | None = None, tenant: str | None = None) -> Any:
        """`model` with each request built first. Calls also take `records`, `session` and `tenant`."""
        if hasattr(model, "ainvoke"):
            from turnbudget.harness.wrap_langchain import BudgetedModel  # slow to import

            return BudgetedModel.around(model, self._begin, session, tenant)
        if callable(model):
            return wrap_function(model, self._begin, session, tenant)
        raise InvalidInput(f"cannot wrap a {type(model).__name__}; give a LangChain chat model or a function")

    async def _begin(self, given: Given, session: str | None, tenant: str | None) -> Turn:
        """One turn up to the model call. All that can fail comes before the commit."""
        session, tenant = (None if name is None else str(name) for name in (session, tenant))
        key = None if session is None else SessionKey(tenant, session)
        entry = LedgerEntry(session=session, tenant=tenant, policy=self._label, budget=self._settings.budget)
        turn = Turn(entry, self._writer)
        try:
            given = _snapshot(given)
            last = await self._store.load(key) if key else SessionState()
            request, last = await asyncio.to_thread(self._read, given, key, last, entry)
            fitted = await fit(request, self._policies, last)
            state = await asyncio.to_thread(self._account, request, fitted, last, turn)
        except BaseException as error:
            if isinstance(error, BudgetExceeded) and not isinstance(error, ObligationLost):
                entry.outcome, entry.needs = Outcome.BUDGET_EXCEEDED, error.needs
            entry.turn = await self._store.commit(key, None) if key else 1
            entry.build_ms = turn.elapsed_ms()
            turn.close(error)
            raise
        entry.turn = await self._store.commit(key, state) if key else 1
        entry.build_ms = turn.elapsed_ms()
        return turn

    def _read(
        self, given: Given, key: SessionKey | None, last: SessionState, entry: LedgerEntry
    ) -> tuple[Request, SessionState]:
        with self._lock:
            counter = self._counter = self._counter or self._load_counter()
            known = self._transcripts.get(key, Transcript())
        entry.counter = counter.name
        transcript = known.reread(given.messages, counter)
        with self._lock:
            self._transcripts[key] = transcript
        request = Request(given, self._settings, counter, transcript, entry.auxiliary)
        entry.tokens_before = accounting.tokens_before(request)
        if last.history != transcript.mark(last.history[0]):  # edited, not just added to
            last = replace(last, turn=None, fates={})
        return request, last

    def _account(self, request: Request, fitted: Fitted, last: SessionState, turn: Turn) -> SessionState:
        rendered, entry = fitted.rendered, turn.entry
        fates = accounting.account(entry, request, rendered, last, self._ledger_text)
        if entry.missing_required and not self._allow_lost_obligations:
            raise ObligationLost(entry.budget, entry.tokens_after, entry.missing_required)
        turn.built = Built(
            messages=[slot.native for slot in rendered.slots],
            tools=None if request.given.tools is None else list(rendered.tools),
            system=request.given.system,
            records=list(rendered.records),
            ledger=entry,
        )
        return SessionState(
            log=fitted.to_save,
            history=request.transcript.mark(len(request.transcript.messages)),
            sent=rendered.sent,
            edited=bool(rendered.draft.log.changes or rendered.records or rendered.unthinking),
            unthinking=rendered.unthinking,
            fates=fates,
        )


def _snapshot(given: Given) -> Given:
    """The caller may append to its lists while this turn is still being built."""
    for name, value in (("messages", given.messages), ("tools", given.tools or ())):
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise InvalidInput(f"{name} must be a list, not {type(value).__name__}")
    return replace(
        given, messages=list(given.messages), tools=None if given.tools is None else list(given.tools)
    )

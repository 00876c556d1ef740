"""The builder: one turn, from the caller's history to a request that fits and its ledger entry."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from turnbudget.harness import accounting
from turnbudget.harness.blocking import run_blocking
from turnbudget.harness.counter import Counter
from turnbudget.harness.counters import counter_loader
from turnbudget.harness.errors import BudgetExceeded, InvalidInput, ObligationLost
from turnbudget.harness.fitting import Fitted, fit
from turnbudget.harness.ledger import LedgerEntry, Outcome
from turnbudget.harness.ledger_log import LedgerWriter
from turnbudget.harness.own_tools import OwnTools, archive_of
from turnbudget.harness.policy import Policy, label, resolve
from turnbudget.harness.records import PROMPT_TEMPLATE, RECORD_TEMPLATE, Templates
from turnbudget.harness.request import Given, Request, Settings
from turnbudget.harness.rules import NO_RULES, RuleQuery, RuleSource
from turnbudget.harness.sessions import SessionCache
from turnbudget.harness.store import MemoryStore, SessionKey, SessionState, Store
from turnbudget.harness.turn import Built, Turn
from turnbudget.harness.wrap_function import wrap_function

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import Runnable
    from langchain_core.tools import BaseTool

R = TypeVar("R")
NOTES_SHARE = 0.2  # of the budget


class ContextBuilder:
    """Fits each request to `budget` with `policy`, or raises. One builder serves many sessions."""

    def __init__(
        self,
        budget: int | None = None,
        policy: str | Policy | Sequence[str | Policy] | None = None,
        *,
        counter: Any = "estimate",
        reserve: int = 0,
        playbook: RuleSource | None = None,
        ledger: str | os.PathLike[str] | None = None,
        ledger_text: bool = False,
        prompt_template: str = PROMPT_TEMPLATE,
        record_template: str = RECORD_TEMPLATE,
        allow_lost_obligations: bool = False,
        keep_thinking: bool = False,
        recall: bool = False,
        notes: bool = False,
        find_tools: bool = False,
    ) -> None:
        if type(budget) is not int or budget < 1:
            raise InvalidInput(f"give a budget: a whole number of tokens above 0, not {budget!r}")
        if type(reserve) is not int or not 0 <= reserve < budget:
            raise InvalidInput(f"reserve must be a whole number from 0 to below the budget, not {reserve!r}")
        if policy is None:
            raise InvalidInput("give a policy, such as 'protected': what gets dropped is your decision")
        if not isinstance(playbook, RuleSource | None):
            raise InvalidInput(
                f"playbook must be a Playbook, as in Playbook(path), not {type(playbook).__name__}"
            )
        self._playbook = playbook
        offered = {"recall": recall, "notes": notes, "find_tools": find_tools}
        self._own_tools = [name for name, wanted in offered.items() if wanted]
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
        self._cache = SessionCache()

    async def build(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        system: Any = None,
        records: Iterable[Any] | None = None,
        session: str | None = None,
        tenant: str | None = None,
        scope: str | None = None,
    ) -> Built:
        """The request to send. With a `session`, earlier edits are replayed so that the prefix holds."""
        async with await self._begin(
            Given(messages, tools, system, records, scope=scope), session, tenant
        ) as turn:
            return turn.built

    def build_sync(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        system: Any = None,
        records: Iterable[Any] | None = None,
        session: str | None = None,
        tenant: str | None = None,
        scope: str | None = None,
    ) -> Built:
        return run_blocking(self.build(messages, tools, system, records, session, tenant, scope))

    @overload
    def wrap(
        self,
        model: "Runnable[Any, Any]",
        *,
        session: str | None = None,
        tenant: str | None = None,
        scope: str | None = None,
    ) -> "BaseChatModel": ...

    @overload
    def wrap(
        self,
        model: Callable[..., R],
        *,
        session: str | None = None,
        tenant: str | None = None,
        scope: str | None = None,
    ) -> Callable[..., R]: ...

    def wrap(
        self, model: Any, *, session: str | None = None, tenant: str | None = None, scope: str | None = None
    ) -> Any:
        """`model` with each request built first. A call may also give these options, and `records`."""
        if hasattr(model, "ainvoke"):
            from turnbudget.harness.wrap_langchain import BudgetedModel  # slow to import

            named: dict[str, Any] = {"session": session, "tenant": tenant, "scope": scope}
            return BudgetedModel(
                model=model, begin=self._begin, profile=getattr(model, "profile", None), **named
            )
        if callable(model):
            return wrap_function(model, self._begin, session, tenant, scope)
        raise InvalidInput(f"cannot wrap a {type(model).__name__}; give a LangChain chat model or a function")

    def tools(self, session: str | None = None, tenant: str | None = None) -> list["BaseTool"]:
        """The opted-in `recall`, `notes` and `find_tools`, to offer and run along with your own tools."""
        from turnbudget.harness.langchain_tools import own_tool  # slow to import

        async def bind(key: SessionKey) -> OwnTools:
            allowance = int(NOTES_SHARE * (self._settings.budget - self._settings.reserve))
            return OwnTools(self._store, key, await asyncio.to_thread(self._loaded_counter), allowance)

        return [own_tool(name, bind, session, tenant) for name in self._own_tools]

    async def _begin(self, given: Given, session: str | None, tenant: str | None) -> Turn:
        """One turn up to the model call. All that can fail comes before the commit."""
        session, tenant = (None if name is None else str(name) for name in (session, tenant))
        key = None if session is None else SessionKey(tenant, session)
        entry = LedgerEntry(session=session, tenant=tenant, policy=self._label, budget=self._settings.budget)
        turn = Turn(entry, self._writer)
        try:
            given = _snapshot(given)
            last = await self._store.load(key) if key else SessionState()
            notes = await self._store.notes(key) if key and "notes" in self._own_tools else {}
            request, last = await asyncio.to_thread(self._read, given, key, last, notes, entry)
            fitted = await fit(request, self._policies, last)
            state = await asyncio.to_thread(self._account, request, fitted, last, turn)
        except BaseException as error:
            if isinstance(error, BudgetExceeded) and not isinstance(error, ObligationLost):
                entry.outcome, entry.needs = Outcome.BUDGET_EXCEEDED, error.needs
            entry.turn = await self._store.commit(key, None) if key else 1
            entry.build_ms = turn.elapsed_ms()
            turn.close(error)
            raise
        if key:
            entry.turn = await self._store.commit(key, state)
        else:
            self._cache.keep_unnamed(tenant, state)
        entry.build_ms = turn.elapsed_ms()
        return turn

    def _loaded_counter(self) -> Counter:
        with self._lock:
            self._counter = self._counter or self._load_counter()
            return self._counter

    def _read(
        self,
        given: Given,
        key: SessionKey | None,
        last: SessionState,
        notes: Mapping[str, str],
        entry: LedgerEntry,
    ) -> tuple[Request, SessionState]:
        counter = self._loaded_counter()
        entry.counter = counter.name
        transcript = self._cache.transcript(key).reread(given.messages, counter)
        self._cache.keep_transcript(key, transcript)
        if key is None:
            last = self._cache.continued(entry.tenant, transcript)
        elif last.history != transcript.mark(last.history[0]):
            last = replace(last, turn=None, fates={}, rewound=True)
        rules = NO_RULES
        if self._playbook is not None:
            previous = last.rules[1] if last.rules and last.rules[0] == given.scope else None
            task, budget = transcript.task, self._settings.budget - self._settings.reserve
            query = RuleQuery(given.scope, task.text if task else "", counter.text, budget, previous)
            rules = self._playbook.choose(query)
        request = Request(given, self._settings, counter, transcript, entry.auxiliary, rules, notes)
        entry.tokens_before = accounting.tokens_before(request)
        return request, last

    def _account(self, request: Request, fitted: Fitted, last: SessionState, turn: Turn) -> SessionState:
        rendered, log, entry = fitted.rendered, fitted.rendered.draft.log, turn.entry
        fates = accounting.account(entry, request, rendered, last, self._ledger_text)
        if entry.missing_required and not self._allow_lost_obligations:
            raise ObligationLost(entry.budget, entry.tokens_after, entry.missing_required)
        turn.built = Built(
            messages=[slot.native for slot in rendered.slots],
            tools=None if request.given.tools is None else list(rendered.tools),
            system=rendered.system,
            records=list(rendered.records),
            ledger=entry,
        )
        if self._playbook is not None and entry.rules:
            turn.on_sent = self._playbook.record_use
        return SessionState(
            log=fitted.to_save,
            history=request.transcript.mark(len(request.transcript.messages)),
            sent=rendered.sent,
            edited=bool(log.changes or log.notes or rendered.records or rendered.unthinking or entry.rules),
            unthinking=rendered.unthinking,
            fates=fates,
            rules=(request.given.scope, tuple(entry.rules)),
            archive=archive_of(rendered.draft) if self._own_tools else None,
        )


def _snapshot(given: Given) -> Given:
    """The caller may append to its lists while this turn is still being built."""
    for name, value in (("messages", given.messages), ("tools", given.tools or ())):
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise InvalidInput(f"{name} must be a list, not {type(value).__name__}")
    return replace(
        given, messages=list(given.messages), tools=None if given.tools is None else list(given.tools)
    )

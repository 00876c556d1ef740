"""`Playbook`: what a program needs of a playbook. Editing it is the command's job."""

import asyncio
import os
import threading
import time
import warnings
from collections.abc import Hashable, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cachetools import LRUCache

from turnbudget.harness.blocking import run_blocking
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files import read_text
from turnbudget.harness.ledger import LedgerEntry
from turnbudget.harness.ledger_log import LedgerWriter
from turnbudget.harness.rules import RuleChoice, RuleQuery
from turnbudget.playbook import selection
from turnbudget.playbook.contents import editing, read_contents
from turnbudget.playbook.document import Document
from turnbudget.playbook.entry import Entry, Tally, read_entries
from turnbudget.playbook.feedback import NothingWasSent, give_feedback, use_of
from turnbudget.playbook.storage import Storage
from turnbudget.playbook.values import scope_parts, utc_today

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

DEFAULT_SHARE = 0.25
CACHED_IDS = 2_000_000
CLOCK_STEP_SECONDS = 2  # a file saved twice within its clock's step keeps its time

OUT_OF_SCOPE = "out of scope"
NET_HARMFUL = "no room: net harmful"
OUTRANKED = "no room: outranked"


class _Edition:
    """One version of the file, with the choices that sessions have settled on under it."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.entries = read_entries(Document(text, name))
        self.settled: LRUCache[Hashable, RuleChoice] = LRUCache(1 + CACHED_IDS // (len(self.entries) + 200))


class Playbook:
    """The rules in a YAML file, for `ContextBuilder(playbook=...)`.

    `allowance` is the most that they take of a request, by default a quarter of its budget. With
    `journal=False`, turns leave no record of use, as suits previews and evals.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, allowance: int | None = None, journal: bool = True
    ) -> None:
        if allowance is not None and (type(allowance) is not int or allowance < 0):
            raise InvalidInput(f"allowance must be a whole number of tokens, 0 or more, not {allowance!r}")
        self._path = Path(path).expanduser().absolute()
        self._allowance, self._journal = allowance, journal
        self._lock = threading.Lock()
        self._stamp: Hashable = None
        Storage(path).require_playbook()
        self._edition = _Edition(read_text(self._path), str(path))

    def entries(self) -> list[dict[str, Any]]:
        """Each entry under the file's key names, with journalled usage and feedback counted in."""
        return [entry.fields() for entry in read_contents(Storage(self._path)).entries.values()]

    def feedback(
        self,
        verdict: Literal["helped", "harmed"],
        *,
        session: str | None = None,
        turn: int | LedgerEntry | None = None,
        entries: Sequence[str] = (),
        tenant: str | None = None,
        key: str | None = None,
    ) -> list[str]:
        """Credits or blames the entries of a session or a turn, or those named. Returns the ids counted.

        The same feedback counts once. A new `key`, such as a ticket's number, makes it new feedback.
        """
        named = [entries] if isinstance(entries, str) else list(entries)
        try:
            return give_feedback(
                Storage(self._path), verdict, named, _name(tenant), _name(session), turn, _name(key)
            )
        except NothingWasSent as error:  # a program cannot know that beforehand
            warnings.warn(str(error), stacklevel=2)
            return []

    async def reflect(
        self,
        messages: Sequence[Any],
        model: "BaseChatModel",
        *,
        outcome: str | None = None,
        scope: str | None = None,
        session: str | None = None,
        tenant: str | None = None,
        ledger: str | os.PathLike[str] | None = None,
        require_approval: bool = True,
    ) -> list[dict[str, Any]]:
        """Has `model` judge the entries of a finished run and propose changes. Returns its proposals."""
        from turnbudget.playbook import proposals, reflection  # slow to import, and no turn needs them

        storage = Storage(self._path)
        run = reflection.Run(messages, outcome, scope, _name(session), _name(tenant))
        proposed = await reflection.propose(storage, run, model, LedgerWriter(ledger))

        def keep() -> None:
            with editing(storage) as contents:
                if require_approval:
                    proposals.hold(contents, proposed)
                else:
                    proposals.accept(contents, proposed, self._today())

        if proposed:
            await asyncio.to_thread(keep)
        return [proposal.model_dump() for proposal in proposed]

    def reflect_sync(
        self, messages: Sequence[Any], model: "BaseChatModel", **options: Any
    ) -> list[dict[str, Any]]:
        return run_blocking(self.reflect(messages, model, **options))

    def choose(self, query: RuleQuery) -> RuleChoice:
        """For the builder."""
        share = int(DEFAULT_SHARE * query.budget)
        allowance = share if self._allowance is None else min(self._allowance, query.budget)
        setting = (scope_parts(query.scope), allowance, query.count)
        with self._lock:
            edition = self._current()
            if query.previous is not None and (held := edition.settled.get((setting, *query.previous))):
                return held
        choice = self._select(edition.entries, query, allowance)
        with self._lock:
            edition.settled[(setting, *choice.used)] = choice
        return choice

    def record_use(self, entry: LedgerEntry) -> None:
        """For the builder."""
        if self._journal and entry.rules:
            try:
                storage = Storage(self._path)
                storage.prepare()
                storage.journal.record_use(use_of(entry))
            except InvalidInput as error:  # the reply has been paid for, and must reach the caller
                warnings.warn(f"playbook usage was not recorded: {error}", stacklevel=1)

    def _select(self, entries: Sequence[Entry], query: RuleQuery, allowance: int) -> RuleChoice:
        parts, tallies = scope_parts(query.scope), self._tallies()
        applying = [e.plus(tallies[e.id]) if e.id in tallies else e for e in entries if e.parts <= parts]
        places = allowance * len(applying) // max(1, sum(selection.cost(e, query.count) for e in applying))
        order = selection.ranked(applying, query.task, set(query.previous or ()), places, self._today())
        chosen = selection.packed(order, applying, allowance, query.count)
        text = selection.render(chosen)
        if chosen and (size := query.count(text)) > allowance:
            raise selection.PinnedRulesExceedAllowance(allowance, {"pinned rules": size})
        left_out = dict.fromkeys((entry.id for entry in entries), OUT_OF_SCOPE)
        left_out |= {e.id: NET_HARMFUL if e.harmed > e.helped else OUTRANKED for e in applying}
        for entry in chosen:
            del left_out[entry.id]
        return RuleChoice(text, tuple(entry.id for entry in chosen), left_out)

    def _tallies(self) -> dict[str, Tally]:
        try:
            return Storage(self._path).journal.tallies()
        except InvalidInput as error:
            warnings.warn(f"choosing by the counts in the playbook's file alone: {error}", stacklevel=1)
            return {}

    def _current(self) -> _Edition:
        """A slip in an edit must not stop running agents: they keep the last version that loaded."""
        try:
            status = self._path.stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if stamp != self._stamp:
                self._stamp = stamp if abs(time.time() - status.st_ctime) > CLOCK_STEP_SECONDS else None
                if (text := read_text(self._path)) != self._edition.text:
                    self._edition = _Edition(text, str(self._path))
        except (OSError, InvalidInput) as error:
            warnings.warn(f"still using the playbook as it last loaded: {error}", stacklevel=1)
        return self._edition

    def _today(self) -> date:
        return utc_today()


def _name(given: object) -> str | None:
    return None if given is None else str(given)

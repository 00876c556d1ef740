"""A playbook's usage and feedback, in an SQL store or in a file of the same form beside the YAML."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, case, delete, func, select, update

from turnbudget.harness.ledger.entry import RuleTrial
from turnbudget.harness.stores.base import SessionKey
from turnbudget.harness.stores.sql.database import open_database
from turnbudget.harness.stores.sql.engine import Address
from turnbudget.harness.stores.sql.schema import (
    FEEDBACK,
    HISTORY,
    OUTCOMES,
    SESSIONS,
    TALLIES,
    USES,
    VERDICTS,
    decode,
    encode,
    row_key,
)
from turnbudget.playbook.entry import Tally
from turnbudget.playbook.identity import FileDescription, claim_name, find_name
from turnbudget.playbook.trial import SessionOutcome
from turnbudget.playbook.usage import (
    CountsSnapshot,
    DayTally,
    Feedback,
    Folded,
    HistoryKey,
    HistoryKind,
    JournalTotals,
    Use,
    session_of,
    with_fold,
)

TURNS_KEPT = timedelta(days=90)
HISTORY_KEPT = timedelta(days=400)
TURNS_A_DAY = 5  # the most turns of one entry that a process adds to the history

_COUNTS = ("used", "helped", "harmed")
_OURS = TALLIES.c.playbook == bindparam("book")
_TOTALS = select(TALLIES).where(_OURS)
_REVISION = select(func.sum(TALLIES.c.revision)).where(_OURS)
_REFOLD = update(TALLIES).where(_OURS, TALLIES.c.entry == bindparam("key"))
_HISTORY = select(HISTORY).filter_by(playbook=bindparam("book"))
_OUTCOMES = select(OUTCOMES).filter_by(playbook=bindparam("book")).order_by(OUTCOMES.c.time, OUTCOMES.c.draw)


class Journal:
    """Each method is one durable transaction, and may raise `StoreUnavailable`.

    `playbook` is its name in the store, or else describes the file, for which the store then finds a name.
    """

    def __init__(self, address: Address, playbook: str | FileDescription) -> None:
        self.address, self._database = address, open_database(address)
        self._name = playbook if isinstance(playbook, str) else None
        self._unclaimed_file = None if isinstance(playbook, str) else playbook
        self._noted = (date.min, collections.Counter[tuple[str, HistoryKind]]())
        add, old = self._database.insert(TALLIES), TALLIES.c
        new = add.excluded
        later = case(
            (new.last_used > old.last_used, new.last_used), else_=func.coalesce(old.last_used, new.last_used)
        )
        self._add_to_totals = _adding(add, (*_COUNTS, "revision"), last_used=later)
        self._add_to_days = _adding(self._database.insert(HISTORY), _COUNTS)

    @property
    def _book(self) -> str:
        """The key of this playbook's totals, turns and feedback."""
        return row_key(self._known_name())

    @property
    def _history_book(self) -> str:
        """The key of its rows in `HISTORY` and `VERDICTS`."""
        return row_key(self._known_name(), "history")

    def _known_name(self) -> str:
        if self._name is None:
            assert self._unclaimed_file
            self._name = find_name(self._database, self._unclaimed_file)
        return self._name

    def _claim_name(self) -> None:
        """Before the first write, since another file may have taken the name that a read found."""
        if file := self._unclaimed_file:
            self._name, self._unclaimed_file = claim_name(self._database, file), None

    def record_use(self, use: Use, relevant: Collection[str] = ()) -> None:
        """`relevant` holds the entries that bore on the task."""
        self._claim_name()
        day = use.time.date()
        steps = self._turns_to_note(day, use.rules, relevant)

        def work(connection: Connection) -> None:
            if use.session is not None:
                row = {"playbook": self._book, "session": row_key(use.tenant, use.session), "turn": use.turn}
                row |= {"time": use.time.isoformat(), "rules": encode(use.rules)}
                row["trial"] = use.trial and encode(use.trial)
                connection.execute(USES.insert(), row)
            # Last, since every worker wants these rows.
            self._count(connection, dict.fromkeys(use.rules, Tally(day, used=1)))
            self._add_to_history(connection, steps)

        self._database.write(work)

    def _turns_to_note(self, day: date, ids: Sequence[str], relevant: Collection[str]) -> list[DayTally]:
        """Only an entry's first few turns of a day go into the history, which spares a busy worker writes."""
        noted_on, noted = self._noted
        if noted_on != day:
            noted = collections.Counter()
            self._noted = (day, noted)
        steps = []
        for name in ids:
            kind: HistoryKind = "relevant" if name in relevant else "sent"
            noted[name, kind] += 1
            if noted[name, kind] <= TURNS_A_DAY:
                steps.append(DayTally(name, HistoryKey(day, kind), used=1))
        return steps

    def record_feedback(
        self, occasion: str, verdict: Feedback, ids: Sequence[str], filed_under: HistoryKey
    ) -> list[str]:
        """An entry keeps the latest verdict of each occasion. Returns the ids whose counts moved."""
        self._claim_name()
        session, keys = session_of(occasion), {name: row_key(name) for name in ids}
        about = {"playbook": self._book, "occasion": row_key(occasion)}
        put = self._database.insert(FEEDBACK).values(**about, session=session and row_key(*session))
        put = put.on_conflict_do_update(index_elements=FEEDBACK.primary_key, set_={"verdict": verdict})

        def work(connection: Connection) -> list[str]:
            self._count(connection, dict.fromkeys(keys, Tally()))  # locks them against the same feedback
            rows = connection.execute(select(FEEDBACK).filter_by(**about))
            given = {row.entry: row.verdict for row in rows}
            moved = {}
            for name, key in keys.items():
                if given.get(key) != verdict:
                    signs = {verdict: 1, given.get(key): -1}  # the new verdict replaces any earlier one
                    moved[name] = Tally(helped=signs.get("helped", 0), harmed=signs.get("harmed", 0))
                    connection.execute(put, {"entry": key, "verdict": verdict})
            self._count(connection, moved)
            counted = HistoryKey(filed_under.day, "counted")
            steps = [DayTally(name, counted, 0, tally.helped, tally.harmed) for name, tally in moved.items()]
            steps += self._weigh(connection, occasion, verdict, keys, filed_under, moved)
            self._add_to_history(connection, steps)
            return list(moved)

        return self._database.write(work)

    def _weigh(
        self,
        connection: Connection,
        occasion: str,
        verdict: Feedback,
        keys: Mapping[str, str],
        filed_under: HistoryKey,
        moved: Collection[str],
    ) -> list[DayTally]:
        """However much is said of a session, an entry's history holds one verdict from it.

        That is the latest, or the weightiest of several that agree.
        """
        session = session_of(occasion)
        session_key = session and row_key(*session)
        about = {"playbook": self._history_book, "occasion": session_key or row_key(occasion)}
        given = {row.entry: row for row in connection.execute(select(VERDICTS).filter_by(**about))}
        steps = []
        for name, key in keys.items():
            if earlier := given.get(key):
                weighs_more = filed_under.weight > _history_key(earlier).weight
                if not (weighs_more if earlier.verdict == verdict else name in moved):
                    continue
                steps.append(DayTally(name, _history_key(earlier), **{earlier.verdict: -1}))
                connection.execute(delete(VERDICTS).filter_by(**about, entry=key))
            steps.append(DayTally(name, filed_under, **{verdict: 1}))
            row = {"entry": key, "session": session_key, "verdict": verdict}
            connection.execute(VERDICTS.insert(), about | row | filed_under._asdict())
        return steps

    def uses(self, tenant: str | None, session: str) -> list[Use]:
        """Oldest first."""
        key = row_key(tenant, session)
        expired = select(SESSIONS).filter_by(session=key).where(SESSIONS.c.expires <= self._database.now)
        query = select(USES).filter_by(playbook=bindparam("book"), session=key).where(~expired.exists())
        return [_use(tenant, session, row) for row in self._read(query.order_by(USES.c.time))]

    def record_outcome(self, draw: str, outcome: SessionOutcome) -> None:
        """A session keeps its latest outcome, in the place of its first."""
        self._claim_name()
        latest = {"outcome": encode(outcome)}
        put = self._database.insert(OUTCOMES).values(playbook=self._book, draw=draw, time=self._database.now)
        put = put.on_conflict_do_update(index_elements=OUTCOMES.primary_key, set_=latest)
        self._database.write(lambda connection: connection.execute(put, latest))

    def outcomes(self) -> Iterator[SessionOutcome]:
        """In the order in which they became known."""
        for row in self._read(_OUTCOMES):
            share, tested, withheld, passed = decode(row.outcome)
            yield SessionOutcome(share, tuple(tested), withheld, passed)

    def totals(self) -> dict[str, JournalTotals]:
        """By entry id."""
        return {
            decode(row.name): JournalTotals(
                Tally(row.last_used, row.used, row.helped, row.harmed), _snapshots(row)
            )
            for row in self._read(_TOTALS)
        }

    def history(self) -> list[DayTally]:
        rows = self._database.read(_HISTORY, book=self._history_book) if self._exists() else ()
        return [DayTally(decode(r.name), _history_key(r), r.used, r.helped, r.harmed) for r in rows]

    def revision(self) -> int:
        """Moves with feedback and curation, but not with use."""
        return sum(row[0] or 0 for row in self._read(_REVISION))

    def note_fold(self, change: str, folded: Mapping[str, Folded]) -> None:
        """Before the YAML is replaced. Also forgets old turns and old history."""
        self._claim_name()

        def work(connection: Connection) -> None:
            ours = USES.c.playbook == self._book
            if newest := connection.scalar(select(func.max(USES.c.time)).where(ours)):
                horizon = datetime.fromisoformat(newest) - TURNS_KEPT
                connection.execute(delete(USES).where(ours, USES.c.time < horizon.isoformat()))
            self._refold(
                connection, lambda name, old: with_fold(old, folded[name], change) if name in folded else old
            )
            ours = HISTORY.c.playbook == self._history_book
            if last_sent := connection.scalar(
                select(func.max(HISTORY.c.day)).where(ours, HISTORY.c.used > 0)
            ):
                connection.execute(delete(HISTORY).where(ours, HISTORY.c.day < last_sent - HISTORY_KEPT))

        self._database.write(work)

    def cancel_fold(self, change: str) -> None:
        """The YAML was not replaced after all."""

        def work(connection: Connection) -> None:
            self._refold(connection, lambda _, old: [each for each in old if each.change != change])

        self._write_if_it_exists(work)

    def forget(self, key: SessionKey) -> None:
        """The counts stay, since they say nothing of any one session."""

        def work(connection: Connection) -> None:
            for table, book in ((USES, self._book), (FEEDBACK, self._book), (VERDICTS, self._history_book)):
                connection.execute(delete(table).filter_by(playbook=book, session=row_key(*key)))

        self._write_if_it_exists(work)

    def _write_if_it_exists(self, work: Callable[[Connection], None]) -> None:
        if self._exists():
            self._known_name()  # it may read the store, which it cannot do inside the transaction
            self._database.write(work)

    def _count(self, connection: Connection, tallies: Mapping[str, Tally]) -> None:
        rows = [
            _row(self._book, name) | tally._asdict() | {"revision": int(bool(tally.helped or tally.harmed))}
            for name, tally in tallies.items()
        ]
        if rows:  # in one order everywhere, so that no two workers wait for each other
            connection.execute(self._add_to_totals, sorted(rows, key=lambda row: row["entry"]))

    def _add_to_history(self, connection: Connection, steps: Sequence[DayTally]) -> None:
        """The caller has locked these entries' totals, so no other worker holds these rows."""
        rows = [
            _row(self._history_book, step.entry) | step.key._asdict() | {c: getattr(step, c) for c in _COUNTS}
            for step in steps
        ]
        if rows:
            connection.execute(self._add_to_days, rows)

    def _refold(
        self, connection: Connection, change: Callable[[str, list[CountsSnapshot]], list[CountsSnapshot]]
    ) -> None:
        locked = _TOTALS.order_by(TALLIES.c.entry).with_for_update()
        rows = [
            {"book": self._book, "key": row.entry, "folds": encode(new), "revision": row.revision + 1}
            for row in connection.execute(locked, {"book": self._book}).all()
            if (new := change(decode(row.name), _snapshots(row))) != _snapshots(row)
        ]
        if rows:
            connection.execute(_REFOLD, rows)

    def _read(self, query: Executable) -> Sequence[Any]:
        return self._database.read(query, book=self._book) if self._exists() else ()

    def _exists(self) -> bool:
        """Reads ask this first, so that they create no file and work in a read-only checkout."""
        url = self.address.url
        return url.drivername != "sqlite" or Path(url.database or "").exists()


def _adding(insert: Any, columns: Sequence[str], **others: Any) -> Any:
    """An insert that adds to these columns if the row is there already."""
    sums = {name: insert.table.c[name] + insert.excluded[name] for name in columns}
    return insert.on_conflict_do_update(index_elements=insert.table.primary_key, set_=sums | others)


def _row(book: str, entry_id: str) -> dict[str, Any]:
    return {"playbook": book, "entry": row_key(entry_id), "name": encode(entry_id)}


def _use(tenant: str | None, session: str, row: Any) -> Use:
    trial = row.trial and RuleTrial.model_validate(decode(row.trial))
    return Use(tenant, session, row.turn, datetime.fromisoformat(row.time), decode(row.rules), trial)


def _history_key(row: Any) -> HistoryKey:
    return HistoryKey(row.day, row.kind, row.among)


def _snapshots(row: Any) -> list[CountsSnapshot]:
    return [
        CountsSnapshot(mark, tuple(counts), change) for mark, counts, change in decode(row.folds or b"[]")
    ]

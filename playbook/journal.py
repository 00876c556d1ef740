"""Usage and feedback that are not yet in the YAML. `Journal` is all that another store must provide."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from turnbudget.harness.errors import InvalidInput
from turnbudget.playbook.entry import Tally

FORMAT_VERSION = 1
WAIT_SECONDS = 60
TURNS_KEPT = timedelta(days=90)

Verdict = Literal["helped", "harmed"]


class Use(NamedTuple):
    """The entries that went to a model on one turn."""

    tenant: str | None
    session: str | None
    turn: int
    time: datetime  # in UTC
    rules: Sequence[str]


class Journal(Protocol):
    """Each method is one durable transaction."""

    def record_use(self, use: Use) -> None: ...

    def record_feedback(self, occasion: str, verdict: Verdict, ids: Sequence[str]) -> list[str]:
        """An entry has one verdict an occasion, the latest. Returns the ids whose counts moved."""

    def uses(self, tenant: str | None, session: str) -> list[Use]:
        """Oldest first."""

    def tallies(self) -> dict[str, Tally]:
        """What the YAML lacks, by entry id."""

    def begin_fold(self, tallies: Mapping[str, Tally]) -> None:
        """Note that these are about to be written to the YAML."""

    def end_fold(self, written: bool) -> None:
        """Subtract what was noted if it was written, and forget the note. Without one, do nothing."""


_TALLIES = "(entry TEXT PRIMARY KEY, last_used TEXT, used INTEGER, helped INTEGER, harmed INTEGER)"
_SCHEMA = (
    f"CREATE TABLE tallies {_TALLIES}",
    f"CREATE TABLE folding {_TALLIES}",
    "CREATE TABLE uses (session TEXT, turn INTEGER, time TEXT, rules TEXT)",
    "CREATE INDEX uses_by_session ON uses (session)",
    "CREATE TABLE feedback (occasion TEXT, entry TEXT, verdict TEXT, PRIMARY KEY (occasion, entry))",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_ADD = """
    INSERT INTO tallies VALUES (?, ?, ?, ?, ?) ON CONFLICT (entry) DO UPDATE SET
    last_used = max(last_used, excluded.last_used), used = used + excluded.used,
    helped = helped + excluded.helped, harmed = harmed + excluded.harmed
"""


class SqliteJournal:
    """A connection for each call, so that threads and forked workers share nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def record_use(self, use: Use) -> None:
        with self._transaction(writing=True) as db:
            db.executemany(_ADD, [(name, use.time.date().isoformat(), 1, 0, 0) for name in use.rules])
            if use.session is not None:
                row = (json.dumps([use.tenant, use.session]), use.turn, use.time.isoformat())
                db.execute("INSERT INTO uses VALUES (?, ?, ?, ?)", (*row, json.dumps(list(use.rules))))

    def record_feedback(self, occasion: str, verdict: Verdict, ids: Sequence[str]) -> list[str]:
        with self._transaction(writing=True) as db:
            given = dict(db.execute("SELECT entry, verdict FROM feedback WHERE occasion = ?", (occasion,)))
            moved = [name for name in dict.fromkeys(ids) if given.get(name) != verdict]
            for name in moved:
                steps = [(kind == verdict) - (kind == given.get(name)) for kind in ("helped", "harmed")]
                db.execute(_ADD, (name, "", 0, *steps))
                db.execute("REPLACE INTO feedback VALUES (?, ?, ?)", (occasion, name, verdict))
        return moved

    def uses(self, tenant: str | None, session: str) -> list[Use]:
        query = "SELECT turn, time, rules FROM uses WHERE session = ? ORDER BY time"
        return [
            Use(tenant, session, turn, datetime.fromisoformat(time), json.loads(rules))
            for turn, time, rules in self._rows(query, json.dumps([tenant, session]))
        ]

    def tallies(self) -> dict[str, Tally]:
        return {
            name: Tally(date.fromisoformat(day) if day else None, *counts)
            for name, day, *counts in self._rows("SELECT * FROM tallies")
        }

    def begin_fold(self, tallies: Mapping[str, Tally]) -> None:
        rows = [(name, "", -t.used, -t.helped, -t.harmed) for name, t in tallies.items()]
        if rows:
            with self._transaction(writing=True) as db:
                db.executemany("INSERT INTO folding VALUES (?, ?, ?, ?, ?)", rows)

    def end_fold(self, written: bool) -> None:
        if not self._rows("SELECT 1 FROM folding LIMIT 1"):
            return
        with self._transaction(writing=True) as db:
            if written:
                db.executemany(_ADD, db.execute("SELECT * FROM folding").fetchall())
                db.execute("DELETE FROM tallies WHERE used = 0 AND helped = 0 AND harmed = 0")
                if newest := db.execute("SELECT max(time) FROM uses").fetchone()[0]:
                    horizon = datetime.fromisoformat(newest) - TURNS_KEPT
                    db.execute("DELETE FROM uses WHERE time < ?", (horizon.isoformat(),))
            db.execute("DELETE FROM folding")

    def _rows(self, query: str, *values: str) -> list[Any]:
        if not self._path.exists():
            return []
        with self._transaction(writing=False) as db:
            return db.execute(query, values).fetchall() if self._version(db) else []

    @contextmanager
    def _transaction(self, writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=WAIT_SECONDS)) as db, db:
                db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                if writing and not self._version(db):
                    for statement in _SCHEMA:
                        db.execute(statement)
                yield db
        except sqlite3.Error as error:
            raise InvalidInput(f"{self._path}: cannot use the journal: {error}") from error

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version not in (0, FORMAT_VERSION):
            raise InvalidInput(f"{self._path}: journal version {version} is unknown; upgrade turnbudget")
        return version

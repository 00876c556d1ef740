"""Sessions in SQLite or PostgreSQL. Each write holds its session's row, and no other."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import (
    Connection,
    Double,
    Integer,
    bindparam,
    case,
    delete,
    func,
    literal_column,
    null,
    or_,
    select,
    update,
)

from turnbudget.harness.conversation.items import Item, fingerprint_of
from turnbudget.harness.errors import StoreUnavailable
from turnbudget.harness.ledger.entry import Spend
from turnbudget.harness.runtime import MEGABYTE, Cache
from turnbudget.harness.stores.base import NO_ARCHIVE, Archive, Conflict, SessionKey, SessionState, with_note
from turnbudget.harness.stores.sql.chain import ARCHIVE_FIELD, ArchiveIndex, StoredState
from turnbudget.harness.stores.sql.database import Database, erase
from turnbudget.harness.stores.sql.schema import (
    CALIBRATIONS,
    ITEMS,
    PARENTS,
    SESSIONS,
    STATES,
    decode,
    encode,
    row_key,
    stored_json,
)

T = TypeVar("T")
Rows = Sequence[Any]

CACHED_BYTES = 80 * MEGABYTE

_ITEM, _SPEND, _NOTES = TypeAdapter(Item), TypeAdapter(Spend), TypeAdapter(dict[str, str])

_THIS = SESSIONS.c.session == bindparam("key")
_CHAINED = STATES.c.session == bindparam("key")
_ARCHIVED = ITEMS.c.session == bindparam("key")
_IS_KNOWN = STATES.c.fingerprint == bindparam("known_fingerprint")
_KNOWN_TURN = select(STATES.c.turn).where(_CHAINED, STATES.c.turn == bindparam("known_turn"), _IS_KNOWN)
# The chain from the row that this process knows, whose body it does not need, or all of it if that is gone.
_NEW_ROWS = select(
    STATES.c.turn, STATES.c.fingerprint, case((~_IS_KNOWN, STATES.c.body)).label("body"), STATES.c.reported
).where(_CHAINED, STATES.c.turn >= func.coalesce(_KNOWN_TURN.correlate(None).scalar_subquery(), 0))
_GET_ROWS = _NEW_ROWS.order_by(STATES.c.turn)
# Shaped as rows of a chain, with turn 0 and their names as fingerprints, so that one query fetches both.
_ALL_ITEMS = select(literal_column("0", Integer), ITEMS.c.item, ITEMS.c.body, null()).where(_ARCHIVED)
_SET_REPORTED = update(STATES).where(_CHAINED, STATES.c.turn == bindparam("of_turn"))
_REMOVE_CHAIN = delete(STATES).where(_CHAINED)
_REMOVE_ITEM = delete(ITEMS).where(_ARCHIVED, ITEMS.c.item == bindparam("name"))
_GET_CHILDREN = select(PARENTS.c.name).where(PARENTS.c.parent == bindparam("key"))
_GET_FACTOR = select(CALIBRATIONS.c.factor).where(CALIBRATIONS.c.name == bindparam("key"))


class SqlStore:
    """A store in `database`. With `expire_after`, a session that is idle for so many seconds is removed."""

    def __init__(self, database: Database, expire_after: float | None) -> None:
        self._database, self._expire_after = database, expire_after
        # What this process last saw of each session. Every use checks it against the database's fingerprint.
        self._seen = Cache[str, StoredState](CACHED_BYTES, expire_after)
        row, now = SESSIONS.c, database.now
        live = or_(row.expires.is_(None), row.expires > now)
        is_live = select(row.session).where(_THIS, live).exists()
        self._get = {name: select(row[name]).where(_THIS, live) for name in ("notes", "spent")}
        self._get_rows = _GET_ROWS.where(is_live)
        # One query, so that no commit can come between the index and the items.
        self._get_archive = _NEW_ROWS.where(is_live).union_all(_ALL_ITEMS.where(is_live)).order_by("turn")
        locking = select(row.turns, row.state_turn, row.notes, row.spent, live.label("live"))
        self._lock_row = locking.where(_THIS).with_for_update()
        self._create = database.insert(SESSIONS).on_conflict_do_nothing()
        self._add_parent = database.insert(PARENTS).on_conflict_do_nothing()
        self._update = update(SESSIONS).where(_THIS).values(expires=now + bindparam("idle", type_=Double))
        factor = database.insert(CALIBRATIONS)
        self._put_factor = factor.on_conflict_do_update(
            index_elements=CALIBRATIONS.primary_key, set_={"factor": factor.excluded.factor}
        )

    def load(self, key: SessionKey) -> SessionState:
        stored, rows = self._catch_up(row_key(*key), partial(self._database.read, self._get_rows))
        reported = rows[-1].reported if rows else None
        return replace(stored.state, reported_tokens=reported) if reported else stored.state

    def commit(
        self,
        key: SessionKey,
        state: SessionState | None,
        expected: int | None = None,
        parents: Collection[SessionKey] = (),
    ) -> int:
        session, archive = row_key(*key), (state and state.archive) or NO_ARCHIVE
        links = [{"session": session, "parent": row_key(*each), "name": encode(key)} for each in parents]
        # The state is encoded before the transaction, which may keep other workers waiting.
        items = {fingerprint_of(f"{item.id} {item.fingerprint}"): item for item in archive.items}
        texts = (self._seen.get(session) or StoredState()).texts_of(state) if state else {}
        texts[ARCHIVE_FIELD] = stored_json(ArchiveIndex(list(items), archive.page, archive.room))

        def work(connection: Connection) -> tuple[int, StoredState | None]:
            row = self._locked_row(connection, session)
            if expected not in (None, row.state_turn):
                raise Conflict
            if links:
                connection.execute(self._add_parent, links)
            turn = row.turns + 1
            self._renew(connection, session, turns=turn, state_turn=turn if state else row.state_turn)
            if state is None:
                return turn, None
            stored, _ = self._catch_up(session, lambda **since: connection.execute(_GET_ROWS, since).all())
            self._keep_items(connection, session, items, stored)
            chain, added = stored.chain.after_writing({**texts, "turn": stored_json(turn)})
            if added.is_first:
                connection.execute(_REMOVE_CHAIN, {"key": session})
            written = {"session": session, "turn": turn, "fingerprint": added.fingerprint, "body": added.body}
            connection.execute(STATES.insert(), written)
            return turn, StoredState(replace(state, turn=turn, archive=None), chain)

        turn, saved = self._database.write(work)
        if saved:
            self._seen.put(session, saved, saved.held_bytes())
        return turn

    def set_reported(self, key: SessionKey, turn: int, tokens: int) -> None:
        values = {"key": row_key(*key), "of_turn": turn, "reported": tokens}
        self._database.write(lambda connection: connection.execute(_SET_REPORTED, values).close())

    def archive(self, key: SessionKey) -> Archive:
        stored, rows = self._catch_up(row_key(*key), partial(self._database.read, self._get_archive))
        bodies = {row.fingerprint: row.body for row in rows if not row.turn}
        with self._reading():
            names, page, room = stored.archive_index()
            return Archive(tuple(_ITEM.validate_python(decode(bodies[name])) for name in names), page, room)

    def notes(self, key: SessionKey) -> Mapping[str, str]:
        return self._field(key, "notes", _NOTES)

    def set_note(self, key: SessionKey, title: str, text: str) -> None:
        self._change_field(key, "notes", _NOTES, lambda notes: with_note(notes, title, text))

    def spent(self, key: SessionKey) -> Spend:
        return self._field(key, "spent", _SPEND)

    def charge(self, key: SessionKey, spend: Spend) -> Spend:
        return self._change_field(key, "spent", _SPEND, lambda spent: spent + spend)

    def calibration(self, name: str) -> float:
        rows = self._database.read(_GET_FACTOR, key=row_key(name))
        return rows[0].factor if rows else 1.0

    def calibrate(self, name: str, factor: float) -> None:
        values = {"name": row_key(name), "factor": factor}
        self._database.write(lambda connection: connection.execute(self._put_factor, values).close())

    def delete(self, key: SessionKey) -> Collection[SessionKey]:
        def work(connection: Connection) -> list[SessionKey]:
            names = connection.scalars(_GET_CHILDREN, {"key": row_key(*key)}).all()
            keys = [key, *(SessionKey(*decode(name)) for name in names)]
            for session in sorted(row_key(*each) for each in keys):  # in one order, so that none deadlock
                self._locked_row(connection, session)  # or a first turn could slip in between two tables
                erase(connection, [session])
            return keys

        deleted = self._database.write(work)
        for each in deleted:
            self._seen.remove(row_key(*each))
        return deleted

    def _renew(self, connection: Connection, session: str, **columns: Any) -> None:
        """Writes to the session's row, and puts off its expiry."""
        connection.execute(self._update, {"key": session, "idle": self._expire_after, **columns})

    def _locked_row(self, connection: Connection, session: str) -> Any:
        """The session's row, locked. It is made anew if it is missing or has expired."""
        while not ((row := connection.execute(self._lock_row, {"key": session}).first()) and row.live):
            if row:
                erase(connection, [session])
            connection.execute(self._create, {"session": session})
        return row

    def _catch_up(self, session: str, fetch: Callable[..., Rows]) -> tuple[StoredState, Rows]:
        """The session as it is stored now, and the rows of `fetch`, which runs a query with `_NEW_ROWS`."""
        known = self._seen.get(session) or StoredState()
        rows = fetch(key=session, known_turn=known.state.turn or 0, known_fingerprint=known.chain.fingerprint)
        with self._reading():
            stored = known.after_reading([row for row in rows if row.turn])
        self._seen.put(session, stored, stored.held_bytes())
        return stored, rows

    def _keep_items(
        self, connection: Connection, session: str, items: Mapping[str, Item], stored: StoredState
    ) -> None:
        """Writes only the items that are new, and removes those that have left the history."""
        with self._reading():
            names = set(stored.archive_index().names)
        if gone := names - items.keys():
            connection.execute(_REMOVE_ITEM, [{"key": session, "name": name} for name in gone])
        rows = [
            {"session": session, "item": name, "body": encode(_ITEM.dump_python(replace(item, messages=())))}
            for name, item in items.items()
            if name not in names
        ]
        if rows:
            connection.execute(ITEMS.insert(), rows)

    def _field(self, key: SessionKey, name: str, kind: TypeAdapter[T]) -> T:
        rows = self._database.read(self._get[name], key=row_key(*key))
        return self._decoded(kind, rows[0][0] if rows else None)

    def _change_field(self, key: SessionKey, name: str, kind: TypeAdapter[T], change: Callable[[T], T]) -> T:
        def work(connection: Connection) -> T:
            row = self._locked_row(connection, session := row_key(*key))
            value = change(self._decoded(kind, getattr(row, name)))
            self._renew(connection, session, **{name: encode(kind.dump_python(value))})
            return value

        return self._database.write(work)

    def _decoded(self, kind: TypeAdapter[T], data: bytes | None) -> T:
        """A field that was never written reads as an empty object."""
        with self._reading():
            return kind.validate_python({} if data is None else decode(data))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError):  # its message would quote the conversation
            raise StoreUnavailable(
                f"the store {self._database.address} holds this session in a form that cannot be read; "
                "builder.delete starts it afresh"
            ) from None

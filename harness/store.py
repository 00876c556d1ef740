"""A session's state, and where it is kept between turns."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from turnbudget.harness.edits import EditLog
from turnbudget.harness.items import Item
from turnbudget.harness.ledger import Fate, Spend


class SessionKey(NamedTuple):
    tenant: str | None
    session: str


class Archive(NamedTuple):
    """What the builder's own tools look things up in."""

    items: Sequence[Item]
    page: int  # the size of an answer that the next request has room for
    room: int  # the last turn's budget, less the reserve


@dataclass(frozen=True)
class SessionState:
    """What the last request of a session was. Content digests tie all of it to the history."""

    turn: int | None = None  # the turn that later ledger entries are relative to
    rewound: bool = False  # its history was since edited, and not just added to
    log: EditLog = field(default_factory=EditLog)
    history: tuple[int, str] = (0, "")  # its length and digest
    sent: tuple[str, ...] = ()  # a digest for the head and for each message
    edited: bool = False
    unthinking: frozenset[str] = frozenset()  # messages that were sent without their thinking
    fates: Mapping[str, tuple[Fate, str]] = field(default_factory=dict)
    rules: tuple[str | None, tuple[str, ...]] | None = None  # a scope, and the playbook entries sent for it
    held: bool = False  # it was compacted by choice, so its edits stay although all would fit
    ceiling: tuple[str | None, int] | None = None  # a model, and the size that it was last held to
    archive: Archive | None = None  # for `commit`; `load` need not bring it back


class Conflict(Exception):
    """Another turn of the session committed first."""


class Store(Protocol):
    """Every method may block, and may raise `StoreUnavailable`."""

    def load(self, key: SessionKey) -> SessionState: ...

    def commit(self, key: SessionKey, state: SessionState | None, expected: int | None = None) -> int:
        """Takes the next turn number and saves `state` under it, in one step. A failure saves none.

        With `expected`, it raises `Conflict` unless the saved state is of that turn, or 0 and there is none.
        """

    def archive(self, key: SessionKey) -> Archive: ...

    def notes(self, key: SessionKey) -> Mapping[str, str]: ...

    def set_note(self, key: SessionKey, title: str, text: str) -> None:
        """Empty text deletes the note."""

    def spent(self, key: SessionKey) -> Spend: ...

    def charge(self, key: SessionKey, spend: Spend) -> Spend:
        """Adds to the session's spend, and returns the new total, in one step."""

    def calibration(self, name: str) -> float: ...

    def calibrate(self, name: str, factor: float) -> None: ...

    def delete(self, key: SessionKey) -> None: ...


def open_store(url: str | None, expire_after: float | None) -> Store:
    return MemoryStore()


@dataclass
class _Session:
    turns: int = 0
    state: SessionState = field(default_factory=SessionState)
    notes: Mapping[str, str] = field(default_factory=dict)
    spent: Spend = field(default_factory=Spend)


class MemoryStore:
    """Forgets the least recently used sessions, which then start again from their history."""

    def __init__(self, sessions: int = 10_000) -> None:
        self._lock = threading.Lock()
        self._sessions: LRUCache[SessionKey, _Session] = LRUCache(sessions)
        self._calibrations: LRUCache[str, float] = LRUCache(sessions)

    def load(self, key: SessionKey) -> SessionState:
        return self._find(key).state

    def commit(self, key: SessionKey, state: SessionState | None, expected: int | None = None) -> int:
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            if expected not in (None, session.state.turn or 0):
                raise Conflict
            session.turns += 1
            session.state = replace(state, turn=session.turns) if state else session.state
            return session.turns

    def archive(self, key: SessionKey) -> Archive:
        return self._find(key).state.archive or Archive((), 0, 0)

    def notes(self, key: SessionKey) -> Mapping[str, str]:
        return self._find(key).notes

    def set_note(self, key: SessionKey, title: str, text: str) -> None:
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            session.notes = {name: body for name, body in {**session.notes, title: text}.items() if body}

    def spent(self, key: SessionKey) -> Spend:
        return self._find(key).spent

    def charge(self, key: SessionKey, spend: Spend) -> Spend:
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            session.spent += spend
            return session.spent

    def calibration(self, name: str) -> float:
        with self._lock:
            return self._calibrations.get(name, 1.0)

    def calibrate(self, name: str, factor: float) -> None:
        with self._lock:
            self._calibrations[name] = factor

    def delete(self, key: SessionKey) -> None:
        with self._lock:
            self._sessions.pop(key, None)

    def _find(self, key: SessionKey) -> _Session:
        with self._lock:
            return self._sessions.get(key) or _Session()

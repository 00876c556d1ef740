"""A session's state, and where it is kept between turns."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from turnbudget.harness.edits import EditLog
from turnbudget.harness.items import Item
from turnbudget.harness.ledger import Fate


class SessionKey(NamedTuple):
    tenant: str | None
    session: str


class Archive(NamedTuple):
    """What the builder's own tools look things up in."""

    items: Sequence[Item]
    page: int  # the size of an answer that the next request has room for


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
    archive: Archive | None = None


class Store(Protocol):
    async def load(self, key: SessionKey) -> SessionState: ...

    async def commit(self, key: SessionKey, state: SessionState | None) -> int:
        """Takes the next turn number and saves `state` under it, in one step. A failure saves none."""

    async def notes(self, key: SessionKey) -> Mapping[str, str]: ...

    async def set_note(self, key: SessionKey, title: str, text: str) -> None:
        """Empty text deletes the note."""


@dataclass
class _Session:
    turns: int = 0
    state: SessionState = field(default_factory=SessionState)
    notes: Mapping[str, str] = field(default_factory=dict)


class MemoryStore:
    """Forgets the least recently used sessions, which then start again from their history."""

    def __init__(self, sessions: int = 10_000) -> None:
        self._lock = threading.Lock()
        self._sessions: LRUCache[SessionKey, _Session] = LRUCache(sessions)

    async def load(self, key: SessionKey) -> SessionState:
        with self._lock:
            return self._sessions.get(key, _Session()).state

    async def commit(self, key: SessionKey, state: SessionState | None) -> int:
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            session.turns += 1
            session.state = replace(state, turn=session.turns) if state else session.state
            return session.turns

    async def notes(self, key: SessionKey) -> Mapping[str, str]:
        with self._lock:
            return self._sessions.get(key, _Session()).notes

    async def set_note(self, key: SessionKey, title: str, text: str) -> None:
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            session.notes = {name: body for name, body in {**session.notes, title: text}.items() if body}

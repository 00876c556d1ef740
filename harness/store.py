"""A session's state, and where it is kept between turns."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from turnbudget.harness.edits import EditLog
from turnbudget.harness.ledger import Fate


class SessionKey(NamedTuple):
    tenant: str | None
    session: str


@dataclass(frozen=True)
class SessionState:
    """What the last request of a session was. Content digests tie all of it to the history."""

    turn: int | None = None  # none if there was no request yet, or its history was since edited
    log: EditLog = field(default_factory=EditLog)
    history: tuple[int, str] = (0, "")  # its length and digest
    sent: tuple[str, ...] = ()  # a digest for the head and for each message
    edited: bool = False
    unthinking: frozenset[str] = frozenset()  # messages that were sent without their thinking
    fates: Mapping[str, tuple[Fate, str]] = field(default_factory=dict)


class Store(Protocol):
    async def load(self, key: SessionKey) -> SessionState: ...

    async def commit(self, key: SessionKey, state: SessionState | None) -> int:
        """Takes the next turn number and saves `state` under it, in one step. A failure saves none."""


class MemoryStore:
    """Forgets the least recently used sessions, which then start again from their history."""

    def __init__(self, sessions: int = 10_000) -> None:
        self._lock = threading.Lock()
        self._sessions: LRUCache[SessionKey, tuple[int, SessionState]] = LRUCache(sessions)

    async def load(self, key: SessionKey) -> SessionState:
        with self._lock:
            return self._sessions.get(key, (0, SessionState()))[1]

    async def commit(self, key: SessionKey, state: SessionState | None) -> int:
        with self._lock:
            turns, saved = self._sessions.get(key, (0, SessionState()))
            self._sessions[key] = (turns + 1, replace(state, turn=turns + 1) if state else saved)
        return turns + 1

"""A session's state as a chain of rows: the first holds it whole, and each later one what changed.

So a turn reads, encodes and writes only what is new, however long the session is.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter

from turnbudget.harness.stores.base import SessionState
from turnbudget.harness.stores.sql.schema import decode, encode, stored_json

# ---- A JSON text, written as stretches of an earlier one with the new text between them ----

# Each step is new text, or the start and the end of a stretch of the earlier text, in code points.
Delta = Sequence[str | tuple[int, int]]

SHORTEST_COPY = 24  # a shorter stretch takes about as much room to name as to write
_PIECE = re.compile(r"[^,]*,|[^,]+")  # a copy begins after a comma, as the entries of JSON do


def delta_between(old: str, new: str) -> Delta:
    """Finds what stayed wherever it has moved to, in time proportional to the texts' length."""
    # Most texts change only near their ends, and indexing the rest would be most of the work.
    covered = at = _shared_length(old, 0, new, 0)
    steps: list[str | tuple[int, int]] = [(0, at)] if at else []
    starts = _first_starts(old, at)
    while piece := _PIECE.match(new, at):
        start = starts.get(piece[0])
        size = 0 if start is None else _shared_length(old, start, new, at)
        if start is None or size < SHORTEST_COPY:
            at = piece.end()
            continue
        if covered < at:
            steps.append(new[covered:at])
        steps.append((start, start + size))
        covered = at = at + size
    if covered < len(new):
        steps.append(new[covered:])
    return steps


def apply_delta(old: str, delta: Delta) -> str:
    return "".join([step if isinstance(step, str) else old[step[0] : step[1]] for step in delta])


def delta_size(delta: Delta) -> int:
    """About how many characters it takes to write down."""
    return sum(len(step) if isinstance(step, str) else SHORTEST_COPY for step in delta)


def _first_starts(text: str, start: int) -> dict[str, int]:
    """Where each piece first occurs from `start` on. If a text repeats, the longest copy begins there."""
    pieces = _PIECE.findall(text, start)
    starts = list(itertools.accumulate(map(len, pieces), initial=start))[:-1]
    return dict(zip(reversed(pieces), reversed(starts), strict=True))


def _shared_length(old: str, start: int, new: str, at: int) -> int:
    """How far the texts agree from these places on. Strides double while they match, and halve when not."""
    size, stride = 0, SHORTEST_COPY
    while stride:
        ahead = new[at + size : at + size + stride]
        if ahead and old.startswith(ahead, start + size):
            size, stride = size + len(ahead), 2 * stride
        else:
            stride //= 2
    return size


# ---- Named texts, kept as a chain of rows ----

# A chain starts again once it is this many times the size of a new one. The rewrite is then smaller than
# the dead rows that it clears away, each of which was written once, so its cost for each turn is constant.
SLACK = 2
ROW_SIZE = 1000  # what a row counts for besides its text, since many small rows are slow to read too

_DELTAS = TypeAdapter(dict[str, Delta])


class ChainRow(NamedTuple):
    fingerprint: str  # a hash of this row and of all before it
    body: bytes
    is_first: bool


@dataclass(frozen=True)
class RowChain:
    """What the rows up to the one with `fingerprint` add up to."""

    texts: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    size: int = 0  # of all those rows

    def after_reading(self, fingerprint: str, body: bytes) -> "RowChain":
        """Raises `ValueError` if the row is damaged, or is not the next one."""
        if fingerprint != self._next_fingerprint(body):
            raise ValueError("the row does not match its fingerprint")
        deltas = _DELTAS.validate_python(decode(body))
        changed = {name: apply_delta(self.texts.get(name, ""), delta) for name, delta in deltas.items()}
        return RowChain({**self.texts, **changed}, fingerprint, self.size + _row_size(deltas))

    def after_writing(self, texts: Mapping[str, str]) -> tuple["RowChain", ChainRow]:
        """The chain that holds `texts`, and the row that makes it so. A first row replaces all others."""
        whole = {name: [text] for name, text in texts.items()}
        if self.texts and self.texts.keys() <= texts.keys():  # a later row cannot remove a name
            deltas = {
                name: delta_between(self.texts.get(name, ""), text)
                for name, text in texts.items()
                if text != self.texts.get(name)
            }
            if self.size + _row_size(deltas) <= SLACK * _row_size(whole):
                return self._extended(texts, deltas)
        return RowChain()._extended(texts, whole)

    def _extended(self, texts: Mapping[str, str], deltas: Mapping[str, Delta]) -> tuple["RowChain", ChainRow]:
        body = encode(deltas)
        fingerprint = self._next_fingerprint(body)
        row = ChainRow(fingerprint, body, is_first=not self.fingerprint)
        return RowChain(texts, fingerprint, self.size + _row_size(deltas)), row

    def _next_fingerprint(self, body: bytes) -> str:
        return hashlib.blake2b(self.fingerprint.encode() + body, digest_size=12).hexdigest()


def _row_size(deltas: Mapping[str, Delta]) -> int:
    return ROW_SIZE + sum(map(delta_size, deltas.values()))


# ---- A session's state beside its chain ----

BYTES_PER_CHARACTER = 5  # a state is held both as JSON and decoded
EMPTY_STATE_BYTES = 4000
ARCHIVE_FIELD = "archive"  # its text is the archive's `ArchiveIndex`; the items have rows of their own


class ArchiveIndex(NamedTuple):
    """An archive, with the names of its items' rows in place of the items."""

    names: list[str]
    page: int
    room: int


_ARCHIVE_INDEX = TypeAdapter(ArchiveIndex)
_ANNOTATIONS = get_type_hints(SessionState)
_FIELDS: dict[str, TypeAdapter[Any]] = {
    each.name: TypeAdapter(_ANNOTATIONS[each.name])
    for each in fields(SessionState)
    if each.name != ARCHIVE_FIELD
}


@dataclass(frozen=True)
class StoredState:
    """The chain has a JSON text for each field of the state. A field that it lacks has its default."""

    state: SessionState = field(default_factory=SessionState)
    chain: RowChain = field(default_factory=RowChain)

    def after_reading(self, rows: Sequence[Any]) -> "StoredState":
        """`rows` are the stored chain from this one's last row on, or else all of it.

        Raises `ValueError` if they are damaged.
        """
        chain = RowChain()
        if rows and rows[0].fingerprint == self.chain.fingerprint:
            chain, rows = self.chain, rows[1:]
        for row in rows:
            chain = chain.after_reading(row.fingerprint, row.body)
        values = {name: self._value(name, text) for name, text in chain.texts.items() if name in _FIELDS}
        return StoredState(SessionState(**values), chain)

    def texts_of(self, state: SessionState) -> dict[str, str]:
        """The JSON of each field of a later state, but for its archive."""
        return {name: self._text(name, getattr(state, name)) for name in _FIELDS}

    def held_bytes(self) -> int:
        return EMPTY_STATE_BYTES + BYTES_PER_CHARACTER * sum(map(len, self.chain.texts.values()))

    def archive_index(self) -> ArchiveIndex:
        text = self.chain.texts.get(ARCHIVE_FIELD)
        return _ARCHIVE_INDEX.validate_json(text) if text else ArchiveIndex([], 0, 0)

    def _value(self, name: str, text: str) -> Any:
        if text == self.chain.texts.get(name):
            return getattr(self.state, name)
        return _FIELDS[name].validate_python(json.loads(text))

    def _text(self, name: str, value: Any) -> str:
        # The edit log, which is the largest field, stays the same object until a turn compacts.
        if value is getattr(self.state, name) and name in self.chain.texts:
            return self.chain.texts[name]
        return stored_json(_FIELDS[name].dump_python(value))

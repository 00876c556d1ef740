"""Reads what the ledger says of each item: its fate on a turn, why it was cut, and what is left of it."""

import bisect
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from turnbudget.harness.conversation.items import span_of
from turnbudget.harness.conversation.remains import Left
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger.entry import FateChange, LedgerEntry

LONGEST_RANGE = 10_000_000
NOTHING, UNKNOWN = "nothing", "unknown"
IN_WORDS = {
    "quoted": "A note quotes from it.",
    "recalled": "Passages of it are brought back for a question.",
    "summarized": "Only a summary covers it.",
    NOTHING: "Nothing of it is left.",
    UNKNOWN: "What is left of it is unknown.",
}


class _Explained(Protocol):
    @property
    def fate(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def cause(self) -> str: ...


def why(change: _Explained) -> str:
    """The policy's reason and the cause, in words. A reason that only repeats the fate gives way."""
    reasons = change.reason.split("; ")
    if change.cause and reasons[0].startswith(change.fate):
        del reasons[0]
    return "; ".join(filter(None, (*reasons, change.cause)))


class WhatIsLeft:
    def __init__(self, stated: Mapping[Left, Sequence[str]] | None) -> None:
        """`stated` is the latest `left` up to the turn in question, if the ledger holds one."""
        self._unlisted = UNKNOWN if stated is None else NOTHING
        self._by_id = {item_id: left for left, ids in (stated or {}).items() for item_id in ids}
        # A range may be very long, so it is searched and never expanded.
        self._spans = sorted(
            (span.start, span.stop, left)
            for item_id, left in self._by_id.items()
            if (span := span_of(item_id))
        )

    def of(self, item_id: str, fate: str) -> str:
        """For an item that is folded or omitted: a `Left`, "nothing" or "unknown". Otherwise it is empty."""
        if fate not in ("folded", "omitted"):
            return ""
        if not (span := span_of(item_id)):
            return self._by_id.get(item_id, self._unlisted)
        after = bisect.bisect(self._spans, span.start, key=operator.itemgetter(0))
        _, stop, left = self._spans[after - 1] if after else (0, 0, "")
        return left if span.start < stop else self._unlisted


def rebuild_turn(entries: Iterable[LedgerEntry], turn: LedgerEntry) -> dict[str, FateChange]:
    """The fate of every message, record, tool and note on one turn.

    An entry lists only what changed since an earlier turn, so `entries` must hold the turns that `turn`
    builds on. It may hold other sessions too. Returns, by item id, the change that last set the item's fate.
    Raises `InvalidInput` if one of those earlier turns is missing.
    """
    # A forgotten session starts again at turn 1, so the latest entry of each number is the one meant.
    session = [e for e in entries if (e.tenant, e.session) == (turn.tenant, turn.session)]
    earlier = {e.turn: e for e in sorted(session, key=lambda e: e.time) if e.time <= turn.time}
    chain = [turn]
    while (since := chain[-1].since) is not None:
        if since not in earlier or since >= chain[-1].turn:
            raise InvalidInput(f"turn {turn.turn} builds on turn {since}, which the ledger does not hold")
        chain.append(earlier[since])
    return fates_after(change for entry in reversed(chain) for change in entry.changes)


def fates_after(changes: Iterable[FateChange]) -> dict[str, FateChange]:
    """By item id, the last of the changes that names it. Withdrawn items are left out."""
    fates = {item_id: change for change in changes for item_id in expand(change.ids)}
    return {item_id: change for item_id, change in fates.items() if change.fate != "withdrawn"}


def expand(ids: Iterable[str]) -> Iterator[str]:
    """The ids, with a range such as `m3..m5` replaced by each message in it."""
    for item_id in ids:
        span = message_span(item_id)
        yield from (f"m{i}" for i in span) if span else [item_id]


def message_span(item_id: str) -> range:
    """`span_of` for an id that was read from a file, and so may name a range too long to go through."""
    span = span_of(item_id)
    if len(span) > LONGEST_RANGE:
        raise InvalidInput(f"the range {item_id} holds more than {LONGEST_RANGE:,} messages, the limit")
    return span

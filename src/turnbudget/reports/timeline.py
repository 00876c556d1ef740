"""Turns in order, in a bounded number of bars: when there are too many, neighbours are merged."""

import operator
from typing import Any

from turnbudget.reports.rows import LINES, Row

BARS = 160
SUMS = (
    *("turns", "built", "budget", "untrimmed", "rewrites", "breaks", "problems"),
    *("compared", "counted", "reported", "cached", "auxiliary", *LINES),
)


class Timeline:
    def __init__(self) -> None:
        self.turns = 0
        self._width = 1
        self._sums: list[list[int]] = []
        self._labels: list[tuple[int, int, str]] = []  # the first and last turn, and a word on the latest

    def add(self, row: Row, number: int, values: list[int]) -> None:
        if self.turns == BARS * self._width:
            self._width *= 2
            self._sums = [_added(a, b) for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
            pairs = zip(self._labels[::2], self._labels[1::2], strict=True)
            self._labels = [(a[0], b[1], b[2] or a[2]) for a, b in pairs]
        problem = (row.problem or "")[:80]
        if self.turns % self._width:
            self._sums[-1] = _added(self._sums[-1], values)
            self._labels[-1] = (self._labels[-1][0], number, problem or self._labels[-1][2])
        else:
            self._sums.append(values)
            self._labels.append((number, number, problem))
        self.turns += 1

    def data(self) -> dict[str, Any]:
        bars = [[*label, *sums] for label, sums in zip(self._labels, self._sums, strict=True)]
        if self._width == 1:  # concurrent turns are written out of order, but seldom far
            numbers = [bar[0] for bar in bars]
            bars = sorted(bars) if len(set(numbers)) == len(numbers) else bars
        return {"turns": self.turns, "width": self._width, "bars": bars}


def values_of(row: Row) -> list[int]:
    """One number for each of `SUMS`."""
    entry, reported = row.entry, row.reported
    cached = entry.usage.cache_read_tokens if entry.usage and reported else 0
    return [
        *(1, int(row.built), entry.budget, row.untrimmed, int(row.rewrite)),
        *(int(row.broke_cache), int(row.problem is not None), int(reported > 0)),
        *(reported and row.counted, reported, cached),
        row.auxiliary_tokens,
        *[entry.tokens_after.get(name, 0) if row.built else 0 for name in LINES],
    ]


def _added(first: list[int], second: list[int]) -> list[int]:
    return list(map(operator.add, first, second))

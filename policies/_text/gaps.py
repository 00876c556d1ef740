"""Keeps the pieces of a text or a list from its ends inwards, and marks where some were left out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Gap(NamedTuple):
    length: int  # how many pieces are left out here


def inwards(count: int) -> Iterator[int]:
    """The places from both ends in turn: the first, the last, the second, and so on."""
    return (count - 1 - step // 2 if step % 2 else step // 2 for step in range(count))


def with_gaps(places: Sequence[int], length: int) -> Iterator[int | Gap]:
    """The ascending `places` out of `range(length)`, with a `Gap` for each stretch that they skip."""
    expected = 0
    for place in (*places, length):
        if place > expected:
            yield Gap(place - expected)
        if place < length:
            yield place
        expected = place + 1

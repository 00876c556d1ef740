"""Chooses the pieces of a large text one after another. The work follows what is chosen, not the text."""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from turnbudget.policies._text.gaps import inwards
from turnbudget.policies._text.large.searching import Index
from turnbudget.policies._text.large.spans import PIECE, STRING, Form, Span
from turnbudget.policies._text.large.writing import MANY_KEYS, Shown, compacted, piece_of
from turnbudget.policies._text.values import NAMING_KEYS, is_id_key, is_status_key

SHORT_ROW, GAP = 200, 16  # characters
LEVEL = 24  # characters; about the least that it takes to open an object or an array
NAMES = 4  # fields that a long object is never shown without

# Pieces are chosen by rank, lowest first. A piece's rank is that of its span, times a factor.
DEEPER = 1.05  # the least factor, so that one deep branch does not take all the room
ROW_STEP, LINE_STEP = 0.2, 1.0  # are added for each piece that is nearer to an end
DETAIL = 2.0  # the least factor for a row's short fields, so that many rows are named before a few are whole

_FIELD = re.compile(rf"\s*+({STRING})\s*+:\s*+([^\[{{])")


class _Choice(NamedTuple):
    used: int  # the characters of this and of all earlier choices
    text: str


class Selection:
    """Remembers when each piece was chosen, so that it can give a smaller extract with no new search."""

    def __init__(self, index: Index, longest: float) -> None:
        """No piece of more than `longest` characters is chosen, unless it can be shown in part."""
        self.used = 0
        """About the characters of all that is chosen."""
        self._text, self._root, self._longest = index.text, index.root, longest
        self._chosen: dict[Span, dict[int, _Choice]] = {}  # by place
        self._whole: dict[Span, _Choice] = {}  # the spans that were chosen with all their pieces
        self._is_naming = functools.cache(_is_naming)  # rows repeat their keys
        self._queue: list[tuple[float, int, Span, int, Iterator[tuple[float, int]]]] = []
        self._order = itertools.count()
        self._open(index.root, 1)

    def fill(self, until: float, worst_rank: float = math.inf) -> None:
        """Chooses from the ends of each span inwards, until so many characters are used."""
        while self._queue and self.used < until and self._queue[0][0] <= worst_rank:
            rank, _, span, place, rest = heapq.heappop(self._queue)
            if span not in self._whole:
                self._choose(span, place, rank)
                self._offer(span, rest)

    def add(self, offsets: Iterable[int], allowance: float, row: float = PIECE) -> None:
        """Chooses the pieces at these offsets, each with as much around it as is at most `row` long."""
        until = self.used + allowance
        for offset in offsets:
            if self.used >= until:
                return
            path = list(self._path(offset))
            if self.used + LEVEL * sum(span not in self._chosen for span, _ in path) > until:
                continue  # it lies so deep that the way to it would take the room
            for span, place in path:
                if span not in self._chosen or span in self._whole:
                    break
                if place in span.inner and span.bounds[place + 1] - span.bounds[place] <= row:
                    self._choose_whole(span, place)
                    break
                self._choose(span, place, DETAIL)

    def shown(self, characters: float) -> Shown:
        """What was chosen within so many characters."""
        shown: Shown = {}
        pending = [self._root]
        while pending:
            span = pending.pop()
            chosen = self._chosen[span].items()
            pieces = shown[span] = {place: text for place, (used, text) in chosen if used <= characters}
            for place in pieces.keys() & span.inner.keys():
                whole = self._whole.get(span.inner[place])
                if whole and whole.used <= characters:
                    pieces[place] = whole.text
                else:
                    pending.append(span.inner[place])
        return shown

    def _path(self, offset: int) -> Iterator[tuple[Span, int]]:
        span: Span | None = self._root
        while span:
            yield span, (place := span.place_at(offset))
            span = span.inner.get(place)

    def _choose(self, span: Span, place: int, rank: float) -> None:
        chosen, inner = self._chosen[span], span.inner.get(place)
        if place in chosen:
            return
        if inner is None:
            text = piece_of(self._text, span, place)
        else:
            text = compacted(self._text[span.bounds[place] : inner.start])  # its key, if it has one
        if len(text) > self._longest:
            return
        is_apart = place - 1 not in chosen and place + 1 not in chosen and span.form is not Form.OBJECT
        self.used += len(text) + 1 + (GAP if is_apart else 0)
        if inner is not None:
            self.used += GAP
            self._open(inner, rank)
        chosen[place] = _Choice(self.used, text)  # after `_open`, so that no row is shown without its name

    def _choose_whole(self, span: Span, place: int) -> None:
        if (inner := span.inner[place]) not in self._whole:
            text = piece_of(self._text, span, place)
            self.used += len(text) + GAP
            self._whole[inner] = _Choice(self.used, text)
            self._chosen[span].setdefault(place, self._whole[inner])

    def _open(self, span: Span, rank: float) -> None:
        self._chosen[span] = {}
        if span.form is Form.OBJECT and len(span) <= MANY_KEYS:
            short = [place for place in range(len(span)) if place not in span.inner]
            for place in self._core(span, short):
                self._choose(span, place, rank)
            long = list(span.inner)
            # The document's own fields, such as a total or a cursor, speak for all its rows.
            least, step = (1, 0) if span is self._root else (rank * DETAIL, ROW_STEP)
            self._offer(span, _ranked(short, least, step))
            self._offer(span, _ranked([long[place] for place in inwards(len(long))], rank * DEEPER, ROW_STEP))
        else:
            step = LINE_STEP if span.form is Form.STRING else ROW_STEP
            self._offer(span, _ranked(inwards(len(span)), rank * DEEPER, step))

    def _offer(self, span: Span, ranked: Iterator[tuple[float, int]]) -> None:
        if best := next(ranked, None):
            heapq.heappush(self._queue, (best[0], next(self._order), span, best[1], ranked))

    def _core(self, span: Span, short: Iterable[int]) -> list[int]:
        """What an object is never shown without: its plain fields if they are few, or else its names."""
        fields = ((place, _FIELD.match(self._text, span.bounds[place])) for place in short)
        plain = {place: found for place, found in fields if found}
        if sum(span.bounds[place + 1] - found.start(1) for place, found in plain.items()) <= SHORT_ROW:
            return list(plain)
        naming = (place for place, found in plain.items() if self._is_naming(found[1][1:-1]))
        return list(itertools.islice(naming, NAMES)) or list(plain)[:1]


def _is_naming(key: str) -> bool:
    return key in NAMING_KEYS or is_status_key(key) or is_id_key(key)


def _ranked(places: Iterable[int], least: float, step: float) -> Iterator[tuple[float, int]]:
    return ((least * (1 + step * number), place) for number, place in enumerate(places))

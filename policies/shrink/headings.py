"""Finds the lines that head others in a text: a folder or a file in a listing, a key, a class, a banner."""

import bisect
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from turnbudget.harness.text import single_spaced

DEEPEST = 6
# A heading holds until a line of its own rank or a lower one. An indented block's rank is its indentation.
BANNER, LABEL = -2, -1

OUTLINE = re.compile(
    r"\s*+(?:\d+[\t:| ]\s*+)?(?:(?:async |export |pub |public |private )*"
    r"(?:def|class|function|fn|func|interface|struct|impl) |#{1,4} |@@ |diff --git )"
)
_BANNER = re.compile(r"==> .+ <==$|diff --git |commit [0-9a-f]{7}|\[[\w .:-]+\]$|[=_-]{3,} .+ [=_-]{3,}$")
_MATCH = re.compile(r"\d+[:-]|--$")  # a line of a search that names each file once, on a line of its own


class Placed(NamedTuple):
    text: str
    under: tuple[int, ...]  # the places of its headings, outermost first
    indent: int  # how many of those it is indented below


def placed_lines(text: str, names_something: Callable[[str], object]) -> Iterator[Placed]:
    """The lines that are not blank, with their spacing made even."""
    raws = text.splitlines()
    lines = [
        (number, len(raw) - len(raw.lstrip()), line)
        for number, raw in enumerate(raws)
        if (line := single_spaced(raw))
    ]
    ranks: tuple[int, ...] = ()  # of the open headings, which ascend
    under: tuple[int, ...] = ()
    for place, (number, indent, line) in enumerate(lines):
        next_number, next_indent, following = lines[min(place + 1, len(lines) - 1)]
        rank, heads = indent, next_indent > indent and ":" in line
        if not indent and _BANNER.match(line):
            rank, heads = BANNER, True
        elif not indent and _MATCH.match(following) and not _MATCH.match(line) and " " not in line:
            rank, heads = LABEL, True
        elif not indent and not heads and line.endswith(":"):
            telling = line.count(" ") < 2 or names_something(line)  # unlike "Here is what I found:"
            rank, heads = LABEL, bool(telling) and next_number == number + 1
        ends_paragraph = not indent and number and not raws[number - 1].strip()
        still_open = bisect.bisect_left(ranks, min(rank, LABEL) if ends_paragraph else rank)
        ranks, under = ranks[:still_open], under[:still_open]
        yield Placed(line, under, still_open - bisect.bisect_left(ranks, 0))
        if heads and still_open < DEEPEST:
            ranks, under = (*ranks, rank), (*under, place)


def open_headings(backwards: Iterator[str]) -> Iterator[int]:
    """Given a line and then those before it, how far back each of that line's headings stands."""
    first = next(backwards)
    rank = len(first) - len(first.lstrip()) if first.strip() else 0
    for distance, raw in enumerate(backwards, 1):
        line = raw.rstrip()
        if not line:
            continue
        if _BANNER.match(line) or (_MATCH.match(first) and not _MATCH.match(line) and " " not in line):
            yield distance
            return
        if rank > 0 and (indent := len(line) - len(line.lstrip())) < rank:
            rank = indent
            yield distance
        elif rank == 0 and line[-1] == ":" and not line[0].isspace():
            rank = LABEL
            yield distance

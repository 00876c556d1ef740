"""Finds, by wording, the newer rules that may have taken an older one's place."""

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from turnbudget.playbook.curation import duplicates
from turnbudget.playbook.entry import Entry

RIVAL_WORDS = 4  # shorter rules differ in one word without being about one thing
NEAREST_RIVALS = 3  # by each key, which keeps the search linear


class Rival(NamedTuple):
    """A newer rule of the same scope and section, which seems to give another value for the same thing."""

    id: str
    since: date
    contradicts: bool  # by one number, a flag or a negation, and not just by some word


def find_rivals(entries: Sequence[Entry], words: Mapping[str, duplicates.Words]) -> dict[str, list[Rival]]:
    """By the id of the older entry. `words` holds each entry's `meaning`."""
    by_day = collections.defaultdict(list)
    for entry in entries:
        if entry.stated_on and not entry.cut:
            by_day[entry.stated_on].append(entry)
    rivals = collections.defaultdict(list)
    newer: dict[Hashable, list[tuple[str, date]]] = {}
    for day in sorted(by_day, reverse=True):
        keyed = [(key, entry.id) for entry in by_day[day] for key in _keys(entry, words[entry.id])]
        for key, name in keyed:
            for other, since in newer.get(key, ())[-NEAREST_RIVALS:]:
                if (contradicts := _opposition(words[name], words[other])) is not None:
                    rivals[name].append(Rival(other, since, contradicts))
        for key, name in keyed:
            newer.setdefault(key, []).append((name, day))
    return rivals


def _keys(entry: Entry, words: duplicates.Words) -> Iterator[Hashable]:
    """Two rules share one if they have the same subject, or differ only in the word at one place."""
    place = (entry.parts, entry.section.casefold())
    yield place, duplicates.subject(words)
    if len(words) >= RIVAL_WORDS:
        yield from ((place, key) for key in enumerate(duplicates.neighbours(words)))


def _opposition(old: duplicates.Words, new: duplicates.Words) -> bool | None:
    """True if the two contradict each other, False if they only may, and None if they are no rivals.

    A name with a digit, or a second number that differs too, tells two things apart: web1 and web2.
    """
    dropped, added = set(old) - set(new), set(new) - set(old)
    one_word = len(old) == len(new) >= RIVAL_WORDS and len(dropped) == len(added) == 1
    numbered = [word for word in dropped if any(map(str.isdigit, word))]
    if len(numbered) > 1 or any(word[0].isalpha() for word in numbered):
        return None
    same_subject = duplicates.subject(old) == duplicates.subject(new)
    if same_subject and duplicates.particulars(old) != duplicates.particulars(new):
        return True
    return False if one_word and not same_subject else None

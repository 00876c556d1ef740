"""Spends the room that the tiers leave on whatever adds the most for its length.

A statement adds its words and its values, each of which counts once, wherever it is first shown. They count
for more when the user or the agent used them, which needs no knowledge of the language or of the tools.
"""

import collections
import heapq
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

from turnbudget.harness.text import function_words, terms
from turnbudget.policies.digest.statements import DigestEntry, Kind, Selection, Statement
from turnbudget.policies.digest.tiers import ROUTINE
from turnbudget.policies.shared.choosing import MISSES
from turnbudget.policies.shared.values import is_amount, values_in

# Weights, against a word that two or three messages have used.
OUTCOME, CHANGE = 6, 20  # added once for an outcome or a change, since a short one may say much
AMOUNT, NAME, ID = 0.06, 1.5, 2.7  # calls mostly name things, and an id cannot be guessed where a name can
USED = 4  # a value gains so many times its weight for each sign that the next call may need it

MEMORY = 14  # entries, after which a value has lost two fifths of its weight
UNCOMMON = 4  # a word in so few lines marks them out

_OPAQUE = re.compile(r"(?!\d{4}-\d\d-\d\d).*\d\D{0,2}\d\D{0,2}\d")


def fill_by_worth(
    selection: Selection, entries: Sequence[DigestEntry], known: Iterable[str], for_values: int
) -> None:
    """Shows the best of the `entries` again and again, until the room is full or nothing adds anything.

    `known` holds other texts of the request. What they say needs no room here. The first `for_values` of
    the room go by values alone, since the next call cannot be made without them.
    """
    worth, outdated = _Worth(entries, selection.links.changes), selection.links.outdated
    for text in known:
        worth.cover(terms(text), values_in(text))
    for statement in selection.shown:
        worth.cover(statement.terms, statement.values)
    choosable = (entry for entry in reversed(entries) if entry in selection.choosable)
    candidates = [each for entry in choosable for each in entry.statements if each not in outdated]
    _choose(selection, worth.likeliest_holders(candidates), worth, selection.room - for_values)
    worth.counts_words = True
    _choose(selection, candidates, worth, reserve=0)


def _choose(selection: Selection, candidates: Sequence[Statement], worth: "_Worth", reserve: int) -> None:
    links, dependants = selection.links, collections.defaultdict(list)
    for statement in candidates:
        for need in links.all_needs(statement):
            dependants[need].append(statement)
    order = itertools.count()  # settles ties, for the newer
    queue: list[tuple[float, int, Statement]] = []

    def yield_of(statement: Statement) -> float:
        """Its worth for each token, together with all that it needs."""
        missing = list(itertools.islice(selection.missing([statement]), MISSES))
        # Most statements are never chosen, so the real counter is kept for those that are.
        size = sum([3 + len(each.text.encode(errors="replace")) / 4 for each in missing])
        return worth.added_by([each for each in missing if each not in links.outdated]) / (size or 1)

    def offer(offered: Iterable[Statement]) -> None:
        for statement in offered:
            if (
                statement not in selection.shown
                and worth.may_add(statement)
                and (now := yield_of(statement)) > 0
            ):
                heapq.heappush(queue, (-now, next(order), statement))

    offer(candidates)
    misses = 0
    while queue and misses < MISSES:
        statement = heapq.heappop(queue)[2]
        if statement in selection.shown:
            continue
        if queue and yield_of(statement) < -0.97 * queue[0][0]:  # others have shown some of it since
            offer([statement])
        elif selection.show([statement], reserve):
            misses = 0
            for shown in selection.choices[-1]:
                worth.cover(shown.terms, shown.values)
            # They have become cheaper, now that what they need is paid for.
            offer(dict.fromkeys(other for shown in selection.choices[-1] for other in dependants[shown]))
        else:
            misses += 1


class _Worth:
    def __init__(self, entries: Sequence[DigestEntry], changes: set[Statement]) -> None:
        self.counts_words, self._changes = False, changes
        routines = collections.Counter(entry.routine for entry in entries)
        # Where many steps are alike, they share the worth of a few.
        self._rarity = {entry: min(1, ROUTINE / routines[entry.routine]) for entry in entries}
        self._ages = {entry: age for age, entry in enumerate(reversed(entries))}
        uses = collections.Counter(
            word for entry in entries for word in _spoken_words(entry) - function_words()
        )
        # A word that one message alone has used gains next to nothing.
        self._uses: dict[Hashable, float] = {word: math.log(0.2 + times) for word, times in uses.items()}
        self._values = self._weights_of_values(entries)
        self._shown_words: set[Hashable] = set(function_words())

    def cover(self, words: Sequence[str], values: Iterable[str]) -> None:
        self._shown_words.update(words, _pairs(words))
        for value in values:
            self._values.pop(value, None)

    def likeliest_holders(self, statements: Sequence[Statement]) -> list[Statement]:
        """Those with one of the weightiest values that are not yet shown."""
        values = set(heapq.nlargest(MISSES, sorted(self._values), key=self._values.__getitem__))
        return [each for each in statements if not values.isdisjoint(each.values)]

    def may_add(self, statement: Statement) -> bool:
        has_words = self.counts_words and not self._shown_words.issuperset(statement.terms)
        return has_words or not self._values.keys().isdisjoint(statement.values)

    def added_by(self, statements: Sequence[Statement]) -> float:
        total, seen = 0.0, set[Hashable]()
        for statement in statements if self.counts_words else ():
            own = {*statement.terms, *(() if statement.kind is Kind.OUTPUT else _pairs(statement.terms))}
            new = own - self._shown_words - seen
            seen |= new
            if new and (age := self._ages.get(statement.entry)) is not None:
                fresh = self._rarity[statement.entry] / math.sqrt(1 + age / MEMORY / 3)
                total += fresh * self._of_words(statement, own, new)
        return total + math.fsum([self._values.get(value, 0) for value in _values_of(statements)])

    def _of_words(self, statement: Statement, own: set[Hashable], new: set[Hashable]) -> float:
        kind, used = statement.kind, math.fsum([self._uses.get(word, 0) for word in new])
        if statement in self._changes or (statement is statement.entry.head and statement.entry.may_change):
            return len(new) / 2 + used + CHANGE
        if kind in (Kind.REMARK, Kind.REPORT):
            # Words already shown count half, or a conclusion would lose to remarks that used them first.
            used += math.fsum([self._uses.get(word, 0) for word in own - new]) / 2
        elif kind in (Kind.OUTPUT, Kind.PASTED):
            return used / 2
        return len(new) / 2 + used + (OUTCOME if kind is Kind.OUTCOME else 0)

    def _weights_of_values(self, entries: Sequence[DigestEntry]) -> dict[str, float]:
        freshness: dict[str, float] = {}
        mentions = collections.Counter[str]()
        used: set[str] = set()
        for entry in reversed(entries):
            # The newest of many routine steps still hold the values for the next one.
            fresh = (1 + self._ages[entry] / MEMORY / self._rarity[entry]) ** -0.8
            passed, given = _values_of([entry.head, *entry.arguments]), _values_of(entry.body)
            used |= passed if entry.call else given
            mentions.update([*passed, *given])
            for value in passed | given:
                freshness.setdefault(value, fresh)
        on_topic = _values_of(_on_topic(entries))
        # The agent's next call is likely to act on its last words.
        proposed = _values_of(next((e.body for e in reversed(entries) if e.role == "assistant"), []))
        weights = {}
        for value, fresh in freshness.items():
            repeats = min(4, mentions[value] - 1)
            signs = (value in used) + (value in on_topic) + 2 * (value in proposed) + repeats / 2
            weight = AMOUNT if is_amount(value) else ID if _OPAQUE.match(value) else NAME
            weights[value] = weight * fresh * (1 + USED * signs)
        return weights


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    common = function_words()
    return itertools.pairwise([word for word in words if word not in common])


def _spoken_words(entry: DigestEntry) -> set[str]:
    return {word for statement in ([entry.head] if entry.call else entry.body) for word in statement.terms}


def _values_of(statements: Iterable[Statement]) -> set[str]:
    return set().union(*[statement.values for statement in statements])


def _on_topic(entries: Sequence[DigestEntry]) -> Iterator[Statement]:
    """The lines that share an uncommon word with the task or the latest talk, and such calls' results."""
    spoken, calls = [entry for entry in entries if not entry.call], [entry for entry in entries if entry.call]
    topic = {word for entry in (*spoken[:2], *spoken[-4:]) for word in _spoken_words(entry) if len(word) > 1}
    topic -= function_words()
    yield from _marked_out([each for entry in calls for each in entry.body], topic)
    tools = set(terms(" ".join({entry.call.name for entry in calls if entry.call})))
    for head in _marked_out([entry.head for entry in calls], topic - tools):
        yield from head.entry.body


def _marked_out(statements: Sequence[Statement], topic: set[str]) -> Iterator[Statement]:
    statements = [statement for statement in statements if not topic.isdisjoint(statement.terms)]
    shared = [topic.intersection(statement.terms) for statement in statements]
    times = collections.Counter(itertools.chain.from_iterable(shared))
    uncommon = {word for word, count in times.items() if count <= UNCOMMON}
    return (statement for statement, words in zip(statements, shared, strict=True) if words & uncommon)

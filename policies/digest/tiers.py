"""Grants room by tier: what the rest needs, what the agent was told, and what it said and did."""

import collections
from collections.abc import Hashable, Iterator, Sequence

from turnbudget.harness.conversation.edits import ModelSummary
from turnbudget.harness.text import terms
from turnbudget.policies.digest.exchanges import BRIEF_REPLY
from turnbudget.policies.digest.statements import (
    TOLD,
    DigestEntry,
    Kind,
    Links,
    Selection,
    Statement,
    length_of,
)
from turnbudget.policies.shared.prose import is_prose, shape_of

BULK = 0.4  # of the room that is left, the most for each kind of told text that may come in any amount
ROUTINE = 6  # of sentences or notices that are alike, only so many of the newest are granted room

Groups = list[list[Statement]]


def grant_required_context(selection: Selection, entries: Sequence[DigestEntry]) -> None:
    """Shows what the rest of the request would mislead without."""
    certain: Groups = []
    guessed: Groups = []  # that a sentence of the user's overrules an earlier one is a guess
    for entry in (entry for entry in reversed(entries) if entry not in selection.choosable):
        for statement in selection.shown.intersection(entry.statements):
            for need in selection.links.needs.get(statement, ()):
                (guessed if statement.kind is need.kind is Kind.TYPED else certain).append([need])
    for groups, share in ((certain, 1), (guessed, BULK / 2)):
        groups.sort(key=lambda group: (-group[0].entry.span.start, group[0].text))
        selection.show_each(groups, share * selection.room)


def grant_updates(selection: Selection, entries: Sequence[DigestEntry], summary: ModelSummary) -> None:
    """Shows what has replaced or ended, since the summary was written, something that it speaks of."""
    mentioned = set(terms(summary.text))
    summarized = (each for entry in reversed(entries) for each in entry.statements)
    updates = (
        [need]
        for each in summarized
        if each.entry.span.start <= summary.through
        for need in selection.links.needs.get(each, ())
        if need.entry.span.start > summary.through and not mentioned.isdisjoint(each.terms)
    )
    selection.show_each(updates, BULK * selection.room)


class Told:
    """What the agent was told in some entries, newest first, without repeats and without what is replaced."""

    def __init__(self, entries: Sequence[DigestEntry], links: Links) -> None:
        self._groups: dict[Kind, Groups] = {kind: [] for kind in TOLD}
        self._older_notices: Groups = []
        self._newest_notices: dict[Hashable, DigestEntry] = {}  # by their tag and their first words
        self._lines_by_tag = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        wordings = set()
        for entry in reversed(entries):
            for kind, statements in entry.told.items():
                # The same "Yes." says something else each time.
                is_brief = kind is Kind.TYPED and length_of(statements) <= BRIEF_REPLY
                context = links.all_needs(entry.head) if is_brief else []
                wording = tuple([each.text for each in (entry.head, *statements, *context)])
                if wording in wordings:
                    links.outdated.update(statements)
                    continue
                wordings.add(wording)
                is_notice = entry.role == "harness"
                groups = self._place_of_notice(entry, links) if is_notice else self._groups[kind]
                if current := [each for each in statements if each not in links.outdated]:
                    groups.append(current)

    def _place_of_notice(self, notice: DigestEntry, links: Links) -> Groups:
        """The newest of each kind ranks first and older ones after. What every result repeats is left out."""
        tag, first_words = notice.routine
        lines = self._lines_by_tag[tag]
        says_more = any(is_prose(each.text) for each in notice.body if shape_of(each.text) not in lines)
        lines.update([tag, *(shape_of(each.text) for each in notice.body)])
        newest = self._newest_notices.setdefault((tag, *first_words.split()[:3]), notice)
        if newest is notice:
            return self._groups[Kind.LOADED]
        links.needs[notice.head] += newest.body[:1]
        return self._older_notices if says_more or not notice.is_in_result or lines[tag] <= ROUTINE else []

    def grant_rules(self, selection: Selection, allowance: float) -> None:
        """They come first, in case not all that the user typed will fit."""
        rules = ([each] for group in self._groups[Kind.TYPED] for each in group if each.is_rule)
        selection.show_each(rules, allowance)

    def grant_words(self, selection: Selection) -> None:
        """Shows what people and harnesses wrote for the agent, each text whole if it fits."""
        typed, loaded, specs = (self._groups[kind] for kind in (Kind.TYPED, Kind.LOADED, Kind.SPEC))
        # The newest notices, skills and plans are what the agent works by, so a long chat leaves them room.
        selection.show_each(loaded, BULK / 2 * selection.room)
        words = [each for group in typed for each in group]
        if not selection.show(words):
            # The newest come first and none is skipped, since any message may overrule an earlier one.
            selection.show_each(typed, BULK * selection.room, misses=1)
            # A correction may share no word with what it corrects, but it stands out from routine requests.
            selection.show_each(([each] for each in _most_unusual_first(words)), selection.room)
        selection.show_each(sorted(specs, key=length_of), selection.room)
        notices = [group for group in loaded if group[0].entry.role == "harness"]
        notices += sorted(self._older_notices, key=length_of)
        selection.show_each(notices, (1 - BULK / 2) * selection.room)
        selection.show_each(sorted(self._groups[Kind.PASTED], key=length_of), BULK * selection.room)
        selection.show_each(loaded, (1 - BULK) * selection.room)
        too_long = [group for group in (*specs, *loaded) if not selection.shown.issuperset(group)]
        rules = ([each] for group in too_long for each in group if each.is_rule)
        selection.show_each(rules, BULK * selection.room)

    def grant_delegated(self, selection: Selection, reserve: float) -> None:
        """Shows other agents' tasks and reports. They get less where they would take from `reserve`."""
        allowance = max(BULK / 2 * selection.room, min(BULK * selection.room, selection.room - reserve))
        selection.show_each(self._groups[Kind.DELEGATED], allowance)

    def cut(self, selection: Selection) -> list[str]:
        """The ids of the messages of which something that was told is not shown, oldest first."""
        groups = (group for groups in (*self._groups.values(), self._older_notices) for group in groups)
        lacking = {g[0].entry for g in groups if g[0].entry.is_partial or not selection.shown.issuperset(g)}
        return sorted({entry.source for entry in lacking}, key=lambda source: (len(source), source))


def _most_unusual_first(sentences: Sequence[Statement]) -> list[Statement]:
    times = collections.Counter(word for sentence in sentences for word in set(sentence.terms))

    def own_share(sentence: Statement) -> float:
        return sum(times[word] == 1 and word.isalpha() for word in sentence.terms) / (len(sentence.terms) + 3)

    return sorted(sentences, key=own_share, reverse=True)


def grant_conclusions(selection: Selection, entries: Sequence[DigestEntry], allowance: float) -> None:
    selection.show_each(_without_filler(entries, Kind.REPORT), allowance)


def grant_last_changes(selection: Selection, entries: Sequence[DigestEntry], allowance: float) -> None:
    """Shows the last call that wrote to each file or record, so that the agent knows all that it touched."""
    last: dict[str, Statement] = {}
    for entry in reversed(entries):
        if entry.arguments and not entry.failed:
            # A patch may change several files, which its short result then lists.
            for statement in (entry.head, *(entry.body if entry.is_short else ())):
                paths = [value for value in statement.values if "/" in value]
                for name in paths or (entry.subjects if statement is entry.head else ()):
                    last.setdefault(name, statement)
    selection.show_each(([each] for each in last.values()), allowance)


def grant_said_and_done(selection: Selection, entries: Sequence[DigestEntry], allowance: float) -> None:
    """Shows conclusions before remarks, changes before reads, and new before old.

    Each of the four may take half of what those before it have left, and then they share what remains.
    """
    reserve, links = selection.room - allowance, selection.links
    calls = [entry for entry in _without_repeats(entries) if entry.head not in links.outdated]
    acts = {entry: entry.may_change or entry.failed or entry.head in links.changes for entry in calls}
    tiers = [
        list(_without_filler(entries, Kind.REPORT)),
        list(_without_filler(entries, Kind.REMARK)),
        [_with_outcome(entry, links) for entry in calls if acts[entry]],
        [_with_outcome(entry, links) for entry in calls if not acts[entry]],
    ]
    for share in (1 / 2, 1):
        for groups in tiers:
            selection.show_each(groups, share * (selection.room - reserve))


def _without_filler(entries: Sequence[DigestEntry], kind: Kind) -> Iterator[list[Statement]]:
    """The agent's messages, newest first, without the sentences that it has said again since."""
    texts, shapes = set[str](), collections.Counter[str]()
    for entry in (entry for entry in reversed(entries) if entry.role == "assistant"):
        said = [(each, shape_of(each.text)) for each in entry.body if each.kind is kind]
        yield [each for each, shape in said if each.text not in texts and shapes[shape] < ROUTINE]
        texts.update(each.text for each, _ in said)
        shapes.update({shape for _, shape in said})


def _without_repeats(entries: Sequence[DigestEntry]) -> list[DigestEntry]:
    """The calls, newest first, without those that were made again with much the same result."""
    calls: dict[Hashable, DigestEntry] = {}
    for entry in reversed(entries):
        if entry.call:
            calls.setdefault((entry.call.name, entry.call.arguments, entry.routine), entry)
    return list(calls.values())


def _with_outcome(entry: DigestEntry, links: Links) -> list[Statement]:
    """A call, the first line that it put in if it is an edit, and its result's verdict."""
    change = [each for each in entry.arguments if each in links.changes][:1]
    return [entry.head, *change, *(each for each in entry.verdict[-1:] if each not in links.outdated)]

"""Works out, with no model, what should be merged or retired, and what a person should look at."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Literal

from pydantic import BaseModel

from turnbudget.playbook.curation.changes import RuleChange, check_changes, dated, merged, most_helpful_first
from turnbudget.playbook.curation.grounds import TrackRecord, find_grounds
from turnbudget.playbook.entry import Entry, grouped
from turnbudget.playbook.selection import Count, packed, rules_text, standing
from turnbudget.playbook.storage import Contents
from turnbudget.playbook.trial import Effect
from turnbudget.playbook.wording import (
    as_meant,
    is_safety_rule,
    meaning_of,
    neighbours,
    particulars,
    sharing_a_key,
    subject,
)

SIMILAR_WORDS = 3  # shorter rules differ in one word without being alike


class Finding(BaseModel):
    entries: list[str]
    grounds: str


class Undecided(BaseModel):
    """Entries of which a trial cannot tell yet, and which have about as long to go."""

    entries: list[str]
    more_sessions: Mapping[float, int]  # to show an effect of so many percentage points


class CurationPlan(BaseModel):
    version: Literal[1] = 1
    today: date
    applied: bool = False
    changes: list[RuleChange]
    contradictions: list[Finding]
    similar: list[Finding]
    review: list[Finding] = []  # entries with grounds against them on which only a person may act
    undecided: list[Undecided] = []
    proposals: list[RuleChange] = []  # those of a judge, which wait for a person
    tokens_before: int
    tokens_after: int
    max_tokens: int | None
    rules: dict[str, str]  # the wording of each entry named above

    @property
    def over_cap(self) -> bool:
        return self.max_tokens is not None and self.tokens_after > self.max_tokens

    @property
    def work_is_due(self) -> bool:
        return bool(
            self.contradictions or self.proposals or self.over_cap or (self.changes and not self.applied)
        )


def make_plan(
    contents: Contents,
    today: date,
    count: Count,
    unused_days: int | None = None,
    max_tokens: int | None = None,
    asked: Sequence[RuleChange] = (),
) -> CurationPlan:
    """`asked` holds a person's own merges and retirements. Raises `InvalidInput` if those cannot be made."""
    check_changes(asked, contents)
    by_id = {name: dated(entry, today) for name, entry in contents.entries.items()}
    named_by_hand = {name for change in asked for name in change.entries}
    free = [entry for entry in by_id.values() if entry.id not in named_by_hand]
    groups = {group[0].id: group for group in duplicate_groups(free)}
    # Duplicates are judged as one entry, by the record of them all.
    whole = [merged(groups[entry.id]) for entry in free if entry.id in groups]
    history, effects = contents.history, contents.effects
    records = [
        TrackRecord(e, [day for each in groups[e.id] for day in history[each.id]], effects.get(e.id), today)
        for e in whole
    ]
    found = find_grounds(records, unused_days)
    grounds = {name: each.text for name, each in found.items() if not each.doubt}
    staying = [entry for entry in whole if entry.id not in grounds]
    staying += [merged([by_id[name] for name in c.entries]) for c in asked if c.action == "merge"]
    if max_tokens is not None:
        grounds |= _over_cap(staying, named_by_hand, effects, max_tokens, today, count)
        staying = [entry for entry in staying if entry.id not in grounds]
    changes = [*asked, *(c for name, group in groups.items() for c in _changes(group, grounds.get(name)))]
    contradictions, similar = find_clashes(staying)
    review = [
        Finding(entries=[name], grounds=f"{each.text}; kept because {each.doubt}")
        for name, each in found.items()
        if name not in grounds
    ]
    mentions = [*(c.entries for c in changes), *(f.entries for f in (*contradictions, *similar, *review))]
    return CurationPlan(
        today=today,
        changes=changes,
        contradictions=contradictions,
        similar=similar,
        review=review,
        undecided=list(_undecided(staying, effects)),
        tokens_before=count(rules_text(list(contents.entries.values()))),
        tokens_after=count(rules_text(staying)),
        max_tokens=max_tokens,
        rules={name: as_meant(by_id[name]) for names in mentions for name in names},
    )


def _undecided(entries: Sequence[Entry], effects: Mapping[str, Effect]) -> Iterator[Undecided]:
    undecided = (e for e in entries if e.id in effects and effects[e.id].verdict == "undecided")
    tested = [entry.id for entry in undecided if not (entry.pinned or is_safety_rule(entry))]
    for forecast, ids in grouped(tested, lambda name: tuple(effects[name].more_sessions.items())).items():
        yield Undecided(entries=ids, more_sessions=dict(forecast))


def duplicate_groups(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Every entry in one group, led by the one that stays."""
    for group in grouped(entries, lambda e: (e.reach, e.section.casefold(), meaning_of(e))).values():
        first, *rest = most_helpful_first(group)
        yield [first, *(entry for entry in rest if not entry.pinned)]
        yield from ([entry] for entry in rest if entry.pinned)


def _over_cap(
    entries: Sequence[Entry],
    spared: set[str],
    effects: Mapping[str, Effect],
    cap: int,
    today: date,
    count: Count,
) -> dict[str, str]:
    if count(rules_text(entries)) <= cap:
        return {}
    latest_first = entries[::-1]
    helpful = {name for name, effect in effects.items() if effect.verdict == "helps"}
    order = sorted(
        latest_first,
        key=lambda e: (e.pinned, e.id in spared, is_safety_rule(e), e.id in helpful, standing(e, today)),
        reverse=True,
    )
    kept = spared | {entry.id for entry in packed(order, entries, cap, count)}
    return {
        e.id: f"no room under the cap of {cap:,} tokens: helped {e.helped}, harmed {e.harmed}, "
        f"last active {e.last_active}"
        for e in entries
        if e.id not in kept
    }


def _changes(group: list[Entry], retirement: str | None) -> Iterator[RuleChange]:
    first, ids = group[0], [entry.id for entry in group]
    if retirement:
        together = f", counted with its duplicates ({len(group) - 1})" if group[1:] else ""
        for name in ids:
            yield RuleChange(action="retire", entries=[name], grounds=retirement + together)
    elif group[1:]:
        alike = "same wording" if len({e.rule for e in group}) == 1 else "same but for form and filler words"
        best = f"has the best record: helped {first.helped}, harmed {first.harmed}"
        why = "is pinned" if first.pinned else best
        yield RuleChange(action="merge", entries=ids, grounds=f"{alike}; {first.id} {why}")


def find_clashes(entries: Sequence[Entry]) -> tuple[list[Finding], list[Finding]]:
    """The rules that contradict each other, and those of the rest that are similar."""
    contradictions = []
    for group in sharing_a_key(entries, lambda entry: [subject(meaning_of(entry))]):
        columns = zip(*(particulars(meaning_of(entry)) for entry in group), strict=True)
        kinds = zip(("a number", "a flag", "a negation"), columns, strict=True)
        if differing := [kind for kind, column in kinds if len(set(column)) > 1]:
            grounds = f"same subject, but they differ in {' and '.join(differing)}"
            contradictions.append(Finding(entries=[entry.id for entry in group], grounds=grounds))
    flagged = {name for finding in contradictions for name in finding.entries}
    return contradictions, list(_similar([entry for entry in entries if entry.id not in flagged]))


def _similar(entries: Sequence[Entry]) -> Iterator[Finding]:
    """Only a reader can tell whether these repeat, oppose or complement each other."""
    listed: set[str] = set()
    long_enough = (entry for entry in entries if len(meaning_of(entry)) >= SIMILAR_WORDS)
    for group in sharing_a_key(long_enough, lambda entry: neighbours(meaning_of(entry))):
        if not listed.issuperset(ids := [entry.id for entry in group]):
            listed.update(ids)
            grounds = "at most one word apart"
            if len(set(map(meaning_of, group))) == 1:
                apart = len({entry.section.casefold() for entry in group}) > 1
                grounds = "the same words, but in different sections" if apart else "the same words"
            yield Finding(entries=ids, grounds=grounds)

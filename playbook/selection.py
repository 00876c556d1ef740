"""Which entries go into a turn, and how they read there."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import date

from turnbudget.harness.errors import BudgetExceeded
from turnbudget.harness.text import bm25, keywords
from turnbudget.playbook.entry import Entry, grouped

HEADING = "Rules:"
RELEVANCE_WEIGHT = 2.0  # against 1 for the record
RECENCY_WEIGHT = 0.25  # low, because being chosen is what makes an entry recent
HALF_LIFE_DAYS = 30
NEWCOMER_TURNS = 20
NEWCOMER_SHARE = 4  # one place in this many
TASK_CHARACTERS = 20_000
_MUST = re.compile(r"\bmust\b", re.IGNORECASE)  # any rule may hold it, whatever it is about

Count = Callable[[str], int]


class PinnedRulesExceedAllowance(BudgetExceeded):
    def __str__(self) -> str:
        return (
            f"the playbook's pinned rules need {sum(self.needs.values()):,} but its allowance is "
            f"{self.budget:,}; raise Playbook(allowance=...) or unpin some"
        )


def bullet(entry: Entry) -> str:
    # The newer rule is quoted whole, since it may not be among those that are sent.
    note = f' (If they conflict, follow this newer rule: "{entry.newer_rule}")' if entry.newer_rule else ""
    return "- " + (entry.rule + note).replace("\n", "\n  ")


def by_heading(entries: Iterable[Entry], heading: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    """Entries without a heading come first, so that no heading claims them."""
    return {"": [], **grouped(entries, heading)}


def rules_text(entries: Sequence[Entry]) -> str:
    lines = [HEADING] if entries else []
    for title, members in by_heading(entries, title_of).items():
        if title:
            lines.append(title)
        lines += map(bullet, members)
    return "\n".join(lines)


def title_of(entry: Entry) -> str:
    """It names the entry's paths, since the conversation may go on to files that the rule is not for."""
    files = f"For {', '.join(entry.paths)}" if entry.paths else ""
    title = " > ".join(filter(None, (files, entry.section.removesuffix(":"))))
    return title and f"{title}:"


def texts_of(entries: Sequence[Entry]) -> dict[int, str]:
    """By the index of the message that each stands before, or 0 for the system text."""
    return {at: rules_text(members) for at, members in grouped(entries, lambda entry: entry.joins_at).items()}


def size_of(entries: Sequence[Entry], count: Count) -> int:
    return sum(map(count, texts_of(entries).values()))


def standing(entry: Entry, today: date) -> float:
    """An entry's record of helping, which starts at one half, plus a little for recency."""
    record = (entry.helped + 1) / (entry.helped + entry.harmed + 2)
    idle = max(0, (today - entry.last_active).days) if entry.last_active else 0
    return record + RECENCY_WEIGHT * math.exp2(-idle / HALF_LIFE_DAYS)


def ranked(
    entries: Sequence[Entry], task: str, previous: Collection[str], places: int, today: date
) -> list[Entry]:
    """The most applicable first. `places` is about how many will fit.

    A new entry has no record to rank it by, so the best few are scored as if they had always helped.
    """
    task = _MUST.sub("", task[:TASK_CHARACTERS])
    matches = bm25(task if keywords(task) else "", [f"{e.section} {e.rule}" for e in entries])
    best = max(matches, default=0) or 1
    relevance = {e.id: RELEVANCE_WEIGHT * match / best for e, match in zip(entries, matches, strict=True)}
    scores = {e.id: relevance[e.id] + standing(e, today) for e in entries}

    def rank(entry: Entry) -> tuple[tuple[int, ...], float]:
        return _precedence(entry, previous, entry.is_net_harmful), scores[entry.id]

    latest_first = entries[::-1]  # a tie goes to the later entry in the file, which is the newer
    newcomers = sorted(filter(_is_untried, latest_first), key=rank, reverse=True)
    their_places = max(1, places // NEWCOMER_SHARE) if places > 1 else 0
    for entry in newcomers[:their_places]:
        scores[entry.id] = relevance[entry.id] + 1 + RECENCY_WEIGHT
    return sorted(latest_first, key=rank, reverse=True)


def ranked_without_scores(
    entries: Sequence[Entry], previous: Sequence[str], harmful: Collection[str]
) -> list[Entry]:
    """The order of `ranked` without the scores, which change too often for the result to be cached."""
    last_sent = set(previous)
    return sorted(entries, key=lambda entry: _precedence(entry, last_sent, entry.id in harmful))[::-1]


def _precedence(entry: Entry, previous: Collection[str], is_harmful: bool) -> tuple[int, ...]:
    """The last turn's entries outrank any score, so only an edit or a new scope unsettles a session."""
    was_sent = entry.id in previous
    is_late = bool(entry.joins_at and previous) and not was_sent  # it may not push out what is cached
    return (
        entry.pinned,
        was_sent or not is_harmful,
        not is_late,
        len(entry.parts),
        was_sent,
        bool(entry.paths),
    )


def _is_untried(entry: Entry) -> bool:
    used_uncounted = entry.last_used and not entry.used  # its date was typed without a count
    return (
        not (entry.pinned or entry.helped or entry.harmed or used_uncounted) and entry.used < NEWCOMER_TURNS
    )


def cost(entry: Entry, count: Count) -> int:
    return count("\n" + bullet(entry))


def packed(order: Sequence[Entry], in_file: Sequence[Entry], allowance: int, count: Count) -> list[Entry]:
    """The pinned entries and as many others as fit, first come first served, in the file's order."""
    taken, written, room = [], set[tuple[int, str]](), allowance
    for entry in order:
        headings = {
            (entry.joins_at, text) for text in (HEADING, f"\n{title_of(entry)}") if text.strip()
        } - written
        size = cost(entry, count) + sum(count(text) for _, text in headings)
        if size <= room or entry.pinned:
            taken.append(entry)
            written |= headings
            room -= size
    while True:  # a text can count for more than its lines do
        ids = {entry.id for entry in taken}
        chosen = [entry for entry in in_file if entry.id in ids]
        excess = size_of(chosen, count) - allowance
        if excess <= 0 or not taken or taken[-1].pinned:
            return chosen
        while excess > 0 and taken and not taken[-1].pinned:
            excess -= max(1, cost(taken.pop(), count))

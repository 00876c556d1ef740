"""What the journal records: the entries sent on a turn, each entry's history by day, and its total counts.

Curation *folds* the totals into the file: it writes them there, but does not take them out of the journal.
Instead it keeps a snapshot of each entry before and after, with the part of the totals that each includes.
So any copy of the file, old or new, can add just what it lacks, and renaming the new file commits the fold.
"""

import json
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Literal, NamedTuple

from turnbudget.harness.ledger.entry import LedgerEntry, RuleTrial
from turnbudget.harness.stores.base import SessionKey
from turnbudget.playbook.entry import Entry, Tally
from turnbudget.playbook.trial import SessionOutcome

Feedback = Literal["helped", "harmed"]


class Use(NamedTuple):
    """The entries that went to a model on one turn."""

    tenant: str | None
    session: str | None
    turn: int
    time: datetime  # in UTC
    rules: Sequence[str]
    trial: RuleTrial | None = None


def use_of(entry: LedgerEntry) -> Use:
    return Use(entry.tenant, entry.session, entry.turn, entry.time.astimezone(UTC), entry.rules, entry.trial)


def outcome_of(uses: Sequence[Use], verdict: Feedback) -> tuple[str, SessionOutcome] | None:
    """A session's draw and outcome, unless it had no trial or the trial's share changed while it ran."""
    trials = [(use.rules, use.trial) for use in uses if use.trial]
    if len(trials) < len(uses) or len({(trial.share, trial.draw) for _, trial in trials}) != 1:
        return None
    withheld = {name for _, trial in trials for name in trial.withheld}
    tested = withheld.union(*(set(rules).difference(trial.exempt) for rules, trial in trials))
    trial = trials[0][1]
    return trial.draw, SessionOutcome(
        trial.share, tuple(sorted(tested)), sorted(withheld), verdict == "helped"
    )


def occasion(tenant: str | None, session: str | None, use: Use | None, key: str | None) -> str:
    """What a verdict is about. It includes a turn's time, since a restarted session counts from 1 again."""
    return json.dumps([tenant, session, use and [use.turn, use.time.isoformat()], key])


def session_of(occasion: str) -> SessionKey | None:
    try:
        tenant, session, *_ = json.loads(occasion)
    except (ValueError, TypeError):  # it came from the pending file, which a person may have edited
        return None
    return None if session is None else SessionKey(tenant, session)


# sent, relevant: the first turns of a day that were sent the entry, without and with a task that it bore on.
# named, shared: verdicts, one a session, on entries by name and on all that a session or a turn was sent.
# counted: every change to the entry's `helped` and `harmed`. What these do not explain is of unknown origin.
HistoryKind = Literal["sent", "relevant", "named", "shared", "counted"]


class HistoryKey(NamedTuple):
    """What a count is filed under."""

    day: date
    kind: HistoryKind
    among: int = 1  # how many entries the verdict was on

    @property
    def weight(self) -> float:
        """A verdict is divided among its entries, and is worth half if it names none of them."""
        return {"named": 1, "shared": 0.5}.get(self.kind, 0) / self.among


class DayTally(NamedTuple):
    """A row of an entry's history, or a change to one."""

    entry: str
    key: HistoryKey
    used: int = 0
    helped: int = 0
    harmed: int = 0


SNAPSHOTS_KEPT = 21  # for each entry, and few because every new session reads them

Counts = tuple[int, int, int]  # used, helped, harmed


class CountsSnapshot(NamedTuple):
    """A file whose entry reads as `written` already includes `included` of the journal's counts."""

    written: str  # the id and the counts, as they stand in the file
    included: Counts
    change: str = ""  # the id of the write that gave the file these counts


class Folded(NamedTuple):
    before: CountsSnapshot
    after: CountsSnapshot


class JournalTotals(NamedTuple):
    """All that the journal has counted under one id."""

    total: Tally
    snapshots: Sequence[CountsSnapshot]  # oldest first

    def lacking(self, written: Entry) -> Tally | None:
        """What to add to the entry that has this id's counts in the file."""
        used, helped, harmed = self._included(written)
        total = self.total
        rest = Tally(total.last_used, total.used - used, total.helped - helped, total.harmed - harmed)
        return rest if any(rest[1:]) else None

    def fold(self, before: Entry, after: Entry) -> Folded:
        return Folded(
            CountsSnapshot(_as_written(before), self._included(before)),
            CountsSnapshot(_as_written(after), self.total[1:]),
        )

    def was_folded_into(self, written: Entry) -> bool:
        """Whether a curation of this journal left the entry with these counts, or found it so."""
        return any(each.written == _as_written(written) for each in self.snapshots)

    def _included(self, written: Entry) -> Counts:
        """Counts that match no snapshot were edited by hand, presumably in the newest copy."""
        if not self.snapshots:
            return (0, 0, 0)
        counts = _as_written(written)
        matches = [each for each in self.snapshots if each.written == counts]
        return (matches or self.snapshots)[-1].included


def with_fold(snapshots: Sequence[CountsSnapshot], fold: Folded, change: str) -> list[CountsSnapshot]:
    known = any(each.written == fold.before.written for each in snapshots)
    before = [] if known else [fold.before]  # it has no `change`, so it outlasts a cancelled one
    return [*snapshots, *before, fold.after._replace(change=change)][-SNAPSHOTS_KEPT:]


def _as_written(entry: Entry) -> str:
    return " ".join(map(str, (entry.id, *entry.tally)))

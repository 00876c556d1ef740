"""A ledger added up."""

from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from turnbudget.reports.rows import Key, Row
from turnbudget.reports.tools import LIVE_SESSIONS, NAMES, ToolUse

T = TypeVar("T")
SESSIONS = 200_000  # more than this are not told apart
BREAKS = 100  # the latest are listed


@dataclass
class Sizes:
    """Sums over the requests that were built and counted in one unit."""

    requests: int = 0
    exact: int = 0
    budget: int = 0
    largest: int = 0
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    # What followed the point where a prefix broke, by the break's cause.
    uncached: Counter[str] = field(default_factory=Counter)
    uncached_without_rewrite: int = 0
    tools: ToolUse = field(default_factory=ToolUse)

    @property
    def sent(self) -> int:
        return self.after.total() - self.after["reserve"]

    @property
    def untrimmed(self) -> int:
        return self.before.total() - self.before["reserve"]


@dataclass
class Counts:
    """Our count against the provider's, over the turns that have both."""

    turns: int = 0
    counted: int = 0
    reported: int = 0
    cached: int = 0
    lowest: float = 0  # the most that the provider's count exceeded ours, as a ratio
    calibration: float = 1


@dataclass
class Spent:
    """In tokens, each counted once. `delegated` is the part of the whole that subtasks spent."""

    input: int = 0
    output: int = 0
    unreported: int = 0  # by our count, where the provider gave none
    auxiliary: int = 0
    elsewhere: int = 0  # by subtasks whose own turns are not among the entries read
    cost: float = 0
    subtasks: int = 0
    delegated: int = 0
    returned: int = 0  # what the subtasks' results took in their parents' windows
    results_cut: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.unreported + self.auxiliary + self.elsewhere


@dataclass
class Calls:
    calls: int = 0
    failed: int = 0
    tokens: int = 0


@dataclass
class Rule:
    turns: int = 0
    left_out: str = ""  # the latest reason


@dataclass
class Problem:
    entries: int
    latest: tuple[Key, int]


class Break(NamedTuple):
    tenant: str | None
    session: str | None
    turn: int
    cause: str
    uncached: int  # what followed the point where the prefix broke


class Summary:
    def __init__(self, one_session: bool) -> None:
        """With `one_session`, a subtask's own turns are not seen, so its total stands in for them."""
        self.one_session = one_session
        self.first = datetime.max.replace(tzinfo=UTC)
        self.last = datetime.min.replace(tzinfo=UTC)
        self.kinds: Counter[str] = Counter()
        self.policies: Counter[str] = Counter()
        self.problems: dict[str, Problem] = {}
        self.rewrites = self.cache_breaks = self.breaks_without_session = self.retries = self.outages = 0
        self.break_causes: Counter[str] = Counter()
        self.latest_breaks: deque[Break] = deque(maxlen=BREAKS)
        self.by_unit = {"tokens": Sizes(), "characters": Sizes()}
        self.counts, self.spent = Counts(), Spent()
        self.auxiliary: dict[str, Calls] = {}
        self.rules: dict[str, Rule] = {}
        self._sessions: set[int] = set()
        self._subtask_sessions: set[int] = set()
        self._delegated_by_session: LRUCache[Key, int] = LRUCache(LIVE_SESSIONS)

    @property
    def turns(self) -> int:
        return self.kinds["turn"]

    @property
    def sessions(self) -> int:
        return len(self._sessions)

    @property
    def subtask_sessions(self) -> int:
        """Those of the `sessions` that were a subtask's, which is known only once it has ended."""
        return len(self._subtask_sessions)

    def is_subtask(self, key: Key) -> bool:
        return hash(key) in self._subtask_sessions

    @property
    def unit(self) -> str:
        """Tokens and characters are never added together: sizes are given in the commoner of the two."""
        return max(self.by_unit, key=lambda unit: self.by_unit[unit].requests)

    @property
    def sizes(self) -> Sizes:
        return self.by_unit[self.unit]

    def add(self, row: Row) -> None:
        entry, time = row.entry, row.time
        self.first, self.last = min(self.first, time), max(self.last, time)
        self.kinds[row.kind] += 1
        self.outages += entry.stateless or entry.error == "StoreUnavailable"
        self.retries += entry.retry > 0
        if problem := row.problem:
            found = _bounded_entry(self.problems, problem, Problem(0, (row.key, 0)))
            found.entries, found.latest = found.entries + 1, (row.key, row.turn)
        self._add_spend(row)
        if entry.delegation and (ended := hash((entry.tenant, entry.delegation.session))) in self._sessions:
            self._subtask_sessions.add(ended)
        if row.turn:
            if entry.policy in self.policies or len(self.policies) < NAMES:
                self.policies[entry.policy] += 1
            if entry.session is not None and len(self._sessions) < SESSIONS:
                self._sessions.add(hash(row.key))
            if row.built:
                self._add_request(row)
                self._add_rules(row)

    def _add_request(self, row: Row) -> None:
        entry, sizes, counts = row.entry, self.by_unit[row.unit], self.counts
        sizes.requests += 1
        sizes.exact += entry.exact
        sizes.budget += entry.budget
        sizes.largest = max(sizes.largest, row.size)
        for sums, lines in ((sizes.before, entry.tokens_before), (sizes.after, entry.tokens_after)):
            for name, size in lines.items():
                if size and (name in sums or len(sums) < NAMES):
                    sums[name] += size
        sizes.tools.add(row)
        self.rewrites += row.rewrite
        if row.broke_cache:
            self.cache_breaks += 1
            self.breaks_without_session += entry.session is None
            uncached = max(0, row.counted - entry.prefix.tokens)
            sizes.uncached[row.break_cause] += uncached
            sizes.uncached_without_rewrite += 0 if row.rewrite else uncached
            self.break_causes[row.break_cause] += 1
            self.latest_breaks.append(Break(*row.key, row.turn, row.break_cause, uncached))
        if entry.usage and (reported := row.reported):
            counts.turns += 1
            counts.counted += row.counted
            counts.reported += reported
            counts.cached += entry.usage.cache_read_tokens
            counts.lowest = max(counts.lowest, reported / max(1, row.counted))
            counts.calibration = entry.calibration

    def _add_rules(self, row: Row) -> None:
        for rule in row.entry.rules:
            _bounded_entry(self.rules, rule, Rule()).turns += 1
        for change in row.entry.changes:
            for item_id in change.ids if change.fate == "omitted" else ():
                if item_id.startswith("rule:"):
                    _bounded_entry(self.rules, item_id.removeprefix("rule:"), Rule()).left_out = change.reason

    def _add_spend(self, row: Row) -> None:
        entry, spent, auxiliary = row.entry, self.spent, row.auxiliary_tokens
        given, written = (entry.usage.input_tokens, entry.usage.output_tokens) if entry.usage else (0, 0)
        spent.input += given
        spent.output += written
        spent.auxiliary += auxiliary
        spent.cost += entry.spend.cost
        spent.unreported += row.unreported
        for call in entry.auxiliary:
            calls = _bounded_entry(self.auxiliary, call.purpose, Calls())
            calls.calls += 1
            calls.failed += call.error is not None
            calls.tokens += call.usage.input_tokens + call.usage.output_tokens if call.usage else 0
        if subtask := entry.delegation:
            spent.subtasks += 1
            spent.returned += subtask.result_tokens
            spent.results_cut += subtask.cut_tokens > 0
            # A subtask's total holds those of its own subtasks, which have been counted already.
            spent.delegated += subtask.spent.tokens - self._delegated_by_session.pop(
                (entry.tenant, subtask.session), 0
            )
            self._delegated_by_session[row.key] = (
                self._delegated_by_session.get(row.key, 0) + subtask.spent.tokens
            )
            if self.one_session:
                spent.elsewhere += subtask.spent.tokens
                spent.cost += subtask.spent.cost


def _bounded_entry(table: dict[str, T], name: str, new: T) -> T:
    """The entry for `name`. Once the table is full, a new name gets one that is not kept."""
    return table.setdefault(name, new) if len(table) < NAMES else table.get(name, new)

"""A trial: each session goes without a random share of the rules, and its outcome shows what they are worth.

A rule's effect is the share of sessions that pass with it, less the share that pass without it. Its interval
is a confidence sequence by betting (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by
betting") on augmented inverse-probability-weighted scores. That holds however often it is looked at, and
rests only on the draw being random. Bonferroni's correction divides the chance of error among the rules.
"""

import bisect
import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from turnbudget.harness.conversation.items import fingerprint_of

ERROR = 0.01  # the chance that any rule's interval ever lies below its effect, and likewise above
NEGLIGIBLE = 0.05  # an effect that is shown to be smaller than this makes no difference
# Small bets find a small effect and large bets a large one. Each gets an equal part of the stake.
BETS = tuple(0.9 / 2**halvings for halvings in range(7))
# The effects for which the sessions are forecast. An interval as narrow as the last settles any rule.
FORECAST_POINTS = (20, 10, 5, 2.5)
STEPS = 1000  # an interval's ends are found to one part in this many

TrialVerdict = Literal["helps", "harms", "no difference", "undecided"]


def is_withheld(draw: str, entry_id: str, share: float) -> bool:
    """By a hash, so that every worker withholds the same rules from a session on every turn."""
    digits = fingerprint_of(f"{draw} {entry_id}")
    return int(digits, 16) < share * (1 << 4 * len(digits))


class SessionOutcome(NamedTuple):
    share: float
    tested: tuple[str, ...]  # the ids of the entries that applied to it and could be withheld
    withheld: Sequence[str]
    passed: bool


class Effect(NamedTuple):
    """What a trial shows of one rule. The effect and its interval are in percentage points."""

    verdict: TrialVerdict
    points: float
    low: float
    high: float
    sessions_with: int
    passed_with: int
    sessions_without: int
    passed_without: int
    more_sessions: Mapping[float, int]  # for an undecided rule, to show an effect of so many points

    def __str__(self) -> str:
        return (
            f"{self.points:+.1f} points ({self.low:+.1f} to {self.high:+.1f}); "
            f"{self.passed_with:,} of {self.sessions_with:,} sessions passed with it, "
            f"{self.passed_without:,} of {self.sessions_without:,} without"
        )


class _Kind(NamedTuple):
    """Sessions of one kind are the same evidence, so it is enough to count them."""

    share: float
    expected: float  # the pass rate of earlier sessions, which takes most of the noise out of a score
    passed: bool


class TrialOutcomes:
    """The outcomes of a trial's sessions. They are added in the order in which they became known."""

    def __init__(self, outcomes: Iterable[SessionOutcome] = ()) -> None:
        self._sessions = self._passed = 0
        self._tested = collections.defaultdict[tuple[str, ...], collections.Counter[_Kind]](
            collections.Counter
        )
        self._withheld = collections.defaultdict[str, collections.Counter[_Kind]](collections.Counter)
        for outcome in outcomes:
            self.add(outcome)

    def add(self, outcome: SessionOutcome) -> None:
        kind = _Kind(outcome.share, round((self._passed + 1) / (self._sessions + 2), 1), outcome.passed)
        self._sessions, self._passed = self._sessions + 1, self._passed + outcome.passed
        self._tested[outcome.tested][kind] += 1
        for name in outcome.withheld:
            self._withheld[name][kind] += 1

    def comparisons(self) -> dict[str, "Comparison"]:
        """By entry id. Retired entries are among them, since they too had their chance of an error."""
        tested = collections.defaultdict[str, collections.Counter[_Kind]](collections.Counter)
        for names, kinds in self._tested.items():
            for name in names:
                tested[name].update(kinds)
        return {
            name: Comparison(kinds - self._withheld[name], self._withheld[name], len(tested))
            for name, kinds in tested.items()
        }


class Comparison:
    """The sessions that had a rule and those that went without, in a trial of so many `rules`."""

    def __init__(self, sent: Mapping[_Kind, int], withheld: Mapping[_Kind, int], rules: int) -> None:
        self._sent, self._withheld, self._threshold = sent, withheld, math.log(rules / ERROR)
        # A session's score has the rule's effect as its mean. Each comes with the most that can be bet on it.
        self._scores = [
            (
                (kind.passed - kind.expected) / (1 - kind.share if was_sent else -kind.share),
                _stake(kind),
                times,
            )
            for was_sent, kinds in ((True, sent), (False, withheld))
            for kind, times in kinds.items()
        ]

    def verdict(self) -> TrialVerdict:
        if self._is_beyond(0, -1):
            return "harms"
        if self._is_beyond(0, 1):
            return "helps"
        is_negligible = self._is_beyond(-NEGLIGIBLE, 1) and self._is_beyond(NEGLIGIBLE, -1)
        return "no difference" if is_negligible else "undecided"

    def effect(self) -> Effect:
        (having, passed_with), (lacking, passed_without) = _totals(self._sent), _totals(self._withheld)
        sessions, verdict, low, high = having + lacking, self.verdict(), self._bound(1), self._bound(-1)
        # The scores' mean would do too, but in few sessions it can be far from what the counts beside it say.
        gap = _pass_rate(self._sent, True) - _pass_rate(self._withheld, False) if having and lacking else 0.0
        points, low, high = (round(100 * each, 1) + 0 for each in (min(max(gap, low), high), low, high))
        more = self._forecast(sessions, passed_with + passed_without) if verdict == "undecided" else {}
        return Effect(verdict, points, low, high, having, passed_with, lacking, passed_without, more)

    def _is_beyond(self, effect: float, side: int) -> bool:
        """Whether the true effect is shown to be above this one, or with a `side` of -1 below it.

        By Ville's inequality, fair bets multiply a stake by n at most once in n.
        """
        gains = [(side * stake * (score - effect), times) for score, stake, times in self._scores]
        logs = [sum([times * math.log1p(bet * gain) for gain, times in gains]) for bet in BETS]
        best = max(logs)
        return best + math.log(sum(math.exp(each - best) for each in logs) / len(BETS)) >= self._threshold

    def _bound(self, side: int) -> float:
        """The lower end of the interval, or with a `side` of -1 the upper."""
        inwards = [side * step / STEPS for step in range(-STEPS, STEPS + 1)]
        excluded = bisect.bisect_left(inwards, True, key=lambda effect: not self._is_beyond(effect, side))
        return inwards[max(0, excluded - 1)]

    def _forecast(self, sessions: int, passed: int) -> dict[float, int]:
        """From how fast the logarithm of the stake would grow under the best bet on each effect."""
        rate, latest = (passed + 1) / (sessions + 2), [*self._withheld, *self._sent][-1]
        variance = rate * (1 - rate) / (latest.share * (1 - latest.share))
        more = {}
        for points in FORECAST_POINTS:
            bet = min(points / 100 / variance, BETS[0] * _stake(latest))
            growth = bet * points / 100 - bet**2 * variance / 2
            if (needed := (self._threshold + math.log(len(BETS))) / growth) > sessions:
                more[points] = _roughly(needed - sessions)
        return more


def _stake(kind: _Kind) -> float:
    """A bet of this size on a score could at worst lose all."""
    return 1 / (1 + max(kind.expected, 1 - kind.expected) / min(kind.share, 1 - kind.share))


def _totals(kinds: Mapping[_Kind, int]) -> tuple[int, int]:
    return sum(kinds.values()), sum(times for kind, times in kinds.items() if kind.passed)


def _pass_rate(kinds: Mapping[_Kind, int], was_sent: bool) -> float:
    """A session weighs the inverse of its chance of being in this group, since the share may have changed."""
    weights = {kind: times / (1 - kind.share if was_sent else kind.share) for kind, times in kinds.items()}
    return sum(weight for kind, weight in weights.items() if kind.passed) / sum(weights.values())


def _roughly(number: float) -> int:
    return math.ceil(float(f"{number:.2g}"))

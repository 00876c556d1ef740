"""Adds up what each policy scored and spent over all runs, and ranks the policies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Literal, get_args

from turnbudget.evals.replay.facts import GradedAnswer
from turnbudget.evals.replay.recorded import RecordedTurn
from turnbudget.evals.replay.report import CLIENT, COLUMNS, UNTRIMMED, Miss, PolicyRow, Ranking
from turnbudget.evals.replay.sent import SentRequest, keywords_in
from turnbudget.evals.replay.settings import Limit, Tariff
from turnbudget.harness.ledger.entry import AuxiliaryCall, Usage
from turnbudget.harness.prediction import Provider

Visibility = Literal["visible", "recoverable", "lost"]  # of the needed value that is hardest to get at


class Scorecard:
    """Of one policy, or of the client, at one limit."""

    def __init__(self, prices: Tariff, with_misses: bool) -> None:
        self.scores = defaultdict[str, list[float]](list)  # by column, for each turn, line or fact judged
        self.refusals: list[str] = []
        self.failures: list[str] = []  # of the policy's calls to a model
        self.misses: list[Miss] | None = [] if with_misses else None
        self._prices = prices
        self._usages: list[Usage] = []
        self._costs = defaultdict[int, float](float)  # of all runs, by the number of the turn
        self._costs_of_calls: list[float] = []
        self._ungraded = 0

    @property
    def cost(self) -> float:
        return sum(self._costs.values())

    def add_request(
        self, turn: RecordedTurn, sent: SentRequest, budget: int, fit: bool, reach: Visibility
    ) -> None:
        is_whole = sent is turn.untrimmed  # and so shows everything, which would take long to find out
        if turn.copied:
            self.scores["in_hand"].append(is_whole or all(sent.shows_lines(turn.copied)))
        if turn.untrimmed.tokens <= budget:
            return
        self.scores["fit"].append(fit)
        if turn.said:
            unshown = () if is_whole else turn.said.difference(*map(keywords_in, sent.texts))
            self.scores["said"].append(1 - len(unshown) / len(turn.said))
        if turn.needs:
            self.scores["ready"].append(fit and reach == "visible")
            for name in get_args(Visibility):
                self.scores[name].append(reach == name)

    def add_fact(self, kept: bool, answer: GradedAnswer | None) -> None:
        self.scores["kept"].append(kept)
        if answer:
            self.scores["answered"].append(bool(answer.correct))
            self._ungraded += answer.correct is None

    def charge(self, number: int, provider: Provider, usage: Usage, calls: Sequence[AuxiliaryCall]) -> None:
        """Calls are at the prices of the run's model, which is what `model='same'` would call."""
        costs_of_calls = [self._prices.of(call.usage, provider) if call.usage else 0 for call in calls]
        self._costs[number] += self._prices.of(usage, provider) + sum(costs_of_calls)
        self._costs_of_calls += costs_of_calls
        self._usages.append(usage)

    def row(self, policy: str, full_cost: float, paid: float) -> PolicyRow:
        # With fewer digits, one bad turn in a few thousand would round to 1 and pass "fit>=1".
        shares = {name: round(fmean(scores), 9) for name, scores in self.scores.items() if scores}
        if len(self.scores["answered"]) < len(self.scores["kept"]):
            shares.pop("answered", None)  # a share of only some facts could not be compared with other rows
        tokens = sum(usage.input_tokens for usage in self._usages)
        shares["cached"] = round(sum(usage.cache_read_tokens for usage in self._usages) / max(1, tokens), 3)
        return PolicyRow(
            policy=policy,
            **{column.key: shares.get(column.key) for column in COLUMNS if column.unit == "share"},  # type: ignore[arg-type]
            mean_tokens=round(tokens / len(self._usages), 1),
            cost=round(self.cost, 9),
            bill=round(self.cost / paid, 3) if paid else 1,
            relative_cost=round(self.cost / full_cost, 3) if full_cost else 1,
            cost_by_turn=[round(cost, 9) for cost in accumulate(self._costs.values())],
            refused=len(self.refusals),
            first_refusal=next(iter(self.refusals), None),
            calls=len(self._costs_of_calls),
            calls_cost=round(sum(self._costs_of_calls), 9),
            failed_calls=len(self.failures),
            first_failure=next(iter(self.failures), None),
            ungraded=self._ungraded,
            misses=self.misses,
        )


def ranking_of(limit: Limit, cards: Mapping[str, Scorecard]) -> Ranking:
    """`cards` are by policy, with those of `UNTRIMMED` and `CLIENT`."""
    whole, paid = cards[UNTRIMMED], cards[CLIENT].cost
    rows = {name: card.row(name, whole.cost, paid) for name, card in cards.items()}
    return Ranking(
        limit=limit,
        turns_over_budget=len(whole.scores["fit"]),
        turns_needing_values=len(whole.scores["ready"]),
        facts_over_budget=len(whole.scores["kept"]),
        untrimmed=rows.pop(UNTRIMMED),
        client=rows.pop(CLIENT),
        policies=sorted(rows.values(), key=_rank),
    )


def _rank(row: PolicyRow) -> list[float]:
    return [*(-(share or 0) for share in (row.kept, row.ready, row.fit, row.said)), row.cost]

"""Splits the difference between two bills into causes that add up to it.

The first bill is turned into the second one step at a time, and each step's effect is a cause: the number of
turns, the models that took them, what a turn holds, and last the prices.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

from turnbudget.harness.reports.tables import CHARGES, KINDS, NAMES, LedgerTables, sums_of

K = TypeVar("K")
Measure = Literal["cost", "tokens", "uncached_tokens"]
MEASURES: tuple[Measure, ...] = ("cost", "tokens", "uncached_tokens")
CAUSES = (
    *("turns", "request_size", "cache", "auxiliary", "output"),
    *("model_mix", "prices", "subtasks", "not_itemised"),
)
INPUTS = KINDS[:3]

# The own calls of some turns: their number, and the tokens and the cost of each of the `KINDS`.
Purchases = Mapping[str, float]
_PURCHASES = {
    "turns": "1",
    **{kind: f"{kind}_tokens" for kind in KINDS},
    "input": "input_tokens + unreported - cache_read_tokens - cache_write_tokens",
    **{f"{kind}_cost": f"{kind}_cost" for kind in KINDS},
}
_AMOUNTS = {
    "cost": "cost",
    "tokens": "tokens",
    "uncached_tokens": "tokens - cache_read_tokens",
    "priced": "cost NOTNULL",
    "unpriced_turns": "billed AND cost ISNULL",
    "unpriced_tokens": "(cost ISNULL) * tokens",
}


class Bill:
    """What some entries paid for their own calls, for auxiliary calls and for subtasks."""

    def __init__(self, ledger: LedgerTables) -> None:
        self.entries, self.unitemised_entries, self.unreported_turns = ledger.sums(
            total="1", unitemised="NOT is_itemised", unreported="billed AND NOT input_tokens"
        ).values()
        self.cache_breaks = ledger.count_by("break_cause")
        self.own, self.auxiliary, self.subtasks = (
            ledger.one(f"SELECT {sums_of(_AMOUNTS)} FROM {CHARGES} WHERE paid_for = '{paid_for}'")
            for paid_for in ("own", "auxiliary", "subtasks")
        )
        by_model = f"SELECT model, {sums_of(_PURCHASES)} FROM entries WHERE billed GROUP BY model"
        # A client may name any number of models. The turns of those beyond the limit are not itemised.
        commonest = ledger.query(f"{by_model} ORDER BY turns DESC LIMIT {NAMES}")
        self.models = {each.pop("model"): each for each in commonest}
        self.all_models = ledger.sums("billed", **_PURCHASES)

    def total(self, amount: str) -> Any:
        """Of a measure, or of another of the `_AMOUNTS`."""
        return sum(part[amount] for part in (self.own, self.auxiliary, self.subtasks))


def _pooled(several: Collection[Purchases]) -> Purchases:
    return {name: sum(each[name] for each in several) for name in _PURCHASES}


def split(before: Bill, after: Bill, measure: Measure) -> dict[str, float]:
    """An amount for each of the `CAUSES`."""
    causes = _split_own_calls(before, after, measure)
    # The rest is expected to follow the number of turns. Only what it does beyond that is its own doing.
    growth = after.all_models["turns"] / before.all_models["turns"] if before.models else 1
    old, new = _rest(before, measure), _rest(after, measure)
    for cause in old:
        causes["turns"] += old[cause] * (growth - 1)
        causes[cause] += new[cause] - old[cause] * growth
    return causes


def _split_own_calls(before: Bill, after: Bill, measure: Measure) -> dict[str, float]:
    causes, nothing = dict.fromkeys(CAUSES, 0.0), _pooled([])
    changes = {
        name: after.models.get(name, nothing)["turns"] - before.models.get(name, nothing)["turns"]
        for name in before.models | after.models
    }
    # A model that is new is set against those that it took turns from, or else against all.
    replaced = [old for name, old in before.models.items() if changes[name] < 0]
    stand_in = _pooled(replaced) if replaced else before.all_models
    for name, added in _growth(changes).items():
        new = after.models.get(name, nothing)
        old = before.models.get(name, stand_in) if before.models else new
        old_prices, new_prices = _prices(measure, old, new), _prices(measure, new, old)
        per_turn = _worth(old, old_prices) / old["turns"]
        causes["turns"] += added * per_turn
        causes["model_mix"] += (changes[name] - added) * per_turn

        more = {kind: new[kind] - old[kind] * new["turns"] / old["turns"] for kind in KINDS}
        more_input = {kind: more[kind] for kind in INPUTS}
        larger = _worth(_growth(more_input), old_prices)
        causes["request_size"] += larger
        causes["cache"] += _worth(more_input, old_prices) - larger
        causes["output"] += more["output"] * old_prices["output"]

        repriced = _worth(new, new_prices) - _worth(new, old_prices)
        causes["prices" if name in before.models else "model_mix"] += repriced
    return causes


def _growth(changes: Mapping[K, float]) -> dict[K, float]:
    """The net change, shared among the parts that moved its way. The rest only went from one to another.

    So input that is new counts as a larger request, although it lowers the cached share, and only tokens
    that the cache used to serve count as lost cache.
    """
    net = sum(changes.values())
    along = {key: change if change * net > 0 else 0 for key, change in changes.items()}
    whole = sum(along.values())
    return {key: net * change / whole if whole else 0 for key, change in along.items()}


def _rest(bill: Bill, measure: Measure) -> dict[str, float]:
    """All of the bill that the purchases of its turns do not explain."""
    explained = sum(_worth(each, _prices(measure, each)) for each in bill.models.values())
    return {
        "auxiliary": bill.auxiliary[measure],
        "subtasks": bill.subtasks[measure],
        "not_itemised": bill.own[measure] - explained,
    }


def _prices(measure: Measure, *sources: Purchases) -> dict[str, float]:
    """Of one token of each kind, on average, in the first of the sources that has any."""
    if measure != "cost":
        return {kind: int(measure == "tokens" or kind != "cache_read") for kind in KINDS}
    return {kind: next((s[f"{kind}_cost"] / s[kind] for s in sources if s[kind]), 0) for kind in KINDS}


def _worth(tokens: Mapping[str, float], prices: Mapping[str, float]) -> float:
    return sum(tokens.get(kind, 0) * price for kind, price in prices.items())


def whole_parts(parts: Mapping[K, float], total: int) -> dict[K, int]:
    """Rounds so that the parts still add up to `total`, and none that is nothing becomes something."""
    rounded = {key: round(part) for key, part in parts.items()}
    while missing := total - sum(rounded.values()):
        step = int(math.copysign(max(1, abs(missing) // len(parts)), missing))
        key = max(parts, key=lambda key: (abs(parts[key]) > 1e-3, (parts[key] - rounded[key]) * step))
        rounded[key] += step
    return rounded

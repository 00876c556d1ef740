"""A replay's results: for each limit, a row for each policy."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from turnbudget.evals.replay.settings import Limit, Tariff
from turnbudget.evals.schema import Schema

UNTRIMMED, CLIENT = "(untrimmed)", "(client)"


@dataclass(frozen=True)
class Column:
    """A score as the tables show it and the gates read it, with the way in which it gets worse."""

    unit: Literal["share", "amount", "count"]
    better: Literal["higher", "lower"] | None = None
    empty_when: str = "no turn is over the budget"
    heading: str | None = None  # in the table, where that differs from the key
    key: str = ""  # in the JSON

    def of(self, row: "PolicyRow") -> float | None:
        value: float | None = getattr(row, self.key)
        return value


class Miss(Schema):
    run: str
    turn: int
    what: Literal["fact", "answer", "value"]
    """An answer is missed if the reader got it wrong though the fact's evidence was shown."""
    text: str
    """The question, or the value."""
    expected: str | None = None
    given: str | None = None
    """What the reader answered."""
    why: str


_WITHOUT_FACTS = "no labelled turn is over the budget"
_WITHOUT_VALUES = "no turn over the budget has a call that needs an earlier value"


class PolicyRow(Schema):
    """The scores of docs/evals.md. A share is None where there was nothing to judge."""

    policy: str
    kept: Annotated[float | None, Column("share", "higher", _WITHOUT_FACTS)] = None
    answered: Annotated[float | None, Column("share", "higher", _WITHOUT_FACTS)] = None
    told: Annotated[float | None, Column("share", "higher", "the user writes no line of four words")] = None
    in_hand: Annotated[float | None, Column("share", "higher", "no call copies a line")] = None
    said: Annotated[float | None, Column("share", "higher", "nothing is said after the opening")] = None
    fit: Annotated[float | None, Column("share", "higher")]
    ready: Annotated[float | None, Column("share", "higher", _WITHOUT_VALUES)]
    visible: Annotated[float | None, Column("share", "higher", _WITHOUT_VALUES)]
    # It grows at the expense of either `visible` or `lost`, and those two tell which.
    recoverable: Annotated[float | None, Column("share", None, _WITHOUT_VALUES, heading="recov.")]
    lost: Annotated[float | None, Column("share", "lower", _WITHOUT_VALUES)]
    # A fuller request, or a smaller share of it cached, is worse only if it costs more.
    mean_tokens: Annotated[float, Column("amount", heading="tokens")]
    cached: Annotated[float, Column("share")]  # of the requests' tokens, priced as read from the cache
    cost: Annotated[float, Column("amount", "lower")]
    bill: Annotated[float | None, Column("amount", "lower")] = None
    relative_cost: Annotated[float, Column("amount", "lower", heading="x full")]
    cost_by_turn: list[float]  # the running total over all runs
    refused: Annotated[int, Column("count", "lower")]
    first_refusal: str | None
    calls: Annotated[int, Column("count")] = 0  # the policy's own, to a model
    calls_cost: Annotated[float, Column("amount")] = 0  # their part of `cost`
    failed_calls: Annotated[int, Column("count", "lower")] = 0  # or with an unusable reply
    first_failure: str | None = None
    ungraded: Annotated[int, Column("count")] = 0
    misses: list[Miss] | None = None  # only with --misses


COLUMNS = [replace(each, key=key) for key, field in PolicyRow.model_fields.items() for each in field.metadata]
COLUMN_BY_NAME = {name: column for column in COLUMNS for name in (column.key, column.heading) if name}


class Ranking(Schema):
    limit: Limit
    turns_over_budget: int
    turns_needing_values: int
    facts_over_budget: int = 0
    untrimmed: PolicyRow
    client: PolicyRow | None = None
    policies: list[PolicyRow]
    """The best first: by the facts kept, then the readiest, and of equals the cheapest."""


class Inputs(Schema):
    """What two replays must share, besides their settings, if their scores are to be compared."""

    runs_sha256: str
    facts_sha256: str | None
    model: str | None
    reader: str | None


class Logged(Schema):
    """What the runs' files say besides their messages."""

    models: list[str] = Field(default_factory=list)
    timed_runs: int = 0
    reported_turns: int = 0
    compactions: int = 0
    unlogged_tokens: int = 0
    """The most that a run's requests held beyond what its log does."""


class ReplaySetup(Schema):
    """What was replayed, and how."""

    version: Literal[1, 2] = 2
    runs: int
    turns: int
    facts: int = 0
    fact_origins: list[str] = Field(default_factory=list)
    counter: str
    tools: bool
    prices: Tariff
    inputs: Inputs
    logged: Logged = Logged()


class Recommendation(Schema):
    policy: str
    budget: int
    keeps_as_much: bool
    """As the client did with its own compactions, or nearly."""


class Replay(ReplaySetup):
    comparisons: list[Ranking]
    recommendation: Recommendation | None = None

"""The ledger's format, one entry a turn, and how labels and auxiliary calls get into an entry."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field

from turnbudget.harness.conversation.remains import Left
from turnbudget.harness.errors import InvalidInput

Fate = Literal["kept", "shrunk", "folded", "omitted", "added", "withdrawn"]
# Why an item was cut, for programs to branch on. The last three are no policy's doing.
CutCode = Literal[
    "over_budget",
    "threshold",
    "ceiling",
    "calibration",
    "requested",
    "cache_lapsed",
    "policy_choice",
    "earlier_turn",
    "stale_thinking",
    "provider_compaction",
    "playbook",
]
Labels = Mapping[str, str | int | float | None]
SHADOW_PREFIX = "shadow/"  # of the sessions whose requests a proxy fitted, but sent as they came
OWN_DIMENSIONS = ("session", "tenant", "model", "day")  # reports group by these, and by any label


class Outcome(StrEnum):
    """How a build ended."""

    FITS = "fits"
    COMPACTED = "compacted_with_provenance_loss"
    OBLIGATION_LOST = "obligation_lost"
    BUDGET_EXCEEDED = "budget_exceeded"
    LIMIT_REACHED = "limit_reached"
    ERROR = "error"


class Usage(BaseModel):
    """As the provider reported it. `input_tokens` includes the cached ones."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0  # those of the writes that last an hour
    tier: str | None = None  # of service or speed, such as "flex", unless it was the ordinary one
    provider: str | None = None  # that served the model, if the reply names another than its maker
    iterations: "list[Iteration] | None" = None  # each is priced by itself, if there were several


class Iteration(Usage):
    """One of the requests that a provider made to answer a call, as for a compaction or an advisor."""

    model: str | None = None


Usage.model_rebuild()
TOKEN_COUNTS = [name for name in Usage.model_fields if name.endswith("_tokens")]


class AuxiliaryCall(BaseModel):
    """A model call made in order to build the request."""

    purpose: str
    model: str | None = None
    usage: Usage | None = None
    estimated: bool = False  # the model reported no usage, so this is our count
    duration_ms: float = 0
    error: str | None = None
    cost: float | None = None  # None without a price

    @property
    def tokens(self) -> int:
        return self.usage.input_tokens + self.usage.output_tokens if self.usage else 0

    def note_usage(
        self, reported: Usage | None, count: Callable[[str], int], sent: Sequence[str], reply: str
    ) -> None:
        """The `reported` usage, or else our own count, so that no limit takes the call for free."""
        self.usage = reported or Usage(input_tokens=sum(map(count, sent)), output_tokens=count(reply))
        self.estimated = reported is None


class Spend(BaseModel, frozen=True):
    """Tokens are input and output together. `cost` is in the unit of the user's prices, and 0 without any."""

    turns: int = 0
    tokens: int = 0
    cost: float = 0

    def __add__(self, other: "Spend") -> "Spend":
        turns, tokens = self.turns + other.turns, self.tokens + other.tokens
        return Spend(turns=turns, tokens=tokens, cost=self.cost + other.cost)

    def __sub__(self, other: "Spend") -> "Spend":
        return self + -other

    def __neg__(self) -> "Spend":
        return Spend(turns=-self.turns, tokens=-self.tokens, cost=-self.cost)


class Costs(BaseModel):
    """What a turn's own model call cost, by kind of token. `input` is that which no cache had a part in."""

    input: float = 0
    cache_read: float = 0
    cache_write: float = 0
    output: float = 0
    # Set on reading an entry that gives its cost only as one sum, which holds its auxiliary calls too.
    not_itemised: float = Field(default=0, exclude=True)


class Delegation(BaseModel):
    """What a subtask spent in all, against what its result takes in the parent's window."""

    session: str  # the subtask's own
    spent: Spend
    result_tokens: int
    cut_tokens: int = 0  # of the result, to hold it to its cap


class FateChange(BaseModel):
    """Items that came to one fate for one reason. `m3..m9` stands for each message in that range."""

    ids: list[str]
    fate: Fate
    reason: str = ""
    cause: str = ""  # of a policy's cut, as in "the request reached 9,816 of 9,000"
    code: CutCode | None = None  # of any cut; unlike `reason` and `cause`, it is never reworded
    sources: list[str] = []  # what an added note stands for


class Prefix(BaseModel):
    """How much of the request's start is the same as in the session's last request."""

    messages: int = 0
    tokens: int = 0
    lapsed: bool = False  # the provider's cache had forgotten the last request, so there was none to break
    broken: bool = False  # the last request is not wholly a prefix of this one, though it was still cached
    # Of a break: "tools", "system", "rules", "records", "notes", "rewrite" or "edit".
    cause: str | None = None


class RuleTrial(BaseModel):
    """A session's part in a playbook's trial."""

    share: float  # the chance that a rule is withheld
    draw: str  # the hash that decides which are
    withheld: list[str] = []  # the ids of the entries that the turn would otherwise have been sent
    exempt: list[str] = []  # those that are never withheld: pinned entries and safety rules


class LedgerEntry(BaseModel):
    """The record of one turn: what was kept, lost and spent. It holds no message text unless asked to.

    Sizes are in the unit of `counter`. `tokens_before` and `tokens_after` give them by line item, untrimmed
    and as sent. `rebuild_turn` adds up the `changes` of a session's entries.
    """

    version: Literal[1] = 1
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    tenant: str | None = None
    session: str | None = None
    labels: dict[str, str] = {}  # the user's own
    turn: int = 1
    policy: str
    budget: int
    model: str | None = None
    counter: str | None = None
    exact: bool = False
    calibration: float = 1  # the request was fitted as if its count were this many times larger
    ceiling: int | None = None  # below the budget, once the provider has refused a request as too long
    retry: int = 0  # how many such refusals came before this request, within one call
    stateless: bool = False  # the store was out of reach
    outcome: Outcome = Outcome.ERROR
    error: str | None = None  # the exception's type; its message could quote the conversation
    tokens_before: dict[str, int] = {}
    tokens_after: dict[str, int] = {}
    needs: dict[str, int] = {}  # when the budget was exceeded: what takes how much
    minimum: int | None = None  # and the least budget that would have done, if that is known
    since: int | None = None  # the turn that `changes` are relative to; without one they are complete
    changes: list[FateChange] = []
    # The cut messages and records that a note holds something of. None if that is as on the turn `since`.
    left: dict[Left, list[str]] | None = None
    selected: list[str] = []
    omitted: list[str] = []
    missing_required: list[str] = []
    rules: list[str] = []  # the ids of the playbook entries in the request
    trial: RuleTrial | None = None
    tool_sizes: dict[str, int] = {}  # by name, for the schemas that entered the request on this turn
    called: list[str] = []  # the tools called in the messages that are new on this turn
    prefix: Prefix = Prefix()
    auxiliary: list[AuxiliaryCall] = []
    usage: Usage | None = None
    response_id: str | None = None  # the provider's name for its reply
    spend: Spend = Spend()  # with auxiliary calls; by our count where no usage was reported
    costs: Costs | None = None  # None without a price
    delegation: Delegation | None = None
    build_ms: float = 0
    duration_ms: float = 0  # with the model call, when it was wrapped
    texts: dict[str, str] | None = None  # of the changed items, only when asked for

    @property
    def tokens(self) -> int:
        """The size of the request plus the reserve: what the budget limits."""
        return sum(self.tokens_after.values())


def merged_labels(*layers: Labels | None) -> dict[str, str | None]:
    """A later layer wins, name by name, and None removes a label. Raises `InvalidInput` for a bad one."""
    merged: dict[str, str | None] = {}
    for layer in layers:
        if fault := _fault(layer):
            raise InvalidInput(fault)
        merged.update({name: None if value is None else str(value) for name, value in (layer or {}).items()})
    return merged


def recorded_labels(*layers: Labels | None) -> dict[str, str]:
    return {name: value for name, value in merged_labels(*layers).items() if value is not None}


def labels_if_valid(found: Any) -> Labels | None:
    """For a place that is not ours alone, where "labels" may mean something else."""
    return None if _fault(found) else found


def _fault(labels: object) -> str | None:
    if labels is None:
        return None
    if not isinstance(labels, Mapping):
        return f"labels must be a dict such as {{'release': '1.4'}}, not {labels!r:.60}"
    for name, value in labels.items():
        if not isinstance(name, str) or not name.strip() or "=" in name:
            return f"a label's name must be text without '=', not {name!r:.60}"
        if name in OWN_DIMENSIONS:
            return f"a label cannot be named {name!r}: the ledger has that already"
        if not isinstance(value, str | int | float | None):
            return f"the label {name!r} must be text or a number, not {type(value).__name__}"
    return None


@contextmanager
def recorded_call(
    purpose: str, model: str | None, report: Callable[[AuxiliaryCall], object]
) -> Iterator[AuxiliaryCall]:
    """Times the block, and hands its record to `report` however it ends.

    An exception is recorded by its type, since its message could quote the conversation. The block may set
    `error` itself to say more.
    """
    call, started = AuxiliaryCall(purpose=purpose, model=model), time.perf_counter()
    try:
        yield call
    except BaseException as error:
        call.error = call.error or type(error).__name__
        raise
    finally:
        call.duration_ms = milliseconds_since(started)
        report(call)


@contextmanager
def recorded_entry(entry: LedgerEntry, write: Callable[[LedgerEntry], object]) -> Iterator[None]:
    """For work outside any turn: times the block, and writes its entry however it ends."""
    started = time.perf_counter()
    try:
        yield
        entry.outcome = Outcome.FITS
    except BaseException as error:
        entry.error = type(error).__name__
        raise
    finally:
        entry.duration_ms = milliseconds_since(started)
        write(entry)


def milliseconds_since(started: float) -> float:
    """The time since a reading of `time.perf_counter`, as the ledger rounds it."""
    return round(1000 * (time.perf_counter() - started), 2)

"""What each step of a turn finds out. The ledger entry is written from these, however far the turn got."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from turnbudget.harness.conversation.edits import EditLog
from turnbudget.harness.conversation.remains import Left
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.formats.base import Reported
from turnbudget.harness.ledger.entry import Costs, Fate, FateChange, Prefix, Spend, Usage
from turnbudget.harness.render.render import Rendered
from turnbudget.harness.request.call import CallArguments
from turnbudget.harness.request.request import Request
from turnbudget.harness.spending.meter import Meter
from turnbudget.harness.stores.base import NO_CUTS, Cuts, Landmarks, SessionKey, SessionState


class Loaded(NamedTuple):
    counter: Counter
    state: SessionState
    calibration: float
    notes: Mapping[str, str]


class Read(NamedTuple):
    request: Request
    last: SessionState  # the session's state, as far as it still holds for this history
    ceiling: int | None
    tokens: dict[str, int]  # of each line item, before any cut
    took_on_trust: bool  # some old messages were not compared with what they were last time


class Fitted(NamedTuple):
    rendered: Rendered
    to_save: EditLog
    by_choice: bool  # it was compacted although it fitted, so later turns must keep its edits


class Account(NamedTuple):
    """What became of each item, and how the request differs from the session's last one."""

    fates: Mapping[str, tuple[Fate, str]]
    changes: list[FateChange]
    selected: list[str]
    omitted: list[str]
    missing_required: list[str]
    tool_sizes: dict[str, int]
    called: list[str]
    prefix: Prefix
    landmarks: Landmarks
    texts: dict[str, str] | None
    left: Mapping[Left, list[str]] | None = None  # None if it is as on the last turn
    cuts: Cuts = NO_CUTS


@dataclass
class Facts:
    """A field stays None if the turn failed before the step that returns it."""

    arguments: CallArguments
    tenant: str | None
    session: str | None
    budget: int
    meter: Meter
    began_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    began_clock: float = field(default_factory=time.perf_counter)
    labels: dict[str, str] = field(default_factory=dict)
    stateless: bool = False  # the store was out of reach

    loaded: Loaded | None = None
    read: Read | None = None
    fitted: Fitted | None = None
    account: Account | None = None
    number: int | None = None  # which the commit gave to the turn
    failure: BaseException | None = None  # of the build, and not of the model call
    build_ms: float = 0

    reported: Reported | None = None  # by the model
    response_id: str | None = None
    spend: Spend = field(default_factory=Spend)
    costs: Costs | None = None
    duration_ms: float = 0

    @property
    def key(self) -> SessionKey | None:
        """Where the turn's state is stored, if anywhere."""
        return None if self.session is None or self.stateless else SessionKey(self.tenant, self.session)

    @property
    def usage(self) -> Usage | None:
        return self.reported.usage if self.reported else None

    @property
    def calibration(self) -> float:
        return self.loaded.calibration if self.loaded else 1

    @property
    def counted(self) -> int:
        """The size of the request by our own count, without the reserve. One that was not fitted is whole."""
        if self.fitted:
            return self.fitted.rendered.tokens - self.fitted.rendered.lines["reserve"]
        return sum(self.read.tokens.values()) - self.read.tokens["reserve"] if self.read else 0

    @property
    def expected_input(self) -> int:
        """What the provider is likely to count."""
        return round(self.counted * self.calibration)

    @property
    def ceiling(self) -> int | None:
        return self.read.ceiling if self.read else self.arguments.ceiling

    def billed_usage(self) -> Usage:
        """As it was reported, with our own count where the provider gave none."""
        usage = self.usage or Usage()
        return usage.model_copy(update={"input_tokens": usage.input_tokens or self.expected_input})

    def elapsed_ms(self) -> float:
        return round(1000 * (time.perf_counter() - self.began_clock), 2)

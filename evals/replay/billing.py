"""What a run's client really sent and paid, and what other requests in their place would be billed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from turnbudget.evals.replay.sent import SentRequest
from turnbudget.harness.files.runs import SHRUNK, Stamp
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.prediction import Prompt, Provider, RealRequest

LEAST_GROWTH = 2000  # tokens; a run that grows by less does not show how two counts relate


class Scale(NamedTuple):
    """From our count of a logged request to the provider's count of the real one."""

    unlogged: int = 0  # system text and tools that the log lacks
    factor: float = 1

    def billed(self, counted: int) -> int:
        return self.unlogged + round(self.factor * counted)

    def counted(self, billed: int) -> int:
        return max(1, int((billed - self.unlogged) / self.factor))


class ClientRequest(NamedTuple):
    sent: SentRequest
    time: float
    reported: Usage | None
    cut: Stamp | None = None  # if the client had cut its history just before
    summary_tokens: int = 0  # of any summary that it had written for that


@dataclass(frozen=True)
class Billing:
    provider: Provider
    scale: Scale
    requests: Sequence[ClientRequest]  # one for each turn

    def usage(self, turn: int, sent: SentRequest, last: SentRequest) -> Usage:
        """For sending `sent` on that turn, counted from 0, after `last`."""
        real, before = self.requests[turn], self.requests[max(0, turn - 1)]
        unchanged = sent.cached_after(last)
        prompt = Prompt(self.scale.billed(sent.tokens), self.scale.billed(unchanged) if turn else 0)
        evidence = None
        if real.reported and not self.provider.lacks_markers(real.reported):
            if sent.blocks == real.sent.blocks and (not turn or last.blocks == before.sent.blocks):
                return real.reported
            if turn and before.reported and not real.cut:
                size = real.reported.input_tokens
                evidence = RealRequest(Prompt(size, min(size, before.reported.input_tokens)), real.reported)
        return self.provider.usage(prompt, self._has_lapsed(turn), evidence)

    def _has_lapsed(self, turn: int) -> bool:
        idle = self.requests[turn].time - self.requests[max(0, turn - 1)].time
        return idle > (self.provider.lifetime or math.inf)

    def paid(self, turn: int) -> tuple[Usage, Usage | None]:
        """For the client's own request, and for any call that wrote its summary, which few logs report."""
        real, last = self.requests[turn], self.requests[turn - 1].sent if turn else SentRequest()
        size = self.scale.billed(last.tokens)
        summary = self.provider.usage(Prompt(size, size), self._has_lapsed(turn))
        summary.output_tokens = real.summary_tokens
        written = (real.cut.summary_usage or summary) if real.cut and real.summary_tokens else None
        return real.reported or self.usage(turn, real.sent, last), written

    @property
    def largest(self) -> int:
        return max((self.paid(turn)[0].input_tokens for turn in range(len(self.requests))), default=0)


def billing_of(model: str | None, requests: Sequence[ClientRequest]) -> Billing:
    reported = [request.reported for request in requests if request.reported]
    for_an_hour = sum(2 * each.cache_write_1h_tokens - each.cache_write_tokens for each in reported) > 0
    return Billing(Provider(model, for_an_hour), _scale(requests), requests)


def times_of(stamps: Sequence[Stamp]) -> list[float]:
    """When each message was there. Logs are not always in order, and a clock must not run backwards."""
    first = next((stamp.time for stamp in stamps if stamp.time is not None), 0)
    return list(accumulate((stamp.time or first for stamp in stamps), max))


def _scale(requests: Sequence[ClientRequest]) -> Scale:
    """The line through the first reported request and the last one before the client cut anything."""
    sizes: list[tuple[int, int]] = []
    for request in requests:
        billed = request.reported.input_tokens if request.reported else 0
        if sizes and (request.cut or 0 < billed < SHRUNK * sizes[-1][1]):
            break
        if billed:
            sizes.append((request.sent.tokens, billed))
    if not sizes:
        return Scale()
    (counted, billed), (last_counted, last_billed) = sizes[0], sizes[-1]
    growth = last_counted - counted, last_billed - billed
    factor = growth[1] / growth[0] if min(growth) >= LEAST_GROWTH else 1
    unlogged = round(billed - factor * counted)
    return Scale(unlogged, factor) if unlogged >= 0 else Scale(0, last_billed / max(1, last_counted))

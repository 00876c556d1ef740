"""What a provider would have billed for a request that was never sent.

A shadow, the summary of a run, the ledger's reports and a replay all predict with this one model.
"""

import functools
import importlib.util
from dataclasses import dataclass
from typing import NamedTuple

from turnbudget.harness.caching import HOUR, MINUTE, cache_of, minimum_of
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.prices import PUBLISHED, PriceList, Rates, rates_of

USUAL_RATES = rates_of(input=1, output=5, cache_read=0.1, cache_write=1.25)
USUAL_LIFETIME = 5 * MINUTE
HIT = 0.9  # of what a cache could have served; our count and its blocks are not exact
SIZE_STEP = 1000  # prices change only at whole thousands of tokens


class Prompt(NamedTuple):
    """The input of one request, in the provider's tokens."""

    tokens: int
    unchanged: int  # at its start, since the request before it


class RealRequest(NamedTuple):
    """The request that really went at that moment, and what the provider reported for it."""

    prompt: Prompt
    usage: Usage


@dataclass(frozen=True)
class Provider:
    """The cache and the list prices of one model. Its methods may block."""

    model: str | None
    for_an_hour: bool = False  # the client asks for the longer lifetime
    host: str | None = None  # as in `Usage.provider`

    @property
    def lifetime(self) -> float | None:
        """In seconds, or None where the provider states none."""
        return HOUR if self.for_an_hour else cache_of(self.model).lifetime if self.model else USUAL_LIFETIME

    @property
    def minimum(self) -> int:
        return minimum_of(self.model) if self.model else 0

    def rates(self, input_tokens: int) -> Rates | None:
        """In dollars, or None if none are published."""
        return _rates(self.model, self.host, -(-input_tokens // SIZE_STEP)) if self.model else None

    def lacks_markers(self, usage: Usage) -> bool:
        """Whether a request went past the cache for want of the markers that a builder would add."""
        is_uncached = not (usage.cache_read_tokens or usage.cache_write_tokens)
        return is_uncached and cache_of(self.model or "").needs_markers

    def usage(self, prompt: Prompt, lapsed: bool, evidence: RealRequest | None = None) -> Usage:
        """The unchanged start is read from the cache while that lasts, and the rest is written to it.

        Evidence overrules the clock. If the real request missed the cache, for whatever cause, this one would
        have found no more there. If it hit, the cache had not lapsed.
        """
        read, is_cached = 0 if lapsed else prompt.unchanged, prompt.tokens >= self.minimum
        if evidence:
            if evidence.prompt == prompt:
                return evidence.usage
            found = evidence.usage.cache_read_tokens
            read = (
                prompt.unchanged if found >= HIT * evidence.prompt.unchanged else min(prompt.unchanged, found)
            )
            is_cached = is_cached and not self.lacks_markers(evidence.usage)
        read = min(read, prompt.tokens) if is_cached and read >= self.minimum else 0
        written = prompt.tokens - read if is_cached else 0
        return Usage(
            input_tokens=prompt.tokens,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=written if self.for_an_hour else 0,
        )


@functools.lru_cache(10_000)
def _rates(model: str, host: str | None, steps: int) -> Rates | None:
    if not importlib.util.find_spec("genai_prices"):
        return None
    return PriceList(PUBLISHED).rates(model, Usage(input_tokens=steps * SIZE_STEP, provider=host))

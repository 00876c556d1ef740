"""What a session may spend in all, and what tokens cost."""

import contextlib
import importlib.util
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger.entry import Costs, Usage

ANY_MODEL = "*"
PUBLISHED = "published"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Caps on a whole session. Each holds by itself, and counts auxiliary calls and subtasks too.

    `turns` counts model calls, `tokens` input and output together, and `cost` is in the unit of the builder's
    `prices`. None is no cap. A turn that would pass a cap raises `LimitReached` before its model is called.
    Raises `InvalidInput` for a value that is not a number, 0 or more.
    """

    turns: int | None = None
    tokens: int | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        _check_amounts(self)


@dataclass(frozen=True, kw_only=True)
class Prices:
    """The prices of a million tokens, in any currency.

    Tokens that are read from or written to a prompt cache cost as much as other input, unless `cache_read`
    and `cache_write` say otherwise. Raises `InvalidInput` for a price that is not a number, 0 or more.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        _check_amounts(self)

    def _cost(self, usage: Usage) -> float:
        total = usage.input_tokens * self.input + usage.output_tokens * self.output
        for tokens, price in (
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens, self.cache_write),
        ):
            total += 0 if price is None else tokens * (price - self.input)
        return total / 1e6


class PriceList:
    """The builder's `prices` argument: one `Prices`, one for each model's name, "published" or None."""

    def __init__(self, given: object) -> None:
        self._published = isinstance(given, str) and given == PUBLISHED
        own = {ANY_MODEL: given} if isinstance(given, Prices) else {} if self._published else given or {}
        if not isinstance(own, Mapping) or not all(
            isinstance(name, str) and isinstance(each, Prices) for name, each in own.items()
        ):
            expected = f"a Prices, or one for each model's name, or {PUBLISHED!r}"
            raise InvalidInput(f"prices must be {expected}, not {given!r:.60}")
        if self._published and not importlib.util.find_spec("genai_prices"):
            raise InvalidInput("published prices need the genai-prices package: install the 'prices' extra")
        self._own: Mapping[str, Prices] = own

    def __bool__(self) -> bool:
        return self._published or bool(self._own)

    def cost(self, model: str | None, usage: Usage) -> float | None:
        """None for a model without prices."""
        if self._published:
            return _published_cost(model or "", usage)
        # The longest name that the model's starts with decides, since providers append dates.
        name = max((n for n in self._own if (model or "").startswith(n)), key=len, default=ANY_MODEL)
        return self._own[name]._cost(usage) if name in self._own else None

    def costs(self, model: str | None, usage: Usage) -> Costs | None:
        """`cost` by kind of token. Each trial keeps the whole input, whose size may choose the price tier."""
        if (whole := self.cost(model, usage)) is None:
            return None
        given, read, written = usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens
        uncached = self.cost(model, Usage(input_tokens=given)) or 0

        def of_cached(tokens: int, kind: str) -> float:
            if not (tokens and given):
                return 0
            with_cache = self.cost(model, Usage(input_tokens=given, **{kind: tokens})) or 0
            return uncached * tokens / given + with_cache - uncached

        parts = {
            "input": uncached * (given - read - written) / (given or 1),
            "cache_read": of_cached(read, "cache_read_tokens"),
            "cache_write": of_cached(written, "cache_write_tokens"),
        }
        parts["output"] = whole - sum(parts.values())
        return Costs(**{kind: round(part, 12) or 0 for kind, part in parts.items()})


def _published_cost(model: str, usage: Usage) -> float | None:
    import genai_prices  # an extra

    # Without a gateway's prefix, the name tells the provider. Bedrock's names do not.
    for provider in (None, "aws"):
        with contextlib.suppress(LookupError, ValueError):  # an unknown model, or counts that do not add up
            counts = genai_prices.Usage(**dict(usage))
            return float(
                genai_prices.calc_price(counts, model.rpartition("/")[2], provider_id=provider).total_price
            )
    return None


def _check_amounts(settings: Limits | Prices) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        unset = value is None and field.default is None
        if not (unset or (type(value) in (int, float) and 0 <= value < math.inf)):
            raise InvalidInput(f"{field.name} must be a number, 0 or more, not {value!r}")

"""Every way in which turnbudget refuses."""

from collections.abc import Mapping, Sequence


class TurnBudgetError(Exception):
    """The base of every error that turnbudget raises on purpose."""


class InvalidInput(TurnBudgetError, ValueError):
    """A message, record, file or setting cannot be used as given."""


class PolicyError(TurnBudgetError):
    """A policy failed, or proposed an edit that is not allowed."""


class EmptySelection(PolicyError):
    """A filter matched nothing."""


class BudgetExceeded(TurnBudgetError):
    """The request cannot be sent within the budget. `needs` says what takes how much."""

    def __init__(self, budget: int, needs: Mapping[str, int]) -> None:
        super().__init__(budget, needs)
        self.budget = budget
        self.needs = dict(needs)
        self._remark = ""

    def __str__(self) -> str:
        lines = ", ".join(f"{name} {size:,}" for name, size in self.needs.items())
        needed = sum(self.needs.values())
        return f"the request needs {needed:,} but the budget is {self.budget:,}: {lines}{self._remark}"


class ObligationLost(BudgetExceeded):
    """The policy met the budget only by dropping or shortening the pinned items in `missing`."""

    def __init__(self, budget: int, needs: Mapping[str, int], missing: Sequence[str]) -> None:
        super().__init__(budget, needs)
        self.args = (budget, needs, missing)
        self.missing = list(missing)

    def __str__(self) -> str:
        return (
            f"obligation lost: the policy dropped or shortened pinned {', '.join(self.missing)}. "
            "Use a policy that honours pins, such as 'protected', or set allow_lost_obligations=True"
        )


class LimitReached(TurnBudgetError):
    """The next request would take the session past one of its limits."""

    unit = ""

    def __init__(self, limit: float, spent: float, asked: float) -> None:
        super().__init__(limit, spent, asked)
        self.limit, self.spent, self.asked = limit, spent, asked

    def __str__(self) -> str:
        limit, spent, asked = (f"{amount:,.10g}" for amount in (self.limit, self.spent, self.asked))
        wanted = f", and this request needs {asked} more" if self.asked else ""
        return f"the session's limit on {self.unit} is {limit}: it has spent {spent}{wanted}"


class TurnLimitReached(LimitReached):
    unit = "turns"


class TokenLimitReached(LimitReached):
    unit = "tokens"


class CostLimitReached(LimitReached):
    unit = "cost"


class StoreUnavailable(TurnBudgetError):
    """The store cannot be reached, or refused the work."""

"""Every reason for which a replay fails a build: its requirements, its baseline, or an empty test."""

import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Self

from turnbudget.evals.replay.report import (
    COLUMN_BY_NAME,
    COLUMNS,
    Column,
    Logged,
    Ranking,
    Replay,
    ReplaySetup,
)
from turnbudget.evals.replay.settings import Limit, ReplaySettings
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.textfile import name_of, read_text

_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_FORM = re.compile(rf"([^<>=]+)({'|'.join(_OPERATORS)})\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(%?)")


@dataclass(frozen=True)
class Requirement:
    text: str
    column: Column
    compare: Callable[[float, float], bool]
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `InvalidInput` unless it names a column, and can both pass and fail."""
        if not (found := _FORM.fullmatch(text.strip())):
            raise _invalid(text, 'write it like "kept>=0.8", with the quotes, which keep it from the shell')
        name, sign, number, percent = found.groups()
        if not (column := COLUMN_BY_NAME.get(name.strip().lower())):
            known = ", ".join(each.key for each in COLUMNS)
            raise _invalid(text, f"there is no column {name.strip()!r}; choose from {known}")
        bound, compare = float(Decimal(number) / (100 if percent else 1)), _OPERATORS[sign]
        if column.unit == "share" and bound > 1:
            raise _invalid(text, f"{column.key} is a share: write it like 0.8 or 80%")
        most = 1 if column.unit == "share" else float("inf")
        outcomes = {compare(value, bound) for value in (0, bound, most)}
        if len(outcomes) == 1:
            raise _invalid(text, f"{'every' if True in outcomes else 'no'} replay would meet that")
        return cls(text.strip(), column, compare, bound)

    def check_setup(self, setup: ReplaySetup) -> None:
        """Raises `InvalidInput` if this replay cannot fill the column."""
        key = self.column.key
        if key == "kept" and not setup.facts:
            raise _invalid(self.text, "kept has no value without --facts")
        if key in ("answered", "ungraded") and not setup.inputs.reader:
            raise _invalid(self.text, f"{key} has no value without --reader")

    def failures(self, comparison: Ranking) -> Iterator[str]:
        for row in comparison.policies:
            where = f"{row.policy} at {comparison.limit}"
            if (value := self.column.of(row)) is None:
                yield f"{where}: {self.text} cannot be checked, since {self.column.empty_when}"
            elif not self.compare(value, self.bound):
                yield f"{where}: {self.column.key} is {value:g}, and {self.text} is required"


def _invalid(text: str, cause: str) -> InvalidInput:
    return InvalidInput(f"--require {text!r:.80}: {cause}")


_REMAKE = "Make the baseline again, with these options and --json"


class Baseline:
    """`tolerance` is how far a share may move, and by what part of itself a cost may grow."""

    def __init__(self, path: Path, tolerance: float = 0) -> None:
        file = JsonFile(read_text(path), name_of(path))
        if not (isinstance(file.values[0], dict) and "comparisons" in file.values[0]):
            raise InvalidInput(f"{file.name}: a baseline is what `turnbudget eval replay --json` prints")
        if "inputs" not in file.values[0]:
            raise InvalidInput(f"{file.name} does not say which runs it was made from. {_REMAKE}")
        self._replay = Replay.parse(file.only(), source=file)
        self._name, self._tolerance, self._compares_costs = file.name, tolerance, True
        self._comparisons = {comparison.limit: comparison for comparison in self._replay.comparisons}

    def check_setup(self, setup: ReplaySetup, limits: Sequence[Limit], policies: Sequence[str]) -> None:
        """Raises `InvalidInput` unless the baseline measured the same things in the same way."""
        # Version 1 took no notice of a log's model, times and usage, and so its costs are of another kind.
        self._compares_costs = self._replay.version > 1 or setup.logged == Logged()
        if not self._compares_costs:
            warnings.warn(f"{self._name} has no costs to compare with. {_REMAKE}", stacklevel=1)
        if differences := list(self._differences(setup, limits, policies)):
            raise InvalidInput(f"{self._name} was made with {'; '.join(differences)}. {_REMAKE}")

    def failures(self, comparison: Ranking) -> Iterator[str]:
        earlier = {row.policy: row for row in self._comparisons[comparison.limit].policies}
        for row in comparison.policies:
            for column in (each for each in COLUMNS if self._compares_costs or each.unit != "amount"):
                then, now = column.of(earlier[row.policy]), column.of(row)
                if column.better and then is not None and (now is None or self._is_worse(column, then, now)):
                    change = f"went from {then:g} to {'no value' if now is None else f'{now:g}'}"
                    yield f"{row.policy} at {comparison.limit}: {column.key} {change}"

    def _is_worse(self, column: Column, then: float, now: float) -> bool:
        allowed = {"share": self._tolerance, "amount": self._tolerance * then, "count": 0}[column.unit]
        worsening = then - now if column.better == "higher" else now - then
        return round(worsening - allowed, 8) > 0  # the ninth digit of a figure may be rounded either way

    def _differences(
        self, setup: ReplaySetup, limits: Sequence[Limit], policies: Sequence[str]
    ) -> Iterator[str]:
        then, now = self._replay, setup
        if then.inputs.runs_sha256 != now.inputs.runs_sha256:
            yield "other runs"
        if then.inputs.facts_sha256 != now.inputs.facts_sha256:
            yield "other facts" if then.facts else "no facts"
        old_options, new_options = (_options(each, self._compares_costs) for each in (then, now))
        for option, old in old_options.items():
            if old != new_options[option]:
                yield f"{option} {old}, not {new_options[option]}"
        for limit in limits:
            if limit not in self._comparisons:
                yield f"{' and '.join(map(str, self._comparisons)) or 'no limit'}, not {limit}"
            elif (listed := {row.policy for row in self._comparisons[limit].policies}) != set(policies):
                yield f"the policies {', '.join(sorted(listed))}, not {', '.join(sorted(policies))}"
                break


def _options(setup: ReplaySetup, with_prices: bool) -> dict[str, object]:
    names = ("--price", "--cache-read", "--cache-write", "--output-price")
    prices = ("the model's" if price is None else price for _, price in setup.prices)
    return {
        "--counter": setup.counter,
        "--tools": "on" if setup.tools else "off",
        **(dict(zip(names, prices, strict=True)) if with_prices else {}),
        "--model": setup.inputs.model or "none",
        "--reader": setup.inputs.reader or "none",
    }


@dataclass(frozen=True)
class Gate:
    settings: ReplaySettings
    requirements: Sequence[Requirement] = ()
    baseline: Baseline | None = None

    @property
    def has_conditions(self) -> bool:
        return bool(self.requirements or self.baseline)

    def approve(self, setup: ReplaySetup) -> None:
        """Raises `InvalidInput` before the replay, if its results could not be judged."""
        for requirement in self.requirements:
            requirement.check_setup(setup)
        if self.baseline:
            self.baseline.check_setup(setup, self.settings.limits, self.settings.policies)

    def failures(self, replay: Replay) -> list[str]:
        if self.settings.recommends:  # a range is meant to hold budgets that do not work
            return []
        asked = [each for each in replay.comparisons if each.limit in self.settings.limits]
        return [failure for comparison in asked for failure in self._failures(comparison, replay)]

    def _failures(self, comparison: Ranking, setup: ReplaySetup) -> Iterator[str]:
        limit, over_budget = comparison.limit, comparison.turns_over_budget
        rows = comparison.policies
        if all(row.refused == setup.turns for row in rows):
            yield f"at {limit}, every build was refused: {rows[0].first_refusal}"
        elif all(row.fit == 0 and row.refused >= over_budget for row in rows):
            yield f"at {limit}, every build over the budget was refused: {rows[0].first_refusal}"
        if not self.has_conditions:
            return
        if not (over_budget or comparison.facts_over_budget):
            yield f"at {limit}, no turn is over the budget, so no policy was put to the test"
            return
        if setup.facts and not comparison.facts_over_budget:
            yield f"at {limit}, no labelled turn is over the budget, so no fact was put to the test"
            return
        for requirement in self.requirements:
            yield from requirement.failures(comparison)
        if self.baseline:
            yield from self.baseline.failures(comparison)

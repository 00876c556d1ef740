"""A scenario of rules and the questions that need them, and putting those to a model."""

from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from turnbudget.evals.frozen.cells import is_accepted
from turnbudget.evals.frozen.tasks import AcceptedAnswer, NonEmpty
from turnbudget.evals.models import Reader
from turnbudget.evals.schema import Schema, fixture, require_distinct
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import BudgetExceeded
from turnbudget.harness.turn.pipeline import Built
from turnbudget.playbook.curation.changes import append
from turnbudget.playbook.entry import Day, Entry
from turnbudget.playbook.storage import Storage, editing

BUNDLED = {"software": "playbook/scenario.json", "hotels": "playbook/hotels.json"}


class DatedRule(Schema):
    id: NonEmpty
    rule: NonEmpty
    scope: str = ""
    added: Day
    stale_from: Day | None = None
    """For scoring only: no regime is told."""

    def is_stale(self, day: date) -> bool:
        return self.stale_from is not None and self.stale_from <= day


class Question(Schema):
    question: NonEmpty
    answers: list[AcceptedAnswer] = Field(min_length=1)
    scope: str = ""
    day: Day = date.max
    needs: Sequence[str] = ()
    """The ids of the rules that hold the answer; any one will do."""
    feedback: Literal["named", "mistaken", "session", "outage", "none"] = "named"
    """What follows the reply: a verdict on the rule that it came from, the wrong verdict on that rule, a
    verdict on the whole turn, blame for the whole turn whatever the reply, or nothing."""

    def accepts(self, reply: str) -> bool:
        return is_accepted(reply, self.answers)


class Scenario(Schema):
    version: Literal[1, 2] = 2
    """Version 2 added `feedback`."""
    budget: PositiveInt = 256
    allowance: PositiveInt = 224
    """The rules' share of the budget, the same in every regime that trims."""
    rules: Sequence[DatedRule] = ()
    tasks: list[Question] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        ids = [rule.id for rule in self.rules]
        require_distinct(ids, "rule id")
        if ids and (unknown := {name for task in self.tasks for name in task.needs} - set(ids)):
            raise ValueError(f"a task needs {min(unknown)!r}, which is not among the rules")
        return self

    def lasting_tasks(self) -> list[Question]:
        """Those whose answers still hold in the end, each once."""
        stale = {rule.id for rule in self.rules if rule.stale_from}
        return list({(t.scope, t.question): t for t in self.tasks if stale.isdisjoint(t.needs)}.values())


def read_scenario(path: Path) -> Scenario:
    """The scenario in this file or, where there is no such file, the bundled one of that name."""
    return Scenario.read(fixture(BUNDLED[str(path)]) if str(path) in BUNDLED and not path.is_file() else path)


PROMPT = "Question: {question}\nAnswer:"


class Trial(Schema):
    regime: str
    task: Question
    sent: Sequence[str] = ()
    stale: Sequence[str] = ()  # of those sent
    tokens: int | None = None  # None when the request was refused as over budget
    reply: str = ""
    right: bool = False

    @property
    def had_what_it_needs(self) -> bool:
        return not set(self.task.needs).isdisjoint(self.sent)


def entries_of(rules: Sequence[DatedRule]) -> list[Entry]:
    return [Entry(rule.id, rule.rule, rule.scope, added=rule.added) for rule in rules]


def build_request(
    builder: ContextBuilder, task: Question, system: str = "", session: str | None = None
) -> Built | None:
    """The request for a task, or None if it is refused as over budget."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": PROMPT.format(question=task.question)})
    try:
        return builder.build_sync(messages, scope=task.scope, session=session)
    except BudgetExceeded:
        return None


def answer_all(regime: str, asked: Sequence[tuple[Question, Built | None]], model: Reader) -> Iterator[Trial]:
    """A trial for each task, answered in one batch. A task without a request counts as wrong."""
    replies = iter(model.batch([built.messages for _, built in asked if built]))
    for task, built in asked:
        if built is None:
            yield Trial(regime=regime, task=task)
            continue
        reply, entry = next(replies).text, built.ledger
        right = task.accepts(reply)
        yield Trial(regime=regime, task=task, sent=entry.rules, tokens=entry.tokens, reply=reply, right=right)


def add_to_playbook(path: Path, entries: Sequence[Entry]) -> None:
    path.touch()
    with editing(Storage(path)) as contents:
        append(contents, entries)

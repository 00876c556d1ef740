"""What a playbook's rules are worth, by a model's real answers: all of them in a trial, or one alone."""

import itertools
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from turnbudget.evals.models import Reader
from turnbudget.evals.playbooks.scenario import (
    Scenario,
    Trial,
    add_to_playbook,
    answer_all,
    build_request,
    entries_of,
)
from turnbudget.evals.schema import Schema
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import InvalidInput
from turnbudget.playbook import Playbook
from turnbudget.playbook.entry import Entry
from turnbudget.playbook.storage import Storage, read_contents
from turnbudget.playbook.trial import TrialVerdict

BATCH = 50  # sessions that are answered together


class RuleEffect(Schema):
    id: str
    rule: str
    stale: bool
    verdict: TrialVerdict
    points: float
    interval: tuple[float, float]


class TrialReport(Schema):
    version: Literal[1] = 1
    model: str
    share: float
    sessions: int
    right: int
    effects: list[RuleEffect]  # the most harmful first


def run_trial(scenario: Scenario, model: Reader, share: float, sessions: int) -> TrialReport:
    """The playbook has every rule, stale or not. A session is one of the tasks whose answers still hold."""
    if not (scenario.rules and (tasks := scenario.lasting_tasks())):
        raise InvalidInput("for a trial, a scenario needs rules, and a task that needs no stale one")
    waiting, right = enumerate(random.Random(0).choices(tasks, k=sessions)), 0
    with tempfile.TemporaryDirectory() as folder:
        add_to_playbook(path := Path(folder) / "playbook.yaml", entries_of(scenario.rules))
        playbook = Playbook(path, allowance=scenario.allowance, trial=share)
        builder = ContextBuilder(scenario.budget, "full", counter=model.tokenizer, playbook=playbook)
        while batch := list(itertools.islice(waiting, BATCH)):
            asked = [(task, build_request(builder, task, session=str(number))) for number, task in batch]
            for trial, (_, built) in zip(answer_all("trial", asked, model), asked, strict=True):
                right += trial.right
                if built and built.ledger.trial:
                    playbook.feedback("helped" if trial.right else "harmed", session=built.ledger.session)
        measured = read_contents(Storage(path)).effects
    effects = [
        RuleEffect(
            id=rule.id,
            rule=rule.rule,
            stale=rule.stale_from is not None,
            verdict=effect.verdict,
            points=effect.points,
            interval=(effect.low, effect.high),
        )
        for rule in scenario.rules
        if (effect := measured.get(rule.id))
    ]
    effects.sort(key=lambda each: each.points)
    return TrialReport(
        model=str(model.model_id), share=share, sessions=sessions, right=right, effects=effects
    )


class EntryWorth(Schema):
    version: Literal[1] = 1
    entry: str
    tasks: int
    sent_in: int
    right_with: int
    right_without: int
    trials: list[Trial]


def measure_worth(name: str, scenario: Scenario, model: Reader, playbook: Path | None = None) -> EntryWorth:
    """Answers with and without the entry. Its room goes to other entries, as it would if it were retired.

    Without a playbook, it takes all of the scenario's rules, and the tasks whose answers still hold.
    """
    tasks = scenario.tasks
    if playbook:
        entries = list(read_contents(Storage(playbook)).entries.values())
    else:
        entries, tasks = entries_of(scenario.rules), scenario.lasting_tasks()
    if name not in (entry.id for entry in entries):
        raise InvalidInput(f"{playbook or 'the scenario'} has no entry {name!r}")
    with tempfile.TemporaryDirectory() as folder:
        whole = _builder(entries, Path(folder) / "with.yaml", scenario, model)
        less = _builder([e for e in entries if e.id != name], Path(folder) / "without.yaml", scenario, model)
        sent = [
            (t, built) for t in tasks if (built := build_request(whole, t)) and name in built.ledger.rules
        ]
        having = list(answer_all("with", sent, model))
        lacking = list(answer_all("without", [(t, build_request(less, t)) for t, _ in sent], model))
    return EntryWorth(
        entry=name,
        tasks=len(tasks),
        sent_in=len(sent),
        right_with=sum(trial.right for trial in having),
        right_without=sum(trial.right for trial in lacking),
        trials=[*having, *lacking],
    )


def _builder(entries: Sequence[Entry], path: Path, scenario: Scenario, model: Reader) -> ContextBuilder:
    add_to_playbook(path, entries)
    playbook = Playbook(path, allowance=scenario.allowance, journal=False)
    return ContextBuilder(scenario.budget, "full", counter=model.tokenizer, playbook=playbook)

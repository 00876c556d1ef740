"""Four ways to keep a growing set of rules, compared on one scenario."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Literal

from turnbudget.evals.frozen.cells import wilson_interval
from turnbudget.evals.models import Reader
from turnbudget.evals.output import LINES, REFERENCE_LINE, plotting
from turnbudget.evals.playbooks.scenario import (
    DatedRule,
    Scenario,
    Trial,
    add_to_playbook,
    answer_all,
    build_request,
    entries_of,
)
from turnbudget.evals.schema import Schema
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.counting.loading import counter_loader
from turnbudget.harness.display import printable
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger.entry import LedgerEntry
from turnbudget.harness.text import plain_words
from turnbudget.playbook import Playbook
from turnbudget.playbook.curation.changes import apply_changes
from turnbudget.playbook.curation.plan import make_plan
from turnbudget.playbook.selection import rules_text
from turnbudget.playbook.storage import Storage, editing

REGIMES = APPEND, TRIM_OLDEST, PLAYBOOK, CURATED = "append", "trim oldest", "playbook", "playbook + curation"


class RegimeRow(Schema):
    regime: str
    tasks: int
    refused: int
    needed_present: int
    mean_stale: float | None  # this and the tokens are over the requests that were sent
    mean_tokens: float | None
    right: int
    interval: tuple[float, float]


class Retirement(Schema):
    """A rule that curation retired. One that was not stale is a loss, even if no later task needed it."""

    day: date
    id: str
    stale: bool
    grounds: str


class RegimeReport(Schema):
    version: Literal[1] = 1
    model: str
    budget: int
    unused_days: int | None = None  # after which curation retired a silent rule
    summary: list[RegimeRow]
    trials: list[Trial]
    retired: Sequence[Retirement] = ()


class _SimulatedPlaybook(Playbook):
    """Lives on the scenario's calendar."""

    def __init__(self, path: Path, allowance: int, day: date) -> None:
        super().__init__(path, allowance=allowance)
        self._day = day

    def record_use(self, entry: LedgerEntry) -> None:
        super().record_use(_on_day(entry, self._day))

    def _today(self) -> date:
        return self._day


def _on_day(entry: LedgerEntry, day: date) -> LedgerEntry:
    return entry.model_copy(update={"time": datetime.combine(day, time(), UTC)})


def compare_regimes(scenario: Scenario, model: Reader, unused_days: int | None = None) -> RegimeReport:
    if not scenario.rules or any(task.day == date.max for task in scenario.tasks):
        raise InvalidInput("to compare regimes, a scenario needs rules, and a day for every task")
    retired: list[Retirement] = []
    trials = {regime: list(_run_regime(scenario, regime, model, unused_days, retired)) for regime in REGIMES}
    return RegimeReport(
        model=str(model.model_id),
        budget=scenario.budget,
        unused_days=unused_days,
        summary=[_row(regime, own) for regime, own in trials.items()],
        trials=[trial for own in trials.values() for trial in own],
        retired=retired,
    )


def _run_regime(
    scenario: Scenario, regime: str, model: Reader, unused_days: int | None, retired: list[Retirement]
) -> Iterator[Trial]:
    """The regime's trials, day by day. Adds what curation retires to `retired`."""
    counter = counter_loader(model.tokenizer)()  # each day's builder would copy the tokenizer for itself
    with tempfile.TemporaryDirectory() as folder:
        path, yesterday = Path(folder) / "playbook.yaml", date.min
        for day in sorted({task.day for task in scenario.tasks}):
            known = sorted((rule for rule in scenario.rules if rule.added <= day), key=lambda r: r.added)
            playbook, in_prompt = None, known
            if regime in (PLAYBOOK, CURATED):
                add_to_playbook(path, entries_of([rule for rule in known if rule.added > yesterday]))
                if regime == CURATED:
                    retired += _curate(path, known, day, model, unused_days)
                playbook, in_prompt = _SimulatedPlaybook(path, scenario.allowance, day), []
            while regime == TRIM_OLDEST and model.get_num_tokens(_prompt(in_prompt)) > scenario.allowance:
                in_prompt = in_prompt[1:]
            builder = ContextBuilder(scenario.budget, "full", counter=counter, playbook=playbook)
            asked = [
                (task, build_request(builder, task, _prompt(in_prompt)))
                for task in scenario.tasks
                if task.day == day
            ]
            for trial, (_, built) in zip(answer_all(regime, asked, model), asked, strict=True):
                sent = (
                    [rule for rule in known if rule.id in trial.sent] if playbook or not built else in_prompt
                )
                if playbook and built:
                    _give_feedback(playbook, trial, _on_day(built.ledger, day), sent)
                stale = [rule.id for rule in sent if rule.is_stale(day)]
                yield trial.model_copy(update={"sent": [rule.id for rule in sent], "stale": stale})
            yesterday = day


def _prompt(rules: Sequence[DatedRule]) -> str:
    return rules_text(entries_of(rules))


def _curate(
    path: Path, rules: Sequence[DatedRule], day: date, model: Reader, unused_days: int | None
) -> list[Retirement]:
    """Nobody settles what curation leaves to a person."""
    with editing(Storage(path)) as contents:
        plan = make_plan(contents, day, model.get_num_tokens, unused_days)
        apply_changes(plan.changes, contents, day)
    stale = {rule.id for rule in rules if rule.is_stale(day)}
    return [
        Retirement(day=day, id=change.entries[0], stale=change.entries[0] in stale, grounds=change.grounds)
        for change in plan.changes
        if change.action == "retire"
    ]


def _give_feedback(playbook: Playbook, trial: Trial, turn: LedgerEntry, sent: Sequence[DatedRule]) -> None:
    """As a user could: whether the reply was right, for the turn or the one rule it can have come from."""
    kind = trial.task.feedback
    pleased = kind != "outage" and trial.right != (kind == "mistaken")
    said = plain_words(trial.reply) - plain_words(trial.task.question)
    sources = [rule.id for rule in sent if said and said <= plain_words(rule.rule)]
    if kind in ("session", "outage"):
        playbook.feedback("helped" if pleased else "harmed", turn=turn)
    elif kind != "none" and len(sources) == 1:
        playbook.feedback("helped" if pleased else "harmed", turn=turn, entries=sources)


def _row(regime: str, trials: Sequence[Trial]) -> RegimeRow:
    sizes = [trial.tokens for trial in trials if trial.tokens is not None]
    right = sum(trial.right for trial in trials)
    return RegimeRow(
        regime=regime,
        tasks=len(trials),
        refused=len(trials) - len(sizes),
        needed_present=sum(trial.had_what_it_needs for trial in trials),
        mean_stale=round(sum(len(trial.stale) for trial in trials) / len(sizes), 2) if sizes else None,
        mean_tokens=round(sum(sizes) / len(sizes), 1) if sizes else None,
        right=right,
        interval=wilson_interval(right, len(trials)),
    )


def draw(report: RegimeReport, path: Path) -> None:
    """The four regimes over time: what they send, and what comes of it."""
    note = f"Answers by {printable(report.model)}. An upper line stops where every request was over budget."
    with plotting(path, (11, 6.6), note) as figure:
        (tokens, stale), (needed, right) = figure.subplots(2, 2, sharex=True)
        # A later line is thinner, so that one beneath it shows.
        for row, style, width in zip(report.summary, LINES[3::-1], (4, 3, 2.2, 1.4), strict=True):
            trials = [trial for trial in report.trials if trial.regime == row.regime]
            by_day = [list(group) for _, group in itertools.groupby(trials, lambda trial: trial.task.day)]
            days = [group[0].task.day for group in by_day]
            for axes, values in (
                (tokens, _means(by_day, lambda trial: trial.tokens or 0)),
                (stale, _means(by_day, lambda trial: len(trial.stale))),
                (needed, _shares_so_far(by_day, lambda trial: trial.had_what_it_needs)),
                (right, _shares_so_far(by_day, lambda trial: trial.right)),
            ):
                axes.plot(days, values, linewidth=width, label=row.regime, **style)
        tokens.axhline(report.budget, label="budget", **REFERENCE_LINE)
        tokens.set(
            title="Size of a request", ylabel="tokens, mean of the day", ylim=(0, report.budget * 1.05)
        )
        stale.set(title="Stale rules in a request", ylabel="rules, mean of the day")
        for axes, title in ((needed, "Needed rule present"), (right, "Right answers")):
            axes.set(title=title, ylabel="tasks so far", ylim=(-0.03, 1.03))
            axes.yaxis.set_major_formatter("{x:.0%}")


def _means(by_day: Sequence[Sequence[Trial]], value: Callable[[Trial], float]) -> list[float]:
    """Over the requests that were sent. A day without any is a gap in the line."""
    sent = ([value(trial) for trial in trials if trial.tokens is not None] for trials in by_day)
    return [statistics.fmean(values) if values else float("nan") for values in sent]


def _shares_so_far(by_day: Sequence[Sequence[Trial]], holds: Callable[[Trial], bool]) -> list[float]:
    """A day has too few tasks for its own share to show a trend."""
    hits = itertools.accumulate(sum(map(holds, trials)) for trials in by_day)
    return [hit / total for hit, total in zip(hits, itertools.accumulate(map(len, by_day)), strict=True)]

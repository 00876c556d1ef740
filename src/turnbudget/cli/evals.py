"""`turnbudget eval`. Each command imports what it needs, so that the others start quickly."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import BaseModel
from rich.console import Console, Group

from turnbudget.cli.options import ModelOptions, with_groups
from turnbudget.evals.output import check_destination, check_plot, interval, table
from turnbudget.harness.display import counted, one_line, printable, progress_on, say
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.harness.policy import needs_model
from turnbudget.pages import page

if TYPE_CHECKING:
    from turnbudget.evals.frozen.report import Report
    from turnbudget.evals.models import ChatReader
    from turnbudget.evals.playbooks.effects import EntryWorth, TrialReport
    from turnbudget.evals.playbooks.regimes import RegimeReport
    from turnbudget.evals.replay.facts import Label
    from turnbudget.harness.files.runs import Recording

DEFAULT_SHARE = 0.25
# One for each way of choosing what to cut. All the policies would take three times as long.
SHORT_LIST = ["auto", "largest", "mask", "protected", "retrieval", "summary"]

RunIds = Annotated[list[str] | None, typer.Option("--id", help="Only this run; may be repeated.")]
ReportPath = Annotated[Path, typer.Argument(metavar="REPORT", help="A report of `eval run`.")]
ListFacts = Annotated[bool, typer.Option("--facts", help="List each task's facts and answers.")]
Html = Annotated[Path | None, typer.Option(help="Also write the report as a page.")]


@with_groups
def replay(
    *,
    transcripts: Annotated[
        Path | None,
        typer.Argument(
            help="A file, a folder or -. By default the bundled runs, or with --days your clients' logs."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help="A name or a chain; repeat to compare. By default all on a file, or else six."),
    ] = None,
    budget: Annotated[
        list[int] | None,
        typer.Option(help="For every run; may be repeated. On logs, a range is tried without it."),
    ] = None,
    share: Annotated[
        list[float] | None,
        typer.Option(help=f"Or the opening plus this share of each run (default {DEFAULT_SHARE})."),
    ] = None,
    ids: RunIds = None,
    days: Annotated[
        int | None, typer.Option(min=1, help="Only the files that changed in the last so many days.")
    ] = None,
    facts: Annotated[Path | None, typer.Option(help="What each run's request must still show.")] = None,
    misses: Annotated[bool, typer.Option("--misses", help="List each lost fact and value.")] = False,
    require: Annotated[
        list[str] | None, typer.Option(help='Exit 1 unless, say, "kept>=0.8"; may be repeated.')
    ] = None,
    baseline: Annotated[Path | None, typer.Option(help="Exit 1 if worse than this earlier --json.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="How much worse than the baseline still passes, such as 0.02.")
    ] = None,
    model: ModelOptions,
    reader: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Answers the facts' questions from each request.")
    ] = None,
    counter: Annotated[
        str | None,
        typer.Option(help="estimate, chars, a model, an encoding or a tokenizer. By default, a log's model."),
    ] = None,
    tools: Annotated[bool, typer.Option(help="Send the runs' tool schemas.")] = True,
    price: Annotated[
        float | None, typer.Option(help="Of a million input tokens. By default the model's, or else 1.")
    ] = None,
    cache_read: Annotated[
        float | None, typer.Option(help="A cached token, as a multiple of it: the model's, or else 0.1.")
    ] = None,
    cache_write: Annotated[
        float | None, typer.Option(help="Any other token: the model's, or else 1.25.")
    ] = None,
    output_price: Annotated[
        float | None, typer.Option(help="A token of a summary: the model's, or else 5.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .svg, .png or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Replay recorded runs under each policy: what survives, what it costs, and whether that will do."""

    from turnbudget.evals.replay.display import draw, overview
    from turnbudget.evals.replay.gates import Baseline, Gate, Requirement
    from turnbudget.evals.replay.run import replay_all
    from turnbudget.evals.replay.settings import RANGE, ReplaySettings, installed_policies

    is_one_file = transcripts is not None and not transcripts.is_dir()
    limits = [*({"budget": each} for each in budget or ()), *({"share": each} for each in share or ())]
    recordings, labels = _runs_and_labels(transcripts, facts, ids, days)
    are_logs = any(run.is_timed for run in recordings)
    recommends = are_logs and not (limits or require or baseline)
    if recommends:
        policy, limits = policy or ["auto"], [{"budget": each} for each in RANGE]
    prices = {"price": price, "cache_read": cache_read, "cache_write": cache_write, "output": output_price}
    options: dict[str, object] = {
        "policies": policy or (installed_policies() if is_one_file else SHORT_LIST),
        "limits": limits or [{"share": DEFAULT_SHARE}],
        "recommends": recommends,
        "counter": counter or (None if are_logs else "estimate"),
        "prices": prices,
        "tools": tools,
        "misses": misses,
        "plots": plot is not None,
    }
    settings = ReplaySettings.parse(options, source="options")
    if plot:
        check_plot(plot)
    if tolerance is not None and not (baseline and 0 <= tolerance < 1):
        raise InvalidInput("--tolerance goes with --baseline, and is a share from 0 to below 1")
    requirements = [Requirement.parse(text) for text in require or ()]
    gate = Gate(settings, requirements, Baseline(baseline, tolerance or 0) if baseline else None)
    if reader and not labels:
        raise InvalidInput("--reader needs --facts, whose questions it answers")
    if model.name and not any(map(needs_model, settings.policies)):
        raise InvalidInput("--model needs a --policy that uses it, such as summarize")
    if model.base_url and model.name and reader and model.name.partition(":")[0] != reader.partition(":")[0]:
        raise InvalidInput(
            "--base-url would get the keys of both --model and --reader, so they must have one provider; "
            "or set each one's server in a module, and give MODULE:NAME"
        )
    policies_model = (replace(model, base_url=None) if reader and not model.name else model).reader()
    reading = replace(model, name=reader, window=None).reader("--reader") if reader else None

    log = Console(stderr=True, soft_wrap=True)
    if transcripts is None and not days:
        log.print(
            "Replaying the bundled runs, which a model wrote. Give a file or --days to replay your own."
        )
    with progress_on(log) as progress:
        bar = progress.add_task("Replaying", total=100)
        replaying = replay_all(
            recordings,
            settings,
            labels,
            model=policies_model,
            reader=reading,
            approve=gate.approve,
            advance=lambda share: progress.advance(bar, 100 * share),
        )
        results = asyncio.run(replaying)

    if as_json:
        _show_json(results)
    else:
        Console().print(Group(*overview(results, settings)))
    if plot:
        draw(results, plot)
        log.print(one_line(f"Plot written to {plot}"))
    if failures := gate.failures(results):
        for failure in failures:
            log.print(one_line(f"Failed: {failure}", "red"))
        raise typer.Exit(1)
    if gate.has_conditions:
        log.print("Passed.", style="green")


def _runs_and_labels(
    transcripts: Path | None, facts: Path | None, ids: list[str] | None, days: int | None
) -> tuple[list["Recording"], list["Label"]]:
    from turnbudget.cli.log_places import read_clients_logs
    from turnbudget.evals.replay.facts import read_labels
    from turnbudget.evals.replay.run import only_runs
    from turnbudget.evals.schema import fixture
    from turnbudget.harness.files.recordings import read_recordings

    if transcripts is None and not days:
        transcripts, facts = fixture("replay/runs.json"), facts or fixture("replay/facts.json")
    recordings = read_recordings(transcripts, days) if transcripts else read_clients_logs(days)
    labels = read_labels(facts, recordings) if facts else []
    if not ids:
        return recordings, labels
    chosen, own_labels = only_runs(recordings, ids), [label for label in labels if label.line.id in ids]
    if labels and not own_labels:
        raise InvalidInput(f"{facts} has no facts for {', '.join(ids)}")
    return chosen, own_labels


@with_groups
def label(
    transcripts: Annotated[Path, typer.Argument(help="Conversations; - for standard input.")],
    model: ModelOptions,
    ids: RunIds = None,
    most: Annotated[int, typer.Option(min=1, help="The most facts for one run.")] = 10,
) -> None:
    """Have a model draft the facts of each run, and print them for `eval replay --facts`."""
    from turnbudget.evals.replay.run import only_runs
    from turnbudget.evals.schema import require_distinct
    from turnbudget.harness.files.recordings import read_recordings

    recordings = read_recordings(transcripts)
    if ids:
        recordings = only_runs(recordings, ids)
    require_distinct([recording.id for recording in recordings], "run id")
    if not (drafter := model.reader()):
        raise InvalidInput("give the --model that drafts the facts, as in openai:gpt-5")

    log = Console(stderr=True, soft_wrap=True)
    if unlabelled := asyncio.run(_label_each(recordings, drafter, most, log)):
        log.print(f"Failed: {unlabelled:,} of {len(recordings):,} runs got no facts.", style="red")
        raise typer.Exit(1)
    log.print("The spans are checked against the runs. The questions and answers are not, so read them.")


async def _label_each(recordings: Sequence["Recording"], model: "ChatReader", most: int, log: Console) -> int:
    """Prints each run's line as soon as it is drafted, and returns how many runs got none."""
    from turnbudget.evals.models import ModelFailed
    from turnbudget.evals.replay.drafting import draft
    from turnbudget.evals.replay.run import read_runs

    unlabelled = 0
    for recorded in await read_runs(recordings, "chars"):
        name = recorded.recording.id
        if not recorded.turns:
            log.print(one_line(f"{name}: skipped, since no assistant message follows a user's"))
            continue
        try:
            line, proposed = await draft(recorded, model, most)
        except ModelFailed as error:  # one run may be too long for the model, and the next not
            line, outcome = None, str(error)
        else:
            kept = len(line.facts) if line else 0
            outcome = f"kept {kept} of {proposed} drafted facts" if proposed else "the reply holds no facts"
        log.print(one_line(f"{name}: {outcome}"))
        if line:
            print(json.dumps(line.model_dump(mode="json")), flush=True)  # in ASCII, which no terminal obeys
        else:
            unlabelled += 1
    return unlabelled


@with_groups
def run(
    *,
    tasks: Annotated[Path | None, typer.Option(help="A task file, in place of the bundled tasks.")] = None,
    split: Annotated[str | None, typer.Option(help="Bundled tasks: test (default) or development.")] = None,
    protocol: Annotated[Path | None, typer.Option(help="A file with the model, prompt and settings.")] = None,
    settings: Annotated[str | None, typer.Option(help="Other settings, as select:128,recent:256.")] = None,
    out: Annotated[Path | None, typer.Option(help="The report. By default a new file in out/.")] = None,
    html: Html = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing report.")] = False,
    facts: ListFacts = False,
    model_folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Load the model from this folder.")
    ] = None,
    repetitions: Annotated[int, typer.Option(min=1, help="How often to time each cell.")] = 1,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed batches to run first.")] = 0,
    shuffle_seed: Annotated[int | None, typer.Option(help="Shuffle the batches with this seed.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts in a batch; 1 times each alone.")] = 8,
    brief: Annotated[bool, typer.Option("--brief", help="Leave out the tables by kind of task.")] = False,
    model: ModelOptions,
    counter: Annotated[
        str | None, typer.Option(help="With a chat model: what counts the budgets. By default estimate.")
    ] = None,
) -> None:
    """Answer every task under every setting, print the scores and write a report.

    --model also takes another FLAN-T5, by its folder or its hub name, such as google/flan-t5-base.
    """

    from turnbudget.evals.frozen.report import Schedule, fresh_path
    from turnbudget.evals.frozen.run import evaluate, load_flan_t5
    from turnbudget.evals.frozen.tasks import Protocol, TaskSet, default_protocol, frozen_tasks

    if tasks and split:
        raise InvalidInput("--split chooses among the bundled tasks, so it cannot go with --tasks")
    if model.name and model_folder:
        raise InvalidInput("--model-folder holds a FLAN-T5, so it cannot go with --model")
    reader = _reader_unless_flan_t5(model, counter=counter or "estimate")
    if counter and not reader:
        raise InvalidInput("--counter needs a chat --model, since FLAN-T5 counts with its own tokenizer")
    if reader and not model.no_cache and (repetitions > 1 or warmup):
        raise InvalidInput("--repetitions and --warmup ask the model again, so they need --no-cache")
    task_set = TaskSet.read(tasks) if tasks else frozen_tasks(split or "test")
    plan = Protocol.read(protocol) if protocol else default_protocol()
    if model.name:
        plan = plan.with_chat_model(reader.model_id) if reader else plan.with_flan_t5(model.name)
    if settings is not None:
        plan = plan.with_settings(settings)
    plan.check_policies(reader and reader.model)
    check_destination(out or fresh_path(Path("out")), "report", overwrite=overwrite)
    if html:
        page.check_destination(html, out, tasks, protocol)
    schedule = Schedule(
        repetitions=repetitions, warmup=warmup, shuffle_seed=shuffle_seed, batch_size=batch_size
    )

    answering = reader or load_flan_t5(plan, schedule, model_folder)

    log = Console(stderr=True, soft_wrap=True)
    trials = len(task_set.tasks) * (len(plan.settings) + 1) * repetitions  # with the ceiling
    log.print(one_line(f"Running {trials:,} trials on {answering.model_id}"))
    with progress_on(log) as progress:
        bar = progress.add_task("Answering", total=trials)
        report = asyncio.run(
            evaluate(task_set, plan, schedule, answering, lambda done: progress.advance(bar, done))
        )
    out = out or fresh_path(Path("out"))
    report.write(out, overwrite=overwrite)
    _present(report, out.name, facts, html, by_kind=not brief)
    log.print(one_line(f"Report written to {out}"))


def names_a_flan_t5(name: str) -> bool:
    """Whether a `--model` is a folder or a hub name, such as google/flan-t5-base, and so no chat model."""
    return bool(name) and (Path(name).is_dir() or ("/" in name and ":" not in name))


def _reader_unless_flan_t5(model: ModelOptions, **settings: Any) -> "ChatReader | None":
    if not names_a_flan_t5(model.name or ""):
        return model.reader(**settings)
    if model.base_url or model.window:
        raise InvalidInput(f"--base-url and --model-window are for a chat model, and {model.name} runs here")
    return None


def show(path: ReportPath, facts: ListFacts = False, html: Html = None) -> None:
    """Print a saved report's scores again, or make a page of it. No model is needed."""
    from turnbudget.evals.frozen.report import Report
    from turnbudget.evals.frozen.tasks import CEILING

    if html:
        page.check_destination(html, path)
    report = Report.read(path)
    settings = [*report.run.protocol.settings, *([CEILING] if report.ceiling else [])]
    cells = sorted((cell.setting, cell.task) for cell in report.with_ceiling().cells)
    if cells != sorted(product(settings, (task.id for task in report.task_set.tasks))):
        raise InvalidInput(f"{path}: its cells do not match its tasks and settings; `eval verify` says how")
    _present(report, path.name, facts, html)


def _present(report: "Report", name: str, facts: bool, html: Path | None, by_kind: bool = True) -> None:
    from turnbudget.evals.frozen import tables
    from turnbudget.pages.evals import eval_page

    results = Console(stderr=str(html) == "-")
    overview = tables.overview(report, results.width, by_kind=by_kind)
    for part in (*(tables.facts(report) if facts else ()), *overview):
        results.print(part)
    if html:
        page.write(eval_page(report, name), html)


def verify(path: ReportPath) -> None:
    """Replay a report's selection and scoring without the model, and name whatever differs."""
    from turnbudget.evals.frozen.report import Report, source_sha256
    from turnbudget.evals.frozen.verify import differences

    report = Report.read(path)
    found = asyncio.run(differences(report))
    for difference in found:
        typer.echo(printable(str(difference)))
    if report.run.environment.source_sha256 != source_sha256():
        typer.echo("Note: the report was written by other turnbudget source than this.", err=True)
    for setting in report.run.protocol.settings_that_need_a_model():
        note = f"Note: {setting} asks a model, so its prompts were checked only against their checksums."
        typer.echo(printable(note), err=True)
    if found:
        raise TurnBudgetError(f"{path} does not verify; differences: {len(found):,}")
    typer.echo(f"Verified: all {len(report.cells):,} cells and their summaries match the replay.")


@with_groups
def playbook(
    model: ModelOptions,
    scenario: Annotated[Path | None, typer.Option(help="A file, or the bundled software or hotels.")] = None,
    worth: Annotated[
        str | None, typer.Option(metavar="ID", help="Answer with and without this entry.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--playbook", help="For --worth: your own playbook.")] = None,
    trial: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Run a trial that withholds this share of the rules."),
    ] = None,
    sessions: Annotated[int, typer.Option(min=1, help="For --trial: how many tasks to answer.")] = 4000,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every trial.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the regimes over time: .svg, .png or .pdf.")] = None,
    unused_days: Annotated[
        int | None, typer.Option(min=1, help="Curate with this, as `curate` does.")
    ] = None,
) -> None:
    """Compare four ways to keep a growing set of rules, or measure what its entries are worth.

    --model also takes another FLAN-T5, by its folder or its hub name.
    """
    from turnbudget.evals.flan_t5 import DEFAULT_MODEL, FlanT5
    from turnbudget.evals.playbooks.effects import measure_worth, run_trial
    from turnbudget.evals.playbooks.regimes import compare_regimes, draw
    from turnbudget.evals.playbooks.scenario import read_scenario

    if file and not (worth and scenario):
        raise InvalidInput("--playbook needs --worth, and a --scenario with tasks for that playbook")
    if plot and (worth or trial is not None):
        raise InvalidInput("--plot draws the regimes, so it does not go with --worth or --trial")
    if trial is not None and (worth or not 0 < trial <= 0.5):
        raise InvalidInput("--trial takes a share above 0 and up to 0.5, and does not go with --worth")
    if plot:
        check_plot(plot)
    plan = read_scenario(scenario or Path("software"))
    chat = _reader_unless_flan_t5(model, brief=True)
    reader = chat or FlanT5(model_id=model.name or DEFAULT_MODEL, max_new_tokens=12)
    typer.echo(f"Answering on {reader.model_id}", err=True)
    if worth:
        (_show_json if as_json else _show_worth)(measure_worth(worth, plan, reader, file))
    elif trial is not None:
        (_show_json if as_json else _show_trial)(run_trial(plan, reader, trial, sessions))
    else:
        (_show_json if as_json else _show_regimes)(report := compare_regimes(plan, reader, unused_days))
        if plot:
            draw(report, plot)
            typer.echo(f"Wrote {plot}", err=True)


def _show_json(report: BaseModel) -> None:
    print(json.dumps(report.model_dump(mode="json"), indent=2))  # in ASCII, which no terminal obeys


def _show_trial(report: "TrialReport") -> None:
    say(f"{counted(report.sessions, 'session')} on {report.model}, of which {report.right:,} were right\n")
    for each in report.effects:
        effect = "{:+5.1f} points ({:+5.1f} to {:+5.1f})".format(each.points, *each.interval)
        say(f"{each.verdict:13}  {effect}  {each.id}{' (stale)' if each.stale else ''}: {each.rule}")


def _show_worth(worth: "EntryWorth") -> None:
    say(
        f"{worth.entry} was sent in {worth.sent_in:,} of {counted(worth.tasks, 'task')}. "
        f"Right in those: {worth.right_with:,} with it, {worth.right_without:,} without."
    )
    for having, lacking in zip(worth.trials[: worth.sent_in], worth.trials[worth.sent_in :], strict=True):
        if having.right != lacking.right:
            effect = "helps" if having.right else "harms"
            say(f"  {effect}: {having.task.question} With: {having.reply!r}. Without: {lacking.reply!r}.")


def _show_regimes(report: "RegimeReport") -> None:
    headings, rows = ("refused", "needed\npresent", "stale\npresent", "tokens", "right", "95% CI"), {}
    for row in report.summary:
        means = ("-" if mean is None else f"{mean:.1f}" for mean in (row.mean_stale, row.mean_tokens))
        counts = (str(row.refused), str(row.needed_present))
        rows[row.regime] = [*counts, *means, str(row.right), f"{interval(row.interval)}%"]
    say(f"{counted(report.summary[0].tasks, 'task')} on {report.model}, with a budget of {report.budget:,}\n")
    Console().print(table("regime", headings, rows))
    say("\nStale rules and tokens are means over the requests that were sent.")
    lost = [each for each in report.retired if not each.stale]
    retired = counted(len(report.retired), "rule")
    setting = f"--unused-days {report.unused_days}" if report.unused_days else "its defaults"
    say(f"With {setting}, curation retired {retired}, of which {len(lost):,} still held.")
    for each in lost:
        say(f"  {each.day} {each.id}: {each.grounds}")


app = typer.Typer(help="Measure policies on frozen tasks or on your own transcripts.", no_args_is_help=True)
for command in (replay, label, run, show, verify, playbook):
    app.command()(command)

"""`turnbudget eval`, with its commands on frozen tasks. Each imports what it needs, to start quickly."""

import asyncio
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from turnbudget.cli.eval_playbook import playbook
from turnbudget.cli.eval_replay import label, replay
from turnbudget.cli.options import ModelOptions, with_groups
from turnbudget.evals.output import check_destination
from turnbudget.harness.display import one_line, printable, progress_on
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.pages import page

if TYPE_CHECKING:
    from turnbudget.evals.frozen.report import Report

ReportPath = Annotated[Path, typer.Argument(metavar="REPORT", help="A report of `eval run`.")]
ListFacts = Annotated[bool, typer.Option("--facts", help="List each task's facts and answers.")]
Html = Annotated[Path | None, typer.Option(help="Also write the report as a page.")]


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
    reader = model.reader_unless_flan_t5(counter=counter or "estimate")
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


app = typer.Typer(help="Measure policies on frozen tasks or on your own transcripts.", no_args_is_help=True)
for command in (replay, label, run, show, verify, playbook):
    app.command()(command)

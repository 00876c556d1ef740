"""`turnbudget eval playbook`, which measures rules and the ways to keep them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from turnbudget.cli.options import ModelOptions, with_groups
from turnbudget.evals.output import check_plot, interval, print_json, table
from turnbudget.harness.display import counted, say
from turnbudget.harness.errors import InvalidInput

if TYPE_CHECKING:
    from turnbudget.evals.playbooks.effects import EntryWorth, TrialReport
    from turnbudget.evals.playbooks.regimes import RegimeReport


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
    chat = model.reader_unless_flan_t5(brief=True)
    reader = chat or FlanT5(model_id=model.name or DEFAULT_MODEL, max_new_tokens=12)
    typer.echo(f"Answering on {reader.model_id}", err=True)
    if worth:
        (print_json if as_json else _show_worth)(measure_worth(worth, plan, reader, file))
    elif trial is not None:
        (print_json if as_json else _show_trial)(run_trial(plan, reader, trial, sessions))
    else:
        (print_json if as_json else _show_regimes)(report := compare_regimes(plan, reader, unused_days))
        if plot:
            draw(report, plot)
            typer.echo(f"Wrote {plot}", err=True)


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

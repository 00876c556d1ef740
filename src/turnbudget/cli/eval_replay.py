"""`turnbudget eval replay` and `eval label`, which work on recorded runs."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, Group

from turnbudget.cli.options import ModelOptions, with_groups
from turnbudget.evals.output import check_plot, print_json
from turnbudget.harness.display import one_line, progress_on
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.policy import needs_model

if TYPE_CHECKING:
    from turnbudget.evals.models import ChatReader
    from turnbudget.evals.replay.facts import Label
    from turnbudget.harness.files.runs import Recording

DEFAULT_SHARE = 0.25
# One for each way of choosing what to cut. All the policies would take three times as long.
SHORT_LIST = ["auto", "largest", "mask", "protected", "retrieval", "summary"]

RunIds = Annotated[list[str] | None, typer.Option("--id", help="Only this run; may be repeated.")]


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
        print_json(results)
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

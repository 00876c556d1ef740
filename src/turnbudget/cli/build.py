"""`turnbudget build`: one build of a recorded conversation."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from turnbudget.cli.build_table import show_build
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger import Outcome
from turnbudget.harness.transcript_file import Recording, read_recordings

FORMAT_VERSION = 1


def build(
    file: Annotated[
        Path, typer.Argument(help="A JSON list of messages or a request body; - for standard input.")
    ],
    budget: Annotated[int, typer.Option(help="The most that the request and the reserve may take.")],
    policy: Annotated[str, typer.Option(help="A name, or a chain such as 'mask(keep=2)+summary'.")],
    counter: Annotated[
        str, typer.Option(help="estimate, chars, a model, an encoding or a tokenizer.")
    ] = "estimate",
    reserve: Annotated[int, typer.Option(help="Room for the reply.")] = 0,
    conversation: Annotated[
        str | None, typer.Option("--id", help="Which one, if the file holds several.")
    ] = None,
    ledger: Annotated[Path | None, typer.Option(help="Append the ledger entry to this file.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the request and its ledger entry as JSON.")
    ] = False,
) -> None:
    """Fit one conversation to a budget, and show what the model would receive."""
    builder = ContextBuilder(
        budget, policy, counter=counter, reserve=reserve, ledger=ledger, allow_lost_obligations=True
    )
    given = _chosen(read_recordings(file), conversation, file)
    try:
        built = builder.build_sync(given.messages, given.tools, given.system, given.records)
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {error}") from None
    if as_json:
        request = {"system": built.system, "tools": built.tools, "messages": built.messages}
        print(
            json.dumps(
                {"version": FORMAT_VERSION, **request, "ledger": built.ledger.model_dump(mode="json")},
                indent=2,
            )
        )
    else:
        show_build(given, built, Console())
    if built.ledger.outcome is Outcome.OBLIGATION_LOST:
        missing = json.dumps(built.ledger.missing_required)
        typer.echo(f"warning: obligation lost, so a model call would be refused; missing {missing}", err=True)


def _chosen(recordings: list[Recording], wanted: str | None, file: Path) -> Recording:
    found = [recording for recording in recordings if wanted in (None, recording.id)]
    if len(found) != 1:
        ids = ", ".join(recording.id for recording in recordings[:5]) + ", ..." * (len(recordings) > 5)
        raise InvalidInput(f"{file} holds {len(recordings)} conversations; choose one with --id: {ids}")
    return found[0]

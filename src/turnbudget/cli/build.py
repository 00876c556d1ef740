"""`turnbudget build`: one build of a recorded conversation."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from turnbudget.cli.build_table import records_by_id, show_build
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files import name_of
from turnbudget.harness.ledger import Outcome
from turnbudget.harness.native import pin
from turnbudget.harness.transcript_file import Format, Recording, read_recording, read_tools

FORMAT_VERSION = 1


def build(
    file: Annotated[
        Path, typer.Argument(help="Messages, a request body or plain text; - for standard input.")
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
    form: Annotated[
        Format,
        typer.Option(
            "--format", case_sensitive=False, help="JSON, or text whose lines or paragraphs are records."
        ),
    ] = Format.AUTO,
    question: Annotated[str | None, typer.Option(help="Add this as the latest user message.")] = None,
    system: Annotated[str | None, typer.Option(help="System text, in place of the request body's.")] = None,
    tools: Annotated[Path | None, typer.Option(help="Tool schemas, in place of the request body's.")] = None,
    pins: Annotated[
        list[str] | None, typer.Option("--pin", metavar="ID", help="Require this item, as m3 or record:12.")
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
    given = read_recording(file, conversation, form)
    if question is not None:
        given = _with_question(given, question)
    if system is not None:
        given = replace(given, system=system)
    if tools is not None:
        given = replace(given, tools=read_tools(tools))
    if pins:
        given = _with_pins(given, pins)
    try:
        built = builder.build_sync(given.messages, given.tools, given.system, given.records)
    except InvalidInput as error:
        raise InvalidInput(f"{name_of(file)}: {error}") from None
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


def _with_question(given: Recording, question: str) -> Recording:
    if not question.strip():
        raise InvalidInput("--question is empty")
    return replace(given, messages=[*given.messages, {"role": "user", "content": question}])


def _with_pins(given: Recording, ids: list[str]) -> Recording:
    """Ids are as the table shows them. A step is pinned by its first message."""
    wanted = {name if name.startswith("record:") else name.partition("..")[0] for name in ids}
    messages = {f"m{index}": message for index, message in enumerate(given.messages)}
    records = records_by_id(given)
    if unknown := wanted - messages.keys() - records.keys():
        raise InvalidInput(
            f"--pin {min(unknown)}: no such item; give an id from the table, as m3 or record:12"
        )

    def marked(items: dict[str, Any]) -> list[Any]:
        return [pin(item) if name in wanted else item for name, item in items.items()]

    return replace(given, messages=marked(messages), records=given.records and marked(records))

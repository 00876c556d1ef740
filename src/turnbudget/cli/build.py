"""`turnbudget build`: one build of a recorded conversation."""

import itertools
import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from turnbudget.cli.conversation import ConversationOptions, records_by_id
from turnbudget.cli.options import Budget, CounterName, ModelOptions, PolicySpec, Reserve, with_groups
from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.conversation.items import Message
from turnbudget.harness.display import COLOURS, one_line, printable
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.runs import CHARACTERS, Recording
from turnbudget.harness.formats.reading import read_message, read_system
from turnbudget.harness.ledger.entry import FateChange, LedgerEntry, Outcome
from turnbudget.harness.ledger.fates import WhatIsLeft, rebuild_turn, why
from turnbudget.harness.policy import resolve
from turnbudget.harness.runtime import run_blocking
from turnbudget.harness.text import clipped
from turnbudget.harness.textfile import name_of
from turnbudget.harness.turn.pipeline import Built, begin_turn

FORMAT_VERSION = 1
LONG_RUN = 6  # more neighbours with one fate than this are shown by their ends


@with_groups
def build(
    budget: Budget,
    policy: PolicySpec,
    conversation: ConversationOptions,
    model: ModelOptions,
    counter: CounterName = "estimate",
    reserve: Reserve = 0,
    ledger: Annotated[Path | None, typer.Option(help="Append the ledger entry to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the request and its entry as JSON.")] = False,
) -> None:
    """Fit one conversation to a budget, and show what the model would receive."""
    chain = resolve(policy, model.load([policy]))
    builder = ContextBuilder(
        budget, chain, counter=counter, reserve=reserve, ledger=ledger, allow_lost_obligations=True
    )
    given = conversation.read()
    try:
        turn = run_blocking(begin_turn(setup_of(builder), given.arguments))
    except InvalidInput as error:
        raise InvalidInput(f"{name_of(conversation.path)}: {error}") from None
    turn.close()
    built = turn.as_built()
    if as_json:
        request = {"system": built.system, "tools": built.tools, "messages": built.messages}
        entry = built.ledger.model_dump(mode="json")
        print(json.dumps({"version": FORMAT_VERSION, **request, "ledger": entry}, indent=2))
    else:
        show_build(given, built, Console())
    if failure := built.ledger.auxiliary and built.ledger.auxiliary[-1].error:
        typer.echo(printable(f"warning: the model gave nothing usable ({failure})"), err=True)
    if built.ledger.outcome is Outcome.OBLIGATION_LOST:
        missing = json.dumps(built.ledger.missing_required)
        typer.echo(f"warning: obligation lost, so a model call would be refused; missing {missing}", err=True)


def show_build(given: Recording, built: Built, console: Console) -> None:
    entry = built.ledger
    console.rule("What the model receives")
    system = [read_system(built.system, CHARACTERS)] if built.system else []
    for message in (*system, *map(_read, built.messages)):
        console.print(Text(message.role, "bold"))
        # Indented, so that no line of a message can pass for a role or an outcome.
        said = textwrap.indent(printable("\n".join(_lines(message))), "  ")
        console.out(said + "\n", highlight=False)
    console.rule("What became of each item")
    console.print(_fates(given, entry))
    console.print(_line_items(entry))
    kind = "exact" if entry.exact else "estimated"
    console.print(
        one_line(f"{entry.tokens:,} of {entry.budget:,} by {entry.counter} ({kind}), policy {entry.policy}")
    )
    for call in entry.auxiliary:
        usage = (
            f"{call.usage.input_tokens:,} tokens in, {call.usage.output_tokens:,} out" if call.usage else ""
        )
        about = ", ".join(filter(None, [call.purpose, call.model, usage, call.error]))
        console.print(one_line(f"Model call: {about}", "yellow" if call.error else ""))
    missing = f": {', '.join(entry.missing_required)}" if entry.missing_required else ""
    style = "bold red" if entry.outcome is Outcome.OBLIGATION_LOST else "bold"
    console.print(one_line(f"Outcome: {entry.outcome.replace('_', ' ')}{missing}", style))


def _fates(given: Recording, entry: LedgerEntry) -> Table:
    starts = {item_id: record.text for item_id, record in records_by_id(given).items()}
    for index, message in enumerate(map(_read, given.messages)):
        starts[f"m{index}"] = f"{message.role}: {' '.join(_lines(message))}"
    fates, left = rebuild_turn([], entry), WhatIsLeft(entry.left)
    place = {item_id: index for index, item_id in enumerate(starts)}
    table = Table(
        Column("Item", overflow="fold"),
        "Fate",
        "Left",
        Column("Why", ratio=1),
        Column("Begins", ratio=1, no_wrap=True),
        box=box.SIMPLE,
        expand=True,
    )

    def order(item_id: str) -> float:
        """The system text and the tools, then the records and messages as given, then the notes."""
        return place.get(item_id, math.inf if item_id.startswith("note:") else -math.inf)

    def alike(item_id: str) -> tuple[FateChange, str, str]:
        change, (kind, colon, _) = fates[item_id], item_id.partition(":")
        return change, left.of(item_id, change.fate), kind if colon else ""

    above = ""
    for (change, remains, _), run in itertools.groupby(sorted(fates, key=order), alike):
        ids = list(run)
        fate = one_line(change.fate, COLOURS[change.fate])
        for item_id in ids if len(ids) <= LONG_RUN else [ids[0], None, ids[-1]]:
            if item_id is None:
                table.add_row(f"{len(ids) - 2} more", fate, remains, style="dim")
                continue
            begins = starts.get(item_id) or (f"from {', '.join(change.sources)}" if change.sources else "")
            because = "as above" if why(change) and why(change) == above else why(change)
            above = why(change)
            table.add_row(one_line(item_id), fate, remains, one_line(because), one_line(clipped(begins, 200)))
    return table


def _line_items(entry: LedgerEntry) -> Table:
    table = Table(
        "Line item", Column("Before", justify="right"), Column("After", justify="right"), box=box.SIMPLE
    )
    for name, after in entry.tokens_after.items():
        if after or entry.tokens_before[name]:
            table.add_row(name, f"{entry.tokens_before[name]:,}", f"{after:,}")
    table.add_row("total", f"{sum(entry.tokens_before.values()):,}", f"{entry.tokens:,}", style="bold")
    return table


def _read(native: Any) -> Message:
    return read_message(native, "", CHARACTERS)


def _lines(message: Message) -> Iterator[str]:
    yield from (part.text for part in message.parts if part.text)
    yield from (f"-> {call.name} {call.arguments}" for call in message.calls)
    if message.media or message.hidden:
        yield "(and blocks that are not text; --json shows them)"

"""`turnbudget ledger`: what a ledger says, in the terminal, as data or as a page."""

import collections
import contextlib
import csv
import io
import itertools
import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from turnbudget.cli import ledger_text
from turnbudget.cli.conversation import ConversationId
from turnbudget.harness.conversation.items import Message, searchable_text
from turnbudget.harness.display import as_argument, printable
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.recordings import read_recording
from turnbudget.harness.files.runs import checked
from turnbudget.harness.ledger.fates import message_span
from turnbudget.harness.ledger.log import follow_ledger, read_ledger
from turnbudget.harness.reports import comparison, spend
from turnbudget.harness.reports.comparison import ComparedSide
from turnbudget.harness.reports.history import SessionHistory, find_turn, history_lengths, of_one_session
from turnbudget.harness.reports.rows import ALWAYS, COLUMNS, LedgerRow, RowSelector, overlaps, period_between
from turnbudget.harness.reports.summary import summary_of
from turnbudget.harness.reports.tables import Detail, LedgerTables
from turnbudget.harness.reports.words import find_words
from turnbudget.harness.textfile import name_of
from turnbudget.pages import page

FORMAT_VERSION = 2  # of the JSON and the CSV
RECENT = 10  # entries shown before following
CHARACTERS = 2000  # that are quoted of one item
WARNINGS = 5  # on the page
GROUPS = 40  # in the terminal
# Some locales split cells at a semicolon or a tab, whatever the file's own delimiter.
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=[\s\"]{0,200}[=+\-@＝＋－＠])|^(?=\s)")
_ID_OR_EMPTY = re.compile(r"m[0-9]+(\.\.m[0-9]+)?$|(record|tool|rule|note):|$")
_CLASHES = {
    "--turn": ("--why", "--follow", "--csv", "--html", "--by", "--compare", "--since", "--until"),
    "--why": ("--follow", "--csv", "--html", "--by", "--compare", "--since", "--until"),
    "--csv": ("--json", "--html"),
    "--follow": ("--html", "--by", "--compare"),
}


def ledger(
    log: Annotated[Path, typer.Argument(help="A ledger or a log, even compressed; - for standard input.")],
    session: Annotated[str | None, typer.Option(help="Only this session; '' for turns without one.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    turn: Annotated[str | None, typer.Option(metavar="N|last", help="One turn in detail.")] = None,
    why: Annotated[
        str | None,
        typer.Option(
            metavar="ID|WORDS", help="When an item such as m12, or words, left the context, and why."
        ),
    ] = None,
    transcript: Annotated[
        Path | None,
        typer.Option(help="The session's messages or log, in which --why and the page find words."),
    ] = None,
    conversation: ConversationId = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print entries as they come.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each entry.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write a page; - for standard output.")] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Only from this day or time in UTC, or an age like 24h."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only before this time, or to the end of this day.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="Spend by session, tenant, model, day or a label.")
    ] = None,
    compare: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Why spend changed. Each is a day, FROM..TO or LABEL=VALUE."),
    ] = None,
) -> None:
    """Sum up a ledger, see where its spend went and why that changed, or look into one turn or one item."""
    given = {"--turn": turn is not None, "--why": why is not None, "--follow": follow}
    given |= {"--csv": as_csv, "--json": as_json, "--html": html is not None}
    given |= {"--since": since is not None, "--until": until is not None}
    given |= {"--by": by is not None, "--compare": compare is not None}
    for option, others in _CLASHES.items():
        if clash := given[option] and next((other for other in others if given[other]), None):
            raise InvalidInput(f"{option} cannot go with {clash}")
    if as_json and str(html) == "-":
        raise InvalidInput("--json and --html - would both go to standard output")
    if by is not None and compare and not html:
        raise InvalidInput(f"--by cannot go with --compare; to compare two of them: --compare {by}=A {by}=B")
    if as_json and html and (by is not None or compare):
        raise InvalidInput("with --by or --compare, give either --json or --html")
    if (transcript and not (why or html)) or (conversation is not None and not transcript):
        raise InvalidInput("--transcript goes with --why or --html, and --id with --transcript")
    if html:
        page.check_destination(html, log, transcript)
    messages = checked(read_recording(transcript, conversation).messages) if transcript else []
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack a name's letters, and whoever follows wants each line at once.
        sys.stdout.reconfigure(encoding="utf-8" if as_csv else None, line_buffering=follow or None)
    follows_items = html or turn is not None or why is not None
    detail = Detail.CHANGES if follows_items else Detail.SPEND if compare or by is not None else Detail.SIZES
    try:
        selection = RowSelector(session, tenant, period_between(since, until), detail > Detail.SPEND)
        sides, rows = [ComparedSide(name) for name in compare or ()], _rows(log, selection)
        with LedgerTables(detail, one_session=session is not None) as tables:
            if follow:
                with contextlib.suppress(KeyboardInterrupt):
                    _print_rows(_followed(log, selection, as_csv or as_json), as_csv, as_json)
            elif html:
                page.write(_page(tables, log, selection, by, sides, messages), html)
                if as_json:
                    _print_json(summary_of(tables))
            elif sides:
                _print_comparison(comparison.compare(tables.load(rows), sides), as_csv, as_json)
            elif by is not None:
                _print_groups(spend.SpendGroups(tables.load(rows), by), as_csv, as_json)
            elif as_csv:
                _print_rows(rows, as_csv, as_json)
            elif turn is not None:
                _print_turn(tables, rows, turn, as_json)
            elif why is not None:
                session_tables = tables.load(of_one_session(rows))
                _print_why(session_tables, why.strip(), _texts_of(messages, session_tables), as_json)
            elif as_json:
                _print_json(summary_of(tables.load(rows)))
            else:
                ledger_text.show(ledger_text.summary(summary_of(tables.load(rows))))
    except OverflowError as error:
        raise InvalidInput(f"{name_of(log)} holds a number or a date out of range: {error}") from None


def _print_json(report: dict[str, Any], indent: int | None = 2) -> None:
    print(json.dumps({"version": FORMAT_VERSION, **report}, indent=indent))


def _print_csv(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    lines = ([FORMAT_VERSION, *(_cell(row[name]) for name in columns)] for row in rows)
    first = list(itertools.islice(lines, 1))  # a file that cannot be read must not leave a heading behind
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        itertools.chain([["version", *columns]], first, lines)
    )


def _print_groups(groups: spend.SpendGroups, as_csv: bool, as_json: bool) -> None:
    if as_csv:
        _print_csv(spend.COLUMNS, groups.ranked())
    elif as_json:  # a group at a time, since there may be as many as there are turns
        print(json.dumps({"version": FORMAT_VERSION, **groups.totals()})[:-1], end=', "groups": [')
        for place, group in enumerate(groups.ranked()):
            print("," if place else "", json.dumps(group), sep="\n", end="")
        print("\n]}")
    else:
        ledger_text.show(ledger_text.groups(groups.table(GROUPS)))


def _print_comparison(report: dict[str, Any], as_csv: bool, as_json: bool) -> None:
    if as_csv:
        _print_csv(comparison.COLUMNS, comparison.rows_of(report))
        for note in report["notes"]:
            warnings.warn(note, stacklevel=1)
    elif as_json:
        _print_json(report)
    else:
        ledger_text.show(ledger_text.comparison(report))


def _rows(log: Path, selection: RowSelector) -> Iterator[LedgerRow]:
    row = None
    for row in selection.rows(read_ledger(log)):
        yield row
    if row is None:
        asked = {"session": selection.session, "tenant": selection.tenant}
        named = " and ".join(f"the {kind} {name!r}" for kind, name in asked.items() if name is not None)
        if wanted := " ".join(filter(None, [named and f"with {named}", str(selection.period)])):
            raise InvalidInput(f"{name_of(log)} holds no entry {wanted}")


def _followed(log: Path, selection: RowSelector, whole: bool) -> Iterator[LedgerRow]:
    """A person gets the last few of the entries that are there already. A program gets them all."""
    waiting: collections.deque[LedgerRow] = collections.deque(maxlen=RECENT)
    caught_up = whole or not log.is_file() or str(log) == "-"
    for entry in follow_ledger(log):
        caught_up = caught_up or entry is None
        if entry and (row := selection.row(entry)):
            waiting.append(row)
        while caught_up and waiting:
            yield waiting.popleft()


def _print_rows(rows: Iterable[LedgerRow], as_csv: bool, as_json: bool) -> None:
    if as_csv:
        _print_csv(COLUMNS, map(LedgerRow.flat, rows))
    elif as_json:
        for row in rows:
            _print_json(row.flat(), indent=None)
    else:
        ledger_text.show(map(ledger_text.line, rows))


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run gets an apostrophe before it."""
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False) if value else ""
    if not isinstance(value, str | list):
        return value
    text = printable(value if isinstance(value, str) else " ".join(value)).replace("\n", "\\n")
    return _FORMULA.sub("'", text)


def _print_turn(tables: LedgerTables, rows: Iterable[LedgerRow], turn: str, as_json: bool) -> None:
    if turn != "last" and not re.fullmatch(r"[0-9]{1,18}", turn):
        raise InvalidInput(f"--turn takes a turn's number or 'last', not {turn!r}")
    row, fates, missing = find_turn(rows, None if turn == "last" else int(turn), tables)
    if missing is not None:
        warnings.warn(
            f"the ledger lacks turn {missing}, so items unchanged since are not listed", stacklevel=1
        )
    if as_json:
        found = {"turn": row.turn, "unit": row.unit, "entry": row.entry.model_dump(mode="json")}
        _print_json({**found, "items": [fate.model_dump() for fate in fates], "complete": missing is None})
    else:
        ledger_text.show(ledger_text.turn(row, fates))


def _texts_of(messages: Sequence[Message], session: LedgerTables) -> dict[str, str]:
    """A transcript's texts by id. In the right one, each of the ledger's requests ends before a reply."""
    ends = [end for end in history_lengths(session) if end < len(messages)] if messages else []
    if 4 * sum(messages[end].role != "assistant" for end in ends) > len(ends):
        cause = "it may be another session's, or lack a message such as the system text"
        warnings.warn(f"the transcript does not line up with the ledger's turns: {cause}", stacklevel=1)
    return {f"m{index}": searchable_text(message) for index, message in enumerate(messages)}


def _print_why(session: LedgerTables, asked: str, transcript: dict[str, str], as_json: bool) -> None:
    span = message_span(f"m{asked}" if asked.isdecimal() else asked)
    item_id = f"m{span[0]}" if span else asked
    followed = SessionHistory(session, [item_id])
    gap, history = followed.gap, followed.histories.get(item_id)
    if not history and _ID_OR_EMPTY.match(asked):
        cause = (
            f"the ledger {gap}, and the turns that it has do not name" if gap else "the session never held"
        )
        raise InvalidInput(
            f"{cause} {item_id}; give words, or an id like m7, record:ID, tool:NAME or rule:ID"
        )
    if history:
        recorded = (text for each, text, _ in followed.texts() if overlaps([each], item_id))
        text = (transcript.get(item_id) or next(recorded, ""))[:CHARACTERS]
        found: dict[str, Any] = {"id": item_id, "answer": followed.verdict(item_id), "text": text or None}
        found["events"] = [{**event._asdict(), "time": event.time.isoformat()} for event in history.events]
        found["events_left_out"] = history.skipped
    else:
        found = find_words(session, asked, transcript)
    if gap:
        warnings.warn(f"the ledger {gap}, so the history of {item_id} may be incomplete", stacklevel=1)
    if as_json:
        _print_json({**found, "complete": not gap})
    else:
        ledger_text.show(
            ledger_text.item(found["answer"], text, history) if history else ledger_text.words(found)
        )


def _page(
    tables: LedgerTables,
    log: Path,
    selection: RowSelector,
    by: str | None,
    sides: list[ComparedSide],
    messages: Sequence[Message],
) -> str:
    from turnbudget.pages.ledger import ledger_page  # it loads the policies, which no other report needs

    said = [f"This page holds only the entries {selection.period}."] if selection.period != ALWAYS else []
    show = warnings.showwarning

    def keep(message: Warning | str, *details: Any, **more: Any) -> None:
        said[WARNINGS:] = []  # the last is kept too, since it counts the lines that were skipped
        said.append(str(message))
        show(message, *details, **more)

    with warnings.catch_warnings():  # whoever gets the page never saw the terminal
        warnings.showwarning = keep
        rows = _rows(log, selection)
        texts = _texts_of(messages, tables.load(of_one_session(rows) if messages else rows))
    names = ["Standard input" if str(log) == "-" else log.name, selection.tenant, selection.session]
    return ledger_page(tables, as_argument(log), ": ".join(filter(None, names)), said, by, sides, texts)

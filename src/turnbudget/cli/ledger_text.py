"""A ledger's reports, for reading in a terminal. Each is a series of parts, which `show` prints."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from turnbudget.harness.display import COLOURS, counted, one_line, percent, printable
from turnbudget.harness.ledger.entry import FateChange
from turnbudget.harness.ledger.fates import why
from turnbudget.harness.reports.comparison import tables_of
from turnbudget.harness.reports.history import LISTED, ItemFate, ItemHistory, listed
from turnbudget.harness.reports.rows import CHANGED, LedgerRow, session_name
from turnbudget.harness.reports.spend import HEADINGS
from turnbudget.harness.reports.summary import spend_lines, summary_in_words

Parts = Iterator[RenderableType]

_EMPTY = one_line("The ledger holds no entry yet.", "bold")


def show(parts: Iterable[RenderableType]) -> None:
    """A string is one line, or nothing if it is empty. Lines are left for the terminal to wrap."""
    console = Console()
    for part in filter(None, parts):
        shown = one_line(part) if isinstance(part, str) else part
        console.print(shown, soft_wrap=isinstance(shown, Text))


def summary(report: dict[str, Any]) -> Parts:
    said, sizes = summary_in_words(report), report["sizes"]
    if not said["span"]:
        yield _EMPTY
        return
    yield one_line(said["span"], "bold")
    if report["policies"]:
        yield f"Policy: {listed(list(report['policies']))}"
    yield from (one_line(note, "yellow") for note in report["notes"])
    if requests := sizes["requests"]:
        unit, kind = sizes["unit"], "exact" if sizes["exact"] == requests else "estimated"
        lines = {name: (line["untrimmed"], line["sent"]) for name, line in sizes["lines"].items()}
        lines["total"] = (sum(line[0] for line in lines.values()), sum(line[1] for line in lines.values()))
        means = [(name, *(round(size / requests) for size in line)) for name, line in lines.items()]
        yield _table((f"{unit.capitalize()} a turn ({kind})", "Untrimmed", "Sent"), means)
        saved, share = sizes["estimated_saving"], sizes["estimated_saving"] / max(1, sizes["untrimmed"])
        yield f"Mean budget {sizes['budget'] / requests:,.0f}; the largest request took {sizes['largest']:,}."
        yield f"Cut: {saved:,} {unit}, {percent(share)} of the untrimmed input."
        yield said["savings"]
        yield f"{counted(report['rewrites'], 'rewrite')}, {counted(report['cache_breaks'], 'cache break')}."
        yield from (said["breaks"], _latest_breaks(report), said["counts"])
    if spent := spend_lines(report):
        yield _table(("Spent on", "Tokens"), [*spent, ("total", report["spend"]["total"])])
    yield said["cost"] and f"Cost, by your prices: {said['cost']}"
    yield said["subtasks"]
    if rules := report["rules"]:
        used = [f"{name} ({rule['turns']:,})" for name, rule in rules.items() if rule["turns"]]
        yield f"Playbook: {len(used):,} of {counted(len(rules), 'rule')} sent. Turns: {listed(used)}"
    yield Text("\nWorth acting on" if report["advice"] else "\nNothing stands out.", "bold")
    for advice in report["advice"]:
        yield one_line(f"- {advice['title']}", "red" if advice["level"] == "problem" else "yellow")
        yield Padding.indent(one_line(advice["detail"]), 2)


def _latest_breaks(report: dict[str, Any]) -> str:
    turns: dict[str, list[str]] = {}
    for each in report["latest_cache_breaks"][-LISTED:]:
        turns.setdefault(session_name((each["tenant"], each["session"])), []).append(str(each["turn"]))
    each_session = "; ".join(f"turn {', '.join(numbers)} in {name}" for name, numbers in turns.items())
    return each_session and f"The latest: {each_session}."


def groups(table: dict[str, Any]) -> Parts:
    if not (rows := table["rows"]):
        yield _EMPTY
        return
    lines = [*([row["title"], *row["cells"]] for row in rows), ["total", *table["total"]["cells"]]]
    yield _table((table["by"].capitalize(), *HEADINGS), lines, figures=True)
    yield from table["notes"]
    if "name" not in rows[-1]:
        yield "--csv and --json list all."


def comparison(report: dict[str, Any]) -> Parts:
    yield one_line(report["answer"], "bold")
    yield from (_table(headings, rows, figures=True) for headings, *rows in tables_of(report).values())
    yield from report["notes"]


def turn(row: LedgerRow, fates: Sequence[ItemFate]) -> Parts:
    entry = row.entry
    yield one_line(f"Turn {row.turn} in {session_name(row.key)}, {entry.time:%Y-%m-%d %H:%M:%S %Z}", "bold")
    outcome = ", ".join(filter(None, [entry.outcome.replace("_", " "), entry.error]))
    missing = row.lost_pins and f"; it lost the pinned {row.lost_pins}"
    yield one_line(f"Outcome: {outcome}{missing}", "bold red" if row.problem else "")
    counter, model = entry.counter or "none", f", model {entry.model}" if entry.model else ""
    yield f"Policy {entry.policy}, budget {entry.budget:,} {row.unit}, counter {counter}{model}"
    if row.rebuilt_after:
        yield f"The session was rebuilt here from its history, after turn {row.rebuilt_after}."
    if entry.labels:
        yield "Labels: " + ", ".join(f"{name}={value}" for name, value in entry.labels.items())
    if entry.response_id:
        yield f"Response id: {entry.response_id}"
    if entry.needs:
        yield _table(("Needed by", row.unit.capitalize()), list(entry.needs.items()))
        yield f"The least budget that fits is {entry.minimum:,}." if entry.minimum else ""
    if entry.tokens_after:
        yield from _request(row)
    if usage := entry.usage:
        counted_as_sent = row.counted + (row.untrimmed - row.size if row.is_shadow else 0)
        yield (
            f"Reported: {usage.input_tokens:,} tokens in ({usage.cache_read_tokens:,} from the cache) and "
            f"{usage.output_tokens:,} out. We counted {counted_as_sent:,} {row.unit}."
        )
    for call in entry.auxiliary:
        tokens = f"{call.tokens:,} tokens" if call.usage else "no usage"
        yield f"Auxiliary call: {', '.join(filter(None, [call.purpose, call.model, tokens, call.error]))}"
    yield f"Fitted as if the count were {entry.calibration:g} times larger." if entry.calibration != 1 else ""
    yield f"Held to {entry.ceiling:,}, after a refusal; retry {entry.retry}." if entry.ceiling else ""
    yield f"Tools called: {listed(entry.called)}" if entry.called else ""
    unpriced = " + unknown" if row.has_unpriced_part else ""
    yield f"Cost, by your prices: {entry.spend.cost:,.6f}{unpriced}" if entry.spend.cost else ""
    yield f"Built in {entry.build_ms:,.1f} ms; {entry.duration_ms:,.1f} ms in all."
    if entry.since and entry.changes:
        changes = [(listed(c.ids), _fate(c.fate), _reason(c)) for c in entry.changes]
        yield _table(("Changed on this turn", "Fate", "Why"), changes)
    if fates:
        items = [(listed(c.ids), _fate(c.fate), c.left, _reason(c)) for c in fates]
        yield _table(("Items", "Fate", "Left", "Why"), items)


def _request(row: LedgerRow) -> Parts:
    entry, prefix = row.entry, row.entry.prefix
    lines = [(name, entry.tokens_before.get(name, 0), size) for name, size in entry.tokens_after.items()]
    lines = [*(each for each in lines if any(each[1:])), ("total", row.untrimmed, row.size)]
    heading = f"{row.unit.capitalize()} ({'exact' if entry.exact else 'estimated'})"
    yield _table((heading, "Untrimmed", "Sent" if row.built else "Refused"), lines)
    state = f"broken ({CHANGED[row.break_cause]})" if prefix.broken else "intact"
    same = f"{counted(prefix.messages, 'message')} ({prefix.tokens:,} {row.unit}) as in the last request"
    yield f"Prefix {'no longer cached' if prefix.lapsed else state}: {same}."


def words(found: dict[str, Any]) -> Parts:
    """The first items and the latest, which tell when the words came and when they left."""
    items, more = found["items"], len(found["items"]) - LISTED
    yield one_line(found["answer"], "bold") + "\n"
    for each in items if more <= 0 else [*items[: LISTED // 2], *items[-LISTED // 2 :]]:
        yield from (each["answer"], one_line(f"  {each['text']}", "dim"))
    yield f"--json lists {more:,} more from in between." if more > 0 else ""


def item(answer: str, text: str, history: ItemHistory) -> Parts:
    yield one_line(answer, "bold")
    yield Text(textwrap.indent(printable(text), "  "), "dim")
    rows: list[Sequence[Any]] = []
    for event in history.events:
        marks = ", rebuilt" * bool(event.earlier_turns) + ", refused" * (event.lost_pin == "refused")
        time = f"{event.time:%Y-%m-%d %H:%M:%S}"
        rows.append((f"{event.turn}{marks}", time, _fate(event.fate), event.left, why(event)))
    if history.skipped:
        rows.insert(history.first_skipped, ("", "", "", "", f"{counted(history.skipped, 'change')} left out"))
    yield _table(("Turn", "Time", "Fate", "Left", "Why"), rows)


def line(row: LedgerRow) -> Text:
    """One entry on one line."""
    entry, subtask = row.entry, row.entry.delegation
    parts = [f"{entry.time:%H:%M:%S}", session_name(row.key), f"turn {row.turn}" if row.turn else row.kind]
    if row.built:
        parts.append(f"{row.size:,} of {entry.budget:,} {row.unit} (untrimmed {row.untrimmed:,})")
    if subtask:
        parts.append(f"spent {subtask.spent.tokens:,}, returned {subtask.result_tokens:,}")
    parts += (f"{count:,} {fate}" for fate, count in row.losses().items() if count)
    parts += [f"cache break ({CHANGED[row.break_cause]})"] if row.broke_cache else []
    parts += [f"auxiliary {row.auxiliary_tokens:,} tokens"] if entry.auxiliary else []
    parts += [f"session rebuilt after turn {row.rebuilt_after}"] if row.rebuilt_after else []
    parts += [f"retry {entry.retry}"] if entry.retry else []
    parts += [f"{row.problem} {row.lost_pins}".rstrip()] if row.problem else []
    style = "red" if row.problem else "yellow" if row.cuts() else ""
    return one_line("  ".join(parts), style)


def _fate(fate: str) -> Text:
    return one_line(fate, COLOURS.get(fate, ""))


def _reason(change: FateChange) -> str:
    return why(change) + (f" (from {listed(change.sources)})" if change.sources else "")


def _table(headings: Sequence[str], rows: Sequence[Sequence[Any]], figures: bool = False) -> Group:
    """With `figures`, all columns but the first hold numbers that are already written out."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, sample in zip(headings, rows[0], strict=True):
        is_number = isinstance(sample, int) or (figures and bool(table.columns))
        table.add_column(one_line(heading), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        cells = (f"{cell:,}" if isinstance(cell, int) else cell for cell in row)
        table.add_row(*(cell if isinstance(cell, Text) else one_line(cell) for cell in cells))
    return Group("", table, "")

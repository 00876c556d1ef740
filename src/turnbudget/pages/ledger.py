"""The ledger's page. It is about the same size for a million turns as for a few thousand."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from turnbudget.harness.conversation.items import fingerprint_of
from turnbudget.harness.ledger.entry import OWN_DIMENSIONS
from turnbudget.harness.ledger.fates import expand, message_span
from turnbudget.harness.reports.comparison import ComparedSide, compare, compare_latest, tables_of
from turnbudget.harness.reports.history import SessionHistory
from turnbudget.harness.reports.rows import CHANGED, LINES, Key, session_name
from turnbudget.harness.reports.spend import HEADINGS, SpendGroups, label_names
from turnbudget.harness.reports.summary import spend_lines, summary_in_words, summary_of
from turnbudget.harness.reports.tables import LedgerTables, sums_of
from turnbudget.harness.reports.words import NEEDS_TEXT
from turnbudget.pages.page import ValueTable, render
from turnbudget.policies.shrink.parts import shares

SESSIONS, LATEST = 12, 4  # shown in detail, and how many of those are chosen for having begun last
GROUPS, LABELS = 60, 6  # rows in a table of spend, and labels that get such a table
ITEMS, EVENTS, CHARACTERS = 2000, 6, 160  # for each session, item and name
TEXT = 8_000_000  # characters that the search goes through, for all sessions together
BARS = 160  # in a chart; when there are more turns, neighbours are merged

_SUBTASK_NAME = "*/" + "[0-9a-f]" * 8
# What each turn adds to its bar.
_BAR = {
    "turns": "1",
    "built": "request",
    "budget": "budget",
    "untrimmed": "untrimmed",
    "rewrites": "rewrite",
    "breaks": "break_cause NOTNULL",
    "problems": "problem NOTNULL",
    "compared": "reported > 0",
    "counted": "(reported > 0) * counted",
    "reported": "reported",
    "cached": "(reported > 0) * cache_read_tokens",
    "auxiliary": "auxiliary_tokens",
    **{line: f"request * after_{line}" for line in LINES},
}


def ledger_page(
    ledger: LedgerTables,
    log: str,
    title: str,
    warnings: Sequence[str] = (),
    by: str | None = None,
    sides: Sequence[ComparedSide] = (),
    transcript: Mapping[str, str] | None = None,
) -> str:
    """`log` is the argument by which the command finds this ledger. `transcript` is its messages' texts."""
    by = by or "session"
    dimensions = list(dict.fromkeys([*OWN_DIMENSIONS, by, *label_names(ledger, LABELS)]))
    whole = _figures(ledger, dimensions)
    if sides:
        whole["comparisons"][by] = compare(ledger, sides)
    report, groups = whole["report"], whole["groups"]
    keys = _chosen(ledger, groups["session"]["rows"])
    # A dimension in which no entry has a value is not offered.
    dimensions = [d for d in dimensions if d == by or any(row.get("name") for row in groups[d]["rows"])]
    views, figures, strings = [], {}, ValueTable()
    for key in keys:
        session = ledger.of_session(key)
        items = _items(session, transcript or {}, TEXT // len(keys), strings)
        views.append({**_session_view(session, key, log), **items})
        if len(keys) > 1:
            figures[_id_of(key)] = _figures(session, dimensions)
    if figures:
        chart = _chart(ledger, report["sizes"]["unit"], order="entry_id", number="place")
        views.insert(0, {"id": "", "name": "All sessions", **chart})
    data = {"columns": ["first", "last", "problem", "pins", *_BAR], "lines": LINES, "views": views, "by": by}
    return render(
        "ledger",
        {**data, "strings": list(strings.numbers), "needs_text": NEEDS_TEXT},
        title=title,
        warnings=warnings,
        whole=whole,
        figures=figures,
        dimensions=dimensions if report["first"] else [],
        view_ids={key: _id_of(key) for key in keys},
        command=shlex.join(["turnbudget", "ledger", log]),
        headings=HEADINGS,
        causes=CHANGED,
        session_name=session_name,
        tables_of=tables_of,
    )


def _figures(ledger: LedgerTables, dimensions: Sequence[str]) -> dict[str, Any]:
    """All that the template shows of the whole ledger, or of one session."""
    report = summary_of(ledger)
    groups = {name: SpendGroups(ledger, name).table(GROUPS) for name in dimensions}
    comparable = (name for name in dimensions if name != "session" and groups[name]["count"] > 1)
    return {
        "report": report,
        "said": summary_in_words(report),
        "spend": spend_lines(report),
        "groups": groups,
        "comparisons": {name: compare_latest(ledger, name) for name in comparable},
    }


def _chosen(ledger: LedgerTables, by_spend: Sequence[dict[str, Any]]) -> list[Key]:
    """The sessions to show in detail: the dearest, those that began last, and the first if there is room."""

    def keys(clauses: str) -> list[Key]:
        found = ledger.query(f"SELECT DISTINCT tenant, session FROM entries WHERE {clauses}")
        return [(each["tenant"], each["session"]) for each in found]

    dearest = [(row["tenant"], row["name"]) for row in by_spend[:SESSIONS]]
    beginnings = f"turn = 1 AND ifnull(session, '') NOT GLOB '{_SUBTASK_NAME}'"
    latest = keys(f"{beginnings} ORDER BY entry_id DESC LIMIT {LATEST}")[::-1]
    candidates = [*dearest[: SESSIONS - LATEST], *latest, *dearest, *keys(f"turn LIMIT {SESSIONS}")]
    chosen = list(dict.fromkeys(candidates))[:SESSIONS]
    return [key for key in dict.fromkeys([*dearest, *chosen]) if key in chosen]


def _chart(ledger: LedgerTables, unit: str, order: str, number: str) -> dict[str, Any]:
    """A bar is labelled by the `number` of its turns: their own `turn`, or their `place` in the `order`."""
    # A turn that failed before its counter was loaded has no unit of its own.
    turns = ledger.where("turn AND ifnull(unit, :unit) = :unit", unit=unit)
    count, width = turns.sums(count="1")["count"], 1
    while count > BARS * width:
        width *= 2
    bars = turns.query(
        f"""SELECT min({number}), max({number}), max(problem), max(lost_pins), {sums_of(_BAR)}
        FROM (SELECT *, row_number() OVER (ORDER BY {order}) AS place FROM entries)
        GROUP BY (place - 1) / {width}"""
    )
    listed = [[each[:CHARACTERS] if isinstance(each, str) else each for each in bar.values()] for bar in bars]
    return {"unit": unit, "turns": count, "width": width, "bars": listed}


def _session_view(session: LedgerTables, key: Key, log: str) -> dict[str, Any]:
    tenant, name = key
    options = ["--session", name or "", *(["--tenant", tenant] if tenant else [])]
    unit = session.one("SELECT unit FROM entries WHERE turn AND unit NOTNULL").get("unit", "tokens")
    return {
        "id": _id_of(key),
        "name": session_name(key)[:CHARACTERS],
        "command": shlex.join(["turnbudget", "ledger", log, *options]),
        **_chart(session, unit, order="restarts, turn", number="turn"),
    }


def _items(
    session: LedgerTables, transcript: Mapping[str, str], room: int, strings: ValueTable
) -> dict[str, Any]:
    """Each item's id, the rest of its verdict, its text and its events. The texts share `room`."""
    followed = SessionHistory(session, most_items=ITEMS, events=EVENTS)
    histories = dict(sorted(followed.histories.items(), key=lambda pair: _index_of(pair[0])))
    texts = {item_id: text for item_id, text in transcript.items() if item_id in histories}
    for span, text, event in followed.texts():
        for item_id in (each for each in expand([span]) if each in histories and each not in transcript):
            if item_id.startswith("note:") and histories[item_id].departure:
                texts[item_id] = ""  # it held nothing but what the other items did
            elif event.fate != "shrunk" or item_id not in texts:
                texts[item_id] = text
    distinct = list(dict.fromkeys(texts.values()))  # the messages of a step share one
    lengths = dict(zip(distinct, shares([len(text) for text in distinct], room), strict=True))
    return {
        "gap": followed.gap,
        "has_text": bool(texts),
        "is_partial": followed.incomplete or any(len(text) > length for text, length in lengths.items()),
        "places": [followed.first_place, followed.last_place + 1],
        "items": [
            [
                item_id[:CHARACTERS],
                strings(followed.verdict(item_id).removeprefix(item_id)[: 3 * CHARACTERS]),
                strings(texts[item_id][: lengths[texts[item_id]]] if item_id in texts else ""),
                [[event.place, event.fate, event.turn] for event in history.events],
            ]
            for item_id, history in histories.items()
        ],
    }


def _id_of(key: Key) -> str:
    """Names a session in the page's address, alike each time that the page is written."""
    return fingerprint_of(ascii(key))[:12]


def _index_of(item_id: str) -> float:
    """Sorts messages in their order, and every other item after them."""
    span = message_span(item_id)
    return span[0] if span else math.inf

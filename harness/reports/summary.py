"""A ledger added up, as plain data. The terminal, the JSON and the page all show this."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from turnbudget.harness.display import counted, percent
from turnbudget.harness.reports.advice import AFTER_THE_BREAK, LISTED, advise
from turnbudget.harness.reports.rows import CHANGED, LINES
from turnbudget.harness.reports.savings import savings_in, savings_in_words
from turnbudget.harness.reports.spend import cost_in_words, total_spend
from turnbudget.harness.reports.tables import NAMES, OUTERMOST_SUBTASKS, LedgerTables, moment_of

BREAKS = 100  # the latest are listed

_KINDS = {"subtask": "subtask", "reflection": "reflection", "curation": "curation", "outage": "store outage"}


def summary_of(ledger: LedgerTables) -> dict[str, Any]:
    """The summary that `turnbudget ledger --json` prints."""
    span = ledger.one("SELECT min(time) AS first, max(time) AS last FROM entries")
    counts = ledger.sums(
        turns="turn > 0",
        rewrites="rewrite",
        retries="retry > 0",
        rebuilds="rebuilt_after > 0",
        cache_lapses="request AND lapsed",
    )
    sessions = ledger.one(
        """SELECT count(*) AS sessions, ifnull(sum(EXISTS (
            SELECT 1 FROM subtasks WHERE subtask = session AND subtask_tenant IS own.tenant
        )), 0) AS subtask_sessions
        FROM (SELECT DISTINCT tenant, session FROM entries WHERE turn AND session NOTNULL) AS own"""
    )
    # Tokens and characters are never added together: sizes are given in the commoner of the two.
    by_unit = ledger.sums("request", tokens="unit = 'tokens'", characters="unit = 'characters'")
    unit = max(by_unit, key=by_unit.__getitem__)
    requests = ledger.where("request AND unit = :unit", unit=unit)
    break_causes = ledger.count_by("break_cause")
    latest_breaks = ledger.query(
        f"""SELECT tenant, session, turn, break_cause AS cause, {AFTER_THE_BREAK} AS uncached
        FROM entries WHERE break_cause NOTNULL ORDER BY entry_id DESC LIMIT {BREAKS}"""
    )
    calls = ledger.query(
        f"""SELECT purpose, count(*) AS calls, sum(failed) AS failed, sum(call_tokens) AS tokens
        FROM calls JOIN entries USING (entry_id) GROUP BY purpose ORDER BY min(entry_id) LIMIT {NAMES}"""
    )
    report = {
        **{end: None if time is None else moment_of(time).isoformat() for end, time in span.items()},
        **counts,
        **sessions,
        "other_entries": ledger.where("NOT turn").count_by("kind"),
        "policies": ledger.where("turn").count_by("policy"),
        "problems": ledger.count_by("problem"),
        "cache_breaks": sum(break_causes.values()),
        "sizes": {"unit": unit, **_sizes(requests)},
        "counts": _counts(ledger.where("reported")),
        "spend": _spend(ledger),
        "savings": savings_in(ledger),
        "auxiliary": {each.pop("purpose"): each for each in calls},
        "tools": _tools(requests),
        "rules": _rules(ledger),
        "cache_break_causes": break_causes,
        "latest_cache_breaks": list(latest_breaks)[::-1],
    }
    return {**report, "advice": advise(report, ledger), "notes": list(_notes(report, by_unit))}


def _sizes(requests: LedgerTables) -> dict[str, Any]:
    """Sums over the requests that were built."""
    columns = {f"{side}_{line}": f"{side}_{line}" for side in ("before", "after") for line in LINES}
    sums = requests.sums(
        requests="1",
        exact="exact",
        budget="budget",
        sent="counted",
        untrimmed="untrimmed - before_reserve",
        **columns,
    )
    lines = {
        line: {"untrimmed": sums.pop(f"before_{line}"), "sent": sums.pop(f"after_{line}")} for line in LINES
    }
    known = [sizes for line, sizes in lines.items() if line != "reserve"]
    # A later release may write line items that this one does not know.
    lines["other"] = {
        side: sums[side] - sum(sizes[side] for sizes in known) for side in ("untrimmed", "sent")
    }
    return {
        **sums,
        **requests.one("SELECT ifnull(max(size), 0) AS largest FROM entries"),
        "estimated_saving": max(0, sums["untrimmed"] - sums["sent"]),
        "lines": {line: sizes for line, sizes in lines.items() if any(sizes.values())},
    }


def _counts(reported: LedgerTables) -> dict[str, Any]:
    """Our count against the provider's. `lowest` is the most that theirs exceeded ours, as a ratio."""
    latest = reported.one("SELECT calibration FROM entries ORDER BY entry_id DESC")
    return {
        **reported.sums(turns="1", counted="counted", reported="reported", cached="cache_read_tokens"),
        **reported.one("SELECT ifnull(max(1.0 * reported / max(1, counted)), 0) AS lowest FROM entries"),
        "calibration": latest.get("calibration", 1),
    }


def _spend(ledger: LedgerTables) -> dict[str, Any]:
    """In tokens, each counted once. `elsewhere` is by subtasks whose own turns are not among the entries."""
    total = total_spend(ledger)
    subtasks = ledger.one(
        """SELECT count(*) AS subtasks, ifnull(sum(spent), 0) AS delegated,
        ifnull(sum(returned), 0) AS returned, ifnull(sum(cut > 0), 0) AS results_cut
        FROM subtasks JOIN entries USING (entry_id)"""
    )
    if not ledger.one_session:
        subtasks |= ledger.one(f"SELECT ifnull(sum(spent), 0) AS delegated FROM {OUTERMOST_SUBTASKS}")
    parts = {kind: total[f"{kind}_tokens"] for kind in ("input", "output", "auxiliary")}
    parts["elsewhere"] = subtasks["delegated"] if ledger.one_session else 0
    parts["unreported"] = total["tokens"] - sum(parts.values())
    return {
        "total": total["tokens"],
        **parts,
        "cost": total["cost"],
        "unpriced_tokens": total["unpriced_tokens"],
        **subtasks,
    }


def _tools(requests: LedgerTables) -> list[dict[str, Any]]:
    """What each schema took in all. Those never called come first, and then the costliest."""
    tools: dict[str, dict[str, Any]] = {}
    for offered, turns in requests.lists("tools"):
        for name, size in sorted(offered):
            tool = _entry_for(name, tools, {"name": name, "size": 0, "turns": 0, "total": 0, "called": False})
            tool.update(size=size, turns=tool["turns"] + turns, total=tool["total"] + size * turns)
    for called, _ in requests.lists("called"):
        for name in tools.keys() & called:
            tools[name]["called"] = True
    return sorted(tools.values(), key=lambda tool: (tool["called"], -tool["total"]))


def _rules(ledger: LedgerTables) -> dict[str, dict[str, Any]]:
    """On how many turns each rule was sent, and the latest reason for leaving it out."""
    rules: dict[str, dict[str, Any]] = {}
    for sent, turns in ledger.lists("rules"):
        for name in sent:
            _entry_for(name, rules, {"turns": 0, "left_out": ""})["turns"] += turns
    for left_out, _ in ledger.lists("rules_left_out"):
        for name, reason in left_out:
            _entry_for(name, rules, {"turns": 0})["left_out"] = reason
    return dict(sorted(rules.items(), key=lambda pair: -pair[1]["turns"]))


def _entry_for(name: str, table: dict[str, dict[str, Any]], new: dict[str, Any]) -> dict[str, Any]:
    """Once the table is full, a new name gets an entry that is not kept."""
    return table.setdefault(name, new) if len(table) < NAMES else table.get(name, new)


def _notes(report: dict[str, Any], by_unit: dict[str, int]) -> Iterator[str]:
    shown = report["sizes"]["unit"]
    for unit, turns in by_unit.items():
        if turns and unit != shown:
            yield f"Sizes are in {shown}, and leave out {counted(turns, 'turn')} counted in {unit}."
    if by_unit["characters"]:
        yield "Where the counter was chars, spend holds only the tokens that a provider reported."
    if max(len(report[kind]) for kind in ("tools", "rules", "auxiliary")) >= NAMES:
        yield f"Only {NAMES:,} names each of tools, rules and purposes are listed."


def spend_lines(report: dict[str, Any]) -> list[tuple[str, int]]:
    """The parts that add up to the total."""
    spend = report["spend"]
    lines = [
        ("input, as reported", spend["input"]),
        ("output, as reported", spend["output"]),
        ("input by our count, where none was reported", spend["unreported"]),
        *((f"{name}: {counted(c['calls'], 'auxiliary call')}", c["tokens"]) for name, c in _calls(report)),
        ("subtasks", spend["elsewhere"]),
    ]
    return [(name, tokens) for name, tokens in lines if tokens or name.endswith(("call", "calls"))]


def _calls(report: dict[str, Any]) -> list[tuple[str, dict[str, int]]]:
    calls = sorted(report["auxiliary"].items(), key=lambda pair: -pair[1]["tokens"])
    rest = {name: sum(each[name] for _, each in calls[LISTED:]) for name in ("calls", "tokens")}
    return calls[:LISTED] + ([("other purposes", rest)] if rest["calls"] else [])


def summary_in_words(report: dict[str, Any]) -> dict[str, str]:
    """What needs words more than a table, by topic. A topic with nothing to say is empty."""
    counts, spend, unit = report["counts"], report["spend"], report["sizes"]["unit"]
    said = dict.fromkeys(("span", "counts", "subtasks", "breaks", "cost"), "")
    said["savings"] = savings_in_words(report["savings"])
    if report["first"]:
        first, last = (datetime.fromisoformat(report[end]) for end in ("first", "last"))
        parts = [counted(report["turns"], "turn")]
        if sessions := report["sessions"] - report["subtask_sessions"]:
            parts[0] += f" in {counted(sessions, 'session')}"
        parts += (counted(count, _KINDS[kind]) for kind, count in report["other_entries"].items())
        end = f"{last:%H:%M}" if last.date() == first.date() else f"{last:%Y-%m-%d %H:%M}"
        times = dict.fromkeys([f"{first:%H:%M}", end])
        said["span"] = f"{', '.join(parts)}; {first:%Y-%m-%d} {' to '.join(times)} UTC"
    if counts["turns"]:
        gap = counts["counted"] / counts["reported"] - 1
        said["counts"] = (
            f"Over {counted(counts['turns'], 'turn')} we counted {counts['counted']:,} tokens and the "
            f"provider reported {counts['reported']:,}: ours is "
            + (f"{abs(gap):.1%} {'higher' if gap > 0 else 'lower'}" if gap else "the same")
            + f". It read {percent(counts['cached'] / counts['reported'])} from its cache."
        )
    if spend["subtasks"]:
        measure = "of these tokens" if unit == "tokens" else "tokens, or characters where none were reported"
        said["subtasks"] = (
            f"{counted(spend['subtasks'], 'subtask')} spent {spend['delegated']:,} {measure}. "
            f"What came back took {spend['returned']:,} {unit} of the parent's window."
        )
    if causes := report["cache_break_causes"]:
        listed = ", ".join(f"{CHANGED[cause]} ({count:,})" for cause, count in causes.items())
        said["breaks"] = f"Cache breaks by cause: {listed}."
    if lapses := report["cache_lapses"]:
        said["breaks"] = f"{said['breaks']} The cache had lapsed before {counted(lapses, 'turn')}.".lstrip()
    if spend["cost"] is not None:
        said["cost"] = cost_in_words(spend)
    return said

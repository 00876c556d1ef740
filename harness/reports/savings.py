"""What the input cost as it was sent, against what it would have cost the other way.

A shadow sends each request whole, so the other way is the fitted one. For all else it is the whole history.
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

from turnbudget.harness.counting.profiles import published_window
from turnbudget.harness.display import counted, percent
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.prediction import USUAL_RATES, Prompt, Provider, RealRequest
from turnbudget.harness.reports.tables import LedgerTables

_REQUESTS = """SELECT entry_id, tenant, session, shadow, model, host, lapsed, since, rewrite, break_cause,
    request * counted AS fitted, max(0, untrimmed - size) AS cut, prefix_tokens, input_tokens,
    cache_read_tokens, cache_write_tokens, cache_write_1h_tokens, auxiliary_tokens
    FROM entries WHERE turn AND (input_tokens OR (shadow AND request)) ORDER BY tenant, session, entry_id"""
_CALLS = """SELECT call_model, call_input AS input_tokens, call_tokens - call_input AS output_tokens,
    call_cached AS cache_read_tokens, call_written AS cache_write_tokens FROM calls WHERE entry_id = :id"""
_COUNTS = ("requests", "unreported", "beyond_window")
_AT_THE_HEAD = ("tools", "system", "rules")  # such a change breaks the whole history's prefix as well

RequestRow = dict[str, Any]


class _Session:
    """Follows the requests of one session, both as fitted and as whole."""

    def __init__(self) -> None:
        self._reported = self._predicted = self._growth = 0  # of the last request

    def usages(self, row: RequestRow, provider: Provider) -> tuple[Usage, Usage]:
        """Of the fitted request and of the whole one. The one that was sent is as reported, if it was."""
        (fitted, whole), size = _prompts(row), row["input_tokens"]
        if not size:
            self._reported = 0
            return provider.usage(fitted, row["lapsed"]), provider.usage(whole, row["lapsed"])
        reported = Usage.model_validate(row)
        real, other = (whole, fitted) if row["shadow"] else (fitted, whole)
        evidence: RealRequest | None = RealRequest(real, reported)
        if row["cut"] and row["since"] and self._reported:
            other = self._following(other, row)
            # Where a cut was really made, what it lost of the cache says nothing of the whole history.
            if row["rewrite"] and not row["shadow"] and not provider.lacks_markers(reported):
                evidence = None
        if row["shadow"] and provider.lacks_markers(reported):
            evidence = None
        predicted = provider.usage(other, row["lapsed"], evidence) if row["fitted"] else reported
        if self._reported and not row["rewrite"]:
            self._growth = max(0, size - self._reported)
        self._reported, self._predicted = size, predicted.input_tokens
        return (predicted, reported) if row["shadow"] else (reported, predicted)

    def _following(self, counted: Prompt, row: RequestRow) -> Prompt:
        """Between cuts both requests grow by the same messages, whose size the provider's counts give."""
        if not (row["rewrite"] or row["break_cause"]):
            size = max(1, self._predicted + row["input_tokens"] - self._reported)
        elif row["shadow"] or row["break_cause"] not in (None, "rewrite"):
            return counted
        else:
            size = max(counted.tokens, self._predicted + self._growth)
        return Prompt(size, min(size, self._predicted))


def savings_in(ledger: LedgerTables) -> dict[str, Any]:
    """For `live` and for `shadow`, the `share` that fitted input costs of whole input, or None.

    Costs are at list prices, so that the dearer model weighs more. For an `unreported` request both costs are
    predicted. One `beyond_window` is left out, since nobody could have sent its whole history.
    """
    sums = {kind: dict.fromkeys(("fitted", "whole", *_COUNTS), 0.0) for kind in ("live", "shadow")}
    for _, rows in groupby(ledger.query(_REQUESTS), itemgetter("tenant", "session")):
        session, for_an_hour = _Session(), False
        for row in rows:
            if written := row["cache_write_tokens"]:
                for_an_hour = 2 * row["cache_write_1h_tokens"] > written
            provider = Provider(row["model"], for_an_hour, row["host"])
            fitted, whole = session.usages(row, provider)
            own = sums["shadow" if row["shadow"] else "live"]
            window = row["cut"] and not row["shadow"] and published_window(row["model"] or "")
            if window and whole.input_tokens > window:
                own["beyond_window"] += 1
                continue
            own["requests"] += 1
            own["unreported"] += not row["input_tokens"]
            own["whole"] += _cost(whole, provider)
            own["fitted"] += _cost(fitted, provider)
            for call in ledger.query(_CALLS, id=row["entry_id"]) if row["auxiliary_tokens"] else ():
                # A policy's call is paid for with its output. A model without a price takes the turn's.
                usage, called = Usage.model_validate(call), Provider(call["call_model"])
                own["fitted"] += _cost(usage, called if called.rates(usage.input_tokens) else provider)
    return {kind: _figures(own) for kind, own in sums.items()}


def _prompts(row: RequestRow) -> tuple[Prompt, Prompt]:
    """The fitted and the whole request by our counts, at the provider's rate for the one that was sent."""
    size, cut, prefix = row["fitted"], row["cut"], row["prefix_tokens"]
    sent = size + cut if row["shadow"] else size
    scale = row["input_tokens"] / sent if row["input_tokens"] and sent else 1
    # This holds for a fork too, which is new as a session though its start has been sent before.
    seen = prefix + cut if prefix and row["break_cause"] not in _AT_THE_HEAD else prefix
    if row["rewrite"] and not row["since"]:
        seen = prefix
    fitted = Prompt(round(size * scale), round(prefix * scale))
    return fitted, Prompt(round((size + cut) * scale), round(seen * scale))


def _cost(usage: Usage, provider: Provider) -> float:
    return sum((provider.rates(usage.input_tokens) or USUAL_RATES).parts(usage))


def _figures(sums: dict[str, float]) -> dict[str, Any] | None:
    counts = {name: int(sums[name]) for name in _COUNTS}
    return {"share": round(sums["fitted"] / sums["whole"], 4), **counts} if sums["whole"] else None


def savings_in_words(savings: dict[str, Any]) -> str:
    said = []
    if live := savings["live"]:
        share, beyond = percent(live["share"]), live["beyond_window"]
        said.append(f"As billed, the input cost {share} of what the whole history would have, cache and all.")
        if beyond:
            said.append(
                f"That leaves out {counted(beyond, 'request')} whose history had outgrown the window."
            )
    if shadow := savings["shadow"]:
        said.append(
            f"Fitted, the shadow's input would have cost about {percent(shadow['share'])} of what it did."
        )
        if unreported := shadow["unreported"]:
            said.append(
                f"What was paid is an estimate for {counted(unreported, 'request')} without reported usage."
            )
    if any(each and each["share"] > 1.005 for each in savings.values()):
        said.append("At this budget, the cuts lose more cache than they save.")
    return " ".join(said)

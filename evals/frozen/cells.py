"""A cell is one task under one setting: the prompt, the response and their scores. Rows add cells up.

What the policy kept and what the model made of it are scored apart.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, median
from typing import Literal

from langchain_core.messages import HumanMessage
from pydantic import Field
from tokenizers import Tokenizer

from turnbudget.evals.frozen.tasks import Task
from turnbudget.evals.schema import Schema, Sealed
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.errors import BudgetExceeded, PolicyError
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.text import bm25, terms


class Fragment(Schema):
    """A record as the model saw it, perhaps shortened."""

    id: str
    text: str


class CellPrompt(Schema):
    outcome: str
    missing_required: list[str] = Field(default_factory=list)
    fragments: list[Fragment] = Field(default_factory=list)
    prompt: str | None = None
    """None when the builder refused, so that nothing was sent."""
    input_ids: list[int] = Field(default_factory=list)
    tokens: int | None = None
    """The builder's count, in place of `input_ids`, for a chat model."""
    refusal: str | None = None

    @property
    def size(self) -> int:
        return len(self.input_ids) if self.tokens is None else self.tokens


async def select(
    builder: ContextBuilder, counter: Tokenizer | str, question: str, records: list[Record]
) -> CellPrompt:
    """Build one prompt. It takes no task, so that no label can reach a policy."""
    try:
        built = await builder.build([HumanMessage(question)], records=records)
    except BudgetExceeded as error:
        return CellPrompt(outcome="budget_exceeded", refusal=str(error))
    except PolicyError as error:
        return CellPrompt(outcome="error", refusal=str(error))
    prompt = built.messages[0].text
    return CellPrompt(
        outcome=built.ledger.outcome.value,
        missing_required=list(built.ledger.missing_required),
        fragments=[Fragment(id=record.id, text=record.text) for record in built.records],
        prompt=prompt,
        input_ids=[] if isinstance(counter, str) else counter.encode(prompt).ids,
        tokens=built.ledger.tokens if isinstance(counter, str) else None,
    )


_BRACKETED = re.compile(r"\[([^\[\]]*)\]")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han, where each letter stands alone
_WORD = re.compile(rf"\d+(?:[.,:]\d+)+|[^\W_{_UNSPACED}]+|[^\W_]")


class Scores(Schema):
    present_facts: dict[str, str]
    missing_facts: dict[str, str]
    evidence_retained: bool
    ids_retained: bool
    exact: bool
    contains: bool
    citations: list[str]
    right_citations: list[str]
    unknown_ids: list[str]
    cited: bool
    grounded_exact: bool
    attribution: str | None
    """The record that the harness, not the model, found the answer in."""
    attributed: bool


def score(task: Task, fragments: Sequence[Fragment], response: str) -> Scores:
    shown = {fragment.id for fragment in fragments}
    present = _present_facts(task, fragments)
    missing = {source: fact for source, fact in task.evidence.items() if source not in present}
    answer = _BRACKETED.sub("", response)
    exact = is_accepted(answer, task.answers)
    attribution = attribute(task.question, answer, fragments)
    citations = _citations(response)
    cited = task.evidence.keys() <= set(citations)
    return Scores(
        present_facts=present,
        missing_facts=missing,
        evidence_retained=not missing,
        ids_retained=task.evidence.keys() <= shown,
        exact=exact,
        contains=exact or contains_answer(answer, task.answers),
        citations=citations,
        right_citations=[source for source in citations if source in task.evidence],
        unknown_ids=[source for source in citations if source not in shown],
        cited=cited,
        grounded_exact=exact and cited and not missing,
        attribution=attribution,
        attributed=attribution in present,
    )


def is_accepted(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply is one of the answers, but for case, spacing and punctuation."""
    return _bare(reply) in map(_bare, answers)


def contains_answer(reply: str, answers: Sequence[str]) -> bool:
    """Whether one of the answers stands in the reply as whole words and whole numbers."""
    said = _spaced(reply)
    return any(_spaced(answer) in said for answer in answers)


def attribute(question: str, answer: str, fragments: Sequence[Fragment]) -> str | None:
    """Of the presented records that hold every word of the answer, the id of the closest to the question.

    It takes no task, so no label can guide it.
    """
    said = set(terms(answer))
    relevance = bm25(question, [fragment.text for fragment in fragments])
    holders = [at for at, fragment in enumerate(fragments) if said and said <= set(terms(fragment.text))]
    # On a tie the later one wins, since a repeated statement stands where it was last made.
    return fragments[max(holders, key=lambda at: (relevance[at], at))].id if holders else None


def _present_facts(task: Task, fragments: Sequence[Fragment]) -> dict[str, str]:
    """A fact survives in its own record, or in one that the policy wrote, such as a summary."""
    originals = {document.id for document in task.documents}
    return {
        source: fact
        for source, fact in task.evidence.items()
        if any(fact in each.text for each in fragments if each.id == source or each.id not in originals)
    }


def _citations(response: str) -> list[str]:
    written = (source.strip() for group in _BRACKETED.findall(response) for source in group.split(","))
    return list(dict.fromkeys(filter(None, written)))


def _spaced(text: str) -> str:
    words = _WORD.findall(unicodedata.normalize("NFC", text).casefold())
    return f" {' '.join(map(_bare, words))} "


def _bare(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


class Response(Schema):
    text: str
    token_ids: list[int]
    """Empty for a chat model, which shows none."""
    finish_reason: Literal["stop", "length"]
    model: str | None = None
    """This and `usage` are as a chat model's server reported them."""
    usage: Usage | None = None


class Timing(Schema):
    build_ms: float
    model_ms: float | None
    """This cell's equal share of its batch, or None when nothing was sent or the reply was cached."""


class Cell(Sealed):
    setting: str
    task: str
    kind: str
    selection: CellPrompt
    response: Response | None
    scores: Scores
    timings: list[Timing] = Field(min_length=1)
    """One for each repetition."""
    repeatable: bool
    """Whether every repetition gave this same selection and response."""


_PASS_OR_FAIL = [name for name, field in Scores.model_fields.items() if field.annotation is bool]
_Z = NormalDist().inv_cdf(0.975)


class SettingRow(Schema):
    setting: str
    kind: str | None
    """None in a row that covers every kind."""
    tasks: int
    exact: int
    contains: int
    evidence_retained: float
    ids_retained: float
    mean_input_tokens: float | None
    cited: int
    citation_precision: float | None
    unknown_ids: int
    grounded_exact: int
    attributed: int
    obligations_lost: int
    refused: int
    cut_short: int
    intervals: dict[str, tuple[float, float]]
    median_build_ms: float | None
    median_model_ms: float | None


def summarise(cells: Sequence[Cell], *, by_kind: bool = False) -> list[SettingRow]:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.setting, cell.kind if by_kind else None].append(cell)
    return [_row(setting, kind, group) for (setting, kind), group in groups.items()]


def wilson_interval(passed: int, total: int) -> tuple[float, float]:
    """The 95% interval for a share. Unlike the normal approximation, it holds for few tasks and at 0 or 1."""
    centre = (passed + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * sqrt(passed * (total - passed) / total + _Z**2 / 4) / (total + _Z**2)
    return round(max(0.0, centre - reach), 3), round(centre + reach, 3)


def _row(setting: str, kind: str | None, cells: list[Cell]) -> SettingRow:
    total = len(cells)
    passed = {name: sum(getattr(cell.scores, name) for cell in cells) for name in _PASS_OR_FAIL}
    sizes = [cell.selection.size for cell in cells if cell.selection.prompt is not None]
    citations = sum(len(cell.scores.citations) for cell in cells)
    right_citations = sum(len(cell.scores.right_citations) for cell in cells)
    timings = [timing for cell in cells for timing in cell.timings]
    return SettingRow(
        setting=setting,
        kind=kind,
        tasks=total,
        exact=passed["exact"],
        contains=passed["contains"],
        evidence_retained=round(passed["evidence_retained"] / total, 3),
        ids_retained=round(passed["ids_retained"] / total, 3),
        mean_input_tokens=round(fmean(sizes), 1) if sizes else None,
        cited=passed["cited"],
        citation_precision=round(right_citations / citations, 3) if citations else None,
        unknown_ids=sum(len(cell.scores.unknown_ids) for cell in cells),
        grounded_exact=passed["grounded_exact"],
        attributed=passed["attributed"],
        obligations_lost=sum(bool(cell.selection.missing_required) for cell in cells),
        refused=total - len(sizes),
        cut_short=sum(cell.response.finish_reason == "length" for cell in cells if cell.response),
        intervals={name: wilson_interval(count, total) for name, count in passed.items()},
        median_build_ms=_median([timing.build_ms for timing in timings]),
        median_model_ms=_median([timing.model_ms for timing in timings if timing.model_ms is not None]),
    )


def _median(values: list[float]) -> float | None:
    return round(median(values), 3) if values else None

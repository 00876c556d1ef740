"""Check a report by doing again everything but the inference."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from turnbudget.evals.frozen.cells import Cell, CellPrompt, Response, SettingRow, score, select, summarise
from turnbudget.evals.frozen.report import Report, Results
from turnbudget.evals.frozen.tasks import CEILING, Task, offered
from turnbudget.evals.schema import Schema
from turnbudget.harness.counting.loading import counter_loader
from turnbudget.harness.runtime import in_thread

_EXCERPT = 60


class Difference(NamedTuple):
    place: str
    field: str
    detail: str

    def __str__(self) -> str:
        return f"{self.place}: {self.field}: {self.detail}"


async def differences(report: Report) -> list[Difference]:
    """Everything in the report that a replay or a checksum contradicts."""
    run, found = report.run, []
    counter = run.tokenizer if isinstance(run.tokenizer, str) else run.tokenizer.unpack()
    if not run.intact:
        found.append(Difference("run", "sha256", "the protocol, schedule or provenance was edited"))
    if report.task_set.sha256 != run.tasks_sha256:
        found.append(Difference("run", "tasks_sha256", "the tasks are not those that were run"))
    found += await _part_differences(report, report, run.protocol.settings, counter)
    if report.ceiling:
        found += await _part_differences(report, report.ceiling, [CEILING], counter)
    return found


async def _part_differences(
    report: Report, part: Results, settings: list[str], counter: Tokenizer | str
) -> list[Difference]:
    protocol, tasks = report.run.protocol, {task.id: task for task in report.task_set.tasks}
    on_trust = protocol.settings_that_need_a_model()  # only their checksums guard what these selected
    shared = await in_thread(counter_loader(counter))  # each builder would copy the tokenizer for itself
    builders = {setting: protocol.builder(setting, shared) for setting in settings if setting not in on_trust}
    expected = [_cell_name(setting, task) for setting in settings for task in tasks]
    found = list(_miscounted([_cell_name(cell.setting, cell.task) for cell in part.cells], expected))
    replayed = []
    for cell in part.cells:
        if cell.setting in settings and (task := tasks.get(cell.task)):
            selection = cell.selection
            if builder := builders.get(cell.setting):
                selection = await select(builder, counter, task.question, offered(task, cell.setting))
            replayed.append(_replayed(cell, task, selection, counter))
            found += _cell_differences(cell, replayed[-1])

    found += _row_differences("summary", part.summary, summarise(replayed))
    found += _row_differences("by_kind", part.by_kind, summarise(replayed, by_kind=True))
    return found


def _replayed(cell: Cell, task: Task, selection: CellPrompt, counter: Tokenizer | str) -> Cell:
    """The cell as it should be, given the token ids or the text that the model is said to have produced."""
    if selection.prompt is None:
        response = None
    elif isinstance(counter, str):
        response = cell.response or Response(text="", token_ids=[], finish_reason="length")
    else:
        response = _decoded(cell.response.token_ids if cell.response else [], counter)
    if selection.refusal and cell.selection.refusal:
        # An error's wording may change between releases. The checksum guards it.
        selection = selection.model_copy(update={"refusal": cell.selection.refusal})
    scores = score(task, selection.fragments, response.text if response else "")
    return cell.model_copy(
        update={"kind": task.category, "selection": selection, "response": response, "scores": scores}
    )


def _decoded(token_ids: list[int], codec: Tokenizer) -> Response:
    known = [each for each in token_ids if 0 <= each < 2**32]  # the tokenizer raises on any other
    ended = known[-1:] == codec.encode("").ids[-1:]  # the empty text is just the end token
    return Response(text=codec.decode(known), token_ids=known, finish_reason="stop" if ended else "length")


def _cell_differences(cell: Cell, replayed: Cell) -> list[Difference]:
    place = _cell_name(cell.setting, cell.task)
    found = list(_compare(place, cell, replayed))
    if not found and not cell.intact:
        found.append(Difference(place, "sha256", "the response, the timings or the labels were edited"))
    return found


def _row_differences(
    table: str, reported: Sequence[SettingRow], replayed: Sequence[SettingRow]
) -> Iterator[Difference]:
    def name(row: SettingRow) -> str:
        return f"{table}, {row.setting}" + (f", {row.kind}" if row.kind else "")

    expected = {name(row): row for row in replayed}
    yield from _miscounted([name(row) for row in reported], list(expected))
    for row in reported:
        if name(row) in expected:
            yield from _compare(name(row), row, expected[name(row)])


def _miscounted(reported: list[str], expected: list[str]) -> Iterator[Difference]:
    for place in Counter(expected) - Counter(reported):
        yield Difference(place, "entry", "missing from the report")
    for place in Counter(reported) - Counter(expected):
        yield Difference(place, "entry", "repeated, or not part of the run")


def _compare(place: str, reported: Schema, replayed: Schema, prefix: str = "") -> Iterator[Difference]:
    for field, said in reported:
        actual = getattr(replayed, field)
        if isinstance(said, Schema) and isinstance(actual, Schema):
            yield from _compare(place, said, actual, f"{prefix}{field}.")
        elif said != actual:
            yield Difference(place, prefix + field, _contrast(repr(said), repr(actual)))


def _contrast(said: str, actual: str) -> str:
    """Both values, shortened to where they part."""
    parting = next((at for at, (a, b) in enumerate(zip(said, actual, strict=False)) if a != b), len(actual))
    start = max(0, min(parting, len(said)) - _EXCERPT // 2)
    said, actual = (
        ("..." if start else "")
        + text[start : start + _EXCERPT]
        + ("..." if text[start + _EXCERPT :] else "")
        for text in (said, actual)
    )
    return f"the report has {said}, the replay gives {actual}"


def _cell_name(setting: str, task: str) -> str:
    return f"{setting}, {task}"

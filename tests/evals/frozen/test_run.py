import io
import json

import pytest
from rich.console import Console

from support import SHARED, command, needs_shared
from turnbudget.cli.options import names_a_flan_t5
from turnbudget.evals.frozen import tables
from turnbudget.evals.frozen.cells import summarise
from turnbudget.evals.frozen.report import Report, Schedule, fresh_path
from turnbudget.evals.frozen.run import evaluate, load_flan_t5
from turnbudget.evals.frozen.tasks import Protocol, TaskSet, default_protocol
from turnbudget.harness.errors import InvalidInput


def printed(parts, width=80):
    console = Console(file=io.StringIO(), width=width)
    for part in parts:
        console.print(part)
    return console.file.getvalue()


@needs_shared
def test_the_published_table_is_reproduced_and_verifies(tmp_path):
    frozen, out = SHARED / "data" / "frozen", tmp_path / "report.json"
    inputs = ("--tasks", frozen / "heldout.json", "--protocol", frozen / "published-protocol.json")
    done = command("eval", "run", *inputs, "--out", out)
    assert done.returncode == 0, done.stderr
    published = json.loads((frozen / "published-results.json").read_text())
    rows = json.loads(out.read_text())["summary"]
    assert [{key: row[key] for key in published[0]} for row in rows] == published
    assert all(f"\n{row['setting']} " in done.stdout for row in published)
    assert command("eval", "verify", out).returncode == 0


def test_the_command_names_its_report_and_prints_text_as_text(tmp_path, few_tasks, model):
    task = few_tasks.tasks[0].model_copy(update={"id": "[red]x\x1b[2J", "category": "[/b]\x1b[2J"})
    (tmp_path / "tasks.json").write_text(TaskSet(tasks=[task]).model_dump_json())
    inputs = ("--tasks", "tasks.json", "--settings", "recent:128", "--model-folder", model._checkpoint.folder)
    done = command("eval", "run", *inputs, "--facts", "--repetitions", 2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (out,) = (tmp_path / "out").iterdir()
    assert len(Report.read(out).cells[0].timings) == 2
    assert done.stderr.splitlines()[1:] == [f"Report written to {out.relative_to(tmp_path)}"]
    assert r"[red]x\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout


def test_another_flan_t5_is_named_as_the_model_and_does_not_get_the_default_revision(
    tmp_path, few_tasks, model
):
    (tmp_path / "tasks.json").write_text(few_tasks.model_dump_json())
    folder = model._checkpoint.folder
    inputs = ("--tasks", "tasks.json", "--settings", "recent:128", "--model", folder, "--out", "report.json")
    done = command("eval", "run", *inputs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    run = Report.read(tmp_path / "report.json").run
    assert (run.model, run.protocol.model_id, run.protocol.revision) == (str(folder), str(folder), None)
    assert run.protocol.input_limit == 512 and run.model_sha256
    assert command("eval", "verify", tmp_path / "report.json").returncode == 0
    assert default_protocol().with_flan_t5("google/flan-t5-small") == default_protocol()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("google/flan-t5-base", True),
        ("openai:meta/llama", False),
        ("my_models:chat", False),
        ("gpt-5", False),
    ],
)
def test_a_hub_name_is_told_from_a_chat_model(name, expected):
    assert names_a_flan_t5(name) == expected


def test_refusals_and_lost_pins_are_results(report):
    cells = {(cell.setting, cell.task): cell for cell in report.cells}
    too_long = cells["full:512", "bakery-over-window"]
    assert (too_long.selection.outcome, too_long.response) == ("budget_exceeded", None)
    assert list(too_long.scores.missing_facts) == list(report.task_set.tasks[2].evidence)
    assert cells["filter(prefix='Zz'):128", "bakery-late"].selection.outcome == "error"
    lost, kept = (cells[setting, "bakery-early-prohibition"] for setting in ("recent:128", "retrieval:128"))
    assert (lost.selection.outcome, lost.selection.missing_required) == ("obligation_lost", ["record:n1"])
    assert (kept.response.text, kept.scores.exact) == ("sesame", True)

    full, recent, retrieval, nothing = report.summary
    assert (full.refused, recent.obligations_lost, retrieval.evidence_retained) == (1, 1, 1)
    assert full.mean_input_tokens == sum(len(cell.selection.input_ids) for cell in report.cells[:2]) / 2
    assert (nothing.refused, nothing.mean_input_tokens, nothing.citation_precision) == (3, None, None)


def test_citations_add_up_over_a_row(report):
    first, second = report.cells[:2]
    wrote = {"citations": ["n9", "n2", "x"], "right_citations": ["n9"], "unknown_ids": ["x"], "cited": True}
    (row,) = summarise([first.model_copy(update={"scores": first.scores.model_copy(update=wrote)}), second])
    assert (row.cited, row.citation_precision, row.unknown_ids) == (1, 0.333, 1)


def test_the_report_keeps_what_was_sent_and_where_it_came_from(report, report_file, model):
    assert Report.read(report_file) == report
    for cell in report.cells:
        if cell.response:
            assert cell.selection.input_ids == model.tokenizer(cell.selection.prompt).input_ids
            assert len(cell.selection.input_ids) <= int(cell.setting.rpartition(":")[2])
            assert all(fragment.text in cell.selection.prompt for fragment in cell.selection.fragments)
    weights = model._checkpoint.folder / "model.safetensors"
    assert report.run.model_sha256[weights.name] == weights.resolve().name  # the hub names blobs by hash
    assert report.run.environment.peak_memory_bytes > weights.stat().st_size
    assert {"python", "torch", "transformers"} <= set(report.run.environment.versions)


@pytest.mark.slow
async def test_the_schedule_changes_the_order_of_work_but_not_the_results(report, few_tasks):
    protocol, done = default_protocol().with_settings("recent:128,retrieval:128"), []
    schedule = Schedule(repetitions=2, warmup=1, shuffle_seed=3, batch_size=2)
    again = await evaluate(
        few_tasks, protocol, schedule, load_flan_t5(protocol, schedule), advance=done.append
    )
    assert sorted(done) == [1] * 6 + [2] * 6  # two settings and the ceiling, twice
    assert done != [2, 1] * 6
    assert [(cell.selection, cell.response) for cell in again.cells] == [
        (cell.selection, cell.response) for cell in report.cells[3:9]
    ]
    assert all(cell.repeatable and len(cell.timings) == 2 for cell in again.cells)


def test_a_report_is_replaced_only_when_asked(report, tmp_path):
    path = fresh_path(tmp_path)
    path.write_text("earlier")
    with pytest.raises(InvalidInput, match="already exists"):
        report.write(path)
    assert path.read_text() == "earlier"
    assert fresh_path(tmp_path) != path
    report.write(path, overwrite=True)
    assert Report.read(path) == report
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("width", [80, 120])
def test_the_tables_lose_nothing_to_the_width(report, width):
    kinds = [f"{'uncommonly' * 2}{number}" for number in range(5)]
    rows = [row.model_copy(update={"kind": kind}) for row in report.summary for kind in kinds]
    text = printed(tables.overview(report.model_copy(update={"by_kind": rows}), width), width)
    assert all(word in text for word in (*kinds, *report.run.protocol.settings))
    assert "…" not in text
    assert "full:512: 1 of 3 builds were refused" in text


def test_each_table_by_kind_has_one_measure_and_its_title(report):
    row = report.summary[0].model_copy(update={"kind": "late", "exact": 1, "evidence_retained": 0.667})
    only = report.model_copy(update={"summary": [row], "by_kind": [row], "ceiling": None})
    _, exact, evidence = printed(tables.overview(only, 80)).split("By kind of task: ")
    assert exact.startswith("exact answers") and exact.split()[-2:] == ["full:512", "1"]
    assert evidence.startswith("tasks that kept their evidence") and evidence.split()[-1] == "2"


def test_facts_are_listed_for_each_task(report):
    text = printed(tables.facts(report), 200)
    assert "[n1] Never put sesame in anything for the nursery." in text
    assert "recent:128: missing n1; wrong" in text
    assert "retrieval:128: present n1; right: 'sesame'" in text
    assert "full:512: refused: the request needs" in text


@needs_shared
async def test_auto_answers_every_published_task_and_on_few_tokens_if_it_prunes():
    frozen = SHARED / "data" / "frozen"
    protocol = Protocol.read(frozen / "published-protocol.json").with_settings(
        "auto:128,auto(prune=True):256"
    )
    tasks, schedule = TaskSet.read(frozen / "heldout.json"), Schedule()
    report = await evaluate(tasks, protocol, schedule, load_flan_t5(protocol, schedule))
    assert [(row.tasks, row.exact, row.attributed) for row in report.summary] == [(12, 12, 12)] * 2
    assert report.summary[1].mean_input_tokens <= 80


def test_a_setting_that_lost_evidence_never_shows_as_keeping_all(report):
    nearly = report.summary[0].model_copy(
        update={"setting": "nearly", "evidence_retained": 0.995, "ids_retained": 0.999}
    )
    whole = report.summary[0].model_copy(update={"setting": "whole", "evidence_retained": 1.0})
    text = printed(tables.overview(report.model_copy(update={"summary": [nearly, whole]}), 80, by_kind=False))
    line = next(line for line in text.splitlines() if line.startswith("nearly "))
    assert line.count(">99%") == 2
    assert "Most evidence kept: whole (100%). Least: nearly (>99%)." in text


@pytest.mark.parametrize(("other", "overlap"), [((0.3, 0.6), True), ((0.5, 0.8), False)])
def test_exact_answers_are_said_not_to_rank_the_settings_if_their_intervals_overlap(report, other, overlap):
    first = report.summary[0]
    rows = [first.model_copy(update={"intervals": {"exact": bounds}}) for bounds in ((0.1, 0.4), other)]
    found = " ".join(tables.findings(report.model_copy(update={"summary": rows})))
    assert ("do not rank the settings" in found) == overlap


def test_the_ceiling_is_answered_from_the_evidence_alone(report):
    for task, cell in zip(report.task_set.tasks, report.ceiling.cells, strict=True):
        assert {fragment.id for fragment in cell.selection.fragments} == set(task.evidence)
    (row,) = report.ceiling.summary
    assert (row.evidence_retained, row.refused) == (1, 0)
    assert 0 < row.exact <= row.contains
    text = printed(tables.overview(report, 80, by_kind=False))
    assert "\nevidence alone " in text and "By kind" not in text
    assert "Most evidence kept: retrieval:128 (100%)." in text
    assert f"From the evidence alone, {row.exact} of 3 are exact" in text

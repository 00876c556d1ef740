import subprocess
import sys

import pytest

from support import ROOT
from turnbudget.evals.frozen.cells import Fragment, score
from turnbudget.evals.frozen.tasks import TaskSet

STORIES = """\
1 Ines took the key.
2 Ines went to the shed.
3 Where is the key? |shed|1 2
4 Omar went to the roof.
5 Where is Omar? |roof|4
1 Omar went to the cellar.
2 Where is Omar? |cellar|1
"""


def benchmark(name, *arguments):
    line = [sys.executable, ROOT / "benchmarks" / name, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=False)


def converted(tmp_path, text, *options):
    (tmp_path / "qa.txt").write_text(text)
    return benchmark("babi.py", tmp_path / "qa.txt", *options)


@pytest.mark.parametrize("separator", ["|", "\t"])
def test_a_question_gets_its_own_story_so_far(tmp_path, separator):
    tasks = TaskSet.model_validate_json(converted(tmp_path, STORIES.replace("|", separator)).stdout).tasks
    assert [[record.id for record in task.records()] for task in tasks] == [
        ["s1", "s2"],
        ["s1", "s2", "s4"],
        ["s1"],
    ]
    assert (tasks[2].question, tasks[2].answers) == ("Where is Omar?", ["cellar", "in the cellar"])
    assert tasks[2].evidence == {"s1": "Omar went to the cellar."}


def test_evidence_is_retained_only_with_every_supporting_fact(tmp_path):
    (task,) = TaskSet.model_validate_json(converted(tmp_path, STORIES, "--first", 1).stdout).tasks
    both = [Fragment(id=record.id, text=record.text) for record in task.records()]
    retained = [score(task, shown, "shed").evidence_retained for shown in (both, both[:1], both[1:])]
    assert retained == [True, False, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 Ines left.\nWhere is Ines?", "line 2: expected"),
        ("1 Ines left.\n2 Where is Ines?|out|7", "line 2: the supporting fact 7"),
        ("1 Ines left.", "no question"),
    ],
)
def test_a_bad_babi_file_is_explained(tmp_path, text, cause):
    done = converted(tmp_path, text)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_benchmark_of_large_results_runs():
    done = benchmark("large_results.py", "--small")
    assert done.returncode == 0, done.stderr
    assert "rows" in done.stdout


@pytest.mark.slow
def test_a_langchain_agent_costs_no_more_than_with_langchains_summariser():
    done = benchmark("bill.py", "--budget", 60_000)
    (our_size, ours), (their_size, theirs) = (
        [float(figure.strip("$").replace(",", "")) for figure in row.split()[-3:-1]]
        for row in done.stdout.splitlines()[1:3]
    )
    assert our_size == pytest.approx(their_size, rel=0.05) and ours <= theirs


def test_simulated_teams_retire_the_rules_that_harm_and_no_other():
    done = benchmark("trial.py", "--teams", 4, "--share", 0.3, "--days", 50)
    _, _, worst, bad, *_, helpful, idle = done.stdout.splitlines()
    assert [row.split()[:3] for row in (worst, bad)] == [["-20", "harms", "100%"], ["-10", "harms", "100%"]]
    assert (done.returncode, helpful[-3:], idle[-3:]) == (0, ": 0", ": 0")

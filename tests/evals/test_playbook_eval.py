"""The eval, with the real model on a short scenario."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from turnbudget import InvalidInput, Playbook
from turnbudget.cli import app
from turnbudget.evals.flan_t5 import FlanT5
from turnbudget.evals.playbooks.effects import measure_worth
from turnbudget.evals.playbooks.regimes import REGIMES, compare_regimes
from turnbudget.evals.playbooks.scenario import Scenario, read_scenario

JANUARY, JUNE = "2026-01-05", "2026-06-05"
BACKUPS = {
    "question": "Where are the backups stored?",
    "answers": ["Oslo", "in Oslo"],
    "needs": ["oslo"],
    "scope": "repo:shop",
}
SCENARIO = {
    "budget": 56,
    "allowance": 36,
    "rules": [
        {"id": "oslo", "rule": "The backups are stored in Oslo.", "added": JUNE, "scope": "repo:shop"},
        {"id": "old", "rule": "Skip the login test.", "added": JANUARY, "stale_from": JUNE},
        *(
            {
                "id": name,
                "rule": f"Ask the {name} team before you change the layout.",
                "added": JUNE,
                "scope": "repo:blog",
            }
            for name in ("red", "green", "blue")
        ),
    ],
    "tasks": [
        {
            "question": "Which test do we skip?",
            "answers": ["login", "login test"],
            "needs": ["old"],
            "day": JANUARY,
        },
        BACKUPS | {"day": JUNE},
    ],
}


@pytest.fixture(scope="module")
def model():
    return FlanT5(max_new_tokens=12)


def test_each_regime_keeps_what_it_should_within_the_one_budget(model):
    report = compare_regimes(Scenario.model_validate(SCENARIO), model, unused_days=90)
    assert [(row.regime, row.refused, row.needed_present, row.mean_stale) for row in report.summary] == [
        ("append", 1, 1, 0),
        ("trim oldest", 0, 1, 0),
        ("playbook", 0, 2, 0.5),
        ("playbook + curation", 0, 2, 0),
    ]
    assert [trial.right for trial in report.trials[1::2]] == [False, False, True, True]
    assert max(trial.tokens or 0 for trial in report.trials) <= 56
    assert [(each.id, each.stale) for each in report.retired] == [("old", True)]


def test_the_command_plots_the_regimes_and_refuses_a_bad_name_first(tmp_path):
    (tmp_path / "scenario.json").write_text(json.dumps(SCENARIO))
    line = ["eval", "playbook", "--scenario", str(tmp_path / "scenario.json"), "--plot"]
    with pytest.raises(InvalidInput, match="must end in"):
        CliRunner().invoke(app, [*line, str(tmp_path / "regimes.txt")], catch_exceptions=False)
    result = CliRunner().invoke(app, [*line, str(tmp_path / "regimes.svg")], catch_exceptions=False)
    assert "With its defaults, curation retired 0 rules, of which 0 still held." in result.stdout
    drawn = (tmp_path / "regimes.svg").read_text()
    assert all(f">{label}<" in drawn for label in (*REGIMES, "Stale rules in a request"))


def test_the_command_measures_an_entrys_worth_and_leaves_no_trace(tmp_path):
    path = tmp_path / "playbook.yaml"
    entries = [
        {"id": "oslo", "rule": "The backups are stored in Oslo.", "scope": "repo:shop"},
        {"rule": "The office is shut on Sundays."},
    ]
    path.write_text(json.dumps(entries))
    (tmp_path / "tasks.json").write_text(json.dumps({"tasks": [BACKUPS, BACKUPS | {"scope": ""}]}))
    options = ["--worth", "oslo", "--playbook", path, "--scenario", tmp_path / "tasks.json"]
    result = CliRunner().invoke(app, ["eval", "playbook", *map(str, options)], catch_exceptions=False)
    assert "sent in 1 of 2 tasks. Right in those: 1 with it, 0 without." in result.stdout
    assert [entry["used"] for entry in Playbook(path).entries()] == [0, 0]


def test_an_unknown_entry_has_no_worth(model):
    with pytest.raises(InvalidInput, match="no entry 'nobody'"):
        measure_worth("nobody", read_scenario(Path("software")), model)


@pytest.mark.parametrize("name", ["software", "hotels"])
def test_every_bundled_task_can_be_answered_from_a_rule_that_holds_on_its_day(name):
    scenario = read_scenario(Path(name))
    rules = {rule.id: rule for rule in scenario.rules}
    for task in scenario.tasks:
        for rule in (rules[needed] for needed in task.needs):
            assert (rule.added <= task.day, rule.is_stale(task.day)) == (True, False)
            assert rule.scope in ("", task.scope)
            assert task.answers[0] in rule.rule


@pytest.mark.slow
def test_a_trial_shows_that_the_model_needs_the_rule_with_the_answer(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCENARIO))
    line = ["eval", "playbook", "--scenario", str(tmp_path / "s.json"), "--trial", "0.5", "--sessions", "50"]
    stale, needed = CliRunner().invoke(app, line, catch_exceptions=False).stdout.splitlines()[-2:]
    assert stale.startswith("undecided") and stale.endswith("old (stale): Skip the login test.")
    assert needed.startswith("helps") and "oslo" in needed

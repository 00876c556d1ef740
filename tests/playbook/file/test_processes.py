"""Concurrent writers and killed writers."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

TODAY = ("--today", "2026-09-01")


def writers(*arguments):
    line = [sys.executable, Path(__file__).with_name("writers.py"), *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_turns_feedback_adds_and_curation_at_once_lose_and_double_nothing(book):
    book.write({"id": "a", "rule": "Be brief.", "pinned": True})
    writers("together", book.path, 15)
    entry = book.entries()["a"]
    assert (entry["used"], entry["helped"], entry["harmed"], len(book.entries())) == (60, 60, 15, 31)
    book.run("curate", "--apply")
    written = yaml.safe_load(book.path.read_text())[0]
    assert (written["used"], written["helped"], written["harmed"]) == (60, 60, 15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("curate", "--apply", *TODAY),
        ("restore", "pb-018", *TODAY),
        ("feedback", "helped", "pb-001", "pb-007"),
    ],
    ids=lambda command: command[0],
)
def test_a_kill_at_any_step_leaves_all_of_a_change_or_none(sample, tmp_path, command):
    def state():
        return sample.json("list"), sample.json("list", "--archived")

    (tmp_path / "start").mkdir()
    sample.path = sample.path.rename(tmp_path / "start/playbook.yaml")
    if command[0] == "restore":
        sample.plan("--apply")
    sample.turn(scope="repo:shop / task:migrate", session="s")
    sample.run("feedback", "helped", "--session", "s")
    before = state()
    writers("killed", sample.path, *command)
    sample.run(*command)
    after, finished = state(), []
    for folder in sorted(tmp_path.glob("killed-*")):
        sample.path = folder / "playbook.yaml"
        assert yaml.safe_load(sample.path.read_text())
        found = state()
        assert found in (before, after)
        finished.append(found == after)
        if found == before:
            sample.run(*command)
        assert state() == after
    assert finished == sorted(finished)
    assert finished.count(True) > 1 and False in finished

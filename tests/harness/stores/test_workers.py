"""Processes that share nothing but the store."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def workers(*arguments):
    line = [sys.executable, "-W", "ignore::DeprecationWarning", Path(__file__).with_name("workers.py")]
    result = subprocess.run([*line, *arguments], capture_output=True, text=True, check=False, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_new_worker_on_a_new_machine_for_each_turn_does_as_one_process_would(durable, tmp_path):
    alone, fleet = zip(*workers("hand_over", durable.url, tmp_path), strict=True)
    assert fleet == alone
    entries = [entry for _, entry, *_ in fleet]
    assert entries[-1]["omitted"] or entries[-1]["tokens_after"] != entries[-1]["tokens_before"]
    assert len({tuple(entry["rules"]) for entry in entries}) == 1
    assert fleet[0][3] != fleet[-1][3], "feedback on other machines reaches new sessions"


def test_workers_create_the_tables_together_and_cannot_pass_a_limit(durable):
    served = [turn for turns in workers("race", durable.url) for turn in turns if turn]
    assert 15 <= len(set(served)) == len(served) == durable.builder().spent("s").turns <= 20


def test_a_fork_shares_no_connection_with_its_parent(durable):
    totals = sorted(total for process in workers("fork_while_busy", durable.url) for total in process)
    assert totals == list(range(1, len(totals) + 1))

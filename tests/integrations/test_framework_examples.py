import runpy
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
def test_an_agent_outgrows_its_budget_and_recalls(framework, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    names = runpy.run_path(str(ROOT / "examples" / f"{framework}_agent.py"))
    last = names["entries"][-1]
    assert last.tokens <= last.budget < sum(last.tokens_before.values())
    assert "The history still has all 18 messages." in capsys.readouterr().out
    result = names.get("state") or names["result"]
    assert "[m2 result of read_log] day 1" in repr(getattr(result, "all_messages", lambda: result)())


def test_the_spans_and_metrics_of_a_turn_are_printed():
    line = [sys.executable, ROOT / "examples" / "traces.py"]
    said = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert all(
        f'"{name}"' in said for name in ("turnbudget.turn", "chat stand-in", "gen_ai.client.token.usage")
    )

"""The manual's code and the examples run."""

import json
import re
import runpy

import pytest

from support import ROOT, command
from turnbudget import read_ledger

CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if CODE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile("\n".join(CODE.findall(page.read_text())), str(page), "exec"), names)
    assert len(names) > 2


def test_the_digest_in_the_manual_is_a_real_one():
    options = ["--budget=1900", "--policy=auto", "--counter=gpt-4o", "--json"]
    sent = json.loads(command("build", ROOT / "fixtures" / "agent.json", *options).stdout)["messages"]
    assert f"```text\n{sent[2]['content']}\n```" in (ROOT / "docs" / "auto.md").read_text()


def test_the_wrapped_conversation_is_counted_as_the_model_counts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "conversation.py"))
    entries = list(read_ledger("out/ledger.jsonl"))
    assert len(entries) == 3
    for entry in entries:
        assert (
            entry.usage.input_tokens == entry.tokens <= entry.budget < 512 < sum(entry.tokens_before.values())
        )

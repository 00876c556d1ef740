import gzip
import json

import pytest

from support import ROOT, command

AGENT, CONVERSATION = ROOT / "fixtures" / "agent.json", ROOT / "fixtures" / "conversation.json"
FIT = ["--budget", 500, "--policy", "protected"]


def test_the_table_shows_the_context_the_fates_and_the_budget():
    done = command("build", AGENT, "--budget", 2500, "--policy", "summary")
    assert (done.returncode, done.stderr) == (0, "")
    for shown in ("<summary>", "folded", "tools", "of 2,500", "Outcome: compacted with provenance loss"):
        assert shown in done.stdout


def test_json_holds_the_request_and_its_entry():
    result = json.loads(command("build", CONVERSATION, *FIT, "--json").stdout)
    assert (result["version"], result["ledger"]["outcome"]) == (1, "fits")
    assert result["messages"][-1] == json.loads(CONVERSATION.read_text())["messages"][-1]


def test_a_lost_obligation_is_reported():
    done = command("build", CONVERSATION, "--budget", 200, "--policy", "recent")
    assert done.returncode == 0
    assert "Outcome: obligation lost: m3" in done.stdout and "obligation lost" in done.stderr


def test_a_file_reads_alike_however_it_was_saved(tmp_path):
    messages = json.loads(CONVERSATION.read_text())["messages"]
    lines = "\r\n\r\n".join(map(json.dumps, messages))
    (tmp_path / "a").write_bytes(gzip.compress(lines.encode("utf-16")))
    runs = [(CONVERSATION, None), (tmp_path / "a", None), ("-", "\ufeff" + json.dumps(messages))]
    sent = [
        json.loads(command("build", file, *FIT, "--json", input=text).stdout)["messages"]
        for file, text in runs
    ]
    assert sent[0] == sent[1] == sent[2]


def test_text_cannot_act_on_the_terminal():
    body = {
        "messages": [{"role": "user", "content": "[/bold] \x1b[2J \ud800"}],
        "records": [{"id": "\x1b", "text": "x"}],
    }
    done = command("build", "-", *FIT, input=json.dumps(body))
    assert "[/bold] \\x1b[2J \\ud800" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ('[\n{"role": }]', "line 2: not valid JSON"),
        ('[{"role": "tool", "content": "x"}]', "message m0: a tool result needs the id"),
        ('{"id": "a", "messages": []}\n{"id": "b", "messages": []}', "choose one with --id: a, b"),
        pytest.param(json.dumps([{"role": "user", "content": "word " * 900}]), "budget is 500", id="too big"),
    ],
)
def test_failure_is_a_plain_message(text, cause):
    done = command("build", "-", *FIT, input=text)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ") and cause in done.stderr

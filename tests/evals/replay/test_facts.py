import gzip
import json
import re
import runpy
from pathlib import Path

import pytest

from support import FORMATS, ROOT, SHARED, as_dict, dialogue, needs_shared
from support.replays import EARLY, FACTS, LATE, WINDOW, first_comparison, move, replay, run_eval, save
from turnbudget import InvalidInput
from turnbudget.evals.replay.facts import read_labels
from turnbudget.evals.replay.run import read_runs
from turnbudget.evals.replay.sent import shows
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.files.recordings import read_recordings
from turnbudget.harness.request.transcript import Transcript

pytestmark = pytest.mark.usefixtures("labelled_run")
CHARS = Counter("chars", len)


def only_row(*options):
    (row,) = first_comparison(replay(*options, "--json"))["policies"]
    return row


@pytest.mark.parametrize(
    ("text", "evidence", "expected"),
    [
        ("The  PORT:\n5433.", [["the port 5433"]], True),
        ("port 54331", [["port 5433"]], False),
        ("The limit is 5.2 now.", [["limit is 5"], ["2 now"]], False),
        ("The offset is -5.", [["offset is 5"]], False),
        ("The offset is -5.2.", [["offset is -5.2"]], True),
        ("Try again in 5-10 minutes, on 2026-01-05.", [["10 minutes", "2026/01/05"]], True),
        ("a_port 5433", [["port 5433"]], False),
        ("port 5433", [["port", "host"]], False),
        ("port 5433", [["host"], ["5433", "port"]], True),
        ('{"note": "first\\nsecond caf\\u00e9"}', [["first second café"]], True),
        ("数据库的端口是5433。", [["端口是5433"]], True),
        ("काम", [["कीमा"]], False),
    ],
)
def test_evidence_is_matched_as_whole_words(text, evidence, expected):
    messages = Transcript().reread([{"role": "user", "content": text}], CHARS).messages
    assert shows(messages, evidence) is expected


def test_evidence_may_be_in_a_call(chat):
    run = [chat.user("Go."), *chat.step("ok", tool="scale", arguments={"replicas": 10, "zone": "Süd"})]
    assert shows(Transcript().reread(run, CHARS).messages, [['scale {"replicas": 10', "Süd"]])


def test_a_lost_fact_is_counted_and_traced(chat):
    save("runs.jsonl", {"id": "move", "messages": [as_dict(message) for message in move(chat)]})
    result = first_comparison(replay(*WINDOW, "--misses", "--json"))
    (row,) = result["policies"]
    (miss,) = row["misses"]
    assert (result["untrimmed"]["kept"], row["kept"]) == (1, 0.5)
    assert (miss["run"], miss["turn"], miss["what"], miss["text"]) == ("move", 17, "fact", "Which port?")
    assert re.fullmatch(r"last sent at turn \d+; m2 omitted \(.+\)", miss["why"])


def test_a_lost_value_is_listed_and_the_text_stays_text():
    run = [*move(), *FORMATS["openai"].step("ok", arguments={"id": "ORD-4471"})]
    run[2]["content"] += " ORD-4471"
    save("runs.jsonl", {"id": "move", "messages": run})
    save("facts.jsonl", {"id": "move", "facts": [{**EARLY, "question": "[red]Port?\x1b[2J\nPassed."}]})
    shown = replay(*WINDOW, "--misses").stdout
    assert "move, turn 17, value: ORD-4471" in shown
    assert r"move, turn 19, fact: [red]Port?\x1b[2J\nPassed. -> 5433" in shown


@pytest.mark.parametrize(("policy", "cause"), [("full", "was refused"), ("recent", "without the whole task")])
def test_an_unusable_request_keeps_nothing(policy, cause):
    row = only_row("--policy", policy, "--counter=chars", "--budget=1500", "--misses")
    assert row["kept"] == 0
    assert cause in row["misses"][-1]["why"]


def test_a_share_is_of_the_history_up_to_the_labelled_turn():
    long_tail = [m for i in range(30) for m in FORMATS["openai"].step("x " * 200, tag=f"t{i}")]
    save("runs.jsonl", {"id": "move", "messages": [*move(), *long_tail]})
    save("facts.jsonl", {**FACTS, "turn": 17})
    assert only_row("--policy=protected", "--counter=chars")["kept"] == 0.5


def test_facts_change_no_other_score():
    without = first_comparison(run_eval("replay", "runs.jsonl", *WINDOW, "--json"))["policies"][0]
    assert only_row(*WINDOW) == {**without, "kept": 0.5}


def test_a_chat_is_scored_without_facts():
    save("chat.json", dialogue(FORMATS["openai"], 8))
    result = first_comparison(run_eval("replay", "chat.json", "--policy=protected", "--budget=400", "--json"))
    (row,) = result["policies"]
    assert row["ready"] is None
    assert 0 < row["said"] < result["untrimmed"]["said"] == 1


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([[]], "there are no facts"),
        ([FACTS, {**FACTS, "id": "other"}], "line 2: no run has the id 'other'; the first ids are move"),
        ([FACTS, {**FACTS, "turn": 17}], "line 2: turn 17 of 'move' is labelled twice"),
        ([{**FACTS, "version": 2}], "in format 2, and this turnbudget reads up to 1"),
        ([{**FACTS, "turn": 99}], "turn 99 is past the end of the run, which has 17 messages"),
        ([{**FACTS, "turn": 4}], "within a step or the opening; the next is 5"),
        ([{**FACTS, "turn": 5}], "does not show 'Only the orders are left' by that turn"),
        ([{**FACTS, "facts": []}], "facts: List should have at least 1"),
        ([{**FACTS, "facts": [{**LATE, "evidence": [[]]}]}], r"evidence\[0\]: List should have at least 1"),
        ([{**FACTS, "facts": [{**LATE, "evidence": [["..."]]}]}], "must hold a word or a number"),
        ([{**FACTS, "trun": 5}], "trun: unknown key"),
        ([{"id": "move", "messages": []}], "expected a JSON object with id, turn and facts"),
    ],
)
def test_facts_that_cannot_be_used_are_named(lines, cause):
    save("facts.jsonl", *lines)
    with pytest.raises(InvalidInput, match=f"facts.jsonl.*{cause}"):
        replay(*WINDOW)


def test_runs_are_chosen_by_an_id_that_is_theirs_alone():
    save("runs.jsonl", *({"id": name, "messages": move()} for name in ("move", "bare")))
    assert json.loads(replay(*WINDOW, "--id=move", "--json").stdout)["runs"] == 1
    with pytest.raises(InvalidInput, match="has no facts for bare"):
        replay(*WINDOW, "--id=bare")
    with pytest.raises(InvalidInput, match="no run has the id 'mvoe'"):
        replay(*WINDOW, "--id=mvoe")
    save("runs.jsonl", *[{"id": "move", "messages": move()}] * 2)
    with pytest.raises(InvalidInput, match="2 runs have the id 'move'"):
        replay(*WINDOW)


def test_a_file_as_windows_saves_it_reads_the_same():
    clean = only_row(*WINDOW)
    Path("facts.jsonl").write_text(json.dumps([FACTS], indent=2) + "\n\n", encoding="utf-16", newline="\r\n")
    assert only_row(*WINDOW) == clean


@pytest.mark.slow
def test_the_bundled_runs_tell_policies_apart():
    done = run_eval("replay")
    kept = dict(re.findall(r"^(\w+) +([\d.]+)%(?: +[\d.]+%){2,3}$", done.stdout, re.MULTILINE))
    assert done.exit_code == 0 and "Facts: 40 (model-labelled)" in done.stdout
    assert float(kept["auto"]) > float(kept["protected"]) + 30


@pytest.mark.slow
def test_the_example_shows_what_each_policy_forgot_of_a_long_session_and_its_bill(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "compare.py"), run_name="__main__")
    shown = capsys.readouterr().out
    rows = re.findall(r"^([a-z ]+?) +(\d+) of 24 .* ([\d,]+) +\$([\d.]+)$", shown, re.MULTILINE)
    kept = {name: int(facts) for name, facts, _, _ in rows}
    tokens = {name: int(mean.replace(",", "")) for name, _, mean, _ in rows}
    bills = {name: float(bill) for name, _, _, bill in rows}
    assert kept["everything"] == 24 and kept["auto"] > kept["sliding window"]
    assert tokens["everything"] > 2 * 60_000 and bills["auto"] < bills["everything"]
    assert all(f"{name} forgot {24 - kept[name]}" in shown for name in ("auto", "sliding window"))
    assert len(shown.splitlines()) <= 24 and max(map(len, shown.splitlines())) <= 80

    session = json.loads((tmp_path / "out" / "long_session.json").read_text())
    first_line = Path(gzip.__file__).read_text().splitlines()[0]
    assert any((message["content"] or "").startswith(f"1\t{first_line}") for message in session["messages"])


@needs_shared
async def test_the_outside_facts_are_read_as_they_are():
    runs = read_recordings(SHARED / "data" / "agents" / "retail.jsonl.gz")
    labels = read_labels(SHARED / "data" / "handover" / "retail.jsonl", runs)
    labelled = [run for run in runs if run.id in {label.line.id for label in labels}]
    recorded = await read_runs(labelled, "chars", labels)
    assert sum(len(turn.facts) for run in recorded for turn in run.labelled) == 93

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from support import FORMATS, ROOT, SHARED, command, needs_shared, prose
from support.replays import run_eval, save
from turnbudget import ContextBuilder
from turnbudget.evals.replay.display import draw
from turnbudget.evals.replay.run import replay_all
from turnbudget.evals.replay.sent import copied_values, handles_in
from turnbudget.evals.replay.settings import Limit, ReplaySettings, installed_policies
from turnbudget.harness.conversation.items import Call
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.recordings import read_recordings
from turnbudget.harness.files.runs import Recording
from turnbudget.testing import assert_visible

PRICES = {"price": 1_000_000, "cache_read": 0.1, "cache_write": 1.25}


def settings(*policies, **changes):
    options = {"limits": [{"budget": 1500}], "counter": "chars", "prices": PRICES, "tools": True}
    return ReplaySettings.parse({"policies": policies, **options, **changes}, source="options")


async def replayed(messages, *policies, **changes):
    (comparison,) = (
        await replay_all([Recording("run", messages)], settings(*policies, **changes))
    ).comparisons
    return comparison


def run_needing(chat, value="ORD-4471", task="Find the order.", aside=""):
    """The first result, m2, holds a value. The last call uses `value`, long after."""
    between = [m for i in range(6) for m in chat.step(aside + prose(60), arguments={"page": i}, tag=f"s{i}")]
    found = chat.step(f"{prose(60)} ORD-4471", arguments={"page": "first"})
    return [chat.user(task), *found, *between, *chat.step("Done.", arguments={"order": {"ids": [value]}})]


def reach(row):
    return row.visible, row.recoverable, row.lost


async def test_a_value_is_visible_or_behind_a_handle_or_lost(chat):
    policies = ("mask(keep=1)", "protected", "mask(keep=1, placeholders={'lookup': 'gone'})")
    result = await replayed(run_needing(chat), *policies)
    rows = {row.policy: row for row in result.policies}
    assert result.turns_needing_values == 1
    assert (reach(result.untrimmed), result.untrimmed.fit) == ((1, 0, 0), 0)
    assert [reach(rows[policy]) for policy in policies] == [(0, 1, 0), (0, 0, 1), (0, 0, 1)]
    assert all((row.fit, row.ready) == (1, 0) and row.mean_tokens <= 1500 for row in result.policies)


@pytest.mark.parametrize(("handle", "expected"), [("m1..m4", (0, 1, 0)), ("m3..m9", (0, 0, 1))])
async def test_a_range_must_cover_the_message(chat, handle, expected):
    (row,) = (
        await replayed(run_needing(chat), f"mask(keep=1, placeholders={{'lookup': 'see {handle}'}})")
    ).policies
    assert reach(row) == expected


async def test_a_request_without_the_tool_that_is_called_next_does_not_fit(chat):
    tools = [{"name": name, "description": prose(20), "input_schema": {}} for name in ("order", "lookup")]
    run = Recording("run", [chat.user("Find the order."), *chat.step("ok")], tools)
    limits = [{"budget": 200}]
    (comparison,) = (await replay_all([run], settings("tools(allowance=150)", limits=limits))).comparisons
    (row,) = comparison.policies
    assert (row.fit, row.refused) == (0, 0) and row.mean_tokens <= 200


async def test_the_runs_own_words_are_no_handles(chat):
    (row,) = (await replayed(run_needing(chat, aside="40 m2 of tiles. "), "protected")).policies
    assert reach(row) == (0, 0, 1)


async def test_what_recall_would_not_return_is_lost():
    chat = FORMATS["openai"]
    run = run_needing(chat)
    run[1:3] = chat.step(f"{prose(60)} ORD-4471", tool="recall", arguments={"page": 1})
    assert reach((await replayed(run, "mask(keep=1)")).policies[0]) == (0, 0, 1)


@pytest.mark.parametrize("options", [{"value": "NEW-9000"}, {"task": "Find ORD-4471."}])
async def test_a_value_that_is_invented_or_in_the_task_is_not_counted(chat, options):
    result = await replayed(run_needing(chat, **options), "protected")
    assert (result.turns_needing_values, result.policies[0].ready) == (0, None)


async def test_losing_the_task_is_not_a_fit(chat):
    kept, dropped = (await replayed(run_needing(chat), "recent", "protected")).policies
    assert (kept.policy, kept.fit, dropped.fit, dropped.refused) == ("protected", 1, 0, 0)


async def test_a_refusal_is_a_miss_and_saves_nothing(chat):
    result = await replayed(run_needing(chat), "full")
    (row,) = result.policies
    assert (row.refused, row.fit, row.lost) == (result.turns_over_budget, 0, 1)
    assert (row.relative_cost, row.cost) == (1, result.untrimmed.cost)
    assert "the budget is 1,500" in row.first_refusal


async def test_only_an_unchanged_prefix_is_priced_as_cached(chat):
    said = [("t", 100), ("a", 10), ("b", 20), ("c", 30), ("d", 40), ("e", 1)]
    run = [(chat.assistant if at % 2 else chat.user)(letter * n) for at, (letter, n) in enumerate(said)]
    result = await replayed(run, "recent", limits=[{"budget": 150}])
    assert result.untrimmed.cost_by_turn == pytest.approx([125, 125 + 10 + 37.5, 172.5 + 13 + 87.5])
    (row,) = result.policies
    last_size = 3 * row.mean_tokens - 100 - 130
    assert row.cost == pytest.approx(172.5 + 1.25 * last_size, abs=0.2)


def test_a_share_is_of_what_follows_the_opening():
    run = SimpleNamespace(opening_tokens=1000)
    assert [Limit(share=0.25).budget_for(run, whole) for whole in (9000, 1100)] == [3000, 1400]
    swept = settings("mask", limits=[{"share": 0.5}], plots=True).played
    assert [limit.share for limit in swept] == [0.5, 0.25, 0.75, 1]


def test_values_and_handles_are_found():
    arguments = json.dumps(
        {"shell_command": "Please open src/app.py,\nthen getUser(77123) or 42.", "n": [1.2345]}
    )
    assert copied_values(Call("c", "run", arguments)) == {"src/app.py", "getUser", "77123", "1.2345"}
    assert copied_values(Call("c", "run", '{"id": "ORD-4471')) == {"ORD-4471"}
    assert handles_in("[m2..m40] m7: item3 m8x") == {range(2, 41), range(7, 8)}


@pytest.mark.parametrize(
    ("policies", "changes", "cause"),
    [
        (["psychic"], {}, "unknown policy 'psychic'"),
        (["mask", "mask"], {}, "'mask' appears twice"),
        (["mask"], {"limits": [{"budget": 9}, {"share": 0.5}]}, "not both"),
        (["mask"], {"limits": [{"share": 25}]}, "share: Input should be less than or equal to 1"),
        (["mask"], {"limits": [{"budget": 0}]}, "budget: Input should be greater than 0"),
        (["mask"], {"prices": {**PRICES, "price": float("nan")}}, "price: Input should be a finite"),
        (["mask"], {"counter": "abacus"}, "unknown counter"),
    ],
)
async def test_bad_settings_are_named(policies, changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        await replayed(run_needing(FORMATS["openai"]), *policies, **changes)


async def test_bad_runs_are_named(chat):
    with pytest.raises(InvalidInput, match="nothing to replay"):
        await replayed([chat.user("Hello?")], "mask")
    with pytest.raises(InvalidInput, match="conversation run: message m1: a tool result must follow"):
        await replayed([chat.user("Hello?"), chat.step("orphan")[1]], "mask")


async def test_the_plots_text_stays_text(tmp_path):
    policy = "mask(tools=['$<b>&$'])"
    run = Recording("run", run_needing(FORMATS["openai"]))
    draw(await replay_all([run], settings(policy, plots=True)), tmp_path / "plot.svg")
    texts = {node.text for node in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")}
    assert {policy, "untrimmed", "Growth of cost at budget 1,500"} <= texts


def test_the_command_shows_every_policy_on_a_file_in_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    done = command("eval", "replay", ROOT / "fixtures" / "agent.json")
    assert done.returncode == 0, done.stderr
    assert {"auto", "mask", "recent"} <= set(installed_policies())
    assert all(f"\n{policy} " in done.stdout for policy in ["(untrimmed)", *installed_policies()])
    assert "not task success" in done.stdout
    assert "give --facts" in " ".join(done.stdout.split())
    assert "…" not in done.stdout


@pytest.mark.parametrize(("budget", "is_tested"), [(300, True), (10**6, False)])
def test_the_tables_explain_only_what_they_show(tmp_path, budget, is_tested):
    chat = FORMATS["openai"]
    talk = [chat.user("Plan the move."), chat.user("Never book a Friday."), *run_needing(chat)[1:]]
    runs = save(tmp_path / "runs.jsonl", {"messages": talk})
    shown = " ".join(run_eval("replay", runs, "--policy", "protected", "--budget", budget).stdout.split())
    assert ("told said" in shown, "said: " in shown) == (is_tested, is_tested)
    assert ("lower --budget" in shown) != is_tested


@pytest.mark.parametrize(("path", "cause"), [(("absent",), "absent: [Nn]o such"), (("-",), "is not one")])
def test_days_without_a_folder_names_what_is_wrong(path, cause):
    with pytest.raises(InvalidInput, match=cause):
        run_eval("replay", *path, "--days", 7)


def test_the_command_writes_json_and_a_plot(tmp_path):
    runs = [{"id": name, "messages": run_needing(FORMATS[name])} for name in ("openai", "anthropic")]
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
    options = ("--policy", "mask", "--budget", 500, "--budget", 900, "--cache-read", 1, "--cache-write", 1)
    done = command("eval", "replay", "runs.jsonl", *options, "--json", "--plot", "new/p.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["version"], result["runs"], result["turns"]) == (2, 2, 16)
    assert [each["limit"]["budget"] for each in result["comparisons"]] == [500, 900]
    (row,) = result["comparisons"][0]["policies"]
    assert row["cost"] == pytest.approx(16 * row["mean_tokens"] / 1e6, rel=1e-3)
    assert (tmp_path / "new" / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_plot_name_is_refused_before_the_replay(tmp_path):
    done = command("eval", "replay", "--policy", "mask", "--plot", "plot.txt", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "must end in one of .svg" in done.stderr


@needs_shared
@pytest.mark.parametrize("name", ["anthropic.jsonl", "coding-native-calls.jsonl.gz"])
async def test_recorded_runs_that_fit_cost_what_the_untrimmed_do(name):
    runs = read_recordings(SHARED / "data" / "agents" / name)[:3]
    (result,) = (await replay_all(runs, settings("mask", limits=[{"budget": 10**7}]))).comparisons
    assert result.policies[0].cost_by_turn == result.untrimmed.cost_by_turn
    # Claude caches no request as short as those that were recorded of it.
    assert (result.untrimmed.cached > 0) == (name != "anthropic.jsonl")


REPLY_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "description": prose(150)}}}


@pytest.mark.parametrize(
    "setting",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": REPLY_SCHEMA}}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": REPLY_SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": REPLY_SCHEMA}}},
        {"generationConfig": {"responseJsonSchema": REPLY_SCHEMA}},
    ],
)
def test_a_reply_schema_is_counted_and_takes_its_room(tmp_path, setting):
    asked = [{"role": "user", "content": "Why?"}]
    request = save(tmp_path / "request.json", {"messages": asked, **setting})
    run = save(
        tmp_path / "run.json", {"messages": [*asked, {"role": "assistant", "content": "So."}], **setting}
    )
    built = command("build", request, "--budget=9000", "--policy=full", "--json")
    size = sum(json.loads(built.stdout)["ledger"]["tokens_after"].values())

    def row(*options):
        replay = json.loads(run_eval("replay", run, "--policy=auto", "--json", *options).stdout)
        return replay["comparisons"][0]["policies"][0], replay["inputs"]["runs_sha256"]

    (whole, with_schema), (bare, without) = row(f"--budget={size}"), row(f"--budget={size}", "--no-tools")
    assert (whole["mean_tokens"], whole["refused"]) == (size, 0)
    assert row(f"--budget={size - 1}")[0]["refused"] == 1
    assert bare["mean_tokens"] < size - 100 and with_schema != without
    with pytest.raises(AssertionError, match="was refused"):
        assert_visible(ContextBuilder(size - 1, "auto"), run, "Why")

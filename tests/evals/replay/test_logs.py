"""The scores that need no labels, what the client paid, and the recommendation."""

import json

import pytest

from support import FORMATS, prose
from support.logs import PiLog, text
from support.replays import first_comparison, run_eval, save
from turnbudget.evals.replay import settings
from turnbudget.evals.replay.recommendation import recommend
from turnbudget.evals.replay.report import Replay

RULE, LINE = "Never book a room on a Friday", "total = price * nights + city_tax"
CHAT = FORMATS["openai"]


def booking(chat=CHAT, steps=12):
    """The user's rule comes early, and the last call edits a line of the first result."""
    between = [m for i in range(steps) for m in chat.step(prose(40, f"r{i}x"), tag=f"s{i}")]
    read = chat.step(f"    11\t{LINE}\n    12\treturn total", tag="read")
    edit = chat.step("Edited.", arguments={"old": LINE, "new": "total = 0"}, tag="edit")
    return [
        chat.user("Fix the booking page today."),
        *read,
        chat.assistant("And?"),
        chat.user(RULE),
        *between,
        *edit,
    ]


def replayed(tmp_path, run, *options):
    return run_eval("replay", save(tmp_path / "run.json", run), "--counter=chars", *options)


def rows(tmp_path, run, *options):
    ranking = first_comparison(replayed(tmp_path, run, "--json", "--price=1000000", *options))
    return {row["policy"]: row for row in (ranking["untrimmed"], ranking["client"], *ranking["policies"])}


def test_told_and_in_hand(tmp_path):
    found = rows(tmp_path, booking(), "--budget=1500", "--policy=protected", "--policy=mask")
    scores = {policy: (row["told"], row["in_hand"]) for policy, row in found.items()}
    assert scores == {"(untrimmed)": (1, 1), "(client)": (1, 1), "protected": (1, 0), "mask": (1, 0)}
    assert rows(tmp_path, booking(), "--budget=1500", "--policy=recent")["recent"]["told"] < 1


def test_a_result_is_not_something_that_the_user_told(tmp_path):
    found = rows(tmp_path, booking(FORMATS["anthropic"]), "--budget=2500", "--policy=mask")
    assert (found["mask"]["told"], found["mask"]["in_hand"]) == (1, 0)


def test_the_client_pays_for_its_own_requests_and_summary_and_for_a_lapse(tmp_path):
    talk = [CHAT.user("a" * 100), *(say("b" * 100) for _ in range(3) for say in (CHAT.assistant, CHAT.user))]
    run = {"messages": [*talk, CHAT.assistant("End.")], "times": [0, 1, 2, 3, 4, 5, 400, 401]}
    found = rows(
        tmp_path, run | {"compactions": [{"at": 4, "summary": "s" * 50}]}, "--budget=900", "--policy=full"
    )
    whole = 100 * 1.25 + (10 + 200 * 1.25) + (30 + 200 * 1.25) + 700 * 1.25
    client = 100 * 1.25 + (10 + 200 * 1.25) + (30 + 50 * 5 + 150 * 1.25) + 350 * 1.25
    assert (found["full"]["cost"], found["(client)"]["cost"]) == (pytest.approx(whole), pytest.approx(client))
    assert (found["full"]["bill"], found["full"]["relative_cost"]) == (round(whole / client, 3), 1)


@pytest.mark.filterwarnings("ignore:.*read as a pi log")
@pytest.mark.parametrize(("first_kept", "told"), [("e3", 1 / 2), ("e4", 0)])
def test_the_client_keeps_what_its_log_says_and_pays_the_reported_summary(tmp_path, first_kept, told):
    def client(summary_input):
        log = PiLog()
        for role, words in (("user", "Fix the booking page today."), ("assistant", "And?"), ("user", RULE)):
            log.say(role, [text(words)])
        log.step("a")
        log.add("compaction", summary="So far.", firstKeptEntryId=first_kept, usage={"input": summary_input})
        log.say("assistant", [text("Done.")])
        return rows(tmp_path, log.rows, "--budget=900", "--policy=full")["(client)"]

    assert client(100)["told"] == told
    assert client(300)["cost"] - client(100)["cost"] == pytest.approx(200 * 1.25)


def test_the_models_own_prices_apply_unless_others_are_given(tmp_path):
    run = {
        "model": "gpt-4o",
        "messages": [CHAT.user("a" * 2000), CHAT.assistant("b"), CHAT.user("c"), CHAT.assistant("d")],
    }

    def cost(*options):
        done = replayed(tmp_path, run, "--json", "--budget=9000", "--policy=full", *options)
        return pytest.approx(first_comparison(done)["untrimmed"]["cost"] * 1e6)

    assert cost() == 2002 * 2.5 + 2000 * 1.25
    assert cost("--price=1") == 2002 + 2000 * 0.5
    assert cost("--cache-read=0", "--cache-write=2") == 2002 * 5


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.setattr(settings, "RANGE", (3000, 6000, 10**6))
    return lambda messages: {"messages": messages, "times": list(range(len(messages)))}


@pytest.mark.slow
def test_logs_without_a_budget_end_on_one_that_saves_and_refuses_nothing(tmp_path, timed):
    run = timed(booking(steps=160)[:-2])
    replay = json.loads(replayed(tmp_path, run, "--json").stdout)
    bills = {each["limit"]["budget"]: each["policies"][0]["bill"] for each in replay["comparisons"]}
    assert list(bills) == [3000, 6000]
    budget = replay["recommendation"]["budget"]
    assert bills[budget] == min(bills.values()) < 0.95
    for each in replay["comparisons"]:
        each["policies"][0]["refused"] = int(each["limit"]["budget"] == budget)
    assert recommend(Replay(**replay).comparisons).budget != budget
    done = replayed(tmp_path, run)
    last = " ".join(done.stdout.split()).partition("Recommended: ")[2]
    assert done.exit_code == 0 and last.startswith(f"--budget {budget} --policy auto.")
    assert "% of what it did" in last and "100% of what the user said" in last


def test_it_says_when_nothing_saves_or_nothing_keeps_as_much(tmp_path, timed, monkeypatch):
    monkeypatch.setattr(settings, "RANGE", (3000, 6000))
    assert "No budget would save anything" in replayed(tmp_path, timed(booking(steps=9))).stdout
    lossy = replayed(tmp_path, timed(booking(steps=80)), "--policy=recent(fill=0.5)").stdout
    assert "No budget that saves keeps as much" in " ".join(lossy.split())


def test_a_gate_on_logs_still_takes_the_share(tmp_path, timed):
    done = replayed(tmp_path, timed(booking()), "--policy=auto", "--require=told>0.4", "--json")
    assert done.exit_code == 0 and first_comparison(done)["limit"]["share"] == 0.25


def test_an_old_baseline_of_logs_is_compared_in_all_but_cost(tmp_path, timed):
    run, options = timed(booking()) | {"model": "gpt-4o"}, ("--policy=mask", "--budget=2500")
    old = json.loads(replayed(tmp_path, run, *options, "--json").stdout)
    old |= {"version": 1, "prices": {"price": 1, "cache_read": 0.1, "cache_write": 1.25}}
    old["comparisons"][0]["policies"][0]["cost"] = 0
    with pytest.warns(UserWarning, match="no costs to compare"):
        done = replayed(tmp_path, run, *options, f"--baseline={save(tmp_path / 'old.json', old)}")
    assert done.exit_code == 0

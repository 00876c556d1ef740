"""A ledger's reports say what a figure holds, and what they cannot know."""

import json
from pathlib import Path

import pytest

from support import FORMATS, builder, tool_loop

LOOP = tool_loop(FORMATS["openai"], 20)


def play(session="s", **options):
    fitter = builder(300, "protected(fill=1)", ledger="l", **options)
    for turn in range(1, 21):
        fitter.build_sync(LOOP[: 2 + 2 * turn], session=session)
    return Path("l").read_text().splitlines(True)


def why(run, item):
    return json.loads(run("ledger", "l", "--why", item, "--json"))


def test_an_items_history_in_a_rotated_ledger_claims_no_more_than_it_holds(run, visit):
    lines = play()
    whole = why(run, "m8")
    left = whole["events"][-1]["turn"]
    assert whole["complete"] and f"left the context on turn {left}" in whole["answer"]
    for kept in (lines[: left - 2] + lines[left - 1 :], lines[left - 1 :]):
        Path("l").write_text("".join(kept))
        with pytest.warns(UserWarning, match=f"lacks turn {left - 1}, so the history of m8"):
            found = why(run, "m8")
        assert not found["complete"] and f"m8 was out of the context by turn {left}:" in found["answer"]
    assert "turns that it has do not name m0" in run("ledger", "l", "--why", "m0")
    run("ledger", "l", "--html", "out.html")
    said = visit(Path("out.html")).inner_text("#items-card")
    assert f"lacks turn {left - 1}" in said and "where it first appears" not in said


@pytest.mark.parametrize("session", ["s", None])
def test_a_session_is_advised_only_where_there_was_none(run, session):
    play(session)
    said = run("ledger", "l")
    assert "lower the policy's fill" in said and ("give a session" in said) == (session is None)


def test_the_page_has_the_terminals_mean_and_clips_no_label(run, visit):
    play(reserve=40)
    total = next(line for line in run("ledger", "l").splitlines() if line.startswith("total")).split()[-1]
    run("ledger", "l", "--html", "out.html")
    page = visit(Path("out.html"))
    assert page.inner_text(".tiles .figure") == total and "with 40 in reserve" in page.inner_text(".tiles")
    assert page.locator("#chart text").evaluate_all("all => all.every((text) => text.getBBox().x >= 0)")


@pytest.mark.parametrize(
    ("cause", "remedy"), [("system", "Most came from changed system text"), (None, "Most came with no cut")]
)
def test_the_advice_on_breaks_follows_the_tokens_lost_and_not_the_number_of_breaks(run, cause, remedy):
    entry = {"policy": "auto", "budget": 1200, "outcome": "fits", "tokens_after": {"messages": 1000}}
    early = {**entry, "prefix": {"broken": True, "cause": cause}}
    late = {**entry, "prefix": {"broken": True, "tokens": 900, "cause": cause and "rewrite"}}
    late["changes"] = [{"ids": ["m9"], "fate": "omitted"}]
    Path("l").write_text("".join(f"{json.dumps(each)}\n" for each in [early] * 4 + [late] * 6))
    (advice,) = json.loads(run("ledger", "l", "--json"))["advice"]
    assert "4,600 tokens came after a break" in advice["detail"] and remedy in advice["detail"]

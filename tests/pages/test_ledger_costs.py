"""Why did the bill rise? Each ledger here has one true cause, which must get the blame."""

import csv
import io
import json
import random
import re
import shutil
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from support import ROOT, builder, command, prose
from support.bills import CHAT, PRICES, converse, provider, two_days
from turnbudget import AuxiliaryCall, LedgerEntry, Prices, Usage, read_ledger
from turnbudget.harness.ledger.entry import TOKEN_COUNTS
from turnbudget.harness.prices import PriceList
from turnbudget.harness.reports.comparison import ComparedSide, compare
from turnbudget.harness.reports.rows import LedgerRow, period_between
from turnbudget.harness.reports.tables import LedgerTables
from turnbudget.policies import Drop

MEASURES = ("cost", "tokens", "uncached_tokens")
RELEASES = ("--compare", "release=old", "release=new")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return two_days(tmp_path_factory.mktemp("bills"))


def report(run, *arguments):
    return json.loads(run("ledger", *arguments, "--json"))


def table(run, *arguments):
    return list(csv.DictReader(io.StringIO(run("ledger", *arguments, "--csv"))))


def causes(found, measure="cost"):
    """Those that are not nothing, once they are seen to add up, digit for digit."""
    for each in MEASURES[found["change"]["cost"] is None :]:
        before, after, change = (Decimal(str(found[part][each])) for part in ("before", "after", "change"))
        assert sum(Decimal(str(cause[each] or 0)) for cause in found["causes"]) == change == after - before
    return {cause["cause"]: cause[measure] for cause in found["causes"] if cause[measure]}


class Asks:
    """Makes an auxiliary call on each turn that it is asked about."""

    def __init__(self, tokens):
        self.usage = Usage(input_tokens=tokens, output_tokens=tokens // 10)

    async def propose(self, view):
        view.report_call(AuxiliaryCall(purpose="summary", model="large", usage=self.usage))
        return [Drop([view.items[1].id], "old")]


def release(name, sessions=("small",), prices=PRICES, **conversation):
    fitter = builder(5000, prices=prices, ledger="l", labels={"release": name})
    for number, model in enumerate(sessions):
        converse(fitter, f"{name}{number}", model=model, **{"turns": 4, **conversation})


DEARER = {"small": Prices(input=60, output=200, cache_read=9)}


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({}, {"sessions": ["small"] * 3}, "turns"),
        ({"sessions": ["small", "large"]}, {"sessions": ["small", "small", "large"]}, "turns"),
        ({}, {"size": 120}, "request_size"),
        ({}, {"clock": True}, "cache"),
        ({}, {"reply_tokens": 90}, "output"),
        ({}, {"prices": DEARER}, "prices"),
        ({}, {"sessions": ["large"]}, "model_mix"),
        ({"sessions": ["small", "small", "large"]}, {"sessions": ["small", "large", "large"]}, "model_mix"),
    ],
)
def test_the_one_true_cause_gets_all_of_the_blame_either_way(run, before, after, cause):
    release("old", **before)
    release("new", **after)
    found, back = report(run, "l", *RELEASES), report(run, "l", "--compare", "release=new", "release=old")
    spent = [e.spend.cost * (1 if e.labels["release"] == "new" else -1) for e in read_ledger("l")]
    assert causes(found) == {cause: pytest.approx(sum(spent), abs=1e-6)} and sum(spent) > 0
    assert causes(back) == {cause: -found["change"]["cost"]}
    assert "rose" in found["answer"] and "fell" in back["answer"] and not found["notes"]


def test_only_the_commonest_models_are_held_and_the_causes_still_add_up(run, monkeypatch):
    release("old", sessions=["small", "small", "large"])
    release("new", sessions=["small", "small", "small", "large", "large"])
    whole = report(run, "l", *RELEASES)
    monkeypatch.setattr("turnbudget.harness.reports.causes.NAMES", 1)
    found = report(run, "l", *RELEASES)
    assert found["after"] == whole["after"] | {"models": {"small": 12}}
    assert found["change"] == whole["change"] and "not_itemised" in causes(found)


def test_input_that_is_new_is_no_lost_cache_although_the_cached_share_falls(run):
    for name, size in (("old", 10), ("new", 400)):
        call = builder(900, prices=PRICES, ledger="l", labels={"release": name}).wrap(provider())
        for number in range(4):
            call([CHAT.system(prose(100)), CHAT.user(prose(size, f"q{number}"))], model="small")
    assert list(causes(report(run, "l", *RELEASES))) == ["request_size"]


def test_a_cache_that_the_provider_lost_is_not_put_down_to_the_prompt(run):
    release("old")
    release("new", cached=False)
    found = report(run, "l", *RELEASES)
    assert list(causes(found)) == ["cache"] and "broke no more often" in found["answer"]


def test_auxiliary_calls_are_blamed_and_billed_to_their_own_model(run):
    history = [CHAT.user("Go."), CHAT.assistant(prose(200)), CHAT.user("Go on.")]
    for name, tokens in (("old", 100), ("new", 900)):
        fitter = builder(100, Asks(tokens), prices=PRICES, ledger="l", labels={"release": name})
        fitter.wrap(provider())(history, model="small")
    assert causes(report(run, "l", *RELEASES)) == {"auxiliary": (800 * 150 + 80 * 750) / 1e6}
    large, small = report(run, "l", "--by", "model")["groups"]
    assert (large["name"], large["turns"], large["tokens"], large["cost"]) == ("large", 0, 1100, 0.225)
    assert (small["turns"], small["auxiliary_tokens"]) == (2, 0)
    by_turn = report(run, "l", "--compare", "model=small", "model=small")
    assert by_turn["after"]["auxiliary_tokens"] == 1100 and "count with their turn" in by_turn["notes"][-1]


def test_turns_that_failed_unbilled_change_nothing(run):
    release("old")
    release("new")
    with pytest.raises(ZeroDivisionError):
        builder(99, ledger="l", labels={"release": "new"}).wrap(lambda _: 1 / 0)([CHAT.user("Hi.")])
    found = report(run, "l", *RELEASES)
    assert not causes(found) and "stayed the same" in found["answer"]


def test_without_prices_lost_cache_shows_in_the_uncached_tokens(run):
    release("old", prices=None)
    release("new", prices=None, clock=True)
    found = report(run, "l", *RELEASES)
    assert list(causes(found, "uncached_tokens")) == ["cache"] and not causes(found, "tokens")
    assert "main cause: lost cache" in found["answer"] and "No entry has a cost" in found["notes"][0]


def as_released(line):
    fields = json.loads(line)
    del fields["costs"]
    fields["prefix"].pop("cause", None)
    return json.dumps(fields) + "\n"


def test_a_cost_that_was_recorded_only_as_a_whole_is_not_split_by_guesswork(run):
    release("old")
    release("new", clock=True)
    whole, lines = causes(report(run, "l", *RELEASES)), Path("l").read_text().splitlines(True)
    Path("l").write_text("".join(map(as_released, lines)))
    found = report(run, "l", *RELEASES)
    assert causes(found) == {"not_itemised": whole["cache"]} and "only as a whole" in found["notes"][0]
    assert "cannot split that cost. In uncached tokens, the main cause: lost cache" in found["answer"]
    assert "Lost cache unknown 0 +" in " ".join(run("ledger", "l", *RELEASES).split())
    assert "cause unknown (3)" in run("ledger", "l")
    Path("l").write_text("".join([*lines[:2], *map(as_released, lines[2:])]))
    assert causes(report(run, "l", *RELEASES)) == {"not_itemised": whole["cache"]}


@pytest.mark.filterwarnings("ignore:In release=new")
@pytest.mark.parametrize("unpriced", [["new"], ["small", "new"]], ids=["all", "some"])
def test_turns_without_a_price_are_not_free(run, unpriced):
    release("old")
    release("new", unpriced)
    found = report(run, "l", *RELEASES)
    assert found["change"]["cost"] is found["after"]["cost"] is None and found["before"]["cost"] > 0
    assert found["answer"].startswith("The change in cost is unknown, as turns in release=new had no price.")
    assert "4 turns had no price" in found["notes"][0] and table(run, "l", *RELEASES)[-1]["cost"] == ""
    for said in (run("ledger", "l", *RELEASES), run("ledger", "l", *RELEASES, "--html", "-")):
        assert found["answer"] in said and "cost fell" not in said
    assert "new unknown 4 " in " ".join(run("ledger", "l", "--by", "model").split())
    assert " + unknown" in run("ledger", "l") and table(run, "l")[-1]["cost"] == ""


def test_a_model_whose_price_is_nothing_is_free(run):
    release("old")
    release("new", prices=Prices(input=0, output=0))
    assert re.match(r"The cost fell by [\d.]+ \(100%\)", report(run, "l", *RELEASES)["answer"])


def test_the_first_releases_ledger_has_every_view(run):
    shutil.copy(ROOT / "tests/stored_formats/v1/ledger.jsonl", "l")
    spend = report(run, "l")["spend"]
    for by in ("session", "tenant", "model", "day"):
        total = report(run, "l", "--by", by)["total"]
        assert (total["tokens"], total["cost"]) == (spend["total"], spend["cost"])
    assert causes(report(run, "l", "--compare", "..2026-12-25T09:46:06.488", "2026-12-25T09:46:06.488.."))
    assert "can be grouped by session, tenant, model, day" in run("ledger", "l", "--by", "release")


@pytest.mark.parametrize("seed", range(40))
def test_the_causes_add_up_whatever_changed(seed):
    chance, rows = random.Random(seed), []
    for side in "ab":
        prices = PriceList(
            {m: Prices(**{k: chance.random() * 90 for k in vars(PRICES["small"])}) for m in "xy"}
        )
        for _ in range(chance.randint(1, 6)):
            model, counts = (
                chance.choice("xy" if seed % 4 else "xyz"),
                [chance.choice([0, chance.randrange(9000)]) for _ in range(4)],
            )
            usage = Usage(**dict(zip(TOKEN_COUNTS[:4], [sum(counts), *counts[1:]], strict=True)))
            spend = {"turns": 1, "tokens": sum(counts) + counts[1], "cost": prices.cost(model, usage) or 0}
            fields = {"model": model, "usage": usage, "spend": spend, "costs": prices.costs(model, usage)}
            rows.append(LedgerRow(LedgerEntry(policy="p", budget=1, labels={"side": side}, **fields), 1))
    with LedgerTables() as ledger:
        found = compare(ledger.load(rows), [ComparedSide("side=a"), ComparedSide("side=b")])
    assert (found["change"]["cost"] is None) == any(row.entry.model == "z" for row in rows)
    assert all("not_itemised" not in causes(found, measure) for measure in MEASURES)
    assert not {"cache", "prices"} & set(causes(found, "tokens"))


@pytest.mark.parametrize("by", ["session", "tenant", "model", "day", "release", "agent"])
def test_groups_add_up_to_the_summary_with_the_dearest_first(run, log, by):
    whole, groups = report(run, log), report(run, log, "--by", by)["groups"]
    expected = {"turns": whole["turns"], "cache_breaks": whole["cache_breaks"], **whole["spend"]}
    expected |= {"tokens": whole["spend"]["total"], "cache_read_tokens": whole["counts"]["cached"]}
    for name in ("turns", "tokens", "cache_read_tokens", "cache_breaks", "cost"):
        assert sum(group[name] for group in groups) == pytest.approx(expected[name])
    assert [g["cost"] for g in groups] == sorted((g["cost"] for g in groups), reverse=True)
    if by == "session":
        own = report(run, log, "--session", "long")["spend"]
        first = [groups[0][name] for name in ("tenant", "name", "tokens", "cost")]
        assert first == ["acme", "long", own["total"], own["cost"]] and len(groups) == 17


def test_the_terminal_the_json_and_the_csv_say_the_same(run, log):
    groups, printed = report(run, log, "--by", "agent")["groups"], run("ledger", log, "--by", "agent")
    for group, row in zip(groups, table(run, log, "--by", "agent"), strict=True):
        assert row == {"version": "2", **{k: "" if v is None else str(v) for k, v in group.items()}}
        figures = "{cost:.4f} {turns} {tokens:,} {cached_share:.0%} {cache_breaks}".format(**group)
        assert f"{group['name'] or '(no agent)'} {figures}" in " ".join(printed.split())
    days = ("--compare", "2026-03-01", "2026-03-02")
    found, printed = report(run, log, *days), run("ledger", log, *days)
    *steps, last = (Decimal(row["cost"]) for row in table(run, log, *days))
    assert sum(steps) == last == Decimal(str(found["after"]["cost"]))
    assert found["answer"] in printed and f"{causes(found)['cache']:+.{found['decimals']}f}" in printed
    assert "lost cache" in found["answer"] and "(system text changed) went from 0 to 40" in found["answer"]
    assert causes(report(run, log, "--compare", "release=1.4", "release=1.5")) == causes(found)
    row = table(run, log)[-1]
    assert list(row)[-5:] == ["duration_ms", "cache_break_cause", "response_id", "labels", "rebuilt_after"]
    assert json.loads(row["labels"]) == {"release": "1.5", "agent": "agent1"}
    assert row["cache_break_cause"] == "system" and row["response_id"].startswith("chatcmpl-")
    assert "Most came from changed system text" in run("ledger", log)


@pytest.mark.parametrize(
    ("options", "turns"),
    [
        (["--since", "2026-03-02"], 48),
        (["--until", "2026-03-01"], 69),
        (["--until", "9999-12-31"], 117),
        (["--since", "2026-03-02", "--until", "2026-03-02T08:10"], 10),
        (["--since", "2026-03-02T10:40+02:00"], 8),
    ],
)
def test_a_period_narrows_every_report(run, log, options, turns):
    assert report(run, log, *options)["turns"] == turns
    assert report(run, log, "--by", "day", *options)["total"]["turns"] == turns
    assert sum(row["kind"] == "turn" for row in table(run, log, *options)) == turns


def test_an_age_counts_back_from_now():
    now = datetime.now(UTC)
    assert [period_between("3h", "90m").holds(now - timedelta(hours=h)) for h in (4, 2, 1)] == [0, 1, 0]
    assert period_between("yesterday", None).holds(now - timedelta(hours=23))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--by", "relase"], "no entry has the label 'relase'; this ledger can be grouped by session, "),
        (["--since", "01/02/2026"], "'01/02/2026' is not a time"),
        (["--since", "2026-03-02", "--until", "2026-03-01"], "there is no time from"),
        (["--since", "2027-01-01"], "holds no entry from 2027-01-01 00:00:00 UTC"),
        (["--compare", "1.4", "1.5"], "write NAME=VALUE"),
        (["--compare", "release=1.4", "release=2"], "no entry for release=2"),
        (["--compare", "2026-03-01T08:00", "2026-03-02"], "is a moment"),
        (["--by", "release", "--compare", "1.4", "1.5"], "--compare release=A release=B"),
        (["--by", "day", "--follow"], "--follow cannot go with --by"),
    ],
)
def test_a_question_without_an_answer_gets_a_plain_message(run, log, options, cause):
    assert cause in run("ledger", log, *options)


def test_a_label_stays_text(run, visit):
    name, value = "<img>[/b]", "=1+1</script><img src=x>[/b]\x1b[2J\ud800"
    builder(50, ledger="l", labels={name: value}).build_sync([CHAT.user("Hi.")])
    sides = ["--compare", f"{name}={value}", f"{name}={value}"]
    for options in (["--by", name], sides, ["--turn", 1], ["--csv"]):
        assert "\x1b" not in (printed := run("ledger", "l", *options)) and "[/b]" in printed
    assert table(run, "l", "--by", name)[0]["name"].startswith("'=1+1")
    run("ledger", "l", "--by", name, *sides, "--html", "out.html")
    page = visit(Path("out.html"))
    assert "</script><img" in page.inner_text("#groups") and not page.locator("img").count()
    assert "The two sides overlap" in page.inner_text(".comparison:visible")


def test_a_page_is_the_same_from_a_pipe_and_notes_an_applications_lines(run, log, tmp_path):
    piped = command("ledger", "-", "--html", "-", input=f"Started.\n{log.read_text()}Stopped.\n").stdout
    assert "standard input: skipped 2 lines that are no ledger entry" in piped
    run("ledger", log, "--html", "out.html")
    sessions = [
        page[page.index("<template") : page.index("</main>")]
        for page in (piped, Path("out.html").read_text())
    ]
    assert sessions[0] == sessions[1]


LONG = "long (tenant acme)"


@pytest.fixture
def page(run, log, visit):
    run("ledger", log, "--html", "out.html")
    return visit(Path("out.html"))


def cells(page, selector):
    return page.locator(selector).evaluate_all(
        "all => all.map((row) => [...row.cells].map((c) => c.innerText))"
    )


def test_the_page_shows_the_chosen_sessions_spend_and_a_table_of_sessions(run, log, page, assert_readable):
    def assert_shows(*options):
        found, figures = report(run, log, *options), page.locator(".tiles .figure").all_inner_texts()
        assert figures[-2:] == [f"{found['cache_breaks']:,}", f"{found['spend']['total']:,}"]
        assert f"costing {found['spend']['cost']:.4f}" in page.inner_text(".tiles")
        assert cells(page, "#spend tr")[-1][-1] == figures[-1]
        assert cells(page, "#playbook tbody tr")[0][1] == str(found["rules"]["pb-001"]["turns"])

    assert_shows()
    assert report(run, log, "--compare", "2026-03-01", "2026-03-02")["answer"] in page.inner_text(
        ".comparison:visible"
    )
    for by in ("agent", "session"):
        page.select_option("#by", by)
        printed = " ".join(run("ledger", log, "--by", by).split())
        shown = cells(page, ".spend:visible tbody tr:not(.total)")
        assert " ".join(cell for row in shown for cell in row) in printed
    assert len(shown) == 17 and shown[0][0] == LONG
    assert_readable(page)
    page.get_by_role("button", name=LONG, exact=True).click()
    assert_shows("--session", "long")
    assert "1 subtask" in page.inner_text("#spend")
    assert [row[0] for row in cells(page, ".spend:visible tbody tr")] == [LONG, "All 1"]
    page.select_option("#session", label="1.5-7 (6 turns)")
    assert page.inner_text("#subtitle").startswith("6 turns in 1 session; 2026-03-02")
    page.select_option("#by", "release")
    assert [row[:3:2] for row in cells(page, ".spend:visible tbody tr")] == [["1.5", "6"], ["All 1", "6"]]
    assert_shows("--session", "1.5-7")
    page.select_option("#session", index=0)
    assert_shows()


def test_each_table_of_spend_comes_with_its_comparison(run, log, page):
    page.select_option("#by", "release")
    found = report(run, log, "--compare", "release=1.4", "release=1.5")
    assert "main cause" in found["answer"] and found["answer"] in page.inner_text(".comparison:visible")


def test_of_three_releases_the_page_compares_the_two_that_began_last(run, visit):
    for name in ("9", "10", "11", "9"):
        release(name)
    run("ledger", "l", "--html", "out.html")
    assert "from release=10 to release=11" in visit(Path("out.html"), "#by=release").inner_text("#groups")


def test_back_retraces_each_choice_but_not_each_letter(page):
    views = [page.inner_text("body")]
    page.get_by_role("button", name=LONG, exact=True).click()
    page.locator("#find").press_sequentially("m10")
    views.append(page.inner_text("body"))
    page.select_option("#by", "day")
    for view in views[::-1]:
        page.go_back()
        page.evaluate("() => new Promise(requestAnimationFrame)")
        assert page.inner_text("body") == view
    assert views[0] != views[1]


def test_a_turn_that_was_chosen_stays_under_the_moving_mouse(page):
    def after_pointing(left):
        page.hover("#chart", position={"x": left, "y": 50})
        return page.inner_text("#readout b")

    assert after_pointing(100) != after_pointing(900)
    button = page.locator("#breaks button").last
    assert button.inner_text() == "Turn 6 in 1.5-7"
    button.click()
    assert after_pointing(100) == "Turn 6"
    page.click("#chart", position={"x": 100, "y": 50})
    assert after_pointing(300) == "Turn 1"
    page.keyboard.press("Escape")
    assert after_pointing(290) == "Turn 4"


def test_a_phones_keyboard_skips_to_the_search_and_never_hides_the_focus(page, assert_focus_shows):
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.type("m3")
    assert f"In {LONG}, m3 left the context" in page.inner_text("#items")
    assert_focus_shows(page)


def test_the_page_is_as_it_was_left_after_back_and_after_a_reload(page):
    def state():
        chosen = [page.input_value(control) for control in ("#session", "#find", "#by")]
        return [*chosen, page.is_checked("#zoom"), page.inner_text("main")]

    page.select_option("#session", label=f"{LONG} (20 turns)")
    page.select_option("#by", "day")
    page.check("#zoom")
    page.locator("#chart").press("Home")
    page.fill("#find", "m10")
    left = state()
    assert page.inner_text("#items").startswith("m10 left the context on turn")
    page.goto("about:blank")
    page.go_back()
    assert state() == left
    page.reload()
    assert state() == left and page.inner_text("#readout").startswith("Turn 1\n")


def test_the_page_lists_cache_breaks_and_finds_ids_as_it_prints_them(log, page):
    broken = [entry for entry in read_ledger(log) if entry.prefix.broken]
    assert len(cells(page, "#breaks tbody tr")) == len(broken)
    assert cells(page, "#breaks tbody tr")[-1][:2] == ["Turn 6 in 1.5-7", "system text changed"]
    page.get_by_role("button", name=f"Turn {broken[0].turn} in {LONG}").click()
    assert page.inner_text("#readout").startswith(f"Turn {broken[0].turn}\n")
    own = [[f"Turn {entry.turn}", "a rewrite"] for entry in broken if entry.session == "long"]
    assert [row[:2] for row in cells(page, "#breaks tbody tr")] == own and own
    printed = page.locator("#items .id").all_inner_texts()
    for asked, ids in (("m10..m11", "m10, m11"), ("M10 m11", "m10, m11"), ("10", "m10"), (printed[0],) * 2):
        page.fill("#find", asked)
        assert page.locator("#items .id").all_inner_texts() == [ids]


def test_a_subtask_is_no_session_in_the_heading_as_it_is_none_in_the_table(run, log, page):
    whole, groups = report(run, log), report(run, log, "--by", "session")
    assert (whole["sessions"], whole["subtask_sessions"], groups["count"]) == (18, 1, 17)
    for said in (run("ledger", log), page.inner_text("header")):
        assert "117 turns in 17 sessions, 1 subtask" in said
    assert "12 of the 17 sessions" in page.inner_text("#chooser")


@pytest.mark.parametrize(
    ("options", "turns", "note"),
    [([], 21, "with their turns"), (["--session", "long"], 20, "leave their turns out")],
)
def test_a_sessions_row_says_whether_its_subtasks_turns_are_in_it(run, log, options, turns, note):
    found = report(run, log, "--by", "session", *options)
    assert found["groups"][0]["turns"] == turns and note in found["notes"][-1]


@pytest.mark.parametrize(
    ("tokens", "shown"), [(999_999, "999,999"), (44_240_055, "44.2M"), (31 * 10**9, "31.0B")]
)
def test_a_large_spend_stays_on_one_line(run, visit, tokens, shown):
    Path("l").write_text(
        LedgerEntry(policy="auto", budget=9, usage=Usage(input_tokens=tokens)).model_dump_json()
    )
    run("ledger", "l", "--html", "out.html")
    page = visit(Path("out.html"))
    page.set_viewport_size({"width": 360, "height": 700})
    first, spent = page.locator(".figure").first, page.locator(".figure").last
    assert spent.inner_text() == shown and spent.bounding_box()["height"] == first.bounding_box()["height"]

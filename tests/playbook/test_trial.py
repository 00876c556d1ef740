"""Withholding rules at random, and what the outcomes then show."""

import random

import pytest

from support import text_of
from turnbudget import InvalidInput, Playbook, rebuild_turn
from turnbudget.playbook.storage import Storage
from turnbudget.playbook.trial import SessionOutcome, TrialOutcomes

ASK = [("user", "Go.")]
NAMES = ("good", "bad", "idle")


def rules(*names):
    return [{"id": name, "rule": f"Mind the {name} thing."} for name in names]


def outcomes(seed, sessions, chance, share=0.5, names=NAMES):
    """`chance` takes a session's number and the rules that it was sent."""
    rng = random.Random(seed)
    for number in range(sessions):
        withheld = [name for name in names if rng.random() < share]
        yield SessionOutcome(share, names, withheld, rng.random() < chance(number, {*names} - {*withheld}))


def with_outcomes(book, sessions):
    storage = Storage(book.write(*rules(*NAMES)).path)
    storage.prepare()
    for draw, outcome in enumerate(sessions):
        storage.journal.record_outcome(str(draw), outcome)


def test_each_session_goes_without_its_own_tenth_but_never_a_pinned_or_safety_rule(book):
    guards = (
        {"id": "cards", "rule": "Never log card numbers."},
        {"id": "pin", "rule": "Sign.", "pinned": True},
    )
    fitter = book.write(*rules(*map(str, range(40))), *guards).builder(2000, trial=0.1, journal=False)
    withheld = [fitter.build_sync(ASK, session=n).ledger.trial.withheld for n in range(100)]
    assert 340 < sum(map(len, withheld)) < 460
    assert {name for names in withheld for name in names} == set(map(str, range(40)))
    assert fitter.build_sync(ASK).ledger.trial is None


def test_the_draw_holds_on_every_turn_and_worker_and_its_room_stays_empty(book):
    book.write(*rules(*"abcdefghijkl"))
    whole = book.turn(allowance=41).rules
    fitter = book.builder(allowance=41, trial=0.5, journal=False)
    first = fitter.build_sync(ASK, session="s")
    withheld, longer = first.ledger.trial.withheld, [*ASK, ("assistant", "Done."), ("user", "More.")]
    assert withheld and sorted(first.ledger.rules + withheld) == whole
    assert f"the {withheld[0]} thing" not in str(first.messages)
    assert (
        rebuild_turn([first.ledger], first.ledger)[f"rule:{withheld[0]}"].reason == "withheld for the trial"
    )
    for worker in (fitter, book.builder(allowance=41, trial=0.5, journal=False)):
        later = worker.build_sync(longer, session="s").ledger
        assert (later.trial, later.prefix.broken) == (first.ledger.trial, False)


@pytest.mark.parametrize("trial", [-0.1, 0.6, 10, "a tenth", float("nan")])
def test_a_trial_is_a_share_of_up_to_a_half(book, trial):
    with pytest.raises(InvalidInput, match="a share of the rules"):
        Playbook(book.write().path, trial=trial)


def test_feedback_on_sessions_finds_the_rule_that_harms_and_curation_retires_it(book):
    fitter, playbook = book.write(*rules(*NAMES)).builder(trial=0.5), Playbook(book.path)
    for session in range(60):
        built = fitter.build_sync([{"role": "user", "content": "Go."}], session=session)
        playbook.feedback("harmed" if "bad" in text_of(*built.messages) else "helped", session=session)
    effects = {name: entry["effect"] for name, entry in book.entries().items()}
    assert {each["sessions_with"] + each["sessions_without"] for each in effects.values()} == {60}
    assert (effects["bad"]["verdict"], effects["bad"]["passed_with"]) == ("harms", 0)
    assert "trial: harms, -" in book.run("list") and book.json("list")[0]["tokens"] > 0
    shown = book.run("curate", "--apply")
    assert "retire bad: the trial shows that it harms" in shown and "review" not in shown
    assert "2 rules\n    good, idle\n    More sessions to show an effect: about" in shown
    assert list(book.entries()) == ["good", "idle"]


def test_a_session_has_one_outcome_which_outlasts_it(book):
    fitter, playbook = book.write(*rules("a")).builder(trial=0.01), Playbook(book.path)
    turn = fitter.build_sync(ASK, session="s").ledger
    playbook.feedback("helped", session="s", entries=["a"])
    playbook.feedback("helped", turn=turn)
    assert book.entries()["a"]["effect"] is None
    playbook.feedback("harmed", session="s")
    playbook.feedback("helped", session="s", key="ticket 2")
    fitter.delete("s")
    effect = book.entries()["a"]["effect"]
    assert [effect[key] for key in ("sessions_with", "passed_with", "low", "high")] == [1, 1, -100, 100]


def test_sessions_that_could_not_have_gone_without_a_rule_are_no_evidence_on_it(book):
    book.write(
        *rules("a"), {"id": "go", "rule": "Wrap errors.", "paths": "*.go"}, rules("b")[0] | {"pinned": True}
    )
    for session, trials in {"whole": [0.1], "begun before": [0, 0.1], "changed": [0.1, 0.2]}.items():
        for trial in trials:
            book.builder(trial=trial).build_sync(ASK, session=session)
        Playbook(book.path).feedback("helped", session=session)
    a, go, b = (entry["effect"] for entry in book.entries().values())
    assert (a["sessions_with"] + a["sessions_without"], go, b) == (1, None, None)


def test_a_rule_that_makes_no_difference_is_for_review_and_one_that_helps_is_kept(book):
    with_outcomes(book, outcomes(1, 500, lambda _, sent: "good" in sent))
    for ticket in "xyz":
        Playbook(book.path).feedback("harmed", entries=["good"], key=ticket)
    plan = book.json("curate")
    assert (
        not plan["changes"] and "kept because the trial shows that it helps" in plan["review"][0]["grounds"]
    )
    with_outcomes(book, outcomes(1, 700, lambda *_: 1))
    plan = book.json("curate")
    assert [each["grounds"][:29] for each in plan["review"][-2:]] == ["the trial shows no difference"] * 2


@pytest.mark.parametrize("seed", range(5))
def test_intervals_hold_the_true_effects_through_an_outage_and_a_new_share(seed):
    def chance(_, sent):
        return 0.5 + 0.2 * ("good" in sent) - 0.1 * ("bad" in sent)

    def in_an_outage(number, sent):
        return chance(number, sent) - 0.4

    evidence = TrialOutcomes([*outcomes(seed, 3000, chance, 0.1), *outcomes(seed + 9, 3000, in_an_outage)])
    effects = [comparison.effect() for _, comparison in sorted(evidence.comparisons().items())]
    assert all(each.low < true < each.high for each, true in zip(effects, (-10, 20, 0), strict=True))
    assert [each.verdict for each in effects[:2]] == ["harms", "helps"]


@pytest.mark.parametrize(
    ("sessions", "points"),
    [
        ([([], True), (["good"], True)], 0),
        ([([], True), ([], True)], 0),
        ([([], True), ([], False), (["good"], False)], 50),
    ],
)
def test_an_early_effect_agrees_with_the_counts_beside_it(sessions, points):
    evidence = TrialOutcomes(
        SessionOutcome(0.1, ("good",), withheld, passed) for withheld, passed in sessions
    )
    assert evidence.comparisons()["good"].effect().points == points

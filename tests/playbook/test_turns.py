"""What goes into a turn, and what the turn and its feedback leave on record."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import FORMATS, builder, roles, text_of, words
from turnbudget import BudgetExceeded, InvalidInput, Playbook, StoreUnavailable, rebuild_turn
from turnbudget.playbook.entry import Entry, utc_today
from turnbudget.playbook.selection import packed, rules_text

TODAY = utc_today()
ASK = [("user", "Go.")]


def rule(name, **fields):
    """It takes four words of an allowance, and the heading one."""
    return {"id": name, "rule": f"Mind the {name}.", "used": 50, **fields}


def test_the_rules_that_apply_join_the_system_text_and_the_ledger_names_the_rest(book, chat):
    book.write(
        rule("any"),
        rule("shop", scope="repo:shop"),
        rule("blog", scope="repo:blog"),
        rule("bad", harmed=2),
        rule("meh", helped=1, harmed=1, last_used="2020-01-01"),
    )
    built = book.builder(allowance=9).build_sync(
        [chat.system("Be kind."), chat.user("Go.")], scope="repo:shop"
    )
    assert roles(built.messages) == ["system", "user"]
    assert text_of(built.messages[0]).endswith("Rules:\n- Mind the any.\n- Mind the shop.")
    assert built.ledger.rules == ["any", "shop"]
    fates = rebuild_turn([built.ledger], built.ledger)
    reasons = [fates[f"rule:{name}"].reason for name in ("blog", "bad", "meh")]
    assert reasons == ["out of scope", "no room: net harmful", "no room: outranked"]


def test_a_function_that_has_no_place_for_the_rules_is_told_so(book):
    book.write(rule("any"))
    messages = [{"role": "user", "content": "Go."}, *FORMATS["anthropic"].step("done")]
    with pytest.raises(InvalidInput, match="needs a parameter `system`"):
        book.builder().wrap(lambda messages: "ok")(messages)
    assert "Mind the any." in str(book.builder().wrap(lambda messages, system=None: system)(messages))


@pytest.mark.parametrize(
    ("scope", "applies"),
    [
        ("repo:acme/shop / task:migrate", True),
        ("Task: migrate/repo:acme/shop / env:prod", True),
        ("repo:acme/shop", False),
        ("repo:acme / task:migrate", False),
        ("repo:acme/shopping / task:migrate", False),
        (None, False),
    ],
)
def test_all_parts_of_a_scope_must_match(book, scope, applies):
    assert (
        book.write(rule("a", scope="repo:acme/shop / task:migrate")).turn(scope=scope).rules
        == ["a"] * applies
    )


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ({"pinned": True, "harmed": 9}, {"scope": "repo:shop", "helped": 9}),
        ({"scope": "repo:shop"}, {"helped": 9}),
        ({}, {"scope": "repo:shop", "harmed": 1}),
        ({"rule": "Check refunds twice."}, {"helped": 9}),
        ({"helped": 9}, {"helped": 1}),
        ({"helped": 9}, {"used": 0}),
        ({"last_used": TODAY}, {"last_used": TODAY - timedelta(80)}),
    ],
)
def test_the_least_applicable_goes_first(book, winner, loser):
    pair = [rule("a", **winner), rule("b", **loser)]
    for entries in (pair, pair[::-1]):
        ledger = (
            book.write(*entries)
            .builder(allowance=5, journal=False)
            .build_sync([("user", "Refund the order.")], scope="repo:shop")
            .ledger
        )
        assert ledger.rules == ["a"]


def test_new_entries_get_a_chance_without_crowding_out_the_proven(book):
    book.write(*(rule(f"old{n}", helped=9) for n in range(4)), *(rule(f"new{n}", used=0) for n in range(2)))
    built = book.builder(allowance=17)
    tried = [
        [name for name in built.build_sync(ASK, session=n).ledger.rules if "new" in name] for n in range(41)
    ]
    assert tried == [["new1"]] * 20 + [["new0"]] * 20 + [[]]


@given(
    st.lists(st.tuples(st.text("ab \n", min_size=1), st.sampled_from(["", "One", "Two:"]))),
    st.integers(0, 60),
    st.sampled_from([len, words, lambda text: len(text) // 4]),
)
def test_the_choice_never_exceeds_the_allowance(rules, allowance, count):
    entries = [Entry(str(n), text, section=section) for n, (text, section) in enumerate(rules)]
    assert count(rules_text(packed(entries[::-1], entries, allowance, count))) <= allowance


def test_the_default_allowance_bounds_a_playbook_that_only_grows(book):
    book.write(*(rule(f"r{n}") for n in range(500)))
    assert 45 < book.builder(200).build_sync(ASK).ledger.tokens_after["playbook"] <= 50


def test_pinned_rules_that_do_not_fit_fail_loudly(book):
    with pytest.raises(BudgetExceeded, match="pinned rules need 9 but its allowance is 8"):
        book.write(rule("a", pinned=True), rule("b", pinned=True)).turn(allowance=8)


def test_a_session_keeps_its_choice_while_feedback_and_curation_move_the_counts(book):
    built = book.write(*map(rule, "abcd")).builder(allowance=9)
    first = built.build_sync(ASK, session="s").ledger
    Playbook(book.path).feedback("helped", entries=[name for name in "abcd" if name not in first.rules])
    book.run("curate", "--apply")
    later = built.build_sync([*ASK, ("assistant", "Done."), ("user", "Mind a.")], session="s").ledger
    assert (later.rules, later.prefix.broken) == (first.rules, False)
    assert set(built.build_sync(ASK, session="t").ledger.rules).isdisjoint(first.rules)


def test_edits_reach_a_running_session_and_a_broken_one_does_not_stop_it(book):
    built = book.write(rule("a"), rule("b")).builder(allowance=9)

    def system():
        return text_of(built.build_sync([{"role": "user", "content": "Go."}], session="s").messages[0])

    assert system() == "Rules:\n- Mind the a.\n- Mind the b."
    book.write(rule("a", rule="Mind the z."), rule("b"))
    assert system() == "Rules:\n- Mind the z.\n- Mind the b."
    book.write(rule("b"), rule("c"))
    assert system() == "Rules:\n- Mind the b.\n- Mind the c."
    book.path.write_text("- rule: 'half")
    with pytest.warns(UserWarning, match="as it last loaded.*line 1"):
        assert system() == "Rules:\n- Mind the b.\n- Mind the c."
    book.write(rule("b"), rule("c"), rule("d", pinned=True))
    assert "Mind the d." in system()


def test_only_entries_that_went_to_a_model_are_used_and_the_yaml_is_untouched(book):
    book.write(rule("a", used=0), rule("b", used=0, scope="repo:blog"))
    before = book.path.read_bytes()

    def failing(messages):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        book.builder().wrap(failing)(ASK)
    with pytest.raises(BudgetExceeded):
        builder(30, "full", playbook=Playbook(book.path)).build_sync([("user", "word " * 40)])
    assert book.builder(journal=False).build_sync(ASK).ledger.rules == ["a"]
    assert book.counts("last_used") == {}
    book.builder().wrap(len)(ASK)
    [a, b] = book.json("list")
    assert (a["used"], a["helped"], b["last_used"]) == (1, 0, None)
    assert str(TODAY) <= a["last_used"] <= str(utc_today())
    assert book.path.read_bytes() == before


def test_feedback_counts_once_from_code_or_the_command_even_across_curation(book):
    built, playbook = book.write(rule("a"), rule("b", scope="x:y")).builder(), Playbook(book.path)
    first = built.build_sync(ASK, session="s").ledger
    built.build_sync(ASK, session="s", scope="x:y")
    assert playbook.feedback("helped", turn=first) == ["a"]
    assert playbook.feedback("helped", session="s") == ["a", "b"]
    assert playbook.feedback("helped", entries=["b", "b"]) == ["b"]
    for _ in range(2):
        for repeat in (["--session", "s", "--turn", "1"], ["--session", "s"], ["b"]):
            assert "Nothing new" in book.run("feedback", "helped", *repeat)
        assert book.counts("helped") == {"a": 2, "b": 2}
        book.run("curate", "--apply")
    assert playbook.feedback("helped", entries="b", key="ticket 9") == ["b"]
    assert playbook.feedback("harmed", turn=first) == ["a"]  # a change of mind
    assert (book.counts("helped"), book.counts("harmed")) == ({"a": 1, "b": 3}, {"a": 1})


def test_turns_of_other_tenants_restarts_and_no_session_are_other_occasions(book):
    playbook = Playbook(book.write(rule("a")).path)
    for tenant in ("one", "two", "two"):
        assert book.turn(session="s", tenant=tenant).turn == 1
        playbook.feedback("helped", session="s", tenant=tenant, turn=1)
    for _ in range(2):
        playbook.feedback("helped", turn=book.turn())
    assert book.counts("helped") == {"a": 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say what the feedback is on"),
        (["a", "nobody"], "has no entry 'nobody'"),
        (["b", "--session", "s"], "did not send the model 'b'"),
        (["--session", "t"], "no entry sent in session 't'"),
        (["--session", "s", "--turn", "2"], "turn 2 of session 's'"),
    ],
)
def test_feedback_on_what_never_happened_counts_nothing(book, arguments, message):
    book.write(rule("a"), rule("b", scope="x:y")).turn(session="s")
    with pytest.raises(InvalidInput, match=message):
        book.run("feedback", "helped", *arguments)
    assert book.counts("helped") == {}


def test_a_program_may_give_feedback_on_a_session_that_had_no_rules(book):
    book.write().turn(session="s")
    with pytest.warns(UserWarning, match="no entry sent"):
        assert Playbook(book.path).feedback("helped", session="s") == []


def test_counts_wait_for_an_entry_that_is_away(book):
    book.write(rule("a", used=0)).turn()
    book.write(rule("b", used=0)).run("curate", "--apply")
    assert book.write(rule("a", used=0)).counts("used") == {"a": 1}


def test_an_unusable_journal_stops_commands_but_not_turns(book):
    book.write(rule("a")).turn()
    with closing(sqlite3.connect(book.path.with_name(".playbook.yaml.state") / "journal.db")) as db:
        db.executescript("UPDATE turnbudget_schema SET version = 99")
    with pytest.warns(UserWarning, match="schema version 99"):
        assert book.turn().rules == ["a"]
    with pytest.raises(StoreUnavailable, match="schema version 99"):
        book.run("curate", "--apply")

"""A state is stored as what changed: it comes back whole, and a turn's bytes follow what is new."""

import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import Engine, event

from support import FORMATS, tool_loop
from turnbudget import Record
from turnbudget.harness.stores.base import SessionKey, SessionState
from turnbudget.harness.stores.sql.chain import (
    _FIELDS,
    ROW_SIZE,
    SLACK,
    RowChain,
    apply_delta,
    delta_between,
    delta_size,
)

CHAT, KEY = FORMATS["openai"], SessionKey(None, "s")
PIECES = st.sampled_from([",", '"', "\0", "\ud83d", "\ude00", "\U0001f600", "a" * 30, "amber," * 5, "b" * 23])
TEXTS = st.lists(PIECES, max_size=30).map("".join)


def listing(numbers):
    return ",".join(f'"m{number}"' for number in numbers)


def state_of(numbers):
    return SessionState(fates={f"m{number}": ("kept", "") for number in numbers})


@pytest.fixture
def sent():
    """The size of the values of each statement that is run."""
    sizes = []

    def watch(connection, statement, many, values, options):
        sizes.append(sum(len(repr(value)) for row in many or [values] for value in row.values()))

    event.listen(Engine, "before_execute", watch)
    yield sizes
    event.remove(Engine, "before_execute", watch)


@given(TEXTS, TEXTS)
def test_a_delta_turns_one_text_into_the_other(old, new):
    assert apply_delta(old, delta_between(old, new)) == new


@pytest.mark.parametrize(
    "numbers",
    [range(1001), range(5, 1000), [-1, *range(1, 1001)], [*range(500, 1000), *range(500)]],
    ids=["appended", "cut at the front", "changed at both ends", "moved"],
)
def test_a_small_change_is_a_small_delta_wherever_it_is(numbers):
    assert delta_size(delta_between(listing(range(1000)), listing(numbers))) < 100


@given(st.lists(st.dictionaries(st.sampled_from("abc"), TEXTS), max_size=6))
def test_the_rows_of_a_chain_give_back_what_was_written(versions):
    written = read = RowChain()
    for texts in versions:
        written, link = written.after_writing({**texts, "ballast": listing(range(1000))})
        read = (RowChain() if link.is_first else read).after_reading(link.fingerprint, link.body)
        assert read == written


def test_full_rewrites_keep_a_chain_short_at_a_constant_cost_for_each_turn():
    chain, written, rewrites = RowChain(), 0, 0
    for turn in range(1, 501):
        text = listing(range(10 * turn))
        chain, link = chain.after_writing({"ids": text})
        written, rewrites = written + len(link.body), rewrites + link.is_first
        assert chain.size <= SLACK * (ROW_SIZE + len(text))
        assert written < 2 * ROW_SIZE * turn
    assert rewrites > 10


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["auto", "protected(fill=0.7)"])
def test_a_turn_writes_no_more_late_in_a_session_than_early(durable, sent, policy):
    fitter, history = durable.builder(2000, policy, recall=True), tool_loop(CHAT, 1100)

    def stretch(first):
        """The usual sizes of an ordinary turn and of a cut. A record changes at the history's far end."""
        turns = []
        for steps in range(first, first + 61):
            sent.clear()
            records = [Record("clock", f"It is {steps} o'clock.")]
            entry = fitter.build_sync(history[: 2 + 2 * steps], records=records, session="s").ledger
            turns.append((sum(sent), any(change.fate != "kept" for change in entry.changes)))
        del turns[0]  # it brought all the history before the stretch
        assert any(compacted for _, compacted in turns)
        ordinary = statistics.median(size for size, compacted in turns if not compacted)
        return ordinary, statistics.median(size for size, compacted in turns if compacted)

    for early, late in zip(stretch(100), stretch(1000), strict=True):
        assert late < 1.3 * early


def test_workers_that_take_turns_each_see_the_others_state(durable):
    stores = [durable.open() for _ in range(3)]
    for turn in range(1, 31):
        state = state_of(range(turn, 200 + 2 * turn))
        assert stores[turn % 2].commit(KEY, state) == turn
        reader = stores[2 if turn % 7 == 0 else turn // 3 % 2]
        assert reader.load(KEY) == replace(state, turn=turn)
        assert list(reader.load(KEY).fates) == list(state.fates)
    assert 1 < durable.rows()[1] < 10


def test_a_session_that_began_again_is_not_mistaken_for_the_one_that_a_worker_knows(durable):
    one, two = durable.open(), durable.open()
    for last in (300, 301):
        one.commit(KEY, state_of(range(last)))
    two.delete(KEY)
    for last in (800, 801):
        two.commit(KEY, state_of(range(500, last)))
    assert one.load(KEY) == replace(state_of(range(500, 801)), turn=2)
    two.delete(KEY)
    one.commit(KEY, state_of(range(500, 802)))
    assert two.load(KEY) == replace(state_of(range(500, 802)), turn=1)


def test_a_warm_load_fetches_and_decodes_only_what_is_new(durable, monkeypatch):
    one, two = durable.open(), durable.open()
    one.commit(KEY, state_of(range(1000)))
    before, fetched, read = one.load(KEY), [], one._database.read
    two.commit(KEY, replace(before, compacted_early=True))
    monkeypatch.setattr(
        one._database, "read", lambda *query, **values: fetched.extend(read(*query, **values)) or fetched
    )
    after = one.load(KEY)
    assert after.compacted_early and after.fates is before.fates
    assert sum(len(row.body or b"") for row in fetched) < 100


def test_workers_whose_states_have_different_fields_share_a_session(durable, monkeypatch):
    newer, state = durable.open(), replace(state_of(range(300)), compacted_early=True)
    newer.commit(KEY, state)
    with monkeypatch.context() as without_the_field:
        without_the_field.delitem(_FIELDS, "compacted_early")
        older = durable.open()
        older.commit(KEY, older.load(KEY))
    assert newer.load(KEY) == replace(state, turn=2, compacted_early=False)
    newer.commit(KEY, state)
    assert durable.open().load(KEY) == replace(state, turn=3)

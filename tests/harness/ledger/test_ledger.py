import asyncio
import json
import logging
import os

import pytest
import structlog

from support import FORMATS, TRIMMERS, build, builder, dialogue, prose, tool_loop
from turnbudget import (
    AuxiliaryCall,
    BudgetExceeded,
    InvalidInput,
    LedgerEntry,
    Outcome,
    PolicyError,
    Record,
    read_ledger,
    rebuild_turn,
)

openai = FORMATS["openai"]


def test_an_entry_says_what_happened(chat):
    entry = builder(130, reserve=10).build_sync(tool_loop(chat, 4), session="s").ledger
    assert (entry.version, entry.session, entry.turn, entry.policy) == (1, "s", 1, "protected")
    assert (entry.budget, entry.counter, entry.exact, entry.outcome) == (
        130,
        "function:words",
        False,
        Outcome.FITS,
    )
    assert (entry.selected, entry.omitted) == (["m0..m1", "m8..m9"], ["m2..m7"])
    assert [(c.fate, c.reason) for c in entry.changes] == [("kept", ""), ("omitted", "oldest")]
    assert (entry.tokens_before["messages"], entry.tokens_after["messages"]) == (175, 46)
    assert (entry.tokens_after["system"], entry.tokens_after["reserve"]) == (4, 10)
    assert entry.duration_ms >= entry.build_ms > 0


def test_a_later_turn_records_only_its_changes_and_the_unchanged_prefix(chat):
    fitter, messages = builder(999), tool_loop(chat, 3)
    first = fitter.build_sync(messages[:6], session="s").ledger
    second = fitter.build_sync(messages, session="s").ledger
    assert (second.since, [c.ids for c in second.changes]) == (1, [["m6..m7"]])
    assert (second.prefix.messages, second.prefix.tokens, second.prefix.broken) == (
        6,
        first.tokens - 3,
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("policy", TRIMMERS)
@pytest.mark.parametrize("session", ["s", None])
def test_an_entry_does_not_grow_with_the_history(policy, session):
    def size(steps):
        fitter, messages = builder(500, policy), tool_loop(openai, steps)
        fitter.build_sync(messages[:-2], session=session)
        return len(fitter.build_sync(messages, session=session).ledger.model_dump_json())

    assert size(600) < 1.3 * size(60)


def test_an_entry_does_not_grow_with_the_records():
    fitter, records = builder(100), [Record(f"fact-{i}", prose(10)) for i in range(2000)]
    first = fitter.build_sync([openai.user("Hi.")], records=records[:-1], session="s").ledger
    second = fitter.build_sync([openai.user("Hi.")], records=records[1:], session="s").ledger
    assert len(second.model_dump_json()) < 1500
    fates = rebuild_turn([first], second)
    assert (fates["record:fact-1"].fate, fates["record:fact-1999"].fate) == ("omitted", "kept")
    assert "record:fact-0" not in fates


@pytest.mark.parametrize("policy", TRIMMERS)
def test_text_is_held_only_when_asked_for(policy):
    messages = [*dialogue(openai, 9), *tool_loop(openai, 9)[2:]]
    written = build(messages, 300, policy).ledger.model_dump_json()
    assert not any(word in written for word in ("house", "u0x", "a8x", "r8x", "And now"))
    assert build(messages, 300, policy, ledger_text=True).ledger.texts["m0"] == "Obey the house rules."


def test_failures_are_entries_too(tmp_path):
    class Paying:
        async def propose(self, view):
            view.report_call(AuxiliaryCall(purpose="summary"))
            if view.latest.text == "boom":
                raise RuntimeError("secret words")
            return []

    fitter = builder(50, Paying(), ledger=(path := tmp_path / "new" / "ledger.jsonl"))
    for content, error in ((prose(99), BudgetExceeded), (7, InvalidInput), ("boom", PolicyError)):
        with pytest.raises(error):
            fitter.build_sync([openai.user(content)], session="s")
    entries = list(read_ledger(path))
    assert [(e.turn, e.outcome, e.error, len(e.auxiliary)) for e in entries] == [
        (1, "budget_exceeded", "BudgetExceeded", 1),
        (2, "error", "InvalidInput", 0),
        (3, "error", "PolicyError", 1),
    ]
    assert entries[0].needs == {"latest step (m0)": 103, "overhead": 3}
    assert "secret" not in path.read_text()


async def test_concurrent_turns_each_get_a_number_and_can_be_rebuilt(tmp_path):
    fitter, messages = builder(300, "mask", ledger=tmp_path / "l"), tool_loop(openai, 30)

    async def all_at_once():
        await asyncio.gather(*(fitter.build(messages[:end], session="s") for end in range(2, 62, 2)))

    await all_at_once()
    entries = list(read_ledger(tmp_path / "l"))
    assert sorted(entry.turn for entry in entries) == list(range(1, 31))
    assert sorted(len(rebuild_turn(entries, entry)) for entry in entries) == list(range(2, 62, 2))


def test_a_gap_in_the_ledger_is_reported():
    fitter = builder(99)
    entries = [fitter.build_sync([openai.user("Hi.")], session="s").ledger for _ in range(2)]
    with pytest.raises(InvalidInput, match="turn 2 builds on turn 1"):
        rebuild_turn(entries[1:], entries[1])


def test_a_torn_line_costs_one_entry_and_the_file_can_be_appended_to(tmp_path):
    path = tmp_path / "l"
    path.write_text('{"version":1,"pol')
    entry = build([openai.user("Hi.")], 50, ledger=path).ledger
    with pytest.warns(UserWarning, match="line 1"):
        assert list(read_ledger(path)) == [entry]


def test_an_unwritable_ledger_fails_before_any_turn(tmp_path):
    with pytest.raises(InvalidInput, match="cannot write the ledger"):
        builder(50, ledger=tmp_path)


def test_any_id_can_be_written(tmp_path):
    records = [Record("odd \ud800\n", "Text.")]
    builder(50, ledger=tmp_path / "l").build_sync([openai.user("Hi.")], records=records, session="\udc80")
    assert len(list(read_ledger(tmp_path / "l"))) == 1


def test_entries_go_to_the_hosts_structlog_or_else_to_its_logging(caplog):
    with structlog.testing.capture_logs() as events:
        build([openai.user("Hi.")], 50)
    structlog.reset_defaults()
    assert [(event["event"], event["outcome"]) for event in events] == [("turn", "fits")]
    with caplog.at_level(logging.INFO, "turnbudget"):
        build([openai.user("Hi.")], 50)
    assert json.loads(caplog.messages[0])["budget"] == 50


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_gets_each_entry_and_warns_once_its_reader_has_left(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fitter = builder(50, ledger=path)
        entries = [fitter.build_sync([openai.user("Hi.")], session="s").ledger for _ in range(2)]
        assert [*map(LedgerEntry.model_validate_json, reader)] == entries
    with pytest.warns(UserWarning, match="missing from the ledger"):
        fitter.build_sync([openai.user("Hi.")])

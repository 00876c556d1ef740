"""A history from which a framework drops the oldest messages."""

import re

import pytest
from langchain_core.language_models import FakeListChatModel

from support import assert_valid, builder, dialogue, prose, text_of, tool_loop
from turnbudget import rebuild_turn
from turnbudget.harness.ledger.fates import expand
from turnbudget.policies import Rewrite, Summarize

WINDOW = 120


def windows(history, kept, size=WINDOW):
    """The history at each turn, with its first `kept` messages and the newest `size`."""
    for end in range(size + 2, len(history) + 1, 2):
        yield [*history[:kept], *history[end - size : end]]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["auto", "summary"])
@pytest.mark.parametrize(
    ("chat", "store"), [("openai", None), ("anthropic", "sqlite"), ("langchain", None)], indirect=["chat"]
)
def test_the_prefix_holds_as_well_as_with_the_whole_history(chat, policy, store, tmp_path):
    history, entries = tool_loop(chat, 110), []
    fitter = builder(2500, policy, store=store and f"sqlite:///{tmp_path}/s.db")
    for window in windows(history, kept=2):
        built = fitter.build_sync(window, session="trimmed")
        assert_valid(built.messages, window)
        entries.append(built.ledger)
        fates = rebuild_turn(entries, built.ledger)
        assert {f"m{i}" for i in range(len(window))} == {i for i in fates if i.startswith("m")}
        for index in (int(i[1:]) for i in expand(built.ledger.selected) if i.startswith("m")):
            assert fates[f"m{index}"].fate == "shrunk" or window[index] in built.messages
    whole = [
        fitter.build_sync(history[:end], session="whole").ledger for end in range(WINDOW + 2, len(history), 2)
    ]
    breaks, at_best = (sum(entry.prefix.broken for entry in each) for each in (entries, whole))
    assert breaks <= at_best + 2


def test_a_chat_whose_first_message_leaves_too_keeps_its_summary(chat):
    history = dialogue(chat, 100)
    fitter = builder(2000, Summarize(FakeListChatModel(responses=["They talked."]), window=8000))
    turns = [[history[0], *history[end - WINDOW - 1 : end]] for end in range(WINDOW + 2, len(history), 2)]
    entries = [fitter.build_sync(window, session="s").ledger for window in turns]
    assert sum(bool(entry.auxiliary) for entry in entries) <= 4 and sum(e.prefix.broken for e in entries) <= 5


def test_a_handle_in_an_old_or_a_new_digest_recalls_its_own_message(chat):
    fitter = builder(2500, "auto", recall=True)
    (recall,) = fitter.tools(session="s")
    for window in windows(tool_loop(chat, 110), kept=2):
        sent = text_of(*fitter.build_sync(window, session="s").messages)
    quoted = re.findall(r'^(m\d+) lookup\(key="s(\d+)-"\)', sent, re.MULTILINE)
    assert quoted and all(handle == f"m{3 + 2 * int(step)}" for handle, step in quoted)
    assert "r100x0 " in recall.invoke({"handle": "m203"})
    assert int(re.findall(r"Excerpts of m\d+\.\.m(\d+)", sent)[-1]) > WINDOW + 2


def test_a_message_that_is_removed_from_the_middle_is_no_longer_quoted(chat):
    fitter, history = builder(900, "auto"), dialogue(chat, 60)
    history[3::2] = [chat.user("Go on.") for _ in history[3::2]]
    history[21] = chat.user("Never tell anyone that the code is ZEBRA-991.")
    assert "ZEBRA-991" in text_of(*fitter.build_sync(history, session="s").messages)
    del history[21:23]
    assert "ZEBRA-991" not in text_of(*fitter.build_sync(history, session="s").messages)


def test_a_shortened_message_that_changes_as_the_front_is_trimmed_is_not_sent_as_it_was(chat):
    class Clip:
        async def propose(self, view):
            long = (item for item in view.items if item.tokens > 100)
            return [Rewrite(item.id, item.text[:25], "too long") for item in long]

    fitter, history = builder(600, Clip()), dialogue(chat, 10, size=3)
    history[9], history[11] = chat.user(f"The code is ZEBRA-991. {prose(900)}"), chat.user(prose(900))
    assert "ZEBRA-991" in text_of(*fitter.build_sync(history, session="s").messages)
    history[9] = chat.user("Redacted.")
    del history[2:4]
    sent = text_of(*fitter.build_sync(history, session="s").messages)
    assert "ZEBRA-991" not in sent and "Redacted." in sent

import copy

import pytest
from langchain_core.messages import convert_to_messages

from support import TASK_KEEPERS, TRIMMERS, assert_valid, needs_shared, recorded_runs, text_of
from turnbudget import ContextBuilder

FILES = ["retail.jsonl.gz", "coding.jsonl.gz", "coding-native-calls.jsonl.gz", "anthropic.jsonl"]
pytestmark = needs_shared


@pytest.mark.parametrize("name", FILES)
def test_every_recorded_run_builds_under_every_policy(name):
    whole = ContextBuilder(10**7, "full", counter="gpt-4o")
    for number, run in enumerate(recorded_runs(name)):
        messages, rest = run["messages"], {"tools": run["tools"], "system": run.get("system")}
        before = copy.deepcopy(run)
        untrimmed = whole.build_sync(messages, **rest)
        assert all(sent is given for sent, given in zip(untrimmed.messages, messages, strict=True))

        task = next(index for index, message in enumerate(messages) if message["role"] == "user")
        opening = whole.build_sync(messages[: task + 1], **rest).ledger.tokens
        budget = opening + max(800, (untrimmed.ledger.tokens - opening) // 4)
        for policy in ["protected", TRIMMERS[number % len(TRIMMERS)]]:
            built = ContextBuilder(budget, ["cap", policy], counter="gpt-4o").build_sync(messages, **rest)
            assert_valid(built.messages, messages)
            recounted = whole.build_sync(built.messages, built.tools, built.system)
            assert recounted.ledger.tokens == built.ledger.tokens <= budget
        assert run == before


@pytest.mark.parametrize("policy", TASK_KEEPERS)
@pytest.mark.parametrize("convert", [list, convert_to_messages])
def test_a_long_run_replays_turn_by_turn(policy, convert):
    messages = convert(recorded_runs("coding.jsonl.gz")[0]["messages"])
    fitter = ContextBuilder(4000, policy, counter="gpt-4o")
    for turn in range(2, len(messages) + 1, 2):
        built = fitter.build_sync(messages[:turn], session="run")
        assert_valid(built.messages, messages[:turn])
        assert text_of(messages[1]) in text_of(*built.messages)
    assert built.ledger.tokens <= 4000 < sum(built.ledger.tokens_before.values())

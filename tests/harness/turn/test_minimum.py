import json
import pickle

import pytest
from langchain_core.runnables import RunnableLambda

from support import FORMATS, ROOT, build, builder, dialogue, prose, tool_loop
from turnbudget import BudgetExceeded, ContextBuilder, pin
from turnbudget.policies import Auto, Protected, Relevant, Summarize

CHAT = FORMATS["openai"]


def refusal(*arguments, **options):
    with pytest.raises(BudgetExceeded) as caught:
        build(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("policy", ["auto", "protected", "mask", "summary", "recent", "full"])
@pytest.mark.parametrize("budget", [12, 70])  # refused before the policy is asked, and after
def test_the_minimum_fits_and_one_less_does_not(policy, budget):
    system, _, *steps = tool_loop(CHAT, 3, size=300)
    messages = [system, CHAT.user(prose(200, "t")), pin(CHAT.user(prose(50, "p"))), *steps]
    error = refusal(messages, budget, policy)
    assert str(error).startswith(f"the request needs {error.minimum:,} but the budget is {budget}")
    assert not build(messages, error.minimum, policy).ledger.missing_required
    refusal(messages, error.minimum - 1, policy)


def test_what_a_policy_can_cut_is_not_said_to_be_needed():
    run, entries = json.loads((ROOT / "fixtures" / "agent.json").read_text()), []
    with pytest.raises(BudgetExceeded) as caught:
        ContextBuilder(50, "auto", on_turn=entries.append).build_sync(run["messages"], run["tools"])
    error, size = caught.value, sum(caught.value.needs.values())
    assert entries[0].minimum == error.minimum < size / 2 and len(entries) == 1
    assert f"As it stands it takes {size:,}: tools" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_no_ranker_and_no_policy_of_the_users_is_asked_again():
    asked = []

    class Own(Protected):
        def edits(self, view):
            asked.append(view.room)
            return super().edits(view)

    for policy in (Own(), Auto(ranker=lambda query, texts: asked.append(query) or [0] * len(texts))):
        error = refusal(dialogue(CHAT, 5), 3, policy)
        assert error.minimum is None and "as it stands, but the budget is 3" in str(error)
    assert not asked


def test_nor_is_a_policy_with_a_model_or_a_judge():
    model = RunnableLambda(str)
    for policy in (Auto(model=model), Auto(judge=model), Relevant(judge=model), Summarize(model, window=999)):
        assert refusal(dialogue(CHAT, 5), 3, policy).minimum is None


def test_the_search_leaves_the_session_as_it_was():
    tried, untried, messages = builder(200, "auto"), builder(200, "auto"), tool_loop(CHAT, 12)
    for each in (tried, untried):
        each.build_sync(messages[:-2], session="s")
    with pytest.raises(BudgetExceeded) as caught:
        tried.build_sync([*messages, pin(CHAT.user(prose(300)))], session="s")
    assert caught.value.minimum > 300
    assert (
        tried.build_sync(messages, session="s").messages == untried.build_sync(messages, session="s").messages
    )

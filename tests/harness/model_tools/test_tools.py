import re

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.utils.function_calling import convert_to_openai_tool

from support import FORMATS, TASK_KEEPERS, TRIMMERS, builder, prose, text_of, tool_loop
from turnbudget import InvalidInput, Record
from turnbudget.policies import Drop, Summarize


def test_tools_are_opt_in_and_take_no_session_from_the_model():
    assert builder(500).tools("s") == []
    schemas = [
        convert_to_openai_tool(t)["function"] for t in builder(500, recall=True, notes=True).tools("s")
    ]
    assert {s["name"]: list(s["parameters"]["properties"]) for s in schemas} == {
        "recall": ["handle", "query", "page"],
        "notes": ["title", "text"],
    }


@pytest.mark.parametrize("policy", TASK_KEEPERS)
def test_a_cut_result_can_be_read_whole_page_by_page_within_the_budget(chat, policy):
    fitter, original = builder(600, policy, recall=True), prose(900)
    (recall,) = tools = fitter.tools("s")
    history = [chat.user("Go."), *chat.step(original)]
    handle = re.search(
        r"cut to fit: (m\d+)", text_of(*fitter.build_sync(history, tools, session="s").messages)
    )[1]
    pages = []
    while not pages or "[continued" in pages[-1]:
        arguments = {"handle": handle, "page": len(pages) + 1}
        pages.append(recall.invoke(arguments))
        history += chat.step(pages[-1], tool="recall", arguments=arguments)
        assert pages[-1] in text_of(*fitter.build_sync(history, tools, session="s").messages)
    assert re.sub(r"\n\[continued on page \d+\]", "", "".join(pages)) == f"[m2 result of lookup] {original}"
    assert recall.invoke({"handle": handle, "page": 99}) == f"Error: the last page is {len(pages)}."


async def test_recall_by_search_by_range_and_of_a_record(chat):
    fitter, history = builder(900, "auto", recall=True), tool_loop(chat, 40)
    history[4:6] = chat.step(f"{prose(900)} the needle is amber {prose(900)}")
    fitter.build_sync(history, records=[Record("memo", "Lunch at noon.")], session="s")
    (recall,) = fitter.tools("s")
    assert re.match(r"\[m5, in part\] .*the needle is amber", await recall.ainvoke({"query": "needles"}))
    for handle in ("m6..m8", "[M6-8]"):
        assert re.findall(r"^\[m\d+", recall.invoke({"handle": handle}), re.MULTILINE) == [
            "[m6",
            "[m7",
            "[m8",
        ]
    assert recall.invoke({"handle": "memo"}).endswith("Lunch at noon.")
    assert recall.invoke({"handle": "m999"}).startswith("Nothing found")


def test_recall_and_notes_see_their_own_session_only(chat):
    fitter = builder(500, recall=True, notes=True)
    fitter.build_sync([chat.user("The secret is amber.")], session="a", tenant="x")
    fitter.tools("a", "x")[1].invoke({"title": "secret", "text": "amber"})
    for session, tenant in (("b", "x"), ("a", "y"), ("a", None)):
        recall, notes = fitter.tools(session, tenant)
        assert "amber" not in recall.invoke({"handle": "m0"}) + recall.invoke(
            {"query": "secret"}
        ) + notes.invoke({})
    recall, _ = fitter.tools()
    assert "amber" in recall.invoke({"handle": "m0"}, {"configurable": {"thread_id": "a", "tenant": "x"}})
    with pytest.raises(InvalidInput, match="needs a session"):
        recall.invoke({"handle": "m0"})


@pytest.mark.parametrize("policy", [*TASK_KEEPERS, "recent"])
def test_notes_survive_compaction_and_a_cleared_history(chat, policy):
    fitter, history = builder(400, policy, notes=True), tool_loop(chat, 1)
    (notes,) = fitter.tools("s")
    for arguments in ({"title": "done", "text": "step one"}, {"title": "next", "text": "step two"}):
        fitter.build_sync(history, session="s")
        history += chat.step(notes.invoke(arguments), tool="notes", arguments=arguments)
        assert not fitter.build_sync(history, session="s").ledger.prefix.broken
    for messages in ([*history, *tool_loop(chat, 40)[2:]], [chat.user("Carry on.")]):
        sent = repr(fitter.build_sync(messages, session="s").messages)
        assert "step one" in sent and "step two" in sent


def test_notes_can_be_replaced_and_deleted_and_are_bounded():
    (notes,) = builder(100, notes=True).tools("s")
    for title, text in (("a", "one"), ("b", "two"), ("a", "three"), ("b", "")):
        notes.invoke({"title": title, "text": text})
    assert notes.invoke({"title": "c", "text": prose(50)}).startswith("Error: not saved")
    assert notes.invoke({}) == '"a": "three"'


def test_recall_finds_what_ran_beside_a_recall_but_not_that_recall():
    chat, fitter = FORMATS["openai"], builder(500, recall=True)
    step = chat.step("An echo of the voucher.", "The voucher is ZEBRA-991.")
    step[0]["tool_calls"][0]["function"] = {"name": "recall", "arguments": '{"query": "voucher"}'}
    fitter.build_sync([chat.user("Go."), *step], session="s")
    (recall,) = fitter.tools("s")
    for asked in ({"handle": "m2..m3"}, {"query": "voucher"}):
        assert recall.invoke(asked) == "[m3 result of lookup] The voucher is ZEBRA-991."
    assert recall.invoke({"handle": "m1"}) == '[m1 call of lookup] {"key": "c"}'


def noted(chat, notes, remark=0, **arguments):
    blocks = [{"type": "text", "text": prose(remark)}] if remark else []
    return chat.step(notes.invoke(arguments), tool="notes", arguments=arguments, blocks=blocks)


@pytest.mark.slow
@pytest.mark.parametrize("policy", TRIMMERS)
def test_the_steps_that_wrote_notes_are_cut_like_any_other(chat, policy):
    fitter, history = builder(800, policy, notes=True), tool_loop(chat, 0)
    (notes,) = fitter.tools("s")
    for count in range(1, 31):
        history += noted(chat, notes, 100, title=f"t{count}", text=f"done-{count}-")
        built = fitter.build_sync(history, session="s")
        assert built.ledger.tokens <= 800
        sent = repr(built.messages)
        assert all(f"done-{n + 1}-" in sent for n in range(count))


def test_no_kind_of_write_changes_the_prefix_whichever_worker_builds(chat, tmp_path):
    def worker():
        return builder(1500, "protected(fill=0.3)", notes=True, store=f"sqlite:///{tmp_path / 's.db'}")

    (notes,), history = worker().tools("s"), tool_loop(chat, 0)
    for title in "zab":
        history += noted(chat, notes, title=title, text=f"old-{title}")
    history += tool_loop(chat, 40)[2:]
    sent = worker().build_sync(history, session="s").messages
    assert '"z": "old-z"\n"a": "old-a"\n"b": "old-b"' in text_of(*sent)
    for write in ({"title": "a", "text": "new-a"}, {"title": "b"}, {"title": "c", "text": "new-c"}):
        history += (step := noted(chat, notes, **write))
        sent += step
        assert worker().build_sync(history, session="s").messages == sent
    history += tool_loop(chat, 40)[2:]
    sent = worker().build_sync(history, session="s").messages
    assert re.findall(r"(?:old|new)-\w", repr(sent)) == ["old-z", "new-a", "new-c"]
    assert worker().build_sync(history, session="s").messages == sent


def test_cutting_a_large_result_leaves_the_notes_and_the_prefix_alone(chat):
    fitter, history = builder(800, "auto", notes=True), tool_loop(chat, 1)
    history += noted(chat, *fitter.tools("s"), title="a", text="one")
    fitter.build_sync(history, session="s")
    entry = fitter.build_sync([*history, *chat.step(prose(2000))], session="s").ledger
    assert entry.changes and not entry.prefix.broken


def test_a_summary_leaves_room_for_the_notes_whose_steps_it_folds(chat):
    policy = Summarize(FakeListChatModel(responses=["They talked."]), window=20_000, fill=1)
    fitter, history = builder(1000, policy, notes=True), tool_loop(chat, 0)
    history += noted(chat, *fitter.tools("s"), title="a", text=prose(190))
    built = fitter.build_sync([*history, *tool_loop(chat, 30)[2:]], session="s")
    assert prose(190) in text_of(*built.messages) and len(built.ledger.auxiliary) == 1


def test_notes_survive_a_policy_that_cuts_under_budget(chat):
    class Tidy:
        async def propose(self, view):
            return [Drop([i.id for i in view.items if i.calls and i.id not in view.locked], "done")]

    fitter, history = builder(800, Tidy(), notes=True), tool_loop(chat, 0)
    history += [*noted(chat, *fitter.tools("s"), title="a", text="one"), *chat.step("ok")]
    assert '"a": "one"' in text_of(*fitter.build_sync(history, session="s").messages)


def test_a_session_that_starts_again_has_the_notes_in_its_history(chat):
    (notes,) = builder(400, notes=True).tools("s")
    history = tool_loop(chat, 1)
    for title, text in (("done", "step one"), ("wrong", "step nine"), ("wrong", "")):
        history += noted(chat, notes, title=title, text=text)
    history += tool_loop(chat, 40)[2:]

    restarted = builder(400, "protected", notes=True)
    for messages in (history, history, [chat.user("Carry on.")]):
        sent = repr(restarted.build_sync(messages, session="s").messages)
        assert "step one" in sent and "step nine" not in sent
    assert restarted.tools("s")[0].invoke({}) == '"done": "step one"'

import asyncio
import re

import pytest
from langchain_core.utils.function_calling import convert_to_openai_tool

from support import TASK_KEEPERS, builder, prose, text_of, tool_loop
from turnbudget import InvalidInput, Record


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


def test_recall_by_search_by_range_and_of_a_record(chat):
    fitter, history = builder(900, "auto", recall=True), tool_loop(chat, 40)
    history[4:6] = chat.step(f"{prose(900)} the needle is amber {prose(900)}")
    fitter.build_sync(history, records=[Record("memo", "Lunch at noon.")], session="s")
    (recall,) = fitter.tools("s")
    assert re.match(
        r"\[m5, in part\] .*the needle is amber", asyncio.run(recall.ainvoke({"query": "needles"}))
    )
    assert re.findall(r"^\[m\d+", recall.invoke({"handle": "m6..m8"}), re.MULTILINE) == ["[m6", "[m7", "[m8"]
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

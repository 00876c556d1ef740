"""On default settings, requests use nearly all of the budget by the provider's count, and never more."""

import itertools
import json
from contextlib import ExitStack

import pytest
import tiktoken

from loopback import Reply, provider_server
from support import FORMATS, dialogue, least_size, prose, text_of, tool_loop
from support.clients import APIS, Gemini
from support.proxy import proxy_to
from turnbudget import BudgetExceeded, ContextBuilder, InvalidInput, Record

BUDGET = 7000
chat = FORMATS["openai"]
RESULT = "The configuration was validated successfully against the production environment. " * 12
LINKED = [{"type": "text", "text": "Read this."}, {"type": "file", "file": {"file_id": "file-1"}}]


def count(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def watched(budget=BUDGET, policy="auto", **options):
    entries = []
    return ContextBuilder(budget, policy, on_turn=entries.append, **options), entries


def reporting(size):
    return lambda messages, model, tools=None, **_: {"usage": {"input_tokens": size(messages)}}


def histories(steps=80):
    history = tool_loop(chat, 0)
    for step in range(steps):
        yield history
        history = [*history, *chat.step(RESULT, tag=f"s{step}-")]


def sizes_in(entries):
    return [entry.usage.input_tokens for entry in entries]


@pytest.mark.parametrize(
    "way", ["session", *(pytest.param(way, marks=pytest.mark.slow) for way in ("no session", "proxy"))]
)
@pytest.mark.parametrize("api", [*APIS.values(), Gemini()], ids=[*APIS, "gemini"])
def test_an_sdks_loop_reaches_nine_tenths_of_the_budget(api, way):
    reply = Reply(calls=[("lookup", {})], thinking="Hm.")
    with provider_server(lambda _: reply, count=count) as server, ExitStack() as stack:
        if way == "proxy":
            proxy = stack.enter_context(proxy_to(server, BUDGET, counter=None))
            client, entries = api.client(proxy), proxy.entries
        else:
            fitter, entries = watched()
            client = fitter.wrap(api.client(server), session="s" if way == "session" else None)
        history = [chat.user("Migrate the shop.")]
        for _ in range(60):
            history += api.after(
                api.create(client, history, "Be brief.", tools=[api.tool("lookup")]), [RESULT]
            )
    assert not server.breaches and entries[-1].omitted
    assert 0.9 * BUDGET < max(sizes_in(entries)) <= BUDGET
    assert all(entry.usage.input_tokens <= entry.tokens <= entry.budget for entry in entries)
    assert all(entry.tokens <= sum(entry.tokens_before.values()) for entry in entries)


@pytest.mark.parametrize("policy", ["auto", "mask", "summary", "protected"])
@pytest.mark.parametrize("ratio", [0.5, 1, 2.5])
def test_no_request_passes_the_budget_whether_we_count_high_or_low(policy, ratio):
    fitter, entries = watched(3000, policy)
    model = fitter.wrap(reporting(lambda sent: int(ratio * least_size(sent, count))), session="s")
    for history in histories():
        model(history, model="house-model")
    assert 2550 < max(sizes_in(entries)) <= 3000


@pytest.mark.parametrize("changing", ["system", "first message", "records"])
def test_a_start_that_changes_on_every_turn_still_fills_the_budget(changing):
    def call(messages, model, system=""):
        return {"usage": {"input_tokens": least_size(messages, count) + count(text_of({"content": system}))}}

    fitter, entries = watched()
    for turn, history in enumerate(histories()):
        now = f"It is {turn} o'clock."
        history = [chat.system(now), *history[1:]] if changing == "first message" else history[1:]
        beside = {"system": {"system": now}, "records": {"records": [Record("clock", now)]}}.get(changing, {})
        fitter.wrap(call, session="s")(history, model="claude-opus-5-5", **beside)
    assert 0.9 * BUDGET < max(sizes_in(entries)) <= BUDGET
    assert all(entry.usage.input_tokens <= entry.tokens for entry in entries)


def test_workers_build_what_one_process_would(tmp_path):
    (alone, expected), entries = watched(), []
    url, call = f"sqlite:///{tmp_path}/state.db", reporting(lambda sent: least_size(sent, count))
    workers = [ContextBuilder(BUDGET, "auto", store=url, on_turn=entries.append) for _ in range(2)]
    for worker, history in zip(itertools.cycle(workers), histories(60)):
        for fitter in (alone, worker):
            fitter.wrap(call, session="s")(history, model="gemini-3-pro")
    assert sizes_in(entries) == sizes_in(expected) and max(sizes_in(entries)) > 0.9 * BUDGET


@pytest.mark.parametrize("reported", [lambda _: 1, lambda _: 900, lambda sent: least_size(sent[-2:], count)])
def test_a_report_that_is_not_of_the_whole_request_makes_no_room(reported):
    sent = []
    model = watched()[0].wrap(reporting(lambda messages: sent.append(messages) or reported(messages)))
    for history in histories():
        model(history, model="house-model")
    assert max(least_size(messages, count) for messages in sent) < 0.8 * BUDGET


def test_a_report_holds_only_for_the_same_tools_and_model_and_outlasts_a_failed_call():
    (fitter, entries), history = watched(20_000), list(histories(20))[-1]
    model = fitter.wrap(reporting(lambda sent: least_size(sent, count)), session="s")
    model(history, model="a")
    with pytest.raises(ZeroDivisionError):
        fitter.wrap(reporting(lambda _: 1 // 0), session="s")([*history, chat.user("And?")], model="a")
    model([*history, chat.user("And?")], model="a")
    model([*history, chat.user("And?")], model="b")
    model(history, model="b", tools=[APIS["chat"].tool("lookup")])
    first, failed, again, other_model, other_tools = (entry.tokens for entry in entries)
    assert failed == again < 0.7 * first <= 0.71 * min(other_model, other_tools)


@pytest.mark.parametrize("at", [1, 10])
def test_a_linked_document_counts_as_the_provider_has_counted_it(at):
    def size(sent):
        return least_size([m for m in sent if m is not linked], count) + 9000 * (linked in sent)

    (fitter, entries), linked = watched(12_000), chat.user(LINKED)
    for history in histories(110):
        given = [*history[:at], linked, *history[at:]] if len(history) >= at else history
        fitter.wrap(reporting(size), session="s")(given, model="gpt-5")
    assert 10_800 < max(sizes_in(entries)) <= 12_000
    assert max(entry.tokens_after["media"] for entry in entries) > 8500
    assert {entry.calibration for entry in entries} == {1}


def test_a_linked_task_that_proves_too_large_is_refused():
    model = watched()[0].wrap(reporting(lambda _: 50_000), session="s")
    model([chat.user(LINKED)], model="gpt-5")
    with pytest.raises(BudgetExceeded):
        model([chat.user(LINKED), chat.assistant("Read."), chat.user("And?")], model="gpt-5")


@pytest.mark.parametrize(
    ("model", "given", "counter"),
    [
        ("gpt-5", None, "tiktoken:o200k_base"),
        ("azure/gpt-4", None, "tiktoken:cl100k_base"),
        ("claude-opus-5-5", None, "estimate:claude-opus-5-5"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None, "estimate:HuggingFaceTB/SmolLM2-135M-Instruct"),
        (None, None, "estimate"),
        ("gpt-5", "estimate", "estimate"),
    ],
)
def test_the_counter_follows_the_calls_model_unless_one_is_given(model, given, counter):
    fitter, entries = watched(counter=given)
    fitter.wrap(reporting(len))([chat.user("Hello.")], model=model)
    assert entries[0].counter == counter


def test_each_digit_takes_a_token_on_gemini():
    fitter, entries = watched()
    fitter.wrap(reporting(len))([chat.user("1234567890" * 100)], model="gemini-3-pro")
    assert 1000 <= entries[0].tokens < 1020


def test_a_page_of_recall_is_measured_as_the_sessions_requests_are():
    fitter, history = watched(recall=True)[0], [*tool_loop(chat, 0), *chat.step(prose(3000))]
    model = fitter.wrap(lambda messages, model: "Done.", session="s")
    model(history, model="claude-opus-5-5")
    page = fitter.tools("s")[0].invoke({"handle": "m3"})
    size = (
        ContextBuilder(10**6, "full", counter="claude-opus-5-5").build_sync([chat.user(page)]).ledger.tokens
    )
    assert size <= fitter._setup.store.archive((None, "s")).page + 50  # and its heading


@pytest.mark.parametrize(
    ("model", "settings", "reserve", "expected"),
    [
        ("claude-sonnet-4-5", {"max_tokens": 64_000}, 0, (200_000, 64_000)),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", {"max_tokens": 500}, 900, (200_000, 900)),
        ("openai/gpt-4o", {"max_completion_tokens": 128_000}, 0, (128_000, 64_000)),
        ("gpt-5", {}, 0, (400_000, 128_000)),
        ("gpt-5", {}, 2000, (400_000, 2000)),
    ],
)
def test_without_a_budget_the_window_is_the_models_and_the_reply_has_room(model, settings, reserve, expected):
    fitter, entries = watched(None, reserve=reserve)
    fitter.wrap(reporting(len))(dialogue(chat, 1), model=model, **settings)
    assert (entries[0].budget, entries[0].tokens_after["reserve"]) == expected


def test_a_budget_of_ones_own_reserves_nothing_unasked():
    fitter, entries = watched()
    fitter.wrap(reporting(len))(dialogue(chat, 1), model="gpt-5", max_tokens=1000)
    assert entries[0].tokens_after["reserve"] == 0


@pytest.mark.parametrize("model", ["house-model", "claude-of-our-own", "groq/llama-3.3-70b-versatile", None])
def test_no_window_is_guessed(model):
    with pytest.raises(InvalidInput, match="give the builder a budget"):
        watched(None)[0].wrap(reporting(len))(dialogue(chat, 1), model=model)


def test_the_same_model_can_summarize_a_start_that_only_its_own_count_lets_fit():
    def answer(body):
        is_aside = "handover" in json.dumps(body["messages"][-1]).lower()
        return "<handover>The shop is half moved.</handover>" if is_aside else Reply(calls=[("lookup", {})])

    api, (fitter, entries) = APIS["messages"], watched(policy="auto(model='same')")
    with provider_server(answer, count=lambda text: round(1.5 * count(text))) as server:
        client, history = fitter.wrap(api.client(server), session="s"), [chat.user("Migrate the shop.")]
        for _ in range(50):
            history += api.after(api.create(client, history, tools=[api.tool("lookup")]), [RESULT])
    assert "half moved" in json.dumps(server.requests[-1])
    assert max(len(entry.auxiliary) for entry in entries) == 1
    assert max(tokens.input for tokens in server.reported) <= BUDGET


@pytest.mark.parametrize("policy", ["auto", "mask", "protected"])
def test_a_cut_for_room_that_only_the_old_prefix_had_is_made_again(policy):
    """The provider counts far less than the builder, which is known only of the prefix that is then cut."""
    code = "".join(f"row_{n}=load({n},'cart');" + " " * (n % 3 == 0) for n in range(40))
    history = [chat.user("Migrate the shop.")]
    fitter, entries = watched(1200, policy, counter="gpt-4o")
    send = fitter.wrap(reporting(lambda messages: count(text_of(*messages)) // 3), session="s")
    for step in range(6):
        history += chat.step(code, tag=f"s{step}-")
        send(messages=history, model="gpt-4o")
    call, result = chat.step(prose(1500, "r"), tag="last-")
    send(messages=[*history, call | {"content": prose(1500)}, result], model="gpt-4o")
    assert len(entries) == 7 and entries[-1].tokens <= 1200

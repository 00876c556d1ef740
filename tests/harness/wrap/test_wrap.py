import asyncio
import inspect
import queue
from functools import partial

import openai
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from loopback import ANSWER, chat_server
from support import FORMATS, builder, dialogue, least_size, prose, text_of
from turnbudget import BudgetExceeded, ObligationLost, Prices, Record, Usage, pin, read_ledger

HISTORY = dialogue(FORMATS["langchain"], 20)
DICTS = dialogue(FORMATS["openai"], 20)
REPORTED = Usage(input_tokens=90, output_tokens=2, cache_read_tokens=64)


class Place(BaseModel):
    """Where something is."""

    city: str


@pytest.fixture
def server():
    with chat_server() as running:
        yield running


@pytest.fixture
def model(server):
    return ChatOpenAI(model="m", base_url=server.url, api_key="none", stream_usage=True)


@pytest.fixture
def fitter(tmp_path):
    return builder(200, ledger=tmp_path / "l")


@pytest.fixture
def entries(tmp_path):
    return lambda: list(read_ledger(tmp_path / "l"))


async def collect(chunks):
    return [chunk async for chunk in chunks]


CALLS = {
    "invoke": lambda model: [model.invoke(HISTORY)],
    "stream": lambda model: list(model.stream(HISTORY)),
    "batch": lambda model: model.batch([HISTORY]),
    "generate": lambda model: [model.generate([HISTORY]).generations[0][0].message],
}
ASYNC_CALLS = {
    "ainvoke": lambda model: asyncio.gather(model.ainvoke(DICTS)),
    "astream": lambda model: collect(model.astream(HISTORY)),
    "abatch": lambda model: model.abatch([HISTORY]),
}


@pytest.mark.parametrize("how", [*CALLS, *ASYNC_CALLS])
async def test_every_way_of_calling_is_fitted_and_recorded(server, model, fitter, entries, how):
    wrapped = fitter.wrap(model)
    replies = CALLS[how](wrapped) if how in CALLS else await ASYNC_CALLS[how](wrapped)
    assert "".join(reply.text for reply in replies) == ANSWER
    assert len(replies) > 1 or "stream" not in how
    (request,), (entry,) = server.requests, entries()
    assert 100 < least_size(request["messages"]) <= entry.tokens <= 200
    assert entry.usage == REPORTED


@pytest.mark.parametrize(
    "equip",
    [
        lambda wrap, model: wrap(model).bind_tools([Place], tool_choice="any"),
        lambda wrap, model: wrap(model.bind_tools([Place], tool_choice="any")),
        lambda wrap, model: wrap(model.bind_tools([Place], tool_choice="any").with_retry()),
        lambda wrap, model: wrap(model).bind(temperature=0).bind_tools([Place], tool_choice="any"),
    ],
)
def test_tools_count_whether_bound_before_or_after(server, model, fitter, entries, equip):
    assert equip(fitter.wrap, model).invoke(HISTORY).tool_calls[0]["args"] == {"city": "Oslo"}
    assert server.requests[0]["tool_choice"] == "required"
    assert entries()[0].tokens_after["tools"] > 10


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_counts_its_schema_and_reports_usage(model, fitter, entries, method):
    structured = fitter.wrap(model).with_structured_output(Place, method=method)
    assert structured.invoke(HISTORY) == structured.batch([HISTORY])[0] == Place(city="Oslo")
    assert entries()[0].tokens_after["tools"] > 10
    assert entries()[0].usage == REPORTED


def test_in_a_chain_callbacks_see_one_model_run(model, fitter, entries):
    class Runs(BaseCallbackHandler):
        count = 0

        def on_chat_model_start(self, *_, **__):
            self.count += 1

    chain = ChatPromptTemplate([("user", "{q}")]) | fitter.wrap(model) | StrOutputParser()
    runs = Runs()
    assert chain.invoke({"q": "Where?"}, {"callbacks": [runs], "configurable": {"thread_id": 7}}) == ANSWER
    assert (runs.count, entries()[0].session, entries()[0].usage) == (1, "7", REPORTED)


def test_records_and_session_are_for_the_builder_alone(server, model, fitter, entries):
    fitter.wrap(model, session="default").invoke(
        "Where?", records=[Record("a", "Oslo.")], session="s", stop=["."]
    )
    assert text_of(*server.requests[0]["messages"]) == "Records:\n[a] Oslo.\nWhere?"
    assert server.requests[0]["stop"] == ["."]
    assert entries()[0].session == "s"


def test_the_model_is_not_called_when_the_request_cannot_be_sent(server, model):
    pinned = [pin(HISTORY[1]), *HISTORY[2:]]
    with pytest.raises(BudgetExceeded):
        builder(200).wrap(model).invoke(prose(300))
    with pytest.raises(ObligationLost):
        builder(200, "recent").wrap(model).invoke(pinned)
    assert not server.requests
    assert builder(200, "recent", allow_lost_obligations=True).wrap(model).invoke(pinned).text == ANSWER


async def test_an_sdk_method_is_a_function(server, fitter, entries):
    settings = {"base_url": server.url, "api_key": "none"}
    create = fitter.wrap(openai.OpenAI(**settings).chat.completions.create)
    acreate = fitter.wrap(openai.AsyncOpenAI(**settings).chat.completions.create)
    assert inspect.iscoroutinefunction(acreate)
    for reply in (create(model="m", messages=DICTS), await acreate(model="m", messages=DICTS)):
        assert reply.choices[0].message.content == ANSWER
    assert [least_size(request["messages"]) <= 200 for request in server.requests] == [True, True]
    assert [entry.usage for entry in entries()] == [REPORTED, REPORTED]


async def test_every_kind_of_function(fitter, entries):
    def plain(messages, extra, system=None):
        usage = {"input_tokens": 5, "cache_read_input_tokens": 10, "cache_creation_input_tokens": 20}
        return {"seen": (len(messages), extra, system), "usage": usage}

    async def awaited(messages):
        return len(messages)

    def streamed(messages):
        yield len(messages)

    async def streamed_async(messages):
        yield len(messages)

    size = len(fitter.build_sync(DICTS).messages)
    assert fitter.wrap(plain)(DICTS, "x", system="S")["seen"] == (size, "x", "S")
    assert await fitter.wrap(awaited)(DICTS) == size
    assert await fitter.wrap(lambda messages: awaited(messages))(DICTS) == size
    assert list(fitter.wrap(streamed)(DICTS)) == [size]
    assert await collect(fitter.wrap(streamed_async)(DICTS)) == [size]
    assert len(entries()) == 6
    assert entries()[1].usage == Usage(input_tokens=35, cache_read_tokens=10, cache_write_tokens=20)


async def test_errors_and_cancellation_pass_through_on_the_record(fitter, entries):
    def failing(messages):
        raise ConnectionError

    async def cancelled(messages):
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    with pytest.raises(ConnectionError):
        fitter.wrap(failing)(DICTS)
    with pytest.raises(asyncio.CancelledError):
        await fitter.wrap(cancelled)(DICTS)
    assert [(e.outcome, e.error) for e in entries()] == [
        ("fits", "ConnectionError"),
        ("fits", "CancelledError"),
    ]


TOOLS = [{"name": f"t{n}", "description": prose(30), "parameters": {"type": "object"}} for n in range(30)]
SYSTEM = prose(60)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_that_is_returned_and_never_read_has_its_entry(is_async):
    async def chunks():
        yield "Hi."

    written = queue.Queue()
    builder(200, on_turn=written.put).wrap(lambda messages: chunks() if is_async else (m for m in messages))(
        DICTS
    )
    assert written.get(timeout=10).error == "GeneratorExit"


def asked(messages, tools=None, system=None):
    return messages, tools, system


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (asked, (TOOLS, SYSTEM)),
        (partial(asked, tools=TOOLS, system=SYSTEM), ()),
        (partial(lambda system, tools, messages: (messages, tools, system), SYSTEM, TOOLS), ()),
        (partial(lambda system, history, tools: (history, tools, system), SYSTEM), (TOOLS,)),
        (partial(lambda messages, **rest: asked(messages, **rest), tools=TOOLS, system=SYSTEM), ()),
        (lambda messages, tools=TOOLS, *, system=SYSTEM: (messages, tools, system), ()),
        (lambda messages, _=1, system=SYSTEM, tools=TOOLS, /: (messages, tools, system), ()),
    ],
)
def test_tools_and_system_count_however_the_function_gets_them(function, more):
    built = builder(600, "auto").build_sync(DICTS, TOOLS, SYSTEM)
    assert len(built.tools) < len(TOOLS) and len(built.messages) < len(DICTS)
    assert builder(600, "auto").wrap(function)(DICTS, *more) == (built.messages, built.tools, SYSTEM)


def test_a_default_that_only_marks_an_absence_is_left_alone(fitter):
    unset = object()
    model = fitter.wrap(lambda messages, tools=unset, system=unset, response_format="text": (tools, system))
    assert model(DICTS) == (unset, unset)


async def test_a_method_is_wrapped_by_its_parameter_named_messages(fitter):
    class Agent:
        @fitter.wrap
        def ask(self, messages):
            return self, messages

        @fitter.wrap
        async def ask_later(self, note, messages):
            return self, messages

    agent, fitted = Agent(), fitter.build_sync(DICTS).messages
    assert agent.ask(DICTS) == agent.ask(messages=DICTS, session="s") == (agent, fitted)
    assert await agent.ask_later("x", DICTS) == (agent, fitted)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("odd", [{"iterations": 7}, {"output_tokens": 10**400}])
def test_a_reply_with_malformed_usage_is_handed_over_with_a_warning(odd, streamed):
    reply, entries = {"type": "message", "id": "msg_1", "usage": {"input_tokens": 5, **odd}}, []
    fitter = builder(300, prices=Prices(input=1, output=1), on_turn=entries.append)
    call = fitter.wrap(lambda messages: iter([reply]) if streamed else reply)
    with pytest.warns(UserWarning, match="usage could not be read"):
        (got,) = call(DICTS) if streamed else [call(DICTS)]
    (entry,) = entries
    assert got is reply and (entry.usage, entry.error, entry.response_id) == (None, None, "msg_1")
    assert entry.spend.tokens == entry.tokens

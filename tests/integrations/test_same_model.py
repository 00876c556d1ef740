"""`Auto(model="same")` through every way of wrapping a model, with the real SDKs on the loopback server."""

import json
from functools import partial

import boto3
import ollama
import pydantic
import pytest
from botocore.config import Config
from google import genai
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama

from loopback import Reply
from support import EVERY_FORMAT, FORMATS, dialogue, prose
from support.clients import APIS, history_of, occurrences
from support.frameworks import FRAMEWORKS, Tool, langchain_model, served, watched
from turnbudget import InvalidInput
from turnbudget.integrations.langchain import BudgetMiddleware
from turnbudget.policies import Auto

BUDGET, STEPS = 1500, 20
TASK, GIST = "Look up every key.", "The agent has been looking up every key in turn."
SUMMARY = f"<handover>{GIST}</handover>"
server = pytest.fixture(served)


def is_side_call(body):
    return "[From the context manager" in json.dumps(body)


def play(server, steps=STEPS, summary=SUMMARY, thinking=None):
    """The model makes so many lookups and ends its turn, and writes `summary` whenever it is asked."""
    replies = iter([Reply(calls=[("lookup", {"key": f"k{i}x"})], thinking=thinking) for i in range(steps)])
    server.cached, server.minimum = "provider", 0
    server.script = lambda body: summary if is_side_call(body) else next(replies, "Done.")


def fitter(**options):
    return watched(BUDGET, Auto(model="same"), **options)


def lookup(key: str) -> str:
    """Finds the entry for a key."""
    return prose(120, key)


def assert_summarized_from_the_cache(server, entries, least_share=0.7):
    calls = [call for entry in entries for call in entry.auxiliary]
    assert len(calls) == sum(map(is_side_call, server.requests)) >= 2
    assert [call.error for call in calls] == [None] * len(calls) and not any(call.estimated for call in calls)
    assert all(len(entry.auxiliary) <= 1 for entry in entries)
    shares = [call.usage.cache_read_tokens / call.usage.input_tokens for call in calls]
    assert min(shares) >= least_share, shares
    assert max(tokens.input for tokens in server.reported) <= BUDGET
    assert GIST in json.dumps(server.requests[-1]) and not is_side_call(server.requests[-1])
    own = [
        tokens
        for body, tokens in zip(server.requests, server.reported, strict=True)
        if not is_side_call(body)
    ]
    assert [entry.usage.input_tokens for entry in entries] == [tokens.input for tokens in own]


def run_loop(api, client, steps=STEPS, **more):
    history = [{"role": "user", "content": TASK}]
    for step in range(steps + 1):
        reply = api.create(client, history, "Obey.", tools=[api.tool("lookup")], **more)
        history += api.after(reply, [lookup(f"k{step}x")])


@pytest.mark.slow
def test_an_openai_client_runs_for_ten_times_its_budget_and_each_summary_reads_the_cached_prefix(server):
    (builder, entries), api = fitter(), APIS["chat"]
    play(server, 130)
    run_loop(api, builder.wrap(api.client(server), session="s"), 130)
    assert sum(entries[-1].tokens_before.values()) > 10 * BUDGET
    assert_summarized_from_the_cache(server, entries)
    assert {entry.policy for entry in entries} == {"auto(model='same')"}
    assert {call.model for entry in entries for call in entry.auxiliary} == {api.model}
    for before, body in zip(server.requests, server.requests[1:], strict=False):
        if is_side_call(body):
            asked_behind = history_of(body)[:-1]
            assert (
                asked_behind == history_of(before)[: len(asked_behind)] and body["tools"] == before["tools"]
            )


@pytest.mark.parametrize("name", ["responses", "messages"])
def test_signed_thinking_stays_valid_in_the_side_call(server, name):
    (builder, entries), api = fitter(), APIS[name]
    play(server, thinking="Hm.")
    limit = {"max_tokens": 1000} if name == "messages" else {}
    run_loop(api, builder.wrap(api.client(server), session="s"), **limit)
    assert_summarized_from_the_cache(server, entries, least_share=0.6)


@pytest.mark.parametrize("name", APIS)
@pytest.mark.asyncio
async def test_nothing_of_the_summary_reaches_an_async_stream(server, name):
    (builder, entries), api = fitter(), APIS[name]
    play(server, 0, "<handover>The user said u0x1.</handover>")
    client = builder.wrap(api.client(server, is_async=True), session="s")
    history = dialogue(FORMATS["openai"], 60)[1:]
    events = [event async for event in await api.create(client, history, stream=True)]
    *side_calls, own = server.requests
    assert side_calls and all(is_side_call(body) and not body.get("stream") for body in side_calls)
    assert own["stream"] and "The user said" in json.dumps(own) and "The user said" not in repr(events)
    assert [call.error for call in entries[0].auxiliary] == [None] * len(side_calls)


class Verdict(pydantic.BaseModel):
    done: bool


def test_a_schema_a_stop_or_a_forced_call_does_not_bind_the_summary(server):
    (builder, entries), api = fitter(), APIS["chat"]
    server.script = lambda body: (
        "<handover>The user said u0x1.</handover>" if is_side_call(body) else '{"done": true}'
    )
    raw = builder.wrap(api.client(server)).chat.completions.with_raw_response.parse(
        **api.arguments(dialogue(FORMATS["openai"], 60)),
        response_format=Verdict,
        tools=[{"type": "function", "function": {**api.tool("lookup")["function"], "strict": True}}],
        tool_choice="required",
        stop=["."],
    )
    assert raw.parse().choices[0].message.parsed == Verdict(done=True) and not entries[0].auxiliary[0].error
    side = server.requests[0]
    assert (
        side["tool_choice"] == "none"
        and side["tools"]
        and side.keys().isdisjoint({"stop", "response_format"})
    )


def test_a_caller_that_marks_only_its_newest_message_still_has_the_side_call_marked(server):
    (builder, _), api = fitter(), APIS["messages"]
    play(server, 0, "<handover>The user said u0x1.</handover>")
    *earlier, newest = dialogue(FORMATS["openai"], 60)[1:]
    block = {"type": "text", "text": newest["content"], "cache_control": {"type": "ephemeral"}}
    api.create(builder.wrap(api.client(server)), [*earlier, {"role": "user", "content": [block]}])
    assert occurrences("cache_control", {"messages": server.requests[0]["messages"][:-1]})


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply("Overloaded.", status=529), "InternalServerError"),
        (Reply("I will look up the next key.", calls=[("lookup", {"key": "a"})]), "calls a tool"),
    ],
)
def test_a_side_call_that_fails_leaves_the_turn_to_the_digest(server, reply, error):
    (builder, entries), api = fitter(), APIS["chat"]
    play(server, 14, reply)
    run_loop(api, builder.wrap(api.client(server), session="s"), 14)
    assert {call.error for entry in entries for call in entry.auxiliary} == {error}
    assert "<digest>" in json.dumps(server.requests[-1]) and "<summary>" not in json.dumps(
        server.requests[-1]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.asyncio
async def test_each_framework(server, name, stream):
    (builder, entries), api = fitter(), FRAMEWORKS[name].apis[0 if stream else -1]
    play(server)
    tool = Tool("lookup", lookup, parameters={"type": "object", "properties": {"key": {"type": "string"}}})
    agent = FRAMEWORKS[name](builder, server, api, [tool])
    assert await agent.say(TASK, stream=stream) == "Done." and GIST not in await agent.stored()
    assert_summarized_from_the_cache(server, entries)


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.asyncio
async def test_an_agent_with_structured_output_gets_its_summary_as_text(server, name):
    builder, entries = fitter()
    play(server, 14)
    lookups = server.script

    def script(body):
        if (reply := lookups(body)) != "Done.":
            return reply
        names = [tool["function"]["name"] for tool in body["tools"]]
        return Reply(calls=[(names[-1], {"done": True})]) if len(names) > 1 else '{"done": true}'

    server.script = script
    tool = Tool("lookup", lookup, parameters={"type": "object", "properties": {"key": {"type": "string"}}})
    assert await FRAMEWORKS[name](builder, server, "chat", [tool], output=Verdict).say(TASK) == Verdict(
        done=True
    )
    assert {call.error for entry in entries for call in entry.auxiliary} == {None}
    for body in filter(is_side_call, server.requests):
        assert body.get("tool_choice") in (None, "auto") and "response_format" not in body


def test_a_wrapped_chat_model_keeps_the_side_call_from_the_callers_callbacks(server):
    class Listener(BaseCallbackHandler):
        runs = 0

        def on_chat_model_start(self, *args, **kwargs):
            self.runs += 1

    (builder, entries), listener, history = fitter(), Listener(), [HumanMessage(TASK)]
    play(server)
    model = builder.wrap(langchain_model(server), session="s").bind_tools([lookup])
    for _ in range(STEPS + 1):
        first, *others = model.stream(history, {"callbacks": [listener]})
        history.append(reply := sum(others, first))
        history += [ToolMessage(lookup(**call["args"]), tool_call_id=call["id"]) for call in reply.tool_calls]
    assert listener.runs == STEPS + 1
    assert_summarized_from_the_cache(server, entries)


@pytest.mark.parametrize("stream", [False, True])
def test_gemini(server, stream):
    builder, entries = fitter()
    play(server)
    client = builder.wrap(
        genai.Client(api_key="none", vertexai=False, http_options={"base_url": server.root}), session="s"
    )
    config = {"tools": [lookup], "automatic_function_calling": {"maximum_remote_calls": 99}}
    chat = client.chats.create(model="gemini-3-pro", config=config)
    replies = list(chat.send_message_stream(TASK)) if stream else [chat.send_message(TASK)]
    assert "".join(part.text or "" for each in replies for part in each.parts if not part.thought) == "Done."
    assert_summarized_from_the_cache(server, entries, least_share=0.6)


def test_geminis_side_call_keeps_what_its_hosted_tools_need_and_forces_no_call(server):
    builder, entries = fitter()
    play(server, 0, "<handover>The user said u0x1.</handover>")
    client = genai.Client(api_key="none", vertexai=False, http_options={"base_url": server.root})
    choice = {"include_server_side_tool_invocations": True, "function_calling_config": {"mode": "ANY"}}
    builder.wrap(client).models.generate_content(
        model="gemini-3-pro",
        contents=dialogue(EVERY_FORMAT["gemini"], 60)[1:],
        config={"tools": [lookup, {"google_search": {}}], "tool_config": choice},
    )
    assert server.requests[0]["toolConfig"] == {"includeServerSideToolInvocations": True}
    assert "functionCallingConfig" in server.requests[-1]["toolConfig"]
    assert {call.error for call in entries[0].auxiliary} == {None}


@pytest.mark.parametrize("form", [dict, ollama.Options])
def test_ollamas_side_call_has_no_format_or_stop_and_heeds_the_limit_on_output(server, form):
    play(server, 0, "<handover>The user said u0x1.</handover>")
    history = dialogue(FORMATS["openai"], 60)[1:]
    fitter()[0].wrap(APIS["chat"].client(server).chat.completions.create)(
        model="qwen3", messages=history, max_tokens=150
    )
    asked_within_limit = server.requests[0]["messages"][-1]
    server.requests.clear()
    options = form(stop=["."], num_predict=150, num_ctx=4096)
    fitter()[0].wrap(ollama.Client(server.root).chat)("qwen3", history, format="json", options=options)
    side, *_, own = server.requests
    assert not side.get("format") and side["options"] == {"num_predict": 150, "num_ctx": 4096}
    assert side["messages"][-1] == asked_within_limit
    assert own["format"] == "json" and own["options"]["stop"] == ["."]


@pytest.mark.parametrize("way", ["own", "bound", "fallbacks", "middleware"])
@pytest.mark.parametrize("provider", ["ollama", "openai", "anthropic"])
def test_a_chat_models_own_format_and_stop_do_not_bind_the_summary(server, provider, way):
    play(server, 0, "<handover>The user said u0x1.</handover>")
    shaping = {"stop": ["HALT"]}
    if provider == "ollama":
        shaping["format"] = "json"
        make = partial(ChatOllama, base_url=server.root)
        make = partial(make, model="qwen3", num_ctx=4096)
    else:
        make = partial(langchain_model, server, "chat" if provider == "openai" else provider)
    model = make().bind(**shaping) if way == "bound" else make(**shaping)
    model = model.with_fallbacks([make()]) if way == "fallbacks" else model
    history = dialogue(FORMATS["langchain"], 61)[1:]
    if way == "middleware":
        create_agent(model, middleware=[BudgetMiddleware(fitter()[0])]).invoke({"messages": history})
    else:
        fitter()[0].wrap(model).invoke(history)
    side, *_, own = server.requests
    assert is_side_call(side) and "HALT" not in json.dumps(side) and not side.get("format")
    assert "HALT" in json.dumps(own) and own.get("format") == shaping.get("format")


@pytest.mark.parametrize("operation", ["converse", "converse_stream"])
def test_bedrock(server, operation):
    builder, entries = fitter()
    play(server, 0, "<handover>The user said u0x1.</handover>")
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "us-east-1"}
    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy", proxies={})
    client = builder.wrap(boto3.client("bedrock-runtime", endpoint_url=server.root, config=config, **keys))
    history = dialogue(EVERY_FORMAT["converse"], 60)[1:]
    reply = getattr(client, operation)(modelId="amazon.nova-pro-v1:0", messages=history)
    assert "The user said" not in repr(list(reply.get("stream", [reply])))
    assert "The user said u0x1." in json.dumps(server.requests[-1])
    assert {(call.error, call.estimated) for call in entries[0].auxiliary} == {(None, False)}


def functions(server):
    chat, claude = APIS["chat"].client(server), APIS["messages"].client(server)
    local = ollama.Client(host=server.root)

    def text(messages):
        return chat.chat.completions.create(model="m", messages=messages).choices[0].message.content

    def pieces(messages):
        for chunk in chat.chat.completions.create(model="m", messages=messages, stream=True):
            yield chunk.choices[0].delta.content or ""

    return {
        "text": text,
        "pieces": pieces,
        "message": lambda messages: (
            chat.chat.completions.create(model="m", messages=messages).choices[0].message
        ),
        "chat stream": lambda messages: chat.chat.completions.create(
            model="m", messages=messages, stream=True
        ),
        "responses stream": lambda messages: chat.responses.create(model="m", input=messages, stream=True),
        "claude stream": lambda m: claude.messages.create(model="m", messages=m, max_tokens=99, stream=True),
        "ollama": lambda messages: local.chat("m", messages),
    }


@pytest.mark.parametrize(
    "returning", ["text", "pieces", "message", "chat stream", "responses stream", "claude stream", "ollama"]
)
def test_a_wrapped_function_may_return_its_answer_in_any_shape(server, returning):
    builder, entries = fitter()
    play(server, 0, "<handover>The user said u0x1.</handover>")
    reply = builder.wrap(functions(server)[returning])(dialogue(FORMATS["openai"], 60)[1:])
    assert "The user said" not in repr(list(reply) if hasattr(reply, "__next__") else reply)
    assert '\\"The user said u0x1.\\"' in json.dumps(server.requests[-1])
    assert {call.error for call in entries[0].auxiliary} == {None}


@pytest.mark.parametrize(("name", "stop"), [("chat", "stop"), ("messages", "stop_sequences")])
def test_a_wrapped_functions_stop_sequences_do_not_end_the_summary(server, name, stop):
    builder, _ = fitter()
    play(server, 0, "<handover>The user said u0x1.</handover>")
    client = APIS[name].client(server)
    create = client.messages.create if name == "messages" else client.chat.completions.create
    builder.wrap(create)(
        model="m", messages=dialogue(FORMATS["openai"], 60)[1:], max_tokens=99, **{stop: ["."]}
    )
    *side_calls, own = server.requests
    assert side_calls and not any(stop in body for body in side_calls) and own[stop] == ["."]


@pytest.mark.asyncio
async def test_a_plain_function_that_hands_on_a_coroutine_is_told_what_to_change(server):
    (builder, entries), client = fitter(), APIS["chat"].client(server, is_async=True)
    ask = builder.wrap(lambda messages: client.chat.completions.create(model="m", messages=messages))
    with pytest.warns(UserWarning, match="must be `async def`"):
        await ask(dialogue(FORMATS["openai"], 60))
    assert [call.error for call in entries[0].auxiliary] == ["InvalidInput"] and len(server.requests) == 1


def test_without_a_wrapped_model_the_first_build_fails_and_not_the_first_overflow():
    with pytest.raises(InvalidInput, match="needs a model that the builder wraps"):
        fitter()[0].build_sync([("user", "Hello.")])

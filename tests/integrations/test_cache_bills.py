"""On default settings, every way in pays about what a perfectly marked cache would cost."""

import itertools
import json

import boto3
import pytest
from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_aws import ChatBedrock, ChatBedrockConverse

from loopback import Reply, provider_server
from support import command, frameworks, prose
from support.clients import APIS, SCHEMA, occurrences
from support.frameworks import FRAMEWORKS, Tool, langchain_model, watched
from support.proxy import proxy_to
from turnbudget.integrations.langchain import BudgetMiddleware
from turnbudget.policies import Auto

BUDGET, STEPS, PAUSE_AT = 7000, 70, 45
SYSTEM, TASK = prose(1100, "rule"), prose(500, "task")
CLAUDE, GPT = "claude-sonnet-5", "gpt-5.6"
PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/"
AWS = {"region_name": "us-east-1", "aws_access_key_id": "none", "aws_secret_access_key": "none"}
MARKER = {"type": "ephemeral"}


def lookup(key: str) -> str:
    """Finds the entry for a key."""
    return prose(220, key)


@pytest.fixture
def server():
    """Each reply takes half a minute, and one takes longer than any cache lasts."""
    with provider_server(cached="provider") as server:
        steps, pauses, server.calls_at_once, server.pauses_at = itertools.count(), [], 1, [PAUSE_AT]

        def reply(body):
            if "[From the context manager" in json.dumps(body):
                return "<handover>The agent has been looking up every key in turn.</handover>"
            if (step := next(steps)) in server.pauses_at:
                pauses.append(len(server.reported))
            calls = [("lookup", {"key": f"k{step}n{i}x"}) for i in range(server.calls_at_once)]
            return Reply(calls=calls) if step < STEPS else "Done."

        def clock():
            replies = len(server.reported)
            return 1_800_000_000 + 30 * replies + 4000 * sum(replies > before for before in pauses)

        server.script, server.clock = reply, clock
        yield server
    assert not server.breaches


def fitter(server, policy="auto", **options):
    builder, server.entries = watched(BUDGET, policy, clock=server.clock, **options)
    return builder


def assert_well_marked(server):
    print(f"paid {server.bill / server.perfect_bill:.3f} times the price with a marker on every block")
    assert sum(entry.prefix.broken for entry in server.entries) >= 2
    assert sum(entry.prefix.lapsed for entry in server.entries) == 1
    assert server.bill <= 1.05 * server.perfect_bill


def run_client(api, client, model, marked=lambda history: history, system=SYSTEM, result=lookup, **more):
    history = [{"role": "user", "content": TASK}]
    for step in range(STEPS + 1):
        reply = api.create(client, marked(history), system, model=model, tools=[api.tool("lookup")], **more)
        history += api.after(reply, [result(f"k{step}n{i}x") for i in range(20)])


@pytest.mark.parametrize("through", ["wrapper", pytest.param("proxy", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "model"),
    [("messages", CLAUDE), ("chat", f"anthropic/{CLAUDE}"), ("chat", GPT), ("responses", GPT)],
)
def test_a_client(server, through, name, model):
    api = APIS[name]
    if through == "wrapper":
        run_client(api, fitter(server).wrap(api.client(server)), model)
    else:
        with proxy_to(server, BUDGET, clock=server.clock) as proxy:
            run_client(api, api.client(proxy), model)
        server.entries = proxy.entries
    assert_well_marked(server)


def test_a_session_that_was_cut_before_is_cut_back_when_the_cache_lapses(server, tmp_path):
    api, ledger = APIS["messages"], tmp_path / "ledger.jsonl"
    run_client(api, fitter(server, ledger=ledger).wrap(api.client(server)), CLAUDE)
    before, lapse = server.entries[PAUSE_AT : PAUSE_AT + 2]
    assert lapse.prefix.lapsed and lapse.tokens < before.tokens
    assert "cache_lapsed" in {change.code for change in lapse.changes if change.fate == "folded"}
    assert "The cache had lapsed before 1 turn." in command("ledger", ledger).stdout


def test_a_session_that_never_overflowed_is_not_cut_when_the_cache_lapses(server):
    api, (builder, entries) = APIS["messages"], watched(1_000_000, "auto", counter=None, clock=server.clock)
    run_client(api, builder.wrap(api.client(server)), CLAUDE)
    assert any(entry.prefix.lapsed for entry in entries) and {entry.outcome for entry in entries} == {"fits"}


def test_without_markers_claude_caches_nothing(server):
    api = APIS["messages"]
    run_client(api, fitter(server, cache_markers=False).wrap(api.client(server)), CLAUDE)
    assert not occurrences("cache_control", server.requests) and server.bill > 3 * server.perfect_bill


def test_a_wrapped_function_that_names_no_model(server):
    api, history = APIS["messages"], [{"role": "user", "content": f"{SYSTEM} {TASK}"}]
    client = api.client(server)
    ask = fitter(server, cache_lifetime=300).wrap(
        lambda messages, tools: api.create(client, messages, model=CLAUDE, tools=tools)
    )
    for step in range(STEPS + 1):
        history += api.after(ask(history, [api.tool("lookup")]), [lookup(f"k{step}x")])
    assert_well_marked(server)


@pytest.mark.slow
def test_many_calls_at_once_stay_within_a_markers_reach(server):
    api, server.calls_at_once = APIS["messages"], 12
    run_client(api, fitter(server).wrap(api.client(server)), CLAUDE, result=lambda key: prose(15, key))
    assert_well_marked(server)


def test_a_window_that_slides_on_every_turn_pays_for_no_writing(server):
    api = APIS["messages"]
    run_client(api, fitter(server, "protected").wrap(api.client(server)), CLAUDE)
    assert all(entry.prefix.broken for entry in server.entries[-20:])
    assert all(tokens.cached > 1600 and not tokens.written for tokens in server.reported[-20:])


@pytest.mark.parametrize("policy", ["mask+protected", "protected(fill=0.6)"])
def test_policies_that_write_no_digest(server, policy):
    api = APIS["messages"]
    run_client(api, fitter(server, policy).wrap(api.client(server)), CLAUDE)
    assert_well_marked(server)


@pytest.mark.slow
@pytest.mark.parametrize(("newest", "ttl"), [(1, "5m"), (2, "5m"), (2, "1h")])
def test_a_caller_with_markers_of_its_own_keeps_their_lifetime(server, newest, ttl):
    """As Claude Code marks: two blocks of system text, and the newest messages."""
    api, marker = APIS["messages"], {"cache_control": {**MARKER, "ttl": ttl}}
    system = [{"type": "text", "text": text, **marker} for text in ("You are an agent.", SYSTEM)]

    def marked(history):
        history = list(history)
        for at in range(len(history) - 1, -1, -2)[:newest]:
            content = history[at]["content"]
            block = {"type": "text", "text": content} if isinstance(content, str) else content[0]
            history[at] = {"role": "user", "content": [{**block, **marker}]}
        return history

    with proxy_to(server, BUDGET, clock=server.clock) as proxy:
        run_client(api, api.client(proxy), CLAUDE, marked, system)
    server.entries = proxy.entries
    assert_well_marked(server)
    for body in server.requests:
        assert (
            occurrences("ttl", body)
            == json.dumps(body).count(f'"{ttl}"')
            == occurrences("cache_control", body)
        )
        assert body["system"][-1] == system[-1] and occurrences("cache_control", body["messages"][-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "api", "model"),
    [
        *((name, "anthropic", CLAUDE) for name in ("langchain", "pydantic_ai")),
        ("langchain", "chat", CLAUDE),
        *((name, "responses", GPT) for name in FRAMEWORKS),
        ("langchain", "chat", GPT),
        ("openai_agents", "chat", CLAUDE),
    ],
)
async def test_a_framework(server, monkeypatch, name, api, model):
    monkeypatch.setitem(frameworks.MODELS, api, model)
    tools = [Tool("lookup", lookup, parameters=SCHEMA)]
    assert await FRAMEWORKS[name](fitter(server), server, api, tools, SYSTEM).say(TASK) == "Done."
    assert_well_marked(server)


def run_agent(model, *middleware):
    agent = create_agent(model, [lookup], system_prompt=SYSTEM, middleware=middleware)
    agent.invoke({"messages": [("user", TASK)]}, {"configurable": {"thread_id": "a"}})


@pytest.mark.slow
@pytest.mark.parametrize("ttl", ["5m", "1h"])
def test_behind_langchains_own_caching(server, ttl):
    model = langchain_model(server, "anthropic", model=CLAUDE)
    run_agent(model, AnthropicPromptCachingMiddleware(ttl=ttl), BudgetMiddleware(fitter(server)))
    assert_well_marked(server)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ChatBedrockConverse, ChatBedrock])
def test_langchains_models_for_bedrock(server, kind):
    client = boto3.client("bedrock-runtime", endpoint_url=server.root, **AWS)
    model = kind(model=f"us.anthropic.{CLAUDE}", client=client, max_tokens=1000, **AWS)
    run_agent(fitter(server).wrap(model))
    assert_well_marked(server)


def run_converse(server, model, steps=STEPS):
    client = fitter(server).wrap(boto3.client("bedrock-runtime", endpoint_url=server.root, **AWS))
    tools = {"tools": [{"toolSpec": {"name": "lookup", "inputSchema": {"json": SCHEMA}}}]}
    history = [{"role": "user", "content": [{"text": TASK}]}]
    for step in range(steps):
        reply = client.converse(modelId=model, messages=history, system=[{"text": SYSTEM}], toolConfig=tools)
        said = reply["output"]["message"]
        result = {
            "toolUseId": said["content"][0]["toolUse"]["toolUseId"],
            "content": [{"text": lookup(f"k{step}x")}],
        }
        history += [said, {"role": "user", "content": [{"toolResult": result}]}]


@pytest.mark.parametrize("model", [f"us.anthropic.{CLAUDE}", f"{PROFILE}a1b2c3"])
def test_a_bedrock_client(server, model):
    run_converse(server, model)
    assert_well_marked(server)


def test_nova_has_its_points_where_it_takes_them(server):
    run_converse(server, "us.amazon.nova-pro-v1:0", 30)
    assert all(tokens.cached > 1600 for tokens in server.reported[1:])


@pytest.mark.parametrize("model", ["anthropic.claude-3-haiku-20240307-v1:0", f"{PROFILE}llama"])
def test_a_model_that_refuses_markers_is_asked_again_without_and_then_gets_none(server, model):
    with pytest.warns(UserWarning, match="cache markers were refused"):
        run_converse(server, model, 3)
    assert [bool(occurrences("cachePoint", body)) for body in server.requests] == [True, False, False, False]
    assert [entry.error for entry in server.entries] == ["ValidationException", None, None, None]
    server.breaches.clear()


def test_a_refusal_for_another_reason_is_raised_and_leaves_the_markers_on(server):
    api, history = APIS["chat"], [{"role": "user", "content": TASK}]
    server.script = [Reply("Bad temperature.", status=400)] * 2
    client = fitter(server).wrap(api.client(server), session="s")
    with pytest.raises(Exception, match="Bad temperature"):
        api.create(client, history, model=CLAUDE)
    api.create(client, history, model=CLAUDE)
    assert [occurrences("cache_control", body) for body in server.requests] == [1, 0, 1]


@pytest.mark.parametrize("through", ["wrapper", pytest.param("proxy", marks=pytest.mark.slow)])
def test_a_lone_call_pays_nothing_for_writing(server, through):
    api, history = APIS["messages"], [{"role": "user", "content": TASK}]
    with proxy_to(server, BUDGET) as proxy:
        client = api.client(proxy) if through == "proxy" else fitter(server).wrap(api.client(server))
        api.create(client, history, SYSTEM)
    assert server.requests[0]["messages"] == history and not server.reported[0].written


@pytest.mark.slow
@pytest.mark.parametrize("way", ["messages", "chat", "responses", "langchain", "pydantic_ai"])
async def test_side_calls_read_from_the_cache(server, monkeypatch, way):
    builder = fitter(server, Auto(model="same"))
    if way in APIS:
        model, more = (
            (GPT, {"text": {"verbosity": "low"}}) if way == "responses" else (CLAUDE, {"max_tokens": 1000})
        )
        run_client(APIS[way], builder.wrap(APIS[way].client(server)), model, **more)
    else:
        monkeypatch.setitem(frameworks.MODELS, "anthropic", CLAUDE)
        await FRAMEWORKS[way](
            builder, server, "anthropic", [Tool("lookup", lookup, parameters=SCHEMA)], SYSTEM
        ).say(TASK)
    used = [call.usage for entry in server.entries if not entry.prefix.lapsed for call in entry.auxiliary]
    least = min(each.cache_read_tokens / each.input_tokens for each in used)
    print(f"{len(used)} side calls, each of which read at least {least:.0%} from the cache")
    assert len(used) >= 3 and least > 0.9
    assert_well_marked(server)


def test_a_side_call_after_a_lapse_writes_only_the_opening_that_the_cut_keeps(server):
    api, server.pauses_at = APIS["messages"], range(25, STEPS, 2)
    run_client(api, fitter(server, Auto(model="same")).wrap(api.client(server)), CLAUDE, max_tokens=1000)
    late = [call.usage for entry in server.entries if entry.prefix.lapsed for call in entry.auxiliary]
    assert late and all(0 < each.cache_write_tokens <= server.reported[0].input for each in late)

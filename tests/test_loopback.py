"""The loopback server is a fair judge: the real SDKs can talk to it, and it refuses each breach."""

import copy

import anthropic
import httpx
import openai
import pytest

from loopback import Reply, provider_server

STEP = Reply("Looking.", [("lookup", {"key": "a"}), ("lookup", {"key": "b"})], thinking="Hm.")
ASK = {"role": "user", "content": "Go."}
MARKED = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
MANUAL = {"model": "claude-sonnet-4-5", "thinking": {"type": "enabled", "budget_tokens": 1024}}
PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}


@pytest.fixture(scope="module")
def running():
    with provider_server() as server, httpx.Client(base_url=server.url) as http:
        server.http = http
        yield server


@pytest.fixture
def server(running):
    running.script, running.window, running.breaches = lambda body: STEP, None, []
    return running


def tool_loop(server, api):
    """A valid request that holds three of the server's own steps."""
    history = [ASK]
    body = {
        "chat": {"model": "gemini-3-pro", "messages": history},
        "responses": {"model": "gpt-5", "input": history},
        "messages": {"model": "claude-opus-5-5", "messages": history, "max_tokens": 9, "system": "Obey."},
    }[api]
    for _ in range(3):
        reply = server.http.post(PATHS[api], json=body).raise_for_status().json()
        if api == "chat":
            said = reply["choices"][0]["message"]
            history += [
                said,
                *({"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in said["tool_calls"]),
            ]
        elif api == "responses":
            answer = {"type": "function_call_output", "output": "ok"}
            history += [*reply["output"], *({**answer, "call_id": c["call_id"]} for c in reply["output"][2:])]
        else:
            results = [{"type": "tool_result", "tool_use_id": c["id"]} for c in reply["content"][2:]]
            history += [
                {"role": "assistant", "content": reply["content"]},
                {"role": "user", "content": results},
            ]
    body = copy.deepcopy(body)
    return body, body.get("input") or body["messages"]


BREACHES = [
    ("chat", "result without its call", lambda _, m: m.pop(1)),
    ("chat", "call without its result", lambda _, m: m.pop(2)),
    ("chat", "call without its result", lambda _, m: m.insert(2, ASK)),
    ("chat", "one system message", lambda _, m: m.append({"role": "system", "content": "a"})),
    ("chat", "valid JSON", lambda _, m: m[1]["tool_calls"][0]["function"].update(arguments='{"a')),
    ("chat", "unknown keys", lambda _, m: m[0].update(pinned=True)),
    ("chat", "unknown keys", lambda _, m: m[0].update(content=[MARKED])),
    ("chat", "content is required", lambda _, m: m.append({"role": "assistant"})),
    ("chat", "text only", lambda _, m: m[2].update(content=[{"type": "image_url"}])),
    ("chat", "thought_signature", lambda _, m: m[4]["tool_calls"][0].pop("extra_content")),
    ("chat", "must follow a user turn", lambda _, m: m.pop(0)),
    ("responses", "without its reasoning item", lambda _, m: m.pop(1)),
    ("responses", "the item that follows", lambda _, m: m.insert(2, ASK)),
    ("responses", "could not be verified", lambda _, m: m[1].update(encrypted_content="x")),
    ("responses", "result without its call", lambda _, m: m.pop(3)),
    ("responses", "call without its result", lambda _, m: m.pop(5)),
    ("responses", "valid JSON", lambda _, m: m[3].update(arguments="{")),
    ("responses", "phase", lambda _, m: m[2].pop("phase")),
    ("responses", "unknown keys", lambda _, m: m[5].update(pinned=True)),
    ("responses", "unknown keys", lambda _, m: m[5].update(content="a")),
    ("responses", "not supported", lambda _, m: m[0].update(content=[{"type": "text", "text": "a"}])),
    ("messages", "first message", lambda _, m: m.pop(0)),
    ("messages", "unexpected role", lambda _, m: m.insert(0, {"role": "system", "content": "a"})),
    ("messages", "result without its call", lambda _, m: m.pop(1)),
    ("messages", "call without its result", lambda _, m: m[2]["content"].pop()),
    ("messages", "before any text", lambda _, m: m.insert(2, ASK)),
    ("messages", "must not be empty", lambda _, m: m.append({"role": "user", "content": " "})),
    ("messages", "unknown keys", lambda _, m: m[0].update(pinned=True)),
    ("messages", "unknown keys", lambda _, m: m[1]["content"][0].update(cache_control={})),
    ("messages", "at most 4", lambda _, m: m[-1]["content"].extend([MARKED] * 5)),
    ("messages", "invalid signature", lambda _, m: m[1]["content"][0].update(thinking="No.")),
    ("messages", "different conversation", lambda _, m: m[2]["content"][0].update(content="cut")),
    ("messages", "different conversation", lambda _, m: m[3]["content"].pop(0)),
    ("messages", "different conversation", lambda body, _: body.update(system="Other.")),
    ("messages", "different conversation", lambda body, _: body.update(tools=[{"name": "a"}])),
    ("messages", "manual thinking", lambda body, _: body.update(thinking=MANUAL["thinking"])),
    ("messages", "must start with a thinking", lambda body, m: (body.update(MANUAL), m[1]["content"].pop(0))),
    ("messages", "prefill", lambda _, m: m.append({"role": "assistant", "content": "So"})),
]


@pytest.mark.parametrize(("api", "rule", "spoil"), BREACHES)
def test_a_breach_is_refused(server, api, rule, spoil):
    body, history = tool_loop(server, api)
    spoil(body, history)
    response = server.http.post(PATHS[api], json=body)
    assert response.status_code == 400
    assert rule in response.text and len(server.breaches) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda _, m: m[1]["content"].pop(0),
        lambda _, m: m[0].update(content=[{**MARKED, "text": "Go."}]),
        lambda body, m: (body.update(MANUAL), m[0].update(content="Other.")),
    ],
    ids=["the oldest thinking removed", "a marker added", "an older model"],
)
def test_what_does_not_void_thinking(server, change):
    body, history = tool_loop(server, "messages")
    change(body, history)
    assert server.http.post("messages", json=body).status_code == 200


@pytest.mark.parametrize("api", PATHS)
def test_a_request_over_the_window_is_refused_in_the_providers_words(server, api):
    body, _ = tool_loop(server, api)
    server.window = 10
    words = {
        "chat": "maximum number of tokens",
        "responses": "context_length_exceeded",
        "messages": "too long",
    }
    assert words[api] in server.http.post(PATHS[api], json=body).text
    assert not server.breaches


def test_the_sdks_assemble_its_streams(server):
    client = openai.OpenAI(base_url=server.url, api_key="none")
    with client.chat.completions.stream(model="m", messages=[ASK]) as stream:
        said = stream.get_final_completion().choices[0].message
    assert (said.content, said.tool_calls[1].function.arguments) == ("Looking.", '{"key": "b"}')
    with client.responses.stream(model="m", input="Go.") as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message", *["function_call"] * 2]
    client = anthropic.Anthropic(base_url=server.root, api_key="none")
    with client.messages.stream(model="m", messages=[ASK], max_tokens=9) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[3].input) == ("Hm.", {"key": "b"})
    assert (message.usage.input_tokens, message.usage.output_tokens) == (4, 6)

"""A wrapped client's entries keep a call's labels, and the provider's name for its reply."""

import json

import pytest
from google.genai import types

from support.clients import APIS
from support.frameworks import sent, served, watched
from support.proxy import wire_server

HELLO = [{"role": "user", "content": "Hi."}]
server = pytest.fixture(served)


@pytest.mark.parametrize("name", APIS)
def test_a_client_records_the_id_that_its_caller_sees_and_sends_no_label(server, name):
    (fitter, entries), api = watched(200), APIS[name]
    client = fitter.wrap(api.client(server), labels={"release": "1.4"})
    reply = api.create(client, HELLO, labels={"agent": "clerk"})
    first, *_ = api.create(client, HELLO, stream=True)
    streamed = getattr(first, "message", None) or getattr(first, "response", first)
    assert [entry.response_id for entry in entries] == [reply.id, streamed.id]
    assert [entry.labels for entry in entries] == [{"release": "1.4", "agent": "clerk"}, {"release": "1.4"}]
    assert "clerk" not in sent(server, 0)


@pytest.mark.parametrize("name", APIS)
def test_a_stream_that_reports_no_usage_has_its_id(name):
    opening = {
        "chat": [{"id": "", "choices": []}, {"id": "abc", "choices": []}],  # Azure's first has no name
        "responses": [{"type": "response.created", "response": {"id": "abc", "output": [], "usage": None}}],
        "messages": [{"type": "message_start", "message": {"type": "message", "id": "abc"}}],
    }[name]

    def answer(to):
        to.begin_stream()
        for event in (*opening, {"type": "ping"}):
            to.piece(f"data: {json.dumps(event)}\n\n".encode())
        to.piece(b"")

    (fitter, entries), api = watched(200), APIS[name]
    with wire_server(answer) as upstream:
        upstream.url = f"{upstream.root}/v1"
        list(api.create(fitter.wrap(api.client(upstream)), HELLO, stream=True))
    assert [(entry.response_id, entry.usage) for entry in entries] == [("abc", None)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (types.GenerateContentResponse(response_id="abc"), "abc"),
        ({"responseId": "abc"}, "abc"),
        ({"ResponseMetadata": {"RequestId": "abc"}, "usage": {"inputTokens": 5}}, "abc"),
        ({"id": "a row of the caller's own"}, None),
        ({"id": 7, "choices": []}, None),
        ("Hello.", None),
    ],
)
def test_only_a_providers_id_is_taken_for_one(reply, expected):
    fitter, entries = watched(200)
    fitter.wrap(lambda messages: reply)(HELLO)
    assert entries[0].response_id == expected

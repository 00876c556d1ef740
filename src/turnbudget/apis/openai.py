"""OpenAI's Chat Completions and Responses, which many other servers speak too."""

from typing import Any

from turnbudget.apis.api import Api, Body, Fault, held_by_server, with_tools, without
from turnbudget.harness.counting.profiles import profile_of
from turnbudget.harness.formats.adapters.openai_chat import CHAT
from turnbudget.harness.formats.adapters.openai_responses import RESPONSES, SERVER_HISTORY
from turnbudget.harness.formats.native import field
from turnbudget.harness.request.call import CallArguments, Sendable

_ERROR_CODES = {401: "invalid_api_key", 402: "insufficient_quota", 413: "request_too_large"}


def _tools_key(body: Body) -> str:
    return "functions" if body.get("functions") and not body.get("tools") else "tools"


def _read_chat(body: Body) -> CallArguments:
    return CallArguments(
        body.get("messages", ()),
        tools=body.get(_tools_key(body)) or None,
        reply_schema=body.get("response_format") or None,
        tool_choice=body.get("tool_choice") or body.get("function_call"),
        api=CHAT,
        takes_markers=profile_of(str(body.get("model"))).is_claude,
    )


def _write_chat(body: Body, turn: Sendable) -> Body:
    return {**with_tools(body, turn, _tools_key(body)), "messages": turn.messages}


def _calling_no_tool(body: Body) -> Body:
    """The tools stay in the request, since they are part of the cached prefix."""
    return {**body, "tool_choice": "none"} if body.get("tools") else body


def _chat_for_text(body: Body) -> Body:
    shaping = (
        "response_format",
        "function_call",
        "n",
        "stop",
        "prediction",
        "logit_bias",
        "modalities",
        "audio",
    )
    return _calling_no_tool(without(body, *shaping))


def _items(body: Body) -> Any:
    given = body.get("input", ())
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _read_responses(body: Body) -> CallArguments:
    for name in SERVER_HISTORY:
        if body.get(name):
            return held_by_server(name)
    return CallArguments(
        _items(body),
        tools=body.get("tools") or None,
        system=body.get("instructions") or None,
        reply_schema=field(body, "text", "format") or None,
        tool_choice=body.get("tool_choice"),
        api=RESPONSES,
    )


def _write_responses(body: Body, turn: Sendable) -> Body:
    as_given = isinstance(body.get("input"), str) and turn.messages == _items(body)
    fitted = {**with_tools(body, turn), "input": body["input"] if as_given else turn.messages}
    return {**fitted, "instructions": turn.system} if turn.system else fitted


def _responses_for_text(body: Body) -> Body:
    return _calling_no_tool(without(body, "text", "background"))


def error(fault: Fault) -> Body:
    kind = "invalid_request_error" if fault.status < 500 else "server_error"
    code, message = _ERROR_CODES.get(fault.status), fault.message
    if fault.sizes:  # some clients know an overflow by its code, and others by these words
        needed, most = fault.sizes
        code = "context_length_exceeded"
        message = f"This model's maximum context length is {most} tokens. You sent {needed} tokens. {message}"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _overflow_events(fault: Fault) -> list[Body]:
    """The SDKs raise at the first of these. Codex goes by the second, and takes no status for an overflow."""
    said = error(fault)
    response = {"id": "resp_refused", "object": "response", "status": "failed", "output": [], **said}
    return [
        {"type": "error", "sequence_number": 0, **said},
        {"type": "response.failed", "sequence_number": 1, "response": response},
    ]


CHAT_API = Api(
    "/chat/completions",
    _read_chat,
    _write_chat,
    _chat_for_text,
    error,
    usage_request={"stream_options": {"include_usage": True}},
)
RESPONSES_API = Api(
    "/responses",
    _read_responses,
    _write_responses,
    _responses_for_text,
    error,
    overflow_events=_overflow_events,
)

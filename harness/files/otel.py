"""OpenTelemetry's GenAI spans. Each holds one request, and those that carry on from each other make a run.

Protobuf's own JSON parser does not serve: OTLP writes ids in hex where it expects base64, and it does not
know the older names that Tempo still exports. No provider takes the spans' messages as they are, so they
become those of Chat Completions.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic.alias_generators import to_camel

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.json_file import JsonFile
from turnbudget.harness.files.log_rows import ABORTED, LogFile, LoggedMessage, Row, logged_run, paired
from turnbudget.harness.files.runs import Recording, Remark, Remarks, Stamp
from turnbudget.harness.formats.base import Block
from turnbudget.harness.formats.native import to_json

_SPAN_PATH = (("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans"), ("spans",))
_LOG_PATH = (("resourceLogs",), ("scopeLogs", "instrumentationLibraryLogs"), ("logRecords",))
_ERROR_CODES = (2, "STATUS_CODE_ERROR")

_camel_case = functools.lru_cache(maxsize=100)(to_camel)
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|developer|user|assistant|tool)\.message")
_INDEXED = re.compile(r"([0-9]{1,9})\.(.+)")
_ROLES = {"model": "assistant", "ai": "assistant", "human": "user"}
_PROVIDER_BLOCKS = ("text", "image", "image_url", "tool_use", "tool_result", "thinking")
_COUNTS = [f"gen_ai.usage.{kind}input_tokens" for kind in ("", "cache_read.", "cache_creation.")]
_MODEL_OPERATIONS = (None, "chat", "generate_content", "text_completion")


class _Event(NamedTuple):
    name: str
    attributes: Row
    body: Any


@dataclass
class _Span:
    trace: str
    start: int
    attributes: Row = field(default_factory=Row)
    events: list[_Event] = field(default_factory=list)
    failed: bool = False


def claims(document: Row) -> bool:
    return any(_below([document], _SPAN_PATH[:2]) + _below([document], _LOG_PATH[:2]))


def _spans(documents: Sequence[Row]) -> list[_Span]:
    """Oldest first. A log record is an event of its span, even if the span itself was exported elsewhere."""
    spans: dict[tuple[str, str], _Span] = {}
    for place, saved in enumerate(_below(documents, _SPAN_PATH)):
        trace, own = saved.text("traceId"), saved.text("spanId") or str(place)
        events = [_event(event) for event in saved.rows("events")]
        failed = saved.at("status", "code") in _ERROR_CODES
        start = _time(saved, "startTimeUnixNano")
        spans[trace, own] = _Span(trace, start, _attributes(saved.rows("attributes")), events, failed)
    for place, saved in enumerate(_below(documents, _LOG_PATH)):
        trace, own = saved.text("traceId"), saved.text("spanId") or f"record {place}"
        start = _time(saved, "timeUnixNano") or _time(saved, "observedTimeUnixNano")
        spans.setdefault((trace, own), _Span(trace, start)).events.append(_event(saved))
    for span in spans.values():  # the current form may be on the span, or on one event of it
        span.attributes |= next((each.attributes for each in span.events if each.name == _DETAILS_EVENT), {})
    return sorted(spans.values(), key=lambda span: span.start)


def _below(documents: Sequence[Row], path: Sequence[Sequence[str]]) -> list[Row]:
    """Each step of the path lists the names that it has had. Tempo puts a `trace` around it all."""
    nodes = [_in_camel_case(document.row("trace") or document) for document in documents]
    for names in path:
        nodes = [_in_camel_case(child) for node in nodes for name in names for child in node.rows(name)]
    return nodes


def _in_camel_case(node: Row) -> Row:
    """Some exporters keep the names that the fields have in protobuf."""
    return Row({_camel_case(key): value for key, value in node.items()})


def _time(node: Row, name: str) -> int:
    digits = str(node.get(name))[:30]
    return int(digits) if digits.isdecimal() else 0


def _event(saved: Row) -> _Event:
    attributes = _attributes(saved.rows("attributes"))
    name = saved.text("eventName") or attributes.text("event.name") or saved.text("name")
    return _Event(name, attributes, _value(saved.row("body")))


def _attributes(pairs: Sequence[Row]) -> Row:
    return Row({pair.text("key"): _value(pair.row("value")) for pair in pairs})


def _value(saved: Row) -> Any:
    for kind, held in saved.items():
        match _camel_case(kind):
            case "arrayValue":
                return [_value(each) for each in saved.rows(kind, "values")]
            case "kvlistValue":
                return _attributes(saved.rows(kind, "values"))
            case "intValue" if re.fullmatch(r"-?[0-9]{1,20}", saved.text(kind)):  # JSON has it as text
                return int(held)
        return held
    return None


class _TracedCall(NamedTuple):
    sent: list[LoggedMessage]
    reply: list[LoggedMessage]
    tools: list[Block]
    system: str


def _model_call(span: _Span) -> _TracedCall | None:
    """None if the span holds no messages, or holds them without their text, as it does by default."""
    attributes = span.attributes
    if "gen_ai.input.messages" in attributes:
        sent = _objects(attributes.get("gen_ai.input.messages"))
        choices = _objects(attributes.get("gen_ai.output.messages"))
    elif sent := _indexed(attributes, "gen_ai.prompt."):
        choices = _indexed(attributes, "gen_ai.completion.")
    else:
        sent, choices = _from_events(span.events)
    messages = [message for logged in sent for message in _chat_messages(logged, "user")]
    if not any(message.native["content"] for message in messages):
        return None
    reply = [message for logged in choices[:1] for message in _chat_messages(logged, "assistant")]
    messages[-1].stamp = Stamp(span.start / 1e9 or None)
    if reply:
        model = attributes.text("gen_ai.request.model") or None
        # Usage that says nothing of the cache is left out, since it would all be priced as uncached.
        usage = None if attributes.get(_COUNTS[1]) is None else attributes.usage(_COUNTS)
        reply[0].stamp = Stamp(messages[-1].stamp.time, model, usage)
    tools = _objects(attributes.get("gen_ai.tool.definitions"))
    tools = tools or _indexed(attributes, "llm.request.functions.")
    texts = [part.text("content") for part in _objects(attributes.get("gen_ai.system_instructions"))]
    system = "\n".join(texts) if texts else attributes.text("gen_ai.system_instructions")
    return _TracedCall(messages, reply, [_tool(tool) for tool in tools], system)


def _objects(value: Any) -> list[Row]:
    return Row.each_in(_parsed(value))


def _parsed(value: Any) -> Any:
    """Most SDKs cannot put a structure in an attribute, and write it as JSON."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        return JsonFile(value, "").only()
    except InvalidInput:
        return value


def _indexed(attributes: Row, prefix: str) -> list[Row]:
    """The list that was flattened into keys such as `gen_ai.prompt.0.role`."""
    found: defaultdict[int, Row] = defaultdict(Row)
    for key, value in attributes.items():
        if key.startswith(prefix) and (named := _INDEXED.fullmatch(key.removeprefix(prefix))):
            found[int(named[1])][named[2]] = value
    return [found[index] for index in sorted(found)]


def _from_events(events: Sequence[_Event]) -> tuple[list[Row], list[Row]]:
    """The messages that were sent, and the choices."""
    sent, choices = [], []
    for name, attributes, body in events:
        # An event on a span has no body, so its fields are among its attributes.
        fields = Row.of(_parsed(body or attributes.get("gen_ai.event.content"))) or attributes
        if named := _MESSAGE_EVENT.fullmatch(name):
            sent.append(Row(fields, role=named[1]))
        elif name == "gen_ai.choice":
            message = _parsed(fields.get("message"))
            choices.append(Row.of(message) or Row(content=fields.get("message")))
    return sent, choices


def _chat_messages(logged: Row, default_role: str) -> list[LoggedMessage]:
    """Each result that a message holds becomes one of its own, before the rest."""
    role = logged.text("role").strip().lower() or default_role
    role = _ROLES.get(role, role)
    results, blocks, thoughts = [], list[Block](), []
    calls = _objects(logged.get("tool_calls")) or _indexed(logged, "tool_calls.")
    for part in _parts(logged, role):
        match part.get("type"):
            case _ if part.get("builtin"):  # the provider ran it, so it makes no step
                blocks.append(part)
            case "tool_call" | "tool_use":
                calls.append(part)
            case "tool_call_response" | "tool_result":
                results.append(_result(part))
            case "reasoning" | "thinking":
                thoughts.append(part.text("content") or part.text("thinking"))
            case "text":
                if text := part.text("content") or part.text("text"):
                    blocks.append({"type": "text", "text": text})
            case _:
                blocks.append(_media(part))
    if not (blocks or calls):
        return results
    is_one_text = len(blocks) == 1 and blocks[0].get("type") == "text" and "text" in blocks[0]
    content = blocks[0]["text"] if is_one_text else blocks or None
    message = Row(role="user" if role == "tool" else role, content=content)
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if any(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    return [*results, LoggedMessage(message, calls=[call.text("id") for call in calls])]


def _parts(logged: Row, role: str) -> list[Row]:
    """The older forms have one content, which may be a provider's own blocks as JSON."""
    if "parts" in logged:
        return logged.rows("parts")
    content = logged.get("content")
    if role == "tool":
        call_id = logged.get("tool_call_id") or logged.get("id")
        return [Row(type="tool_call_response", id=call_id, response=content)]
    blocks = _objects(content)
    if any(block.get("type") in _PROVIDER_BLOCKS for block in blocks):
        return blocks
    return [Row(type="text", content=_as_text(content))]


def _call(logged: Row) -> Block:
    function = logged.row("function") or logged
    arguments = _as_text(function.get("arguments", function.get("input"))) or "{}"
    named = {"name": function.text("name"), "arguments": arguments}
    return {"id": logged.text("id"), "type": "function", "function": named}


def _result(part: Row) -> LoggedMessage:
    response = next((part[key] for key in ("response", "result", "content") if key in part), None)
    blocks = Row.each_in(response)
    is_blocks = blocks and blocks == response and all(each.get("type") in _PROVIDER_BLOCKS for each in blocks)
    content = [_text_or_media(block) for block in blocks] if is_blocks else _as_text(response)
    call_id = part.text("id") or part.text("tool_use_id")
    return LoggedMessage(Row(role="tool", tool_call_id=call_id, content=content), answers=call_id)


def _text_or_media(block: Row) -> Block:
    if block["type"] != "text":
        return block
    return {"type": "text", "text": block.text("text") or block.text("content")}


def _media(part: Row) -> Block:
    """As a block that is priced by its kind. As text, its base64 would count many times over."""
    mime = part.text("mime_type") or part.text("media_type")
    match part.get("type"):
        case "blob" | "binary":
            url = f"data:{mime};base64,{part.text('content')}"
        case "uri":
            url = part.text("uri")
        case _:
            return part
    kind = part.text("modality") or mime.partition("/")[0]
    if kind in ("image", "audio", "video"):
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    return {"type": "file", "file": {"file_data": url}}


def _tool(logged: Row) -> Block:
    if "function" in logged or "input_schema" in logged or logged.get("type", "function") != "function":
        return logged
    function = {key: value for key, value in logged.items() if key != "type"}
    if "parameters" in function:
        function["parameters"] = _parsed(function["parameters"])
    return {"type": "function", "function": function}


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value)


@dataclass
class _TracedRun:
    conversation: str
    messages: list[LoggedMessage]
    latest: _TracedCall
    was_cut: bool = False  # the agent sent less than the whole history at some point


def runs_in(source: LogFile) -> Iterator[Recording]:
    runs: list[_TracedRun] = []
    by_last_reply: defaultdict[str, list[_TracedRun]] = defaultdict(list)
    for conversation, call in _calls(_spans(source.rows), source.remarks):
        replies = [place for place, each in enumerate(call.sent) if each.native["role"] == "assistant"]
        known = call.sent[: replies[-1] + 1] if replies else []
        candidates = by_last_reply[_identity(known[-1])] if known else []
        if run := _take_continued(candidates, conversation, _outline(known)):
            run.messages += [*call.sent[len(known) :], *call.reply]
            run.latest = call
        else:
            runs.append(run := _TracedRun(conversation, [*call.sent, *call.reply], call))
        if call.reply:
            by_last_reply[_identity(call.reply[-1])].append(run)
    for run in runs:
        if run.was_cut:
            source.remarks.add(Remark.UNDONE_COMPACTION)
        entries = paired(run.messages, _aborted, source.remarks)
        yield logged_run(run.conversation, entries, run.latest.tools, run.latest.system)


def _calls(spans: Sequence[_Span], remarks: Remarks) -> Iterator[tuple[str, _TracedCall]]:
    """Each with the id of its conversation, or else of its trace."""
    found = [(span, _model_call(span)) for span in spans]
    # An agent's span sums up the calls below it, so it serves only where those are not recorded.
    detailed = {span.trace for span, call in found if call and _is_model_call(span)}
    for span, call in found:
        if span.failed and call and not call.reply:
            remarks.add(Remark.OTHER_SPAN, "failed calls")
        elif call and (_is_model_call(span) or span.trace not in detailed):
            yield span.attributes.text("gen_ai.conversation.id") or span.trace or "1", call
        elif "gen_ai.input.messages" in span.attributes and not call:
            remarks.add(Remark.OTHER_SPAN, "calls whose messages are cut short or have no text")
        elif "gen_ai.request.model" in span.attributes and span.trace not in detailed:
            remarks.add(Remark.OTHER_SPAN, "calls recorded without message content")
        else:
            remarks.add(Remark.OTHER_SPAN)


def _is_model_call(span: _Span) -> bool:
    return span.attributes.get("gen_ai.operation.name") in _MODEL_OPERATIONS


def _take_continued(candidates: list[_TracedRun], conversation: str, history: list[str]) -> _TracedRun | None:
    """Of the runs that end with the last reply in a request, the one that it carries on.

    Within a conversation that reply is proof enough, even if the agent has cut the history before it.
    Across conversations the whole history must match, since two may well end with the same words.
    """
    matches = [(_outline(run.messages) == history, run.conversation == conversation) for run in candidates]
    if not any(map(any, matches)):
        return None
    is_whole, _ = best = max(matches)
    run = candidates.pop(matches.index(best))
    run.was_cut = run.was_cut or not is_whole
    return run


def _outline(messages: Sequence[LoggedMessage]) -> list[str]:
    return [_identity(each) for each in messages if each.native["role"] not in ("system", "developer")]


def _identity(message: LoggedMessage) -> str:
    """The same for a reply as it came and as it was sent back, which may lack its text beside its calls."""
    calls = [(call["id"], call["function"]["name"]) for call in message.native.get("tool_calls", ())]
    content = message.native["content"]
    return content.strip() if isinstance(content, str) and not calls else to_json(calls or content)


def _aborted(reply: Row, call_id: str) -> Block:
    return {"role": "tool", "tool_call_id": call_id, "content": ABORTED}

"""The tools that the builder offers to the model: `recall`, `notes` and `find_tools`."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from turnbudget.harness.conversation.items import Item, Message, group, span_id, span_of
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.formats.reading import read_message
from turnbudget.harness.request.call import CallArguments
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.request.request import DELETED, SAVED, notes_as_text, notes_in, read_toolset
from turnbudget.harness.runtime import MEGABYTE, cached_by_text, in_thread
from turnbudget.harness.stores.base import Archive, SessionKey, Store
from turnbudget.harness.text import bm25

MOST_PASSAGES = 20  # that a search of `recall` gives
MOST_TOOLS = 5  # that `find_tools` gives
NOTES_SHARE = 0.2  # of the budget
PAGE_SHARE = 1 / 6  # of the budget, for a page of `recall` if no turn has stored how much room is free
CACHED_BYTES = 20 * MEGABYTE


@dataclass(frozen=True)
class ModelTools:
    """Bound to one session. Mistakes come back as text, so that the model can correct them."""

    store: Store
    key: SessionKey
    counter: Counter
    room: int  # the budget less the reserve; 0 where each turn takes its model's window
    own_items: Sequence[Item] | None = None  # if given, no text is read from the session or written to it

    def within(self, request: CallArguments) -> Self:
        """For a session that others may share: tools that see only the messages and tools of `request`."""
        tools = read_toolset(request, _UNCOUNTED, ()).items
        return replace(self, own_items=[*tools, *history_items(request.messages)])

    async def recall(self, handle: str = "", query: str = "", page: int = 1) -> str:
        """Fetch what was cut from this conversation, by handle (m12, m4..m9) or by search words."""
        archive = await self._archive()
        return await in_thread(recalled, archive.items, handle, query, page, archive.page, self.counter)

    async def notes(self, title: str = "", text: str = "") -> str:
        """Save progress under a title; it stays visible when older messages go. Empty text deletes."""
        own = self.own_items
        saved = await in_thread(self.store.notes, self.key) if own is None else notes_in(own)
        if not title:
            return "Error: a note needs a title." if text else notes_as_text(saved) or "There are no notes."
        size = await in_thread(self.counter.text, notes_as_text({**saved, title: text}))
        allowance = int(NOTES_SHARE * (self.room or (await self._archive()).room))
        if text and size > allowance:
            return f"Error: not saved. All notes may take {allowance} tokens, not {size}."
        if own is None:  # otherwise this call and its answer, in the history, are the record
            await in_thread(self.store.set_note, self.key, title, text)
        return SAVED if text else DELETED

    async def find_tools(self, query: str) -> str:
        """Search for more tools by what they do. The matches can be called from your next step on."""
        tools = [item for item in (await self._archive()).items if item.kind == "tool"]
        found = await in_thread(found_tools, query, tools)
        return "\n".join(map(tool_name, found)) or "No tool matches. Try other words."

    async def _archive(self) -> Archive:
        archive = await in_thread(self.store.archive, self.key)
        if self.own_items is None:
            return archive
        return archive._replace(items=self.own_items, page=archive.page or int(PAGE_SHARE * self.room))


def archive_of(draft: Draft) -> Archive:
    request = draft.request
    room = request.settings.budget - request.settings.reserve
    held_bytes = request.transcript.totals.held_bytes + sum(len(item.text) for item in request.extras)
    return Archive(tuple(request.items.values()), max(1, draft.free // 3), room, held_bytes)


class _Uncounted(Counter):
    def text(self, text: str) -> int:
        return 0


_UNCOUNTED = _Uncounted("none", len)


def uncounted_message(messages: Sequence[Any], place: int) -> Message:
    """A message that is read for its role, text and fingerprint, without the cost of counting it."""
    return read_message(messages[place], f"m{place}", _UNCOUNTED)


def history_items(messages: Sequence[Any]) -> list[Item]:
    return list(group([uncounted_message(messages, place) for place in range(len(messages))]))


# ---- recall ----

RECALL_DESCRIPTION = str(ModelTools.recall.__doc__)


def is_recall(tool: str) -> bool:
    """A client of the proxy's MCP server puts that server's name first, as in `mcp__turnbudget__recall`."""
    return tool == "recall" or ("turnbudget" in tool and tool.endswith("recall"))


def offers_recall(item: Item) -> bool:
    """Codex declares its tools in a system message, where ours is known by its description."""
    if item.kind == "system":
        return any(RECALL_DESCRIPTION in str(message.fields) for message in item.messages)
    return item.kind == "tool" and is_recall(item.id.removeprefix("tool:"))


def recalled(items: Sequence[Item], handle: str, query: str, page: int, size: int, counter: Counter) -> str:
    """What `recall` answers, in pages of `size` tokens."""
    passages = list(_passages(items))
    if handle := handle.strip():
        asked = _span_asked(handle)
        found = [text for source, text in passages if _handle_names(handle, asked, source)]
    else:
        scores = bm25(query, [text for _, text in passages])
        best = sorted(zip(scores, passages, strict=True), key=lambda pair: -pair[0])[:MOST_PASSAGES]
        found = [_excerpt(*passage, query, size // 3, counter) for score, passage in best if score > 0]
    if not found:
        return "Nothing found. Give a handle such as m12, or other words to search for."
    return _page("\n".join(found), page, size, counter)


def _excerpt(source: str, text: str, query: str, size: int, counter: Counter) -> str:
    """The stretch of a long text that matches best, so that one hit cannot fill the page."""
    if counter.text(text) <= size:
        return text
    width = max(40, len(counter.prefix(text, size)))
    stretches = [text[at : at + width] for at in range(0, len(text), width // 2)]
    scores = bm25(query, stretches)
    return f"[{source}, in part] {stretches[scores.index(max(scores))]}"


def _page(text: str, number: int, size: int, counter: Counter) -> str:
    start = 0
    for page in range(1, number + 1):
        shown = counter.prefix(text[start:], size) or text[start : start + 1]
        start += len(shown)
        if page == number:
            return shown + (f"\n[continued on page {page + 1}]" if start < len(text) else "")
        if start >= len(text):
            return f"Error: the last page is {page}."
    return "Error: pages count from 1."


def _passages(items: Sequence[Item]) -> Iterator[tuple[str, str]]:
    for item in items:
        if item.kind not in ("message", "step", "record"):
            continue
        # A recall only repeats other passages, but what ran beside it is new.
        for call in item.calls:
            if not is_recall(call.name):
                yield _reply_id(item), f"[{_reply_id(item)} call of {call.name}] {call.arguments}"
        for part in item.parts:
            if part.call and is_recall(part.call.name):
                continue
            source = item.id if item.kind == "record" else part.source
            yield (
                source,
                f"[{source} {f'result of {part.call.name}' if part.call else part.role}] {part.text}",
            )


def _reply_id(step: Item) -> str:
    """The step before its results. In the Responses API, that may be several messages."""
    result = next((part.source for part in step.parts if part.call), None)
    return span_id(span_of(step.id).start, span_of(result).start - 1) if result else step.id


def _handle_names(handle: str, asked: range, source: str) -> bool:
    if asked and (held := span_of(source)):
        return asked.start < held.stop and held.start < asked.stop
    return source in (handle, f"record:{handle}")


def _span_asked(handle: str) -> range:
    """Models also write M5, [m5] and m4-6."""
    found = re.fullmatch(r"\[?m(\d{1,9})(?: ?(?:\.\.|-|–) ?m?(\d{1,9}))?\]?", handle, re.IGNORECASE)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


# ---- find_tools ----


def tool_name(item: Item) -> str:
    return item.parts[0].source


def tool_scores(query: str, tools: Sequence[Item]) -> list[float]:
    return bm25(query, [searched_text(item) for item in tools])


def found_tools(query: str, tools: Sequence[Item]) -> list[Item]:
    """What the `find_tools` tool answers, and therefore what the next request must hold."""
    others = [item for item in tools if tool_name(item) != "find_tools"]
    ranked = sorted(zip(tool_scores(query, others), others, strict=True), key=lambda pair: -pair[0])
    return [item for score, item in ranked[:MOST_TOOLS] if score > 0]


def searched_text(item: Item) -> str:
    """The name counts twice, since the schema holds it too."""
    return f"{tool_name(item)} {_words_of_schema(item.text)}"


@cached_by_text(CACHED_BYTES)
def _words_of_schema(schema: str) -> str:
    """JSON Schema's own vocabulary says nothing about a tool."""
    return " ".join(_words(json.loads(schema)))


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, child in node.items():
            if key == "properties" and isinstance(child, dict):
                yield from child
            if not (key in ("type", "required") and isinstance(child, str | list)):
                yield from _words(child)
    elif isinstance(node, list):
        for child in node:
            yield from _words(child)
    elif isinstance(node, str):
        yield node

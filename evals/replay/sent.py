"""A request as the provider would receive it: the words and values that it shows, and its cached part."""

import json
import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from turnbudget.harness.conversation.items import Call, Message, fingerprint_of
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.formats.native import leaves, to_json
from turnbudget.harness.formats.reading import read_system
from turnbudget.harness.request.transcript import Transcript
from turnbudget.harness.runtime import MEGABYTE, cached_by_text
from turnbudget.harness.text import TERM_BYTES, keywords
from turnbudget.harness.turn.pipeline import Turn

Evidence = Sequence[Sequence[str]]
"""Alternatives, each a list of spans that must all be shown."""

# In scripts without spaces, a span may begin at any character.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_VOWEL_SIGNS = r"\u0900-\u0963\u0966-\u0dff"  # of Indic scripts, which \w leaves out
# A sign and a decimal point belong to their number, so that neither -5 nor 5.2 shows 5.
_SIGN, _POINT = r"(?<!\w)-(?=\d)", r"(?<=\d)\.(?=\d)"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:{_SIGN})?(?:[^\W{_UNSPACED}]|[{_VOWEL_SIGNS}]|{_POINT})+")
SHORTEST_LINE = 4  # words
_LINE_NUMBER = re.compile(r"^\s*\d+[\t:|→]")
_ESCAPE = re.compile(r"\\(?:[nrt]|u([0-9a-fA-F]{4}))")


def _words(text: str) -> str:
    """The text without its case, spacing, punctuation and JSON's escapes, and with a space at each end."""
    unescaped = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    words = _WORD.findall(unicodedata.normalize("NFKC", unescaped).casefold())
    return f" {' '.join(words)} "


words_of = cached_by_text(50 * MEGABYTE)(_words)


def telling_lines(text: str) -> frozenset[str]:
    """The words of each line that is too long to turn up by chance, without the number that a viewer adds."""
    lines = (_words(_LINE_NUMBER.sub("", line)) for line in text.splitlines())
    return frozenset(line for line in lines if len(line.split()) >= SHORTEST_LINE)


def has_words(text: str) -> bool:
    return not words_of(text).isspace()


def holders_of(span: str, messages: Sequence[Message]) -> list[int]:
    """The places of the messages that show the span, as whole words."""
    wanted = words_of(span)
    return [at for at, message in enumerate(messages) if wanted in words_of(_text_of(message))]


def shows(messages: Sequence[Message], evidence: Evidence) -> bool:
    shown = "\n".join(words_of(_text_of(message)) for message in messages)
    return any(all(words_of(span) in shown for span in spans) for spans in evidence)


def as_transcript(messages: Iterable[Message]) -> str:
    """For a model to read, whichever provider's format the messages were in."""
    return "\n\n".join(f"[{_speaker(message)}]\n{_text_of(message)}" for message in messages)


def _speaker(message: Message) -> str:
    if message.parts and all(part.call or part.role == "tool" for part in message.parts):
        return "tool"
    return f"{message.role} {message.name}".strip()


def _text_of(message: Message) -> str:
    return "\n".join([*(part.text for part in message.parts if part.text), *map(_call_text, message.calls)])


def _call_text(call: Call) -> str:
    arguments = call.arguments
    with suppress(ValueError, RecursionError):  # models do write broken JSON
        arguments = json.dumps(json.loads(arguments), ensure_ascii=False)
    return f"call {call.name} {arguments}"


SHORTEST_VALUE = 5  # shorter ones turn up by chance
_VALUE = re.compile(r"[-\w./@]+")
_NOT_PROSE = re.compile(r"[0-9_./@]|[a-z][A-Z]")
_EDGES = string.punctuation.replace("_", "")
_HANDLE = re.compile(r"\bm(\d{1,9})(?:\.\.m(\d{1,9}))?\b")


def argument_text(call: Call) -> str:
    """The arguments without their names and JSON's escapes, as they would stand in a result."""
    try:
        return "\n".join(map(str, leaves(json.loads(call.arguments))))
    except (ValueError, RecursionError):
        return call.arguments  # models do write broken JSON


def copied_values(call: Call) -> set[str]:
    """Ids, numbers, paths, addresses and names from code: what a model must copy and cannot guess."""
    words = (word.strip(_EDGES) for word in _VALUE.findall(argument_text(call)))
    return {word for word in words if len(word) >= SHORTEST_VALUE and _NOT_PROSE.search(word)}


@cached_by_text(50 * MEGABYTE, lambda found: TERM_BYTES * len(found))
def keywords_in(text: str) -> frozenset[str]:
    return frozenset(keywords(text))


def handles_in(text: str) -> set[range]:
    """The message indices that each `m12` or `m2..m40` covers."""
    return {range(int(first), int(last or first) + 1) for first, last in _HANDLE.findall(text)}


@dataclass(frozen=True)
class SentRequest:
    tokens: int = 0
    blocks: tuple[tuple[str, int], ...] = ()
    """A fingerprint and a size for the tools and system text together, then for each message."""
    texts: tuple[str, ...] = ()
    tools: frozenset[str] = frozenset()
    messages: tuple[Message, ...] = ()
    """With the system text first, if that is sent beside them."""

    def shows(self, text: str) -> bool:
        return any(text in shown for shown in self.texts)

    def shows_lines(self, lines: Collection[str]) -> list[bool]:
        """For those of `telling_lines`. A digest may quote one within a line of its own."""
        shown = "".join(map(words_of, self.texts)) if lines else ""
        return [line in shown for line in lines]

    def compacted(self, at: int, summary: str, tokens: int) -> "SentRequest":
        """With a summary of that size in place of all but the system text before message `at`."""
        own = self.messages[len(self.messages) - len(self.texts) :]
        kept = [place for place, message in enumerate(own[:at]) if message.role == "system"]
        head, *sized = self.blocks
        blocks = (head, *(sized[place] for place in kept), (f"summary {at}", tokens), *sized[at:])
        texts = (*(self.texts[place] for place in kept), summary, *self.texts[at:])
        return SentRequest(sum(size for _, size in blocks), blocks, texts, self.tools)

    def cached_after(self, last: "SentRequest") -> int:
        pairs = zip(self.blocks, last.blocks, strict=False)
        same = takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
        return min(self.tokens, sum(size for (_, size), _ in same))


class RequestReader:
    """Reads one run's requests from the messages themselves, not from the ledger's account of them."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._last = Transcript()
        self._texts: dict[str, str] = {}
        self._blocks: dict[str, tuple[str, int]] = {}

    def read(self, built: Turn) -> SentRequest:
        self._last = self._last.reread(built.messages, self._counter)
        messages, tokens = self._last.messages, built.own_count
        head = fingerprint_of(to_json([built.tools, built.system]))
        head_tokens = max(0, tokens - sum(message.tokens for message in messages))
        blocks = ((head, head_tokens), *map(self._block, messages))
        tools = frozenset(str(tool.get("function", tool).get("name")) for tool in built.tools or ())
        system = [read_system(built.system, self._counter)] if built.system else []
        return SentRequest(tokens, blocks, tuple(map(self.text, messages)), tools, (*system, *messages))

    def _block(self, message: Message) -> tuple[str, int]:
        """One object for all the requests that hold the message, since a long run keeps thousands of them."""
        return self._blocks.setdefault(message.fingerprint, (message.fingerprint, message.tokens))

    def text(self, message: Message) -> str:
        if message.fingerprint not in self._texts:
            said = (*(part.text for part in message.parts), *map(argument_text, message.calls))
            self._texts[message.fingerprint] = "\n".join(said)
        return self._texts[message.fingerprint]

"""A finished run as reflection reads it: the handover that `auto` writes, and what the user typed."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.conversation.items import Item, fingerprint_of, group
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.runs import checked
from turnbudget.harness.runtime import cached_property
from turnbudget.harness.text import lower_in_place, single_spaced
from turnbudget.playbook.wording import STRAIGHT_QUOTES
from turnbudget.policies.digest.speech import speech_entries
from turnbudget.policies.digest.statements import Kind, Statement
from turnbudget.policies.shared.credentials import Withholder, credentials_in
from turnbudget.policies.shared.quoting import quoted
from turnbudget.policies.shared.speakers import action_behind

Plain = dict[str, Any]  # a message in OpenAI's chat format, with nothing but text

# A rule file or a skill, as some clients put it into the user's message.
_TAGGED_BLOCK = re.compile(r"^<([A-Za-z]+)(?: [^<>\n]*)?>$.*?(?:^</\1>|\Z)", re.DOTALL | re.MULTILINE)


class RunRecord:
    """The text of a run in any format, without its system text, reasoning and media."""

    def __init__(self, messages: Sequence[Any]) -> None:
        if isinstance(messages, str | dict):
            raise InvalidInput(f"messages must be a list, not {type(messages).__name__}")
        self.messages = [plain for item in group(checked(messages)) for plain in _plain_messages(item)]
        # For each message, a fingerprint of the run so far. Results are left out, since a log that is
        # read while a call is running lacks that call's result.
        said = (_line(message) if message["role"] != "tool" else "" for message in self.messages)
        so_far = itertools.accumulate(said, lambda before, own: fingerprint_of(before + own), initial="")
        self.fingerprints = list(so_far)[1:]

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[-1]

    def landmarks(self) -> list[str]:
        """The fingerprint of each reply to the user, and the last. They show where a copy differs."""
        asked = [place for place, message in enumerate(self.messages[:-2]) if message["role"] == "user"]
        return [*(self.fingerprints[place + 1] for place in asked), self.fingerprint]

    def withheld(self, text: str) -> str:
        """The text without its own credentials or the run's."""
        return Withholder(credentials_in([text])).withheld(self._credentials.withheld(text))

    @cached_property
    def _credentials(self) -> Withholder:
        arguments = (call["function"]["arguments"] for each in self.messages for call in _calls(each))
        texts = [*(message["content"] for message in self.messages), *arguments]
        return Withholder(credentials_in(texts))

    def _without_credentials(self, message: Plain) -> Plain:
        withheld = self._credentials.withheld
        calls = [
            _call(call["id"], call["function"]["name"], withheld(call["function"]["arguments"]))
            for call in _calls(message)
        ]
        return message | {"content": withheld(message["content"])} | ({"tool_calls": calls} if calls else {})

    def handover(self, tokens: int, start: int = 0) -> str:
        """The messages from `start` on, after the agent's last one before them, fitted by `auto`."""
        replies = [place for place in range(start) if self.messages[place]["role"] == "assistant"]
        # Unrelated sessions may open alike, up to the first reply, and each needs its request.
        first = replies[-1] if len(replies) > 1 else 0
        given = list(map(self._without_credentials, self.messages[first:]))
        if given[0]["role"] != "user":
            given.insert(0, {"role": "user", "content": "(Earlier messages are left out.)"})
        # Without a last request, `auto` would keep the newest steps whole at the cost of the user's words.
        ending = {"role": "user", "content": "(End.)"}
        built = ContextBuilder(tokens, "auto", counter="estimate").build_sync([*given, ending])
        fitted = [each for each in built.messages if each is not ending]
        # A digest quotes what it holds, so it stands as it is. A given message that imitates one does not.
        digests = {id(each) for each in fitted if (each["content"] or "").startswith("<digest>\n")}
        digests -= set(map(id, given))
        return "\n".join(each["content"] if id(each) in digests else _line(each) for each in fitted)

    def users_words(self, start: int = 0) -> "UsersWords":
        """From `start` on. What precedes the agent's first message corrects nothing, and is left out."""
        items = list(group(checked(self.messages)))
        first_reply = next((item.position.at for item in items if item.role == "assistant"), len(items))
        passages: list[list[str]] = []
        for before, item in itertools.pairwise(items):
            is_wanted = item.role == "user" and item.position.at >= max(start, first_reply)
            if is_wanted and not action_behind(item, before):
                passages += _typed_passages(item, self._credentials.withheld(item.text))
        return UsersWords(passages)


@dataclass(frozen=True)
class UsersWords:
    """Passages that the user typed, each as its statements: short lines, or the sentences of a long one."""

    passages: Sequence[Sequence[str]]

    def around(self, quote: str) -> str:
        """The whole statements that hold `quote`, if any, since "use npm" may be from "never use npm"."""
        wanted = _comparable(single_spaced(quote))
        whole_words = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])")
        for statements in self.passages if wanted else ():
            if found := whole_words.search(_comparable(" ".join(statements))):
                ends = itertools.accumulate(len(statement) + 1 for statement in statements)
                return " ".join(
                    statement
                    for statement, end in zip(statements, ends, strict=True)
                    if found.start() < end - 1 and end - 1 - len(statement) < found.end()
                )
        return ""


def _comparable(text: str) -> str:
    """Models tidy capitals and quotation marks. Every offset stays as it was."""
    return lower_in_place(text).translate(STRAIGHT_QUOTES)


def _typed_passages(item: Item, text: str) -> Iterator[list[str]]:
    """Leaves out what the digest takes for a harness's notice, a loaded text or a paste."""

    def is_typed(statement: Statement) -> bool:
        return statement.kind is Kind.TYPED

    part = replace(item.parts[0], text=_TAGGED_BLOCK.sub("", text))
    for entry in speech_entries(item, part, Kind.REPORT, closely=True, longest=len(text)):
        for typed, statements in itertools.groupby(entry.body, is_typed):
            if typed:
                yield [single_spaced(statement.text) for statement in statements]


def _plain_messages(item: Item) -> Iterator[Plain]:
    def words_of(role: str) -> str:
        return "\n".join(part.text for part in item.parts if part.role == role and not part.call).strip()

    results = {part.call: f"Error: {part.text}" if part.failed else part.text for part in item.parts}
    calls = [_call(f"call_{place}", call.name, call.arguments) for place, call in enumerate(item.calls)]
    if words_of("assistant") or calls:
        yield {"role": "assistant", "content": words_of("assistant")} | (
            {"tool_calls": calls} if calls else {}
        )
    for plain, call in zip(calls, item.calls, strict=True):
        yield {"role": "tool", "tool_call_id": plain["id"], "content": results.get(call, "(no result)")}
    if words_of("user"):
        yield {"role": "user", "content": words_of("user")}


def _call(call_id: str, name: str, arguments: str) -> Plain:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _calls(message: Plain) -> list[Plain]:
    return list(message.get("tool_calls", ()))


def _line(message: Plain) -> str:
    said = [(message["role"], message["content"])] if message["content"] or not _calls(message) else []
    said += [("assistant calls", "{name} {arguments}".format(**call["function"])) for call in _calls(message)]
    return "\n".join(f"{who}: {quoted(text)}" for who, text in said)

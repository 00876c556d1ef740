"""A conversation read into items. Reading it again costs a comparison for each old message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from turnbudget.harness.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.items import Item, group
from turnbudget.harness.messages import Message, digest_of, read_message
from turnbudget.harness.native import fields, plain


@dataclass(frozen=True)
class Transcript:
    messages: Sequence[Message] = ()
    items: Sequence[Item] = ()

    @property
    def task(self) -> Item | None:
        return next((item for item in self.items if item.role == "user"), None)

    @property
    def tokens(self) -> int:
        return sum([item.tokens for item in self.items])

    def reread(self, natives: Sequence[Any], counter: Counter) -> "Transcript":
        """The transcript of `natives`, reusing every message that is still the same."""
        messages = list(self.messages[: len(natives)])
        changed = [i for i, message in enumerate(messages) if not _same(natives[i], message)]
        unchanged = changed[0] if changed else len(messages)
        for index in changed:
            messages[index] = read_message(natives[index], f"m{index}", counter)
        messages += (read_message(natives[i], f"m{i}", counter) for i in range(len(messages), len(natives)))

        items = list(self.items)
        while items and items[-1].position[0] >= unchanged:
            items.pop()
        start = items.pop().position[0] if items else 0  # the last step may have gained results
        return Transcript(messages, [*items, *group(messages, start)])

    def mark(self, length: int) -> tuple[int, str]:
        """Identifies the first `length` messages. System text is left out: it often holds the time."""
        digests = [message.digest for message in self.messages[:length] if message.role != "system"]
        return min(length, len(self.messages)), digest_of("".join(digests))


def _same(native: Any, message: Message) -> bool:
    try:
        found = fields(native)
        return found == message.fields or plain(found) == message.fields
    except (InvalidInput, RecursionError):
        return False  # reading it names the fault

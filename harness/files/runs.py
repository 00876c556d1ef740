"""A recorded run, as every kind of file gives it, and the check that the builder will take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from turnbudget.harness.conversation.grouping import group
from turnbudget.harness.conversation.message import Message
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.reading import read_message

CHARACTERS = Counter("chars", len)  # for reading messages where their size does not matter


@dataclass(frozen=True)
class Recording:
    id: str
    messages: list[Any]
    tools: list[Any] | None = None
    system: Any = None
    records: list[Record] | None = None


def checked(messages: Sequence[Any]) -> list[Message]:
    """The messages as the builder will read them. Raises `InvalidInput`, naming the one that is at fault."""
    read = [_read(message, index) for index, message in enumerate(messages)]
    list(group(read))
    return read


def _read(message: Any, index: int) -> Message:
    try:
        return read_message(message, f"m{index}", CHARACTERS)
    except (TypeError, AttributeError) as error:  # the builder trusts the insides of providers' own blocks
        raise InvalidInput(f"message m{index}: a value in it has the wrong type: {error}") from None

"""Reads recorded conversations from a file: a list of messages, a request body, or JSON Lines of either."""

import os
from dataclasses import dataclass
from typing import Any

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files import read_json_values
from turnbudget.harness.native import PINNED
from turnbudget.harness.records import Record


@dataclass(frozen=True)
class Recording:
    id: str
    messages: list[Any]
    tools: list[Any] | None = None
    system: Any = None
    records: list[Record] | None = None


def read_recordings(path: str | os.PathLike[str]) -> list[Recording]:
    values = read_json_values(path)
    if len(values) == 1 and isinstance(values[0], list) and values[0]:
        values = values[0]
    if not any(isinstance(value, list) or _is_body(value) for value in values):
        values = [values]  # one message a line, or a bare list of them
    try:
        return [_recording(value, number) for number, value in enumerate(values, 1)]
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _is_body(value: Any) -> bool:
    return isinstance(value, dict) and "messages" in value


def _recording(value: Any, number: int) -> Recording:
    body = value if _is_body(value) else {"messages": value}
    for name in ("messages", "tools", "records"):
        if not isinstance(body.get(name), list) and (name == "messages" or body.get(name) is not None):
            raise InvalidInput(f"conversation {number}: '{name}' must be a list")
    records = None if body.get("records") is None else [_record(entry) for entry in body["records"]]
    return Recording(
        str(body.get("id", number)), body["messages"], body.get("tools"), body.get("system"), records
    )


def _record(entry: Any) -> Record:
    if not (isinstance(entry, dict) and entry.get("id") is not None and "text" in entry):
        raise InvalidInput("each record must be an object with an 'id' and a 'text'")
    return Record(str(entry["id"]), entry["text"], bool(entry.get(PINNED)))

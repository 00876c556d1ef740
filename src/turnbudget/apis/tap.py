"""Reads the id, the usage and the errors in a reply's bytes, as they pass on their way to the caller."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnbudget.harness.formats.native import field

_USAGE_OR_ERROR = re.compile(rb'"(?:usage|error)":\s*\{|"type":\s*"error"')
_ID = re.compile(rb'"id":\s*"[^"]')
_OPENING = re.compile(rb'"type":\s*"response\.(?:created|queued|in_progress)"')
_LAST = re.compile(rb'^data:\s*\[DONE\]|"type":\s*"(?:message_stop|response\.(?:completed|incomplete))"')


class StreamError(Exception):
    """An error event. The caller's SDK raises its own error for it; this one goes into the ledger."""


class Tap:
    """It holds nothing of the response, and so may outlive it."""

    def __init__(self, saw: Callable[[Any], None], events: bool, hide_usage: bool) -> None:
        """`saw` is given the whole reply, or its first event with an id and each that may hold usage."""
        self._saw, self._events, self._hide_usage = saw, events, hide_usage
        self._rest = b""
        self._is_named = False
        self._frames: Any = None  # on Bedrock, events come in binary frames, each starting with its length
        self.begun = False  # an event has come that does more than announce the reply
        self.complete = False
        self.failure: dict[str, Any] | None = None

    def feed(self, chunk: bytes) -> bytes:
        """What to pass on: everything, but for usage that only we have asked for."""
        if self._events and self._frames is None and not self.begun and chunk.startswith(b"\0"):
            self._frames = _aws_frames()
        if self._frames is not None:
            self._read_frames(chunk)
            return chunk
        self._rest += chunk
        if not self._events:
            return chunk
        *lines, self._rest = self._rest.split(b"\n")
        shown = [line + b"\n" for line in lines if not self._is_only_usage(self._read(line))]
        return b"".join(shown) if self._hide_usage else chunk

    def end(self) -> bytes:
        self.complete = True
        if self._events:
            self._read(self._rest)
        else:
            self._saw(_parsed(self._rest))
        return self._rest if self._hide_usage else b""

    def outcome(self) -> BaseException | None:
        if self.failure is not None:
            return StreamError()
        return None if self.complete else GeneratorExit()

    def _read_frames(self, chunk: bytes) -> None:
        self._frames.add_data(chunk)
        for frame in self._frames:
            payload = _parsed(frame.payload)
            if frame.headers.get(":message-type") == "event":
                self._read(b"data: " + base64.b64decode(payload.get("bytes", "")))
            else:
                self.failure = self.failure or payload

    def _read(self, line: bytes) -> dict[str, Any]:
        if not line.startswith(b"data:"):
            return {}
        self.begun = self.begun or not _OPENING.search(line)
        self.complete = self.complete or bool(_LAST.search(line))
        # Most events hold only text, and are not worth parsing.
        names_reply = not self._is_named and bool(_ID.search(line))
        self._is_named = self._is_named or names_reply
        event = _parsed(line[5:]) if names_reply or _USAGE_OR_ERROR.search(line) else {}
        if event:
            self._saw(event)
            error = event.get("error") or field(event, "response", "error")
            if self.failure is None and (error or event.get("type") == "error"):
                self.failure = error if isinstance(error, dict) else event
        return event

    @staticmethod
    def _is_only_usage(event: dict[str, Any]) -> bool:
        return bool(event.get("usage")) and not event.get("choices") and not event.get("error")


def _aws_frames() -> Any:
    from botocore.eventstream import EventStreamBuffer  # a client for Bedrock needs botocore itself

    return EventStreamBuffer()


def _parsed(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}

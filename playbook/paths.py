"""The files that a rule is for: patterns as in .gitignore, and where a conversation names one."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import bracex
from pathspec import GitIgnoreSpec

from turnbudget.harness.conversation.items import Item
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.native import json_object, texts_in
from turnbudget.harness.request.transcript import Transcript
from turnbudget.harness.runtime import MEGABYTE, Cache
from turnbudget.harness.stores.base import Mark

CACHED_BYTES = 10 * MEGABYTE
PLACE_BYTES = 100
LONGEST_PATH = 1000  # characters

Patterns = tuple[str, ...]

COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*\})")
_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/|\.\./")
_URL = re.compile(r"https?://\S+")
# Brackets belong to a name only after a slash, as in app/[id]/page.tsx.
_NAME = r"(?:[\w.~@+$*\\/-]|(?<=/)[\[(]+[\w.-]+[\])]+)+"
_PATH_WITH_SPACES = re.compile(r"[\w.~:-]*[/\\](?!/)[\w./\\() -]+")
_PUNCTUATION = re.compile(r"[./\\]")


def as_paths(value: Any) -> Patterns:
    """The patterns of a list, or of one text that has commas between them. Raises `InvalidInput`."""
    listed = COMMA_OUTSIDE_BRACES.split(value) if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple) and all(isinstance(pattern, str) for pattern in listed)):
        raise InvalidInput("expected a list of patterns in quotes, such as ['src/**', '*.go']")
    patterns = tuple(pattern.strip() for pattern in listed if pattern.strip())
    try:
        _compiled(patterns, from_root=True)
    except (ValueError, re.error, bracex.ExpansionLimitException) as error:
        raise InvalidInput(str(error)) from None
    return patterns


def matches(patterns: Sequence[str], file: str) -> bool:
    """Where the repository lies is unknown, so in an absolute path any folder may be its root."""
    file = file.replace("\\", "/")
    return _compiled(tuple(patterns), from_root=not _ABSOLUTE.match(file)).match_file(file)


@functools.lru_cache(4096)
def _compiled(patterns: Patterns, from_root: bool) -> GitIgnoreSpec:
    """Rule files also write `*.{ts,tsx}` and `./src`, which git does not read."""
    lines = [line for pattern in patterns for line in bracex.expand(pattern, keep_escapes=True)]
    lines = [re.sub(r"^(!?)\./", r"\1/", line) for line in lines]
    if not from_root:
        lines = [re.sub(r"^(!?)/?", r"\1**/", line) for line in lines]
    return GitIgnoreSpec.from_lines(lines)


class NamedFiles:
    """Finds where a conversation first names a file for each of some lists of patterns.

    The answer follows from the history alone, so every worker puts a rule in the same place, after a
    restart too. It is remembered for the end of each history, and a later turn reads only what is new.
    """

    def __init__(self, wanted: Iterable[Patterns]) -> None:
        self._wanted = set(filter(None, wanted))
        self._words = {word for each in self._wanted for word in re.findall(r"[\w-]+", " ".join(each))}
        self._found = Cache[Mark, Mapping[Patterns, int]](CACHED_BYTES)

    def places(self, transcript: Transcript) -> Mapping[Patterns, int]:
        """The index of the message that their rules stand before, or 0 for the system text.

        Rules follow a call's results, but leave the last word to a user.
        """
        if not (self._wanted and transcript.items):
            return {}
        task, compaction = transcript.task, transcript.compaction
        items = transcript.items[:-1] if transcript.items[-1].awaits_results else transcript.items
        read, found = self._known_start(transcript, items)
        tried: set[str] = set()  # a session names the same files again and again
        for item in items[read:]:
            # What stands before the task is a client's own text.
            if task is None or item.position >= task.position:
                at, files = _end(item) if item.calls else item.position.at, self._files_in(item) - tried
                tried |= files
                found |= {each: at for each in self._wanted - found.keys() if _matches_any(each, files)}
        if items[read:]:
            self._found.put(transcript.mark(_end(items[-1])), found, PLACE_BYTES * len(found))
        # A provider ignores the messages before its own compaction.
        opening = max((item.position.at for item in (task, compaction) if item), default=0)
        return {each: at if at > opening else 0 for each, at in found.items()}

    def _known_start(self, transcript: Transcript, items: Sequence[Item]) -> tuple[int, dict[Patterns, int]]:
        """How many of the items an earlier turn has read, and what it found."""
        for read in range(len(items), 0, -1):
            if (found := self._found.get(transcript.mark(_end(items[read - 1])))) is not None:
                return read, dict(found)
        return 0, {}

    def _files_in(self, item: Item) -> set[str]:
        arguments = [
            text for call in item.calls for text in texts_in(json_object(call.arguments) or call.arguments)
        ]
        said = [part.text for part in item.parts if part.role == "user"]
        text = _URL.sub(" ", "\n".join([*arguments, *said]))
        # Some languages put no space between a word and a file's name.
        names = {
            name.lstrip("@*").rstrip(".*")
            for flags in (0, re.ASCII)
            for name in re.findall(_NAME, text, flags)
        }
        names |= {name for name in arguments if _PATH_WITH_SPACES.fullmatch(name)}
        # Of the plain words, only one such as Makefile is worth matching.
        return {name for name in names if name in self._words or _PUNCTUATION.search(name)}


def _end(item: Item) -> int:
    return item.position.at + len(item.messages)


def _matches_any(patterns: Patterns, files: Iterable[str]) -> bool:
    return any(len(file) <= LONGEST_PATH and matches(patterns, file) for file in files)

"""Decides which items a cut reads and how closely, so that its work does not grow with the session."""

import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from turnbudget.harness.conversation.items import Call, Item, span_of
from turnbudget.harness.policy import View
from turnbudget.harness.runtime import Cache
from turnbudget.harness.text import CACHED_BYTES
from turnbudget.policies.digest.speech import speech_entries
from turnbudget.policies.digest.statements import DigestEntry, Kind, length_of
from turnbudget.policies.digest.steps import HowToRead, call_entries
from turnbudget.policies.shared.choosing import count_fitting, user_words
from turnbudget.policies.shared.speakers import action_behind
from turnbudget.policies.shared.values import names_in
from turnbudget.policies.shrink.extracts import SAMPLE, is_large

NEAR = 24_000  # tokens of the newest folded items, within which excerpts are sought
REACH = 3  # each tier is read up to this many times the room, which allows for repeats that are left out

_JSON = re.compile(r"[{\[].*[}\]]", re.DOTALL)
_WORDING = re.compile(r"""[?\\\x80-\U0010ffff]| [^\s"]++ [^\s"{]""")  # a question, an escape or a phrase

# An item is read closely only while it is among the newest. To hold those readings for longer would only
# slow the garbage collector, since each has thousands of objects.
_close_readings = Cache[Hashable, list[DigestEntry]](CACHED_BYTES // 10)
_outlines = Cache[Hashable, list[DigestEntry]](CACHED_BYTES // 2)


class ItemReader:
    """Reads the items of one view. `keep` names the tools whose results count as told."""

    def __init__(self, view: View, keep: Collection[str] = (), asked: Mapping[str, float] | None = None):
        self._view, self._keep, self._asked = view, keep, asked
        self._actions: dict[str, str] = {}  # what the agent wrote to act, by its id and by its output's
        for before, item in itertools.pairwise(view.given.values()):
            if item.kind == "message" and (action := action_behind(item, before)):
                self._actions |= {before.id: action, item.id: action}

    def is_output(self, item: Item) -> bool:
        """Whether it is a tool's output that came in the user's role."""
        return item.id in self._actions and item.role == "user"

    def within_reach(self, older: Sequence[Item], near: Sequence[Item], room: int) -> list[DigestEntry]:
        """What was told is read however far back it lies, and what was said and done as far as it may fit.

        The `near` items, which follow the `older` ones, are read line by line.
        """
        reach = max(REACH * room, NEAR)
        messages = [
            item for item in (*older, *near)[::-1] if item.role == "user" and not self.is_output(item)
        ]
        messages.sort(key=lambda item: item.tokens)
        whole = {item.id for item in messages[: count_fitting(messages, reach)]}
        found = [entry for item in near for entry in self.entries(item, is_whole=item.tokens <= room)][::-1]
        told_left = said_left = 4 * reach  # four characters are about a token
        is_answered = bool(found) and found[-1].role == "user"  # a reply is read with its question
        for item in reversed(older):
            if said_left < 0 and not is_answered and self._is_bare_data(item):
                continue
            for entry in reversed(self.entries(item, item.id in whole, is_whole=item.tokens <= room)):
                typed = entry.told.get(Kind.TYPED, ())
                if not entry.told:
                    is_wanted = is_answered or said_left >= 0
                    said_left -= length_of(entry.statements) if is_wanted else 0
                else:
                    is_wanted = told_left >= 0 or any(each.is_rule for each in typed)
                    told_left -= length_of(typed) or min(length_of(entry.body), room)
                if is_wanted:
                    found.append(entry)
                is_answered = is_wanted and entry.role == "user"
        return found[::-1]

    def _is_bare_data(self, item: Item) -> bool:
        """Whether it is a step with only JSON in it, and no phrase or question that could count as told."""
        texts = [*(part.text for part in item.parts if part.text), *(call.arguments for call in item.calls)]
        can_be_left = bool(item.calls) and not any(call.name in self._keep for call in item.calls)
        return can_be_left and all(_JSON.fullmatch(text) and not _WORDING.search(text) for text in texts)

    def entries(self, item: Item, closely: bool = True, is_whole: bool = False) -> list[DigestEntry]:
        """With `is_whole` a message is read whole however long it is. Otherwise a large one is sampled."""
        has_large = closely and any(is_large(part.text) for part in item.parts)
        asked = self._asked_of_large_results() if has_large and item.role != "user" else {}
        kept = tuple([call.name for call in item.calls if call.name in self._keep])
        action = self._actions.get(item.id, "")
        texts = hash(tuple([part.text for part in item.parts]))  # an item that stays may have been rewritten
        longest = max(SAMPLE, len(item.text) if closely and is_whole and not item.calls else 0)
        key = (item.id, item.fingerprint, texts, closely, longest, kept, action, *asked.items())
        cache = _close_readings if closely and item.calls else _outlines
        if (entries := cache.get(key)) is None:
            entries = list(self._read(item, closely, longest, asked))
            size = sum(1500 + 8 * len(each.text) for entry in entries for each in entry.statements)
            cache.put(key, entries, size + sum(len(call.arguments) for call in item.calls) + len(action))
        return entries

    def _read(
        self, item: Item, closely: bool, longest: int, asked: Mapping[str, float]
    ) -> Iterable[DigestEntry]:
        action = self._actions.get(item.id, "")
        for part in item.parts:
            if call := Call("", "action", action.strip("`\n")) if self.is_output(item) else part.call:
                yield from call_entries(item, part, call, HowToRead(closely, call.name in self._keep, asked))
            else:
                words = replace(part, text=part.text.rstrip().removesuffix(action)) if action else part
                said = Kind.REMARK if item.calls or action else Kind.REPORT
                yield from speech_entries(item, words, said, closely, longest)

    def _asked_of_large_results(self) -> Mapping[str, float]:
        """The user's words, and the ids that were spoken of or passed on, whose later state may be there."""
        if self._asked is None:
            latest = [item for item in self._view.given.values() if span_of(item.id)][-200:]
            said = [part.text[:SAMPLE] for item in latest for part in item.parts if not part.call]
            said += (call.arguments[:SAMPLE] for item in latest for call in item.calls)
            self._asked = {" ".join(sorted(names_in("\n".join(said)))): 0.5, user_words(self._view): 1}
        return self._asked

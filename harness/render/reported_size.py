"""Sizes a request by the provider's count of what was sent before, and by our own for what is new."""

import collections
import itertools
import math
from collections.abc import Sequence

from turnbudget.harness.conversation.items import Message, fingerprint_of
from turnbudget.harness.counting.calibration import ReportedSize, has_documents
from turnbudget.harness.render.slots import Slot
from turnbudget.harness.request.draft import Draft

# On top of a reported size, for what a call's settings may add, such as the prompt that forces a tool.
SETTINGS_HEADROOM = 1.01
LEAST_SHARE_OF_COUNT = 1 / 8  # the estimate is five times too high for some scripts, but never this much


def size_by_reports(
    draft: Draft, slots: Sequence[Slot], fingerprints: Sequence[str], unchanged: int, counted: int
) -> int:
    """`fingerprints` and `unchanged` are as in `Rendered`. Our count stands if the reports give no better."""
    request = draft.request
    if not request.reported_sizes:
        return counted
    # A first slot that holds only the rules has no fingerprint.
    messages = [slot.message for slot in slots[len(slots) + 1 - len(fingerprints) :]]
    size, shared = counted, [each for each in request.reported_sizes if each.length <= unchanged]
    if shared:
        start, rest = messages[: shared[-1].length - 1], messages[shared[-1].length - 1 :]
        if by_start := _size(draft, shared, start, rest):
            size = by_start if has_documents(start) else min(size, by_start)
    if unchanged < request.reported_sizes[-1].length == len(request.last.sent):
        by_last = _last_with_additions(draft, messages, fingerprints)
        # No cut lowers this size, so one that is over the budget would never lead to a request that fits.
        if by_last and by_last + request.settings.reserve <= request.settings.budget:
            return min(size, by_last)
    return size


def _last_with_additions(
    draft: Draft, messages: Sequence[Message], fingerprints: Sequence[str]
) -> int | None:
    """For a request whose start changes on every turn, as with the time in its system text, or new records.

    Whatever has left it, it takes no more than the last request and all that was not in that.
    """
    last, old, new = draft.request.last, list[Message](), list[Message]()
    unmatched = collections.Counter(last.sent)
    for fingerprint, message in zip(fingerprints[1:], messages, strict=True):
        unmatched[fingerprint] -= 1
        (old if unmatched[fingerprint] >= 0 else new).append(message)
    tools = "".join(item.fingerprint for item in draft.head if item.kind == "tool")
    if not last.landmarks or last.landmarks.tools != (tools and fingerprint_of(tools)):
        return None
    changed_head = () if fingerprints[0] == last.sent[0] else draft.head
    size = _size(draft, draft.request.reported_sizes, old, new)
    return size and size + sum(item.tokens for item in changed_head if item.kind != "tool")


def _size(
    draft: Draft, sizes: Sequence[ReportedSize], old: Sequence[Message], new: Sequence[Message]
) -> int | None:
    """What the longest of these requests took, which held the `old` messages, plus our count of the `new`.

    None if the reports cannot be of whole requests. Some servers leave out what they had cached, or always
    give one number. A longer request can count less only by reasoning that the provider has dropped.
    """
    reasoning = sum([message.reasoning for message in old])
    if any(later.tokens + reasoning <= earlier.tokens for earlier, later in itertools.pairwise(sizes)):
        return None
    text = sum([message.tokens - message.media for message in old]) - reasoning
    if sizes[-1].tokens < LEAST_SHARE_OF_COUNT * text:
        return None
    known = math.ceil(SETTINGS_HEADROOM * sizes[-1].tokens / draft.request.calibration)
    return known and known + sum([each.tokens for each in new]) + draft.request.toolset.loaded_tokens(new)

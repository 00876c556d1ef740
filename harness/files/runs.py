"""A recorded run as every kind of file gives it, and the remarks on what was left out in reading it."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple

from turnbudget.harness.conversation.items import Message, fingerprint_of, group
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.reading import read_message
from turnbudget.harness.ledger.entry import Usage
from turnbudget.harness.request.call import CallArguments

CHARACTERS = Counter("chars", len)  # for reading messages where their size does not matter
SHRUNK = 0.8  # a request below this share of the last one was cut by its client
EXAMPLES_SHOWN = 3
EXAMPLE_LENGTH = 240


class Stamp(NamedTuple):
    """What a log says of one message besides its content, from which a replay works out what was paid."""

    time: float | None = None  # in seconds
    model: str | None = None  # of a reply
    usage: Usage | None = None  # of the call that the message is the reply to
    summary: str | None = None  # that the client sent in place of all before; empty if it cannot be read
    summary_usage: Usage | None = None  # of the call that wrote the summary
    kept_since: float | None = None  # the time of the oldest message that the client kept at this cut
    counted_elsewhere: bool = False  # its model call was another run's, or is that of the message before

    def with_later(self, later: "Stamp") -> "Stamp":
        return self._replace(**{name: new for name, new in later._asdict().items() if new is not None})


@dataclass(frozen=True)
class Recording:
    id: str
    messages: list[Any]
    tools: list[Any] | None = None
    system: Any = None
    records: list[Record] | None = None
    reply_schema: Any = None  # for structured output
    stamps: Sequence[Stamp] = field(default=(), compare=False)  # one for each message, or none
    is_subagent: bool = field(default=False, compare=False)  # so its user is another agent
    # The rest serves to choose among the runs of a log or a folder.
    replies: Mapping[str, int] = field(default_factory=dict, compare=False)  # of a log: see `own_replies`
    file: str = field(default="", compare=False)  # its path within a folder
    remarks: "Remarks | None" = field(default=None, compare=False)  # on that file

    @property
    def model(self) -> str | None:
        """The one that the run used most."""
        uses = collections.Counter(stamp.model for stamp in self.stamps if stamp.model)
        return max(uses, key=uses.__getitem__, default=None)

    @property
    def is_timed(self) -> bool:
        return any(stamp.time is not None for stamp in self.stamps)

    @property
    def arguments(self) -> CallArguments:
        return CallArguments(
            self.messages, self.tools, self.system, self.records, reply_schema=self.reply_schema
        )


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


def own_replies(messages: Sequence[Message], stamps: Sequence[Stamp]) -> dict[str, int]:
    """The place of each reply that the run paid for, by a fingerprint of the conversation up to its end."""
    so_far = accumulate(
        (each.fingerprint for each in messages), lambda before, own: fingerprint_of(before + own)
    )
    return {
        fingerprint: place
        for place, fingerprint in enumerate(so_far)
        if messages[place].role == "assistant" and not stamps[place].counted_elsewhere
    }


def without_copied_runs(runs: Sequence[Recording], remarks: "Remarks") -> list[Recording]:
    """A resume or a fork copies replies. Each counts in the longest run that has it, and only there."""
    known, kept = set[str](), dict(enumerate(runs))
    for number, run in sorted(kept.items(), key=lambda numbered: -len(numbered[1].replies)):
        shared = [place for fingerprint, place in run.replies.items() if fingerprint in known]
        known.update(run.replies)
        if shared and len(shared) == len(run.replies):
            remarks.add(Remark.REPEATED_RUN, run.file)
            del kept[number]
        elif shared:
            stamps, end = list(run.stamps), shared[-1] + 1
            stamps[:end] = [stamp._replace(counted_elsewhere=True) for stamp in stamps[:end]]
            kept[number] = replace(run, stamps=stamps)
    return list(kept.values())


class Remark(Enum):
    """In the order in which they are told."""

    UNREADABLE_FILE = "files left out, as they cannot be read as conversations"
    OTHER_JSON = "files left out, as they hold no messages"
    OTHER_FILE = "files left out, as they are not named as JSON"
    OLD_FILE = "files left out, as they are older"
    INVALID_RUN = "runs left out, as no provider would accept them"
    SHORT_RUN = "runs left out, as they have no reply"
    REPEATED_RUN = "runs left out, as another run holds all their turns"
    OTHER_RUN = "subagents' runs left out, which --id can choose"
    DAMAGED_LINE = "lines left out, as they are cut off or damaged"
    OTHER_ROW = "rows left out, as they hold no message"
    OTHER_SPAN = "spans left out, as they hold no model call with its messages"
    ABANDONED = "messages left out, as a rewind or an edit abandoned them"
    STRAY_RESULT = "results left out, as their call is not in the log"
    MISSING_RESULT = 'calls without a result, given "aborted" as one'
    UNDONE_COMPACTION = "compactions undone, so that the whole history is read"
    KEPT_COMPACTION = "compactions kept, as the log lacks the history before them"
    MISSING_HISTORY = "gaps, where the log refers to history that it lacks"
    NO_SYSTEM = "runs without system text, as the log has none"
    NO_TOOLS = "runs without the schemas of the tools that they call"


class Remarks:
    def __init__(self) -> None:
        self._counts: dict[Remark, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def add(self, remark: Remark, example: str = "", count: int = 1) -> None:
        if count:
            self._counts[remark][example] += count

    def include(self, other: "Remarks") -> None:
        for remark, counts in other._counts.items():
            self._counts[remark].update(counts)

    def told(self, heading: str) -> str:
        """The heading, and under it a line for each kind of remark, with its count and commonest examples."""
        return "\n  ".join([heading, *(self._line(remark) for remark in Remark if remark in self._counts)])

    def warn(self, heading: str) -> None:
        if self._counts:
            warnings.warn(self.told(heading), stacklevel=1)

    def _line(self, remark: Remark) -> str:
        counts = self._counts[remark]
        examples = [
            " ".join(example[:EXAMPLE_LENGTH].split()) for example, _ in counts.most_common() if example
        ]
        if len(examples) > EXAMPLES_SHOWN:
            examples[EXAMPLES_SHOWN:] = ["..."]
        listed = f" ({'; '.join(examples)})" if examples else ""
        return f"{remark.value}: {counts.total():,}{listed}"

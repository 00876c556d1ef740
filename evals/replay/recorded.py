"""A recorded run cut into turns, building its requests again, and tracing a text that they lost."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from turnbudget.evals.replay.billing import Billing, ClientRequest, Scale, billing_of, times_of
from turnbudget.evals.replay.facts import Fact, Label
from turnbudget.evals.replay.sent import (
    Evidence,
    RequestReader,
    SentRequest,
    argument_text,
    copied_values,
    handles_in,
    holders_of,
    keywords_in,
    shows,
    telling_lines,
)
from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.conversation.items import Item, Message
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.errors import BudgetExceeded, PolicyError
from turnbudget.harness.files.runs import Recording, Stamp
from turnbudget.harness.formats.base import Reported
from turnbudget.harness.ledger.entry import FateChange, LedgerEntry, Usage
from turnbudget.harness.ledger.fates import rebuild_turn
from turnbudget.harness.request.transcript import Transcript
from turnbudget.harness.turn.pipeline import Turn, begin_turn

LONGEST_TYPED = 2000  # tokens; a longer message of the user's is most likely a pasted log
USUAL_SUMMARY = 3000  # tokens, for a client's summary that its log holds encrypted
HOLDERS_NAMED = 2
_INPUT_ONLY = {"output_tokens": 0, "iterations": None}


@dataclass(frozen=True)
class RecordedTurn:
    """The moment before one assistant message."""

    length: int
    """Of the history so far, in messages."""
    untrimmed: SentRequest
    newest: Item
    needs: Mapping[str, Sequence[int]]
    """Each value that the coming calls take from the history, with the messages that hold it."""
    called: frozenset[str]
    """The tools of those calls."""
    said: frozenset[str]
    """The keywords that the user and the agent have brought up since the opening."""
    copied: frozenset[str]
    """The lines that the coming calls take from the history, as an edit does."""


@dataclass(frozen=True)
class LabelledTurn:
    """A moment at which the request should show some facts."""

    length: int
    untrimmed: SentRequest
    facts: Sequence[Fact]


@dataclass(frozen=True)
class RecordedRun:
    recording: Recording
    counter: Counter
    messages: Sequence[Message]
    turns: Sequence[RecordedTurn]
    labelled: Sequence[LabelledTurn]
    opening: Sequence[str]
    """The system text and the task."""
    opening_length: int
    opening_tokens: int
    whole: SentRequest
    false_handles: set[range]
    """The run's own words that look like handles, such as the `m5` of `m5.large`."""
    told: frozenset[str]
    """The lines of the user's messages, up to the last turn."""
    billing: Billing


async def read_run(recording: Recording, counter: Counter, labels: Sequence[Label] = ()) -> RecordedRun:
    """Raises `InvalidInput` if the run is malformed, or does not bear out one of its `labels`."""
    builder = ContextBuilder(sys.maxsize, "full", counter=counter, cache_markers=False)
    reader, lines_so_far = RequestReader(counter), set[str]()

    async def untrimmed(length: int) -> SentRequest:
        async with await _turn(builder, recording, length, "untrimmed") as turn:
            return reader.read(turn)

    whole = await untrimmed(len(recording.messages))
    transcript = Transcript().reread(recording.messages, counter)
    messages, items = transcript.messages, transcript.items
    texts = [reader.text(message) for message in messages]
    opening_length = transcript.task.position[0] + 1 if transcript.task else 1
    known_from_start = "\n".join([str(recording.system or ""), *texts[:opening_length]])

    turns, said, opening_words = [], frozenset[str](), keywords_in(known_from_start)
    for newest, reply in pairwise(items):
        length = reply.position[0]
        lines_so_far.update(*map(telling_lines, texts[newest.position.at : length]))
        if speech := [part.text for part in newest.parts if part.role in ("user", "assistant")]:
            said |= keywords_in("\n".join(speech)) - opening_words
        is_counted_elsewhere = recording.stamps and recording.stamps[length].counted_elsewhere
        if reply.role == "assistant" and length >= opening_length and not is_counted_elsewhere:
            used = {value for call in reply.calls for value in copied_values(call)}
            needs = {
                value: holders
                for value in sorted(used)
                if value not in known_from_start
                and (holders := [at for at in range(length) if value in texts[at]])
            }
            called = frozenset(call.name for call in reply.calls)
            passed = (line for call in reply.calls for line in telling_lines(argument_text(call)))
            copied = frozenset(lines_so_far.intersection(passed))
            turns.append(RecordedTurn(length, await untrimmed(length), newest, needs, called, said, copied))

    labelled = []
    ends = [*(item.position.at for item in items), len(messages)]
    for label in labels:
        length = label.length_among([end for end in ends if end >= opening_length])
        history = await untrimmed(length)
        label.check_evidence(history.messages)
        labelled.append(LabelledTurn(length, history, label.facts))
    return RecordedRun(
        recording=recording,
        counter=counter,
        messages=messages,
        turns=turns,
        labelled=labelled,
        opening=[texts[at] for at, each in enumerate(messages[:opening_length]) if each.role != "assistant"],
        opening_length=opening_length,
        opening_tokens=(await untrimmed(opening_length)).tokens,
        whole=whole,
        false_handles=handles_in("\n".join(texts)),
        told=_told(messages[: turns[-1].length] if turns else (), counter),
        billing=billing_of(recording.model, list(_client_requests(recording, turns, counter))),
    )


def _told(messages: Sequence[Message], counter: Counter) -> frozenset[str]:
    longest = LONGEST_TYPED * counter.framing.units_per_token
    typed = (part for message in messages for part in message.parts if part.role == "user" and not part.call)
    return frozenset(line for part in typed if part.tokens <= longest for line in telling_lines(part.text))


def _client_requests(
    run: Recording, turns: Sequence[RecordedTurn], counter: Counter
) -> Iterator[ClientRequest]:
    """After a cut, a client sends its system text, its summary or else the task, and what it kept."""
    stamps = run.stamps or [Stamp()] * len(run.messages)
    times, last_cut = times_of(stamps), 0
    cuts = [at for at, stamp in enumerate(stamps) if stamp.summary is not None or stamp.kept_since]
    for turn in turns:
        usage = stamps[turn.length].usage
        reported = usage.model_copy(update=_INPUT_ONLY) if usage and usage.input_tokens > 0 else None
        request = ClientRequest(turn.untrimmed, times[turn.length - 1], reported)
        if at := max((at for at in cuts if at <= turn.length), default=0):
            cut = stamps[at]
            summary = turn.untrimmed.texts[0] if cut.summary is None else cut.summary
            size = counter.text(summary) if summary else USUAL_SUMMARY
            first_kept = bisect_left(times, cut.kept_since or math.inf, hi=at)
            request = request._replace(sent=turn.untrimmed.compacted(first_kept, summary, size))
            if at != last_cut and not cut.counted_elsewhere:
                request = request._replace(cut=cut, summary_tokens=0 if cut.summary is None else size)
        yield request
        last_cut = at


async def _turn(builder: ContextBuilder, run: Recording, length: int, session: str) -> Turn:
    """For the first `length` messages, with all else that the recorded request held."""
    arguments = replace(run.arguments, messages=run.messages[:length], session=session, model=run.model)
    return await begin_turn(setup_of(builder), arguments)


class Build(NamedTuple):
    """One that was refused has no entry, and shows nothing."""

    length: int
    """Of the history, in messages. It is the turn's number wherever a replay names one."""
    sent: SentRequest = SentRequest()
    entry: LedgerEntry | None = None
    refusal: str | None = None


class ReplaySession:
    """`builds` holds the outcome of each turn so far.

    With a `scale`, the builder is told what the provider would have counted, and learns from it as if live.
    """

    def __init__(
        self, builder: ContextBuilder, run: Recording, counter: Counter, name: str, scale: Scale | None = None
    ) -> None:
        self._builder, self._run, self._name, self._scale = builder, run, name, scale
        self._reader = RequestReader(counter)
        self.builds: list[Build] = []

    async def build(self, length: int) -> Build:
        try:
            async with await _turn(self._builder, self._run, length, self._name) as turn:
                if self._scale:
                    turn.used(Reported(Usage(), round(self._scale.factor * turn.own_count)))
        except (BudgetExceeded, PolicyError) as error:
            self.builds.append(Build(length, refusal=str(error)))
        else:
            self.builds.append(Build(length, self._reader.read(turn), turn.entry))
        return self.builds[-1]


def why_evidence_is_lost(builds: Sequence[Build], evidence: Evidence, history: Sequence[Message]) -> str:
    """Traces the first span that the history shows and the last of the builds does not."""
    spans = next((spans for spans in evidence if shows(history, [spans])), evidence[0])
    span = next(span for span in spans if not shows(builds[-1].sent.messages, [[span]]))
    return why_lost(builds, holders_of(span, history), lambda sent: shows(sent.messages, evidence))


def why_lost(builds: Sequence[Build], holders: Sequence[int], is_in: Callable[[SentRequest], bool]) -> str:
    """When a text was last sent, and what the ledger says became of the messages that hold it."""
    if refusal := builds[-1].refusal:
        return f"the build was refused: {refusal}"
    seen = next((build for build in reversed(builds) if is_in(build.sent)), None)
    when = f"last sent at turn {seen.length}" if seen else "never sent"
    entries = [build.entry for build in builds if build.entry]
    fates, names = rebuild_turn(entries, entries[-1]), dict[str, list[str]]()
    for name in (f"m{at}" for at in holders[-HOLDERS_NAMED:]):
        if change := fates.get(name):
            names.setdefault(_in_words(change), []).append(name)
    return "; ".join([when, *(f"{' and '.join(held)} {fate}" for fate, held in names.items())])


def _in_words(change: FateChange) -> str:
    if change.reason.startswith(change.fate):
        return change.reason
    return f"{change.fate} ({change.reason})" if change.reason else change.fate

"""Loads a session, and reads the caller's objects into a request in the light of what it has stored."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from turnbudget.harness.conversation.edits import EditLog
from turnbudget.harness.conversation.items import Item, span_id, span_of
from turnbudget.harness.conversation.records import read_records
from turnbudget.harness.counting.calibration import ReportedSize, calibration_name
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.request.call import NO_RULES, CallArguments, RuleQuery
from turnbudget.harness.request.request import Request, UniqueNames, note_changes, notes_in, read_toolset
from turnbudget.harness.request.transcript import Transcript
from turnbudget.harness.stores.base import UNTRIMMED, Numbering, SessionKey, SessionState
from turnbudget.harness.turn.setup import Setup

LAST_MESSAGES = 3  # by whose fingerprints the end of the last history is found again
MOST_TRIES = 4  # in a history that repeats itself, several places may look like that end


class Loaded(NamedTuple):
    """What a turn starts from, apart from the caller's arguments."""

    key: SessionKey | None  # where the turn's state is stored, if anywhere
    counter: Counter
    state: SessionState
    calibration: float
    saved_notes: Mapping[str, str]


def load(setup: Setup, arguments: CallArguments, stateless: bool) -> Loaded:
    """It may block. A `stateless` turn does without the store."""
    key, store = None if stateless else arguments.session_key, setup.store
    counter = setup.counter(arguments.model)
    return Loaded(
        key=key,
        counter=counter,
        state=store.load(key) if key else SessionState(),
        calibration=1 if stateless else store.calibration(calibration_name(counter.name, arguments.model)),
        saved_notes=store.notes(key) if key and "notes" in setup.model_tools else {},
    )


def read_request(setup: Setup, arguments: CallArguments, loaded: Loaded, budget: int) -> Request:
    key, counter, last = loaded.key, loaded.counter, loaded.state
    if arguments.inherited:  # another session's state, so the ledger entry cannot build on its turn
        last = replace(arguments.inherited, turn=None, fates={})
    transcript = setup.cache.read(arguments, key, counter)
    if key is None:
        last = setup.cache.continued(arguments.tenant, transcript)
    elif arguments.may_share_session:
        last = _own_part(last, transcript)
    elif last.history != transcript.mark(last.history[0]):
        last = _carried_over(last, transcript) or replace(last, turn=None, fates={}, rewound=True)
    transcript = _with_numbering(transcript, last.numbering)

    # The budget, less what the provider's counts and refusals have shown to be too much.
    saved_ceiling = last.ceiling[1] if last.ceiling and last.ceiling[0] == arguments.model else None
    ceiling = arguments.ceiling or saved_ceiling
    reserve = setup.settings.reserve
    narrowed = reserve + int((budget - reserve) / loaded.calibration)
    rules, names = NO_RULES, UniqueNames("record")
    if (playbook := setup.settings.playbook) is not None:
        scope, task = arguments.scope, transcript.task.text if transcript.task else ""
        session = setup.payer or arguments.session_key
        previous = last.rules[1] if last.rules and last.rules[0] == scope else None
        query = RuleQuery(scope, task, counter.text, budget - reserve, previous, session, transcript)
        rules = playbook.choose(query)
    has_reports = counter.defers_to_provider and last.model == arguments.model
    return Request(
        arguments=arguments,
        settings=setup.settings.with_budget(min(narrowed, ceiling or narrowed)),
        counter=counter,
        transcript=transcript,
        toolset=read_toolset(arguments, counter, transcript.totals.tools),
        records={names.unique(record.id): record for record in read_records(arguments.records or ())},
        rules=rules,
        saved_notes=_saved_notes(arguments, loaded, transcript) if "notes" in setup.model_tools else {},
        notes_copy=dict(last.notes_copy),
        last=last,
        full_budget=budget,
        ceiling=ceiling,
        calibration=loaded.calibration,
        reported_sizes=_reported_sizes(last) if has_reports else (),
    )


def _reported_sizes(last: SessionState) -> tuple[ReportedSize, ...]:
    if not last.reported_tokens:
        return last.earlier_sizes
    shorter = (size for size in last.earlier_sizes if size.length < len(last.sent))
    return (*shorter, ReportedSize(len(last.sent), last.reported_tokens))


def _saved_notes(arguments: CallArguments, loaded: Loaded, transcript: Transcript) -> Mapping[str, str]:
    """The model's saved notes. Where the store may lack them, they are read from its calls in the history."""
    if arguments.may_share_session:
        return notes_in(transcript.items)
    if loaded.state.turn is None:  # as after a restart, an eviction or an expiry, or during an outage
        return {**notes_in(transcript.items), **loaded.saved_notes}
    return loaded.saved_notes


# ---- A history that a framework has trimmed from the front ----

# Edits, and the handles in the texts that they wrote, name messages by number. So the messages that are left
# keep the numbers that they had, though their places in the list have changed.


def edges_of(transcript: Transcript) -> tuple[str, ...]:
    """The fingerprints of the first message after the system text, and of the last few."""
    first = transcript.messages[_system_length(transcript) :][:1]
    return tuple(message.fingerprint for message in (*first, *transcript.messages[-LAST_MESSAGES:]))


def _carried_over(last: SessionState, transcript: Transcript) -> SessionState | None:
    """The state to go on with, if this history is the last one without its oldest messages."""
    if not (last.edges and last.log.changes):
        return None
    for kept, removed in itertools.islice(_possible_trims(last, transcript), MOST_TRIES):
        numbering = Numbering(kept, last.numbering.skipped + removed)
        log = _without_departed(last.log, numbering, removed)
        items = _with_numbering(transcript, numbering).by_id
        holding = {
            item_id: change
            for item_id, change in log.changes.items()
            if not span_of(item_id) or (item_id in items and items[item_id].fingerprint == change.fingerprint)
        }
        if log.gone <= holding.keys():  # a shortened message that has changed voids only its own edit
            log = replace(log, changes=holding)
            history = transcript.mark(last.history[0] - removed)
            # The ledger names messages by their places, so this turn's entry cannot build on the last one.
            return replace(last, log=log, numbering=numbering, history=history, turn=None, fates={})
    return None


def _with_numbering(transcript: Transcript, numbering: Numbering) -> Transcript:
    if not numbering.skipped:
        return transcript
    items = {item.id: _renumbered(item, numbering) for item in transcript.items}
    return replace(
        transcript,
        items=list(items.values()),
        by_id={item.id: item for item in items.values()},
        verbatim=[items[item.id] for item in transcript.verbatim],
    )


def _renumbered(item: Item, numbering: Numbering) -> Item:
    def shifted(item_id: str) -> str:
        span = span_of(item_id)
        return span_id(span[0] + numbering.skipped, span[-1] + numbering.skipped)

    if item.position.at < numbering.kept:
        return item
    parts = tuple(replace(part, source=shifted(part.source)) for part in item.parts)
    return replace(item, id=shifted(item.id), parts=parts)


def _system_length(transcript: Transcript) -> int:
    return sum(1 for _ in itertools.takewhile(lambda message: message.role == "system", transcript.messages))


def _possible_trims(last: SessionState, transcript: Transcript) -> Iterator[tuple[int, int]]:
    """Each pair is how many messages stayed at the front, as the system text may, and how many then left."""
    first, *ending = last.edges
    fingerprints = [message.fingerprint for message in transcript.messages]
    system = _system_length(transcript)
    choices = (system + 1, system) if fingerprints[system : system + 1] == [first] else (system,)
    for end in range(min(len(fingerprints), last.history[0] - 1), system, -1):
        for kept in choices:
            left = fingerprints[max(kept, end - len(ending)) : end]
            if left and left == ending[-len(left) :]:
                yield kept, last.history[0] - end


def _without_departed(log: EditLog, numbering: Numbering, removed: int) -> EditLog:
    """A note stays as it was written for as long as any of the messages that it stands for is left."""
    departed = range(numbering.kept, numbering.kept + numbering.skipped)

    def is_left(item_id: str) -> bool:
        return not (span := span_of(item_id)) or span.start not in departed

    notes = {}
    for note_id, note in log.notes.items():
        sources = tuple(filter(is_left, note.sources))
        if sources or (note.cites and is_left(note.cites[-1][0])):
            at = note.position.at - (removed if note.position.at >= numbering.kept else 0)
            cites = tuple(cited for cited in note.cites if is_left(cited[0]))
            position = note.position._replace(at=at)
            notes[note_id] = note._replace(sources=sources, cites=cites, position=position)
    return EditLog({item_id: change for item_id, change in log.changes.items() if is_left(item_id)}, notes)


# ---- A session whose name was guessed or came from a client, so that other conversations may share it ----


def _own_part(last: SessionState, transcript: Transcript) -> SessionState:
    """`last` without any text that may have come from a message which this history lacks."""
    if last.notes_copy and not set(note_changes(transcript.items)).issuperset(last.notes_copy):
        last = replace(last, notes_copy=())
    if last.history == transcript.mark(last.history[0]) and last.numbering == UNTRIMMED:
        return last
    log = _edits_of_shared_start(last, transcript)
    return replace(last, log=log, numbering=UNTRIMMED, turn=None, fates={}, rewound=True)


def _edits_of_shared_start(last: SessionState, transcript: Transcript) -> EditLog:
    """The edits that this history may use. New text is kept only within the start that both histories share.

    That is because whoever wrote a summary saw all the messages before it, and not only those it replaces.
    """
    made, sent = last.log.changes, set(last.sent)

    def is_as_before(item: Item) -> bool:
        if item.id in made:
            return made[item.id].fingerprint == item.fingerprint
        return item.kind == "system" or sent.issuperset(message.fingerprint for message in item.messages)

    shared = {item.id for item in itertools.takewhile(is_as_before, transcript.items)}
    notes = {
        note_id: note
        for note_id, note in last.log.notes.items()
        if shared.issuperset([*note.sources, *(item_id for item_id, _ in note.cites)])
    }
    still_valid = {
        "omitted": made.keys(),
        "shrunk": shared,
        "folded": {source for note in notes.values() for source in note.sources},
    }
    return EditLog({i: change for i, change in made.items() if i in still_valid[change.fate]}, notes)

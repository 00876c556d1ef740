"""Puts a turn on the record: what became of each item, what is left of it, and the session's next state."""

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from turnbudget.harness.conversation.edits import EditLog
from turnbudget.harness.conversation.items import Item, Position, searchable_text, span_id, span_of
from turnbudget.harness.conversation.remains import LEAST_TO_MOST, Left, remnants
from turnbudget.harness.ledger.entry import Fate, FateChange, Outcome
from turnbudget.harness.model_tools import archive_of
from turnbudget.harness.render.render import Rendered
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.request.request import Request
from turnbudget.harness.stores.base import ReportedCuts, SessionState
from turnbudget.harness.turn.causes import NO_CAUSE, Cause, CutCauses, landmarks_of, prefix_of
from turnbudget.harness.turn.fitting import Fitted
from turnbudget.harness.turn.reading import edges_of
from turnbudget.harness.turn.setup import Setup

KEPT: tuple[Fate, str] = ("kept", "")
STALE_THINKING = "thinking removed: it was signed behind a prefix that has changed"
MOST_LISTED = 16  # more neighbouring records or tools than this are written as first..last


class Fates(dict[str, tuple[Fate, str]]):
    """The fate of every item, by id. If `log` is last turn's, only those in `uncut` can have changed."""

    def __init__(self, log: EditLog, uncut: Mapping[str, tuple[Fate, str]]) -> None:
        super().__init__(log.fates)
        self.update(uncut)
        self.log, self.uncut = log, uncut


def account_for(
    setup: Setup, start: Draft, fitted: Fitted, lifetime: float | None, is_stored: bool
) -> tuple[dict[str, Any], SessionState]:
    """The fields of the ledger entry that are about the request, and the state for the session's next turn.

    `start` is the request as the policies found it, and `lifetime` how long it will stay cached.
    """
    rendered, draft, request = fitted.rendered, fitted.rendered.draft, fitted.rendered.request
    arguments, last = request.arguments, request.last
    log, fates, shown = draft.log, _fates(rendered), {item.id: item for item in draft.present}
    new_tools = (item for item in draft.head if item.kind == "tool" and last.fates.get(item.id) != KEPT)
    new_messages = request.transcript.messages[0 if last.turn is None else last.history[0] :]
    changed, withdrawn = _differences(request, fates, last)
    landmarks, causes = landmarks_of(rendered), CutCauses(start, draft)
    missing = [item.ledger_id for item in request.verbatim if item.id in log.changes]
    # Between two rewrites the notes stay the same, and so need not be read again.
    notes_key = f"{log.notes_fingerprint} {last.numbering.skipped}"
    left = last.reported_cuts.left if notes_key == last.reported_cuts.notes else what_is_left(draft)
    left_has_changed = last.turn is None or not last.reported_cuts.notes or left != last.reported_cuts.left
    entry: dict[str, Any] = {
        "outcome": Outcome.OBLIGATION_LOST if missing else Outcome.COMPACTED if log.notes else Outcome.FITS,
        "exact": rendered.exact,
        "tokens_after": rendered.lines,
        "since": last.turn,
        "changes": _changes(rendered, fates, causes, changed, withdrawn),
        "left": {kind: list(ids) for kind, ids in left.items()} if left_has_changed else None,
        "selected": id_ranges(draft.present),
        "omitted": _omitted(request, draft.present, shown),
        "missing_required": missing,
        "rules": list(request.rules.used),
        "trial": request.rules.trial,
        "tool_sizes": {item.parts[0].source: item.tokens for item in new_tools},
        "called": sorted({call.name for message in new_messages for call in message.calls}),
        "prefix": prefix_of(rendered, landmarks, is_stored),
    }
    if setup.settings.ledger_text:
        changed_items = filter(None, (shown.get(i) or request.items.get(i) for i in changed))
        entry["texts"] = {item.ledger_id: searchable_text(item) for item in changed_items}
    if not (log.changes or rendered.lost_thinking):  # the real count then replaces the sum of the parts
        entry["tokens_before"] = rendered.lines

    has_additions = rendered.records or request.rules.used or request.notes_copy
    is_lasting = causes.new and fitted.to_save.changes != start.log.changes
    cause = causes.new.words if causes.new and is_lasting else last.reported_cuts.cause
    keeps_ceiling = not arguments.body_too_large
    state = SessionState(
        log=fitted.to_save,
        history=request.transcript.end,
        edges=edges_of(request.transcript),
        numbering=last.numbering,
        sent=rendered.fingerprints,
        sent_at=setup.settings.clock(),
        cache_lifetime=lifetime,
        landmarks=landmarks,
        edited=bool(log.changes or log.notes or rendered.lost_thinking or has_additions),
        thinking_removed=rendered.lost_thinking,
        fates=fates,
        reported_cuts=ReportedCuts(cause, notes_key, left),
        rules=(arguments.scope, request.rules.chosen),
        compacted_early=fitted.compacted_early or arguments.body_too_large,
        ceiling=(arguments.model, request.ceiling) if request.ceiling and keeps_ceiling else None,
        needs_all_thinking=request.needs_all_thinking,
        notes_copy=tuple(request.notes_copy.items()),
        model=arguments.model,
        earlier_sizes=tuple([size for size in request.reported_sizes if size.length <= rendered.unchanged]),
        archive=archive_of(draft) if setup.model_tools else None,
    )
    return entry, state


def _fates(rendered: Rendered) -> Fates:
    request, log = rendered.request, rendered.draft.log
    fates = {item.id: log.fates.get(item.id, KEPT) for item in rendered.draft.given}
    for item_id in rendered.lost_thinking:
        fates[item_id] = ("shrunk", "; ".join(filter(None, (fates[item_id][1], STALE_THINKING))))
    fates.update((note_id, ("added", note.reason)) for note_id, note in log.notes.items())
    fates.update((f"rule:{rule}", KEPT) for rule in request.rules.used)
    fates.update((f"rule:{rule}", ("omitted", reason)) for rule, reason in request.rules.left_out.items())
    return Fates(log, fates)


def _differences(request: Request, fates: Fates, last: SessionState) -> tuple[list[str], list[str]]:
    """The ids whose fate is new, in the order of the request, and those that no longer have one."""
    before = last.fates
    if isinstance(before, Fates) and before.log is fates.log:
        now, before = fates.uncut, before.uncut
    else:
        now = dict.fromkeys(request.items, KEPT) | fates
        # A step that was shrunk before is reported again if one more of its results has been shortened.
        again = {
            item_id
            for item_id, change in fates.log.changes.items()
            if change.texts and len(last.log.changes.get(item_id, change).texts) != len(change.texts)
        }
        before = {i: fate for i, fate in before.items() if i not in again} if again else before
    changed = itertools.compress(now, map(operator.ne, now.values(), map(before.get, now)))
    # A step that gained results has a new id, but its messages are all still there.
    withdrawn = [i for i in itertools.filterfalse(now.__contains__, before) if not i.startswith("m")]
    return list(changed), withdrawn


def _omitted(request: Request, present: Sequence[Item], shown: Mapping[str, Item]) -> list[str]:
    """Messages are named by the gaps that they leave, which are few however long the history is."""
    gaps, expected = [], 0
    conversation = (item for item in present if item.messages and item.id != "system")
    spans = [(item.position.at, len(item.messages)) for item in conversation]
    for start, length in (*spans, (len(request.transcript.messages), 0)):
        if start > expected:
            gaps.append(span_id(expected, start - 1))
        expected = start + length
    return id_ranges([item for item in request.extras if item.id not in shown]) + gaps


def _changes(
    rendered: Rendered, fates: Fates, causes: CutCauses, changed: Sequence[str], withdrawn: Sequence[str]
) -> list[FateChange]:
    items, notes = rendered.request.items, fates.log.notes
    groups: dict[tuple[Fate, str, Cause], list[Item | str]] = collections.defaultdict(list)
    for item_id in changed:
        fate, reason = fates[item_id]
        state = (fate, reason, causes.of(item_id, fate))
        if fate == "shrunk" and len(items[item_id].messages) > 1:
            for message, is_shortened in _shortened(items[item_id], rendered):
                groups[state if is_shortened else (*KEPT, NO_CAUSE)].append(message)
        else:
            groups[state].append(item_id if fate == "added" else items.get(item_id, item_id))
    changes = [FateChange(ids=sorted(withdrawn), fate="withdrawn")] if withdrawn else []
    for (fate, reason, cause), members in groups.items():
        others = [each for each in members if isinstance(each, str)]  # notes and rules
        if fate == "added":
            for note_id in others:
                sources = id_ranges([items[i] for i in notes[note_id].drawn_from])
                changes.append(FateChange(ids=[note_id], fate=fate, reason=reason, sources=sources))
        else:
            ids = id_ranges([each for each in members if isinstance(each, Item)], name_all=True) + others
            changes.append(FateChange(ids=ids, fate=fate, reason=reason, cause=cause.words, code=cause.code))
    return changes


def _shortened(step: Item, rendered: Rendered) -> Iterator[tuple[Item, bool]]:
    """Each message of a step that was shrunk, and whether that message lost anything."""
    change = rendered.draft.log.changes.get(step.id)
    rewritten = {step.parts[index].source for index, _ in change.texts} if change else set()
    for message in each_message(step):
        lost_thinking = step.id in rendered.lost_thinking and message.messages[0].thinking
        yield message, lost_thinking or message.id in rewritten


def what_is_left(draft: Draft) -> dict[Left, list[str]]:
    """Each message or record is listed once, under the most that is left of it."""
    found = remnants(draft.log.notes.values(), draft.request.items)
    most: dict[Position, tuple[Item, Left]] = {}
    for remnant in sorted(found, key=lambda each: LEAST_TO_MOST.index(each.left)):
        held = [remnant.item]
        if remnant.source != remnant.item.id:
            held = [message for message in each_message(remnant.item) if message.id == remnant.source]
        most.update((item.position, (item, remnant.left)) for item in held)
    groups: dict[Left, list[Item]] = {}
    for _, (item, left) in sorted(most.items()):
        groups.setdefault(left, []).append(item)
    return {left: id_ranges(items, name_all=True) for left, items in groups.items()}


def each_message(step: Item) -> Iterator[Item]:
    """The ledger tells of each message of a step, since a cut may treat them differently."""
    numbered = zip(span_of(step.id), step.messages, strict=True)
    for at, (number, message) in enumerate(numbered, step.position.at):
        yield replace(step, id=f"m{number}", position=Position(at), messages=(message,))


def id_ranges(items: Iterable[Item], name_all: bool = False) -> list[str]:
    """The items' ids, with neighbours written as ranges so that the list follows the cuts made."""
    ids: list[str] = []
    for run in _neighbours(items):
        first, last = run[0], run[-1]
        if first.messages and not first.precedes_messages:
            ids.append(span_id(first.position.at, last.position.at + len(last.messages) - 1))
        elif len(run) > MOST_LISTED and not name_all:
            ids.append(f"{first.id}..{last.id}")
        else:
            ids += (item.id for item in run)
    return ids


def _neighbours(items: Iterable[Item]) -> Iterable[Sequence[Item]]:
    offset = 0

    def run_key(item: Item) -> tuple[object, ...]:
        """The same for each item of an unbroken run: its place, less the size of those before it."""
        nonlocal offset
        at, layer, order = item.position
        is_message = item.messages and at >= 0
        key = ("messages", at - offset) if is_message else (at, layer, order - offset)
        offset += len(item.messages) or 1
        return key

    return (list(run) for _, run in itertools.groupby(items, run_key))

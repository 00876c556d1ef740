"""A request with edits applied. Illegal edits are refused here, and a session's saved ones are replayed."""

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import singledispatchmethod

from turnbudget.harness.conversation.edits import (
    Drop,
    Edit,
    EditLog,
    Fold,
    Insert,
    ItemChange,
    Note,
    Rank,
    Restore,
    Rewrite,
)
from turnbudget.harness.conversation.items import (
    NO_IMAGES,
    NOTE_AFTER,
    NOTE_BEFORE,
    RECORD,
    Item,
    Position,
    fingerprint_of,
)
from turnbudget.harness.conversation.records import Record
from turnbudget.harness.conversation.remains import holders
from turnbudget.harness.errors import PolicyError
from turnbudget.harness.request.request import Request

SUMMARY_ID = "summary"  # the source id of a record that was folded from others

REPLACED = "replaced by the provider's compaction"
REPEATED = "the same system text is sent in another message"
OLD_IMAGES = "the provider takes no more images in one request"


class Draft:
    """A request with the edits in `log` applied. It is sized by adding up its items; `render` counts it.

    Policies may edit the `movable` items, which take `used` tokens. All else leaves them `room`.
    """

    def __init__(self, request: Request, log: EditLog, correction: int = 0) -> None:
        self.request = request
        self.log = log = without_replaced(log, request) if must_lead_with_compaction(log, request) else log
        self.correction = correction  # how far the real count of the whole exceeds the sum
        self.given = request.items_without(log.gone)  # the items that are left, before any rewrite
        self.present = [self._as_shown(item) if item.id in log.changes else item for item in self.given]
        self.present += (self._note_item(note_id, note) for note_id, note in log.notes.items())
        if log.notes:
            self.present.sort(key=operator.attrgetter("position"))
        self.head = list(itertools.takewhile(lambda item: item.precedes_messages, self.present))
        self.movable = tuple([item for item in self.present if item.kind not in ("system", "tool")])
        self.used = sum([item.tokens for item in self.movable])
        fixed = sum([item.tokens for item in self.present]) - self.used + request.framing() + correction
        fixed += request.toolset.loaded_tokens(message for item in self.movable for message in item.messages)
        self.room = request.settings.budget - request.settings.reserve - fixed

    @property
    def fits(self) -> bool:
        return self.used <= self.room

    @property
    def free(self) -> int:
        """The room that the pins and the task leave."""
        task = self.request.task
        return self.room - sum(item.tokens for item in self.movable if item.pinned or item is task)

    def after(self, edits: Sequence[Edit]) -> "Draft":
        if not edits:
            return self
        editor = _Editor(self.log, self.request)
        for edit in edits:
            editor.apply(edit)
        return Draft(self.request, EditLog(editor.changes, editor.notes, editor.ranking), self.correction)

    def without_repeats(self) -> "Draft":
        return Draft(self.request, without_repeats(self.log, self.request), self.correction)

    def with_room(self, room: int) -> "Draft":
        draft = copy.copy(self)
        draft.correction, draft.room = self.correction + self.room - room, room
        return draft

    def until(self, end: Position) -> "Draft":
        """The items up to `end`, for a side request. It can be rendered, but not edited or sized."""
        draft = copy.copy(self)
        draft.present = [item for item in self.present if item.position <= end]
        return draft

    def rewritten(self, item: Item, text: str, part: int) -> Item:
        old = item.parts[part]
        if item.kind == "record":
            return self.request.record_item(item.id, Record(old.source, text, item.pinned), item.position)
        images = () if old.call or text.endswith(NO_IMAGES) else old.images
        new = replace(old, text=text, tokens=self.request.counter.text(text), media=0, images=images)
        parts = (*item.parts[:part], new, *item.parts[part + 1 :])
        beside = 0 if old.call else sum(old.images) - sum(images)  # a result's own tokens include them
        return replace(item, parts=parts, tokens=item.tokens - old.tokens - beside + new.tokens)

    def _as_shown(self, item: Item) -> Item:
        for part, text in self.log.changes[item.id].texts:
            item = self.rewritten(item, text, part)
        return item

    def _note_item(self, note_id: str, note: Note) -> Item:
        if note.position.layer == RECORD:
            return self.request.record_item(note_id, Record(SUMMARY_ID, note.text), note.position)
        return self.request.written_item(note_id, "note", "note", note.text, note.position)


def replay(request: Request, must_stay: Iterable[str]) -> EditLog:
    """The session's edits whose items are unchanged, but for those that drop or fold one of `must_stay`."""
    saved, rewound = request.last.log, request.last.rewound
    items, made = request.items, saved.changes

    def is_unchanged(item_id: str, fingerprint: str) -> bool:
        return item_id in items and items[item_id].fingerprint == fingerprint

    # In a history that was only added to, a message that is still there is still the same.
    missing = itertools.filterfalse(items.__contains__, saved.unsettled)
    suspects = made if rewound else [*missing, *request.toolset.schemas]
    void = {i for i in suspects if i in made and not is_unchanged(i, made[i].fingerprint)}
    void |= {i for i in must_stay if i in made and made[i].fate != "shrunk"}

    def cited(note: Note) -> bool:
        return all(itertools.starmap(is_unchanged, note.cites))

    if not void and all(map(cited, saved.notes.values())):
        return saved
    changes = {item_id: change for item_id, change in made.items() if item_id not in void}
    notes = {}
    for note_id, note in saved.notes.items():
        if cited(note) and all(map(changes.__contains__, note.sources)):
            notes[note_id] = note
        else:
            for source in note.sources:
                changes.pop(source, None)
    return EditLog(changes, notes)


def to_save(start: EditLog, edits: Sequence[Edit], request: Request) -> EditLog:
    """The log for later turns: `start` with the lasting edits to messages."""
    if not edits:
        return start
    editor = _Editor(start, request)
    for edit in (edit for edit in edits if edit.lasting):
        # An edit may build on a note that lasts for this turn only; then it cannot last either.
        if isinstance(edit, Drop):
            editor.apply(Drop(list(filter(editor.can_save, edit.ids)), edit.reason))
        elif isinstance(edit, Restore) or all(map(editor.can_save, _ids_in(edit))):
            editor.apply(edit)
    return EditLog(editor.changes, editor.notes)


def _ids_in(edit: Edit) -> Sequence[str]:
    if isinstance(edit, Insert):
        return [edit.before, *edit.cites]
    return [edit.id] if isinstance(edit, Rewrite) else edit.ids


class _Editor:
    def __init__(self, log: EditLog, request: Request) -> None:
        self.request, self.locked = request, request.locked
        self.changes, self.notes, self.ranking = dict(log.changes), dict(log.notes), log.ranking

    def can_save(self, item_id: str) -> bool:
        """Whether an edit of it can be saved: it is a message, a tool, or a note in this log."""
        item = self.request.items.get(item_id)
        return item_id in self.notes or (item is not None and item.kind != "record")

    @singledispatchmethod
    def apply(self, edit: object) -> None:
        raise PolicyError(f"expected an edit such as Drop, not {type(edit).__name__}")

    @apply.register
    def _drop(self, edit: Drop) -> None:
        for item in self._take(edit.ids, edit.reason):
            if item.id in self.locked:
                raise PolicyError(f"{item.id} cannot be dropped: it is the {self.locked[item.id]}")
            self.changes[item.id] = ItemChange("omitted", edit.reason, item.fingerprint)

    @apply.register
    def _fold(self, edit: Fold) -> None:
        sources = self._take(edit.ids, edit.reason)
        if not sources and edit.ids:  # only inserted notes, whose text stands for no item
            return
        if not sources or len({item.kind == "record" for item in sources}) > 1:
            raise PolicyError("a fold needs sources that are all records or all messages")
        for item in sources:
            finished = item is self.request.latest and item.kind == "step" and not item.awaits_results
            if item.kind == "tool" or (item.id in self.locked and not finished):
                what = self.locked.get(item.id, "schema")
                raise PolicyError(f"{item.id} cannot be folded: it is the {what}")
            self.changes[item.id] = ItemChange("folded", edit.reason, item.fingerprint)
        at, layer, order = max(item.position for item in sources)
        position = Position(at, RECORD if layer == RECORD else NOTE_AFTER, order)
        opener = self.request.thinking_opener
        if opener and self.request.settings.keep_thinking and opener.position < position:
            # A user message within the loop would begin a turn without thinking.
            position = Position(opener.position.at, NOTE_BEFORE, at)
        ids = tuple(item.id for item in sources)
        note_id = f"note:{fingerprint_of(repr((ids, _text(edit.text))))[:8]}"
        quotes = _places_of_quotes(edit, sources)
        self.notes[note_id] = Note(edit.text, ids, edit.reason, position, (), quotes, edit.kind, edit.summary)

    @apply.register
    def _rewrite(self, edit: Rewrite) -> None:
        text = _text(edit.text)
        if edit.id in self.notes:
            self.notes[edit.id] = self.notes[edit.id]._replace(text=text, quotes=None, kind="", summary=None)
            return
        item = self._item(edit.id, edit.reason)
        if item.kind == "tool" or edit.part not in range(len(item.parts)):
            raise PolicyError(f"{item.id} has no part {edit.part!r} that can be rewritten")
        earlier = self.changes.get(item.id)
        if earlier and earlier.fate != "shrunk":
            return
        texts = sorted({**dict(earlier.texts if earlier else ()), edit.part: text}.items())
        self.changes[item.id] = ItemChange("shrunk", edit.reason, item.fingerprint, tuple(texts))

    @apply.register
    def _insert(self, edit: Insert) -> None:
        cited = [self._item(item_id, edit.reason) for item_id in (*edit.cites, edit.before)]
        if not cited[-1].messages:
            raise PolicyError(f"text can be inserted before a message or a step, not before {edit.before}")
        position = Position(cited[-1].position.at, NOTE_BEFORE, len(self.notes))
        note_id = f"note:{fingerprint_of(repr((edit.before, _text(edit.text))))[:8]}"
        cites, quotes = tuple((i.id, i.fingerprint) for i in cited), _places_of_quotes(edit, cited)
        self.notes[note_id] = Note(edit.text, (), edit.reason, position, cites, quotes, edit.kind)

    @apply.register
    def _restore(self, edit: Restore) -> None:
        for item_id in edit.ids:
            if item_id in self.changes and self.changes[item_id].fate != "folded":
                del self.changes[item_id]

    @apply.register
    def _rank(self, edit: Rank) -> None:
        for item_id in edit.ids:
            note = self.notes.get(item_id)
            if item_id not in self.request.records and not (note and note.position.layer == RECORD):
                raise PolicyError(f"{item_id!r} cannot be ranked: only records can")
        self.ranking = tuple(dict.fromkeys(edit.ids))

    def _take(self, ids: Sequence[str], reason: str) -> list[Item]:
        """The caller's items behind `ids`. A note's id stands for the items that were folded into it."""
        if isinstance(ids, str):
            raise PolicyError(f"expected a list of ids, not the string {ids!r}")
        folded = {source for note in self.notes.values() for source in note.sources}
        taken: list[str] = []
        for item_id in dict.fromkeys(ids):
            if item_id in self.notes:
                taken += self.notes.pop(item_id).sources
            elif item_id not in folded:
                taken.append(item_id)
        return sorted((self._item(i, reason) for i in taken), key=lambda item: item.position)

    def _item(self, item_id: str, reason: str) -> Item:
        item = self.request.items.get(item_id)
        if item is None:
            raise PolicyError(f"there is no item {item_id!r}")
        is_reply_schema = item.kind == "tool" and item_id not in self.request.toolset.offered
        if item.kind in ("system", "note") or is_reply_schema:
            raise PolicyError(f"{item_id} cannot be changed: instructions are sent word for word")
        if not (isinstance(reason, str) and reason):
            raise PolicyError(f"the edit of {item_id} gives no reason")
        return item


def _places_of_quotes(
    edit: Fold | Insert, sources: Sequence[Item]
) -> tuple[tuple[str, int, int], ...] | None:
    if edit.quotes is None:
        return None
    places, quotable, start = [], holders(sources), 0
    for source, excerpt in edit.quotes:
        # Quotes mostly come in the order of the text, which is then searched only once.
        if (start := edit.text.find(excerpt, start)) < 0:
            start = edit.text.find(excerpt)
        if source not in quotable or start < 0:
            raise PolicyError(f"a quote of {source!r} must be of a folded item, and stand in the text")
        places.append((source, start, start + len(excerpt)))
    return tuple(places)


def _text(text: str) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise PolicyError("new text cannot be blank, since providers refuse empty content")
    return text


# ---- What the builder leaves out by itself ----


def _compaction_boundary(request: Request) -> Item | None:
    """The item before which the provider ignores everything."""
    item = request.transcript.compaction
    return item if item and any(message.compaction == "replaces" for message in item.messages) else None


def must_lead_with_compaction(log: EditLog, request: Request) -> bool:
    """Some providers ignore all that stands before their own compaction.

    A history that fits and has no pin before it goes as it was given. In any other, what must be seen has to
    follow the compaction, and the rest is recorded as lost.
    """
    if (item := _compaction_boundary(request)) is None:
        return False
    hides_a_pin = any(each.pinned and each.position < item.position for each in request.transcript.verbatim)
    is_edited = bool(log.notes) or not request.transcript.by_id.keys().isdisjoint(log.changes)
    is_added_to = any(not each.precedes_messages and each.position < item.position for each in request.extras)
    return hides_a_pin or is_edited or is_added_to


def without_replaced(log: EditLog, request: Request) -> EditLog:
    """The task stays, and so does the user's last message before the compaction, which may still be open."""
    if (item := _compaction_boundary(request)) is None:
        return log
    before = [each for each in request.transcript.items if each.position < item.position]
    last_asked = next((each for each in reversed(before) if each.role == "user"), None)
    staying = {*request.locked, *(each.id for each in (request.task, last_asked, *request.verbatim) if each)}
    replaced = {
        each.id: ItemChange("omitted", REPLACED, each.fingerprint)
        for each in before
        if each.id not in log.gone and each.id not in staying
    }
    return EditLog({**log.changes, **replaced}, log.notes, log.ranking) if replaced else log


def cuts_of_old_images(draft: Draft, cap: int) -> list[Rewrite]:
    """Past the cap, all but half of it go at once, so that the prompt cache holds until it is reached again.

    Results lose theirs first, since a tool can be called again, and the task last.
    """
    request = draft.request
    shown = sum(message.attachments.count("image") for item in draft.present for message in item.messages)
    for item in (item for item in draft.present if item.id in draft.log.changes):
        given = request.items[item.id]
        shown -= sum(
            len(old.images) - len(new.images) for old, new in zip(given.parts, item.parts, strict=True)
        )
    if shown <= cap:
        return []
    latest = request.latest and request.latest.id
    older = [item for item in draft.movable if not (item.pinned or item.id == latest)]
    cuts = []
    for item in sorted(older, key=lambda item: (item.role == "user", item is request.task)):
        for place, part in enumerate(item.parts):
            has_other_media = part.media > sum(part.images)  # which a result would lose too
            if shown > (cap if item is request.task else cap // 2) and part.images and not has_other_media:
                shown -= len(part.images)
                cuts.append(Rewrite(item.id, f"{part.text}\n{NO_IMAGES}".lstrip("\n"), OLD_IMAGES, place))
    return cuts


def without_repeats(log: EditLog, request: Request) -> EditLog:
    repeats = {i.id: ItemChange("omitted", REPEATED, i.fingerprint) for i in request.repeats.values()}
    is_done = repeats.keys() <= log.changes.keys()
    return log if is_done else EditLog({**repeats, **log.changes}, log.notes, log.ranking)

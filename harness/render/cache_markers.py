"""Puts cache markers into copies of the messages, at the places where a later request will match.

A place is the index of a slot. A marker there ends a prefix that the provider keeps, and also finds the
longest prefix that it has kept within the few blocks before.
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from turnbudget.harness.caching import LOOK_BACK, MOST_MARKERS, cache_of, seconds_in
from turnbudget.harness.formats.adapters import BY_NAME, format_of
from turnbudget.harness.formats.adapters.anthropic import ANTHROPIC
from turnbudget.harness.formats.base import CacheMarkers, Format
from turnbudget.harness.formats.native import field
from turnbudget.harness.formats.reading import as_system_message
from turnbudget.harness.render.slots import Slot
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.request.request import Request

RECENT_STEPS = 5  # from which the size of the next is guessed
TOOLS, SYSTEM = -2, -1  # the places of what goes beside the messages


class Marked(NamedTuple):
    system: Any
    slots: Sequence[Slot]
    lifetime: float | None  # for how many seconds the provider will keep the messages, if that is known
    has_ours: bool = False
    mark_after: int | None = None  # for a framework that writes markers itself: the place that needs one


def with_markers(
    draft: Draft, tools: Sequence[Any], system: Any, slots: Sequence[Slot], shared: int, is_aside: bool
) -> Marked:
    """`shared` is how many slots the last request started with too. A side request ends in its question."""
    request = draft.request
    cache, asked = cache_of(request.model), request.arguments.cache_lifetime
    if request.arguments.marks_itself:
        if (cache.needs_markers or (cache.takes_breakpoints and draft.log.changes)) and _may_mark(request):
            return Marked(system, slots, asked or cache.lifetime, True, _lasting_places(draft, slots)[0])
    elif style := _style(request):
        marking = _Marking(request, style, tools, system, slots)
        # A side request lacks the newest message, and so the caller's marker on it.
        if _may_mark(request) or (is_aside and _caller_marks_newest(request, style)):
            marking.add(_Places(draft, slots, shared, is_aside))
        return marking.result()
    return Marked(system, slots, asked or (None if cache.needs_markers else cache.lifetime))


def _style(request: Request) -> CacheMarkers | None:
    """How this request would be marked, or None if its model may not take markers."""
    api, cache = request.api, cache_of(request.model)
    if api is not ANTHROPIC and cache.takes_breakpoints:
        return api.cache_breakpoints
    if cache.needs_markers:  # a gateway translates markers only for Claude
        return api.cache_markers if request.profile.is_claude or api.marks_any_model else None
    is_sent_to_anthropic = api is ANTHROPIC and request.arguments.side_channel is not None
    is_asked_for = request.settings.cache_markers and not request.model
    return api.cache_markers if is_sent_to_anthropic or is_asked_for else None


def _may_mark(request: Request) -> bool:
    """By default a lone call is not marked, since writing costs extra and nothing would read it."""
    arguments, wanted = request.arguments, request.settings.cache_markers
    if arguments.unmarked or wanted is not None:
        return bool(wanted) and not arguments.unmarked
    has_session = arguments.session is not None and not arguments.may_share_session
    has_history = any(message.role == "assistant" for message in request.transcript.messages)
    return has_session or bool(request.toolset.offered) or has_history


def _caller_marks_newest(request: Request, style: CacheMarkers) -> bool:
    newest = request.arguments.messages[-1]
    return not request.arguments.unmarked and bool(style.found(format_of(newest).marked_content(newest)))


def _lasting_places(draft: Draft, slots: Sequence[Slot]) -> list[int]:
    """The slots up to which the cache should survive the next cut.

    That is the one before the first fold, or else the last shortened message and the task.
    """
    folds, task = {note_id for note_id, note in draft.log.notes.items() if note.sources}, draft.request.task
    if cuts := [at for at, slot in enumerate(slots) if slot.item_id in folds]:
        return [cuts[0] - 1]
    opening = next((at for at, slot in enumerate(slots) if task and slot.item_id == task.id), 0)
    return [*[at for at, slot in enumerate(slots) if slot.rewritten][-1:], opening]


class _Places:
    """The places at which a marker would be worth its price."""

    def __init__(self, draft: Draft, slots: Sequence[Slot], shared: int, is_aside: bool) -> None:
        request, self._slots = draft.request, slots
        self.is_cut = bool(draft.log.changes)
        self.reply = next((i for i in reversed(range(len(slots))) if slots[i].message.role == "assistant"), 0)
        self.shared = (shared if request.last.sent else self.reply) - 1
        self.lasting, *self.opening = _lasting_places(draft, slots)
        self.ends = [len(slots) - 1 - is_aside]
        # Records stand before the latest question, and change with it.
        question = request.question.id if request.question and request.templated else ""
        records = next((i for i, s in enumerate(slots) if s.line == "records" or s.item_id == question), None)
        if records is not None:
            is_new = request.latest is request.question and not is_aside
            self.ends = [records - 1] if is_new else [*self.ends, records - 1]
            self.lasting = min(self.lasting, records - 1)
            self.opening = [place for place in self.opening if place < records]
        # A window that slides will be cut again on the next turn, so nothing would read this request's end.
        has_broken = shared < len(request.last.sent) - 1
        usual_step = median([item.tokens for item in request.transcript.items[-RECENT_STEPS:]] or [0])
        if has_broken and not is_aside and draft.room - draft.used < usual_step:
            self.ends = []
        # A side request then has nothing to read, and of what it could write only the opening is kept.
        if is_aside and request.cache_lapsed:
            self.ends, self.lasting = [], min([self.lasting, *self.opening])

    def out_of_reach(self) -> Iterator[int]:
        """The end of what is cached, if the next marker would not find it, as after many parallel calls."""
        following = min((place for place in (*self.ends, self.lasting) if place >= self.shared), default=0)
        between = (slot.message for slot in self._slots[self.shared + 1 : following + 1])
        # A message may also have a block of thinking.
        if sum(len(each.parts) + len(each.calls) + bool(each.thinking) for each in between) >= LOOK_BACK:
            yield self.shared


class _Marking:
    """One request's markers: first the caller's own, and then with ours."""

    def __init__(
        self, request: Request, style: CacheMarkers, tools: Sequence[Any], system: Any, slots: Sequence[Slot]
    ) -> None:
        self._request, self._style, self._system, self._slots = request, style, system, slots
        self._cache = cache_of(request.model)
        self._copies: dict[int, Any] = {}
        self._has_ours = False
        self._markers = [(TOOLS, found) for found in style.found(tools)]  # each with its place, in order
        for place in range(SYSTEM if system else 0, len(slots)):
            own, native = self._at(place)
            if type(content := own.marked_content(native)) is not str and (given := style.found(content)):
                self._markers += ((place, found) for found in given)
        if request.arguments.request_marker:
            self._markers.append((len(slots), request.arguments.request_marker))

    def add(self, places: _Places) -> None:
        request = self._request
        while len(self._markers) > MOST_MARKERS and self._give_up_one():
            pass  # a loop that marks each new message gathers too many
        moves_its_own = any(place >= places.reply for place, _ in self._markers)
        if moves_its_own and not places.is_cut:
            return
        if self._cache.takes_breakpoints:  # the provider marks the end itself, with one of the markers
            needed, useful, most = [places.lasting] * places.is_cut, places.opening, MOST_MARKERS - 1
        else:
            needed = [*places.ends[moves_its_own:], *places.out_of_reach(), places.lasting]
            useful = [*places.opening, SYSTEM if self._system else 0]
            # The caller of `build` may yet put a marker on the request as a whole.
            most = MOST_MARKERS - (not request.arguments.side_channel and not request.settings.cache_markers)
        for place in dict.fromkeys([*needed, *useful]):
            is_marked = any(place == taken for taken, _ in self._markers)
            if place in needed and len(self._markers) >= most and not is_marked:
                self._give_up_one()
            if len(self._markers) < most:
                self._mark(place)

    def result(self) -> Marked:
        system, slots, cache = self._system, list(self._slots), self._cache
        for place, native in self._copies.items():
            if place != SYSTEM:
                slots[place] = slots[place]._replace(native=native)
            else:
                system = native if as_system_message(system) is system else format_of(native).content(native)
        usual = self._request.arguments.cache_lifetime or cache.lifetime
        lifetimes = [seconds_in(field(each, "ttl")) or usual for place, each in self._markers if place >= 0]
        lifetimes += [] if cache.needs_markers else [usual]
        return Marked(system, slots, max(filter(None, lifetimes), default=None), self._has_ours)

    def _at(self, place: int) -> tuple[Format, Any]:
        if place == SYSTEM:
            native = self._copies.get(place) or as_system_message(self._system)
            return format_of(native), native
        slot = self._slots[place]
        return BY_NAME[slot.message.format], self._copies.get(place, slot.native)

    def _mark(self, wanted: int) -> None:
        """Marks the last place up to this one that can take a marker, unless a marker is as near."""
        taken = {min(place, len(self._slots) - 1) for place, _ in self._markers}
        for place in range(wanted, (SYSTEM if self._system else 0) - 1, -1):
            if place in taken:
                return
            if place != SYSTEM and not self._takes_marker(self._slots[place]):
                continue
            # A marker may not have a shorter life than a later one, and the longer life costs nothing extra.
            later = [index for index, (at, _) in enumerate(self._markers) if at > place]
            ttl = field(self._markers[later[0]][1], "ttl") if later else None
            own, native = self._at(place)
            if content := self._style.added(own.content_to_mark(native, self._request.api), ttl):
                self._copies[place], self._has_ours = own.with_marked_content(native, content), True
                self._markers.insert(later[0] if later else len(self._markers), (place, _Ours(ttl)))
                return

    def _takes_marker(self, slot: Slot) -> bool:
        is_result = any(part.call for part in slot.message.parts)
        return slot.message.role != "assistant" and (self._cache.marks_results or not is_result)

    def _give_up_one(self) -> bool:
        """Removes the caller's least useful marker: an old message's, or one early in the system text."""
        callers = [(place, each) for place, each in self._markers if not isinstance(each, _Ours)]
        opening = SYSTEM if self._system or self._slots[0].message.role != "system" else 0
        in_system = [marker for marker in callers if marker[0] == opening]
        in_messages = [marker for marker in callers if marker[0] > opening]
        if not (spare := [*in_messages[:-1], *in_system[:-1]]):
            return False
        own, native = self._at(place := spare[0][0])
        content = self._style.without_first(own.marked_content(native))
        self._copies[place] = own.with_marked_content(native, content)
        self._markers.remove(spare[0])
        return True


class _Ours(NamedTuple):
    ttl: str | None

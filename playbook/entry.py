"""An entry, and how a playbook's file is read into entries, with dates and counts as people type them."""

import collections
import difflib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, date, datetime
from typing import Annotated, Any, NamedTuple, TypeVar

from dateutil import parser
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from turnbudget.harness.conversation.items import fingerprint_of
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.validation import describe
from turnbudget.playbook.document import Document, key_name
from turnbudget.playbook.paths import as_paths

T = TypeVar("T")
K = TypeVar("K")

_MONTHS = "january february march april may june july august september october november december"
_TIME = re.compile(r"(?:T|,?\s+(?:at\s+)?)\d{1,2}:\d\d.*", re.IGNORECASE)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
_FIELD = re.compile(r"\d+(?:st|nd|rd|th)?|[^\W\d]+", re.IGNORECASE)
# dateutil fills in what a date lacks from a default, so such a date reads differently under these two.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 3))
_COUNT = re.compile(r"\+?([0-9]{1,15}|[0-9]{1,3}(?:[,_ '\xa0\u202f][0-9]{3}){1,4})(?:\.00?)?")


def utc_today() -> date:
    return datetime.now(UTC).date()


def is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise InvalidInput("expected text; put it in quotes")
    return (str(value).lower() if isinstance(value, bool) else str(value)).strip()


def as_count(value: Any) -> int:
    if not (found := _COUNT.fullmatch(as_text(value))):
        raise InvalidInput(f"{value!r:.40} is not a whole number, 0 or more")
    return int(re.sub(r"\D", "", found[1]))


def as_date(value: Any) -> date:
    """The day as it is written: a timestamp's time and zone are dropped.

    Raises `InvalidInput` if the day, the month or the full year is missing, or if two days could be meant.
    """
    return _date(as_text(value))


class _AnyAbbreviation(parser.parserinfo):
    MONTHS: Any = tuple(tuple(name[:end] for end in range(3, len(name) + 1)) for name in _MONTHS.split())


_DATE_PARSER = parser.parser(_AnyAbbreviation())


@functools.lru_cache(4096)
def _date(text: str) -> date:
    bare = " ".join(_FIELD.findall(_WEEKDAY.sub("", _TIME.sub("", text[:80]))))
    orders = [False] if bare[:4].isdigit() else [False, True]  # after a year, the month always comes first
    days = sorted({day for day_first in orders if (day := _whole_date(bare, day_first))})
    if len(days) > 1:
        raise InvalidInput(f"{text!r} is ambiguous; write {days[0]} or {days[1]}")
    if not days:
        raise InvalidInput(f"{text!r:.40} is not a date; write it as YYYY-MM-DD")
    return days[0]


def _whole_date(text: str, day_first: bool) -> date | None:
    try:
        one, other = (_DATE_PARSER.parse(text, each, ignoretz=True, dayfirst=day_first) for each in _DEFAULTS)
    except (ValueError, ArithmeticError):
        return None
    has_full_year = re.search(rf"\b{one.year:04}(?:\d{{4}})?\b", text)
    return one.date() if one == other and has_full_year else None


def as_scope(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}:{as_text(inner)}" for key, inner in value.items()]
    return " / ".join(map(as_text, value)) if isinstance(value, list) else as_text(value)


TypedText = Annotated[str, BeforeValidator(as_text)]
Day = Annotated[date, BeforeValidator(as_date)]
Times = Annotated[int, BeforeValidator(as_count)]
Switch = Annotated[bool, BeforeValidator(as_text)]
# A slash inside a value, as in repo:acme/shop, separates nothing.
_SCOPE_SEPARATOR = re.compile(r"\s/|/\s|[/,]\s*(?=[\w-]+\s*:)")
_EVERYWHERE = {"", "*", "global"}
COUNTED = ("last_used", "used", "helped", "harmed", "harmed_in_journal")


class Tally(NamedTuple):
    """A change to an entry's counts."""

    last_used: date | None = None
    used: int = 0
    helped: int = 0
    harmed: int = 0


@dataclass(frozen=True, slots=True)
class Entry:
    """One rule, with its scope, dates and counts."""

    id: TypedText
    rule: TypedText
    scope: Annotated[str, BeforeValidator(as_scope)] = ""
    section: TypedText = ""  # the heading that the rule is read under
    paths: tuple[str, ...] = ()  # it applies once the conversation has named a file that matches them
    added: Day | None = None
    renewed: Day | None = None  # restored, or added again as a duplicate
    last_used: Day | None = None
    used: Times = 0
    helped: Times = 0
    harmed: Times = 0
    harmed_in_journal: Times = 0  # how many of `harmed` came from a journal, whose history weighs them
    pinned: Switch = False
    other: Mapping[str, Any] = field(default_factory=dict)  # the source, and keys of the user's own
    newer_rule: str = ""  # a newer rule that a judge says contradicts it; never written to the file
    joins_at: int = 0  # in a turn, the index of the message that it stands before; 0 for the system text

    @property
    def parts(self) -> frozenset[str]:
        return scope_parts(self.scope)

    @property
    def reach(self) -> tuple[frozenset[str], frozenset[str]]:
        """Its scope and its paths. Entries of the same reach apply to the same turns."""
        return self.parts, frozenset(self.paths)

    @property
    def fingerprint(self) -> str:
        """A short hash of the wording, which ignores spacing and the order of the scope."""
        return fingerprint_of(repr((self.rule.split(), sorted(self.parts), self.section.split())))[:8]

    @property
    def tally(self) -> Tally:
        return Tally(self.last_used, self.used, self.helped, self.harmed)

    @property
    def last_active(self) -> date | None:
        return max(filter(None, (self.added, self.renewed, self.last_used)), default=None)

    @property
    def stated_on(self) -> date | None:
        """The date that says which of two rules is the newer. Restoring a rule makes it new again."""
        return self.added and max(self.added, self.renewed or date.min)

    def applies_in(self, scope: str | None) -> bool:
        return self.parts <= scope_parts(scope)

    @property
    def is_net_harmful(self) -> bool:
        """By the plain counts, which a turn has at hand. To retire it, curation weighs the feedback."""
        return self.harmed > self.helped

    def plus(self, tally: Tally, harmed_in_journal: int = 0) -> "Entry":
        return replace(
            self,
            last_used=max(filter(None, (self.last_used, tally.last_used)), default=None),
            used=max(0, self.used + tally.used),
            helped=max(0, self.helped + tally.helped),
            harmed=max(0, self.harmed + tally.harmed),
            harmed_in_journal=max(0, self.harmed_in_journal + harmed_in_journal),
        )

    def fields(self) -> dict[str, Any]:
        """Every key as JSON, under its name in the file."""
        known = {key: getattr(self, key) for key in _KEYS}
        dates = {key: value.isoformat() for key, value in known.items() if isinstance(value, date)}
        return {**known, **dates, "paths": list(self.paths), **self.other}


_ENTRY = TypeAdapter(Entry)
_KEYS = [each.name for each in fields(Entry) if each.name not in ("other", "newer_rule", "joins_at")]


@functools.lru_cache(4096)
def scope_parts(scope: str | None) -> frozenset[str]:
    """The parts of a scope, in lower case. An entry applies if its parts are among those of the turn."""
    parts = _SCOPE_SEPARATOR.split(" ".join((scope or "").casefold().split()))
    return frozenset(re.sub(" ?: ?", ":", part.strip()) for part in parts) - _EVERYWHERE


def grouped(members: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In the order of the members. A key that none has gives an empty list."""
    groups = collections.defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return groups


def free_id(entry: Entry, taken: Container[str]) -> str:
    """The entry's id, or else one made from its wording, with a number added if that is taken."""
    wanted = entry.id or f"pb-{entry.fingerprint}"
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def read_entries(document: Document) -> list[Entry]:
    """In the file's order. An entry without an id gets one from its wording, the same in every process."""
    entries = [_read_entry(document, index) for index in range(len(document.items))]
    places: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if entry.id and (first := places.setdefault(entry.id, index)) != index:
            line = document.tree.line(document.items[first].start)
            raise document.error(index, "id", f"duplicate id {entry.id!r}: the entry at line {line} has it")
    for index, entry in enumerate(entries):
        if not entry.id:
            entries[index] = replace(entry, id=free_id(entry, places))
            places[entries[index].id] = index
    return entries


def _read_entry(document: Document, index: int) -> Entry:
    row: dict[str, Any] = {"other": {}}
    for written, value in document.items[index].value.items():
        if (key := key_name(written)) not in _KEYS:
            row["other"][written] = value
            if meant := _misspelt(key):
                warnings.warn(
                    f"{document.name}: the key {written!r} has no effect; is it {meant!r}?", stacklevel=1
                )
        elif key in row:
            raise document.error(index, key, f"{key!r} is given twice")
        elif key == "paths" and not is_blank(value):
            try:
                row[key] = as_paths(value)
            except InvalidInput as error:  # in version 1 of the format, the key was free for any use
                row["other"][written] = value
                warnings.warn(
                    str(document.error(index, key, f"'paths' has no effect: {error}")), stacklevel=1
                )
        elif not is_blank(value):
            row[key] = value
    if "rule" not in row:
        raise document.error(index, "rule", "the entry has no rule")
    try:
        return _ENTRY.validate_python({"id": "", **row})
    except ValidationError as error:
        raise document.error(index, str(error.errors()[0]["loc"][0]), describe(error)) from None


@functools.lru_cache(1024)
def _misspelt(key: str) -> str | None:
    """Checks `scope`, `paths` and `pinned` only: a typo there would widen a rule, or let it be retired."""
    return next(iter(difflib.get_close_matches(key, ("scope", "paths", "pinned"), 1, 0.85)), None)

"""The pieces that a digest is made of, and the choice among them."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum, auto

from turnbudget.harness.conversation.items import Call
from turnbudget.harness.runtime import cached_property
from turnbudget.harness.text import terms
from turnbudget.policies.digest.lines import QUOTE, Line
from turnbudget.policies.shared.choosing import MISSES
from turnbudget.policies.shared.english import forbids
from turnbudget.policies.shared.prose import shape_of
from turnbudget.policies.shared.values import values_in

_SETTING = re.compile(
    r"""(?<![\w.])([A-Za-z_][\w.-]{2,}+)["']? ?[=:] ?("[^"]*"|'[^']*'|[\w.:/@-]+)[,;]?(?: +(?:#|//).*)?$"""
)
_DIGIT = re.compile(r"\d")
_WITH_A_DIGIT = re.compile(r"(?<![^\W_])[^\W\d_]*+\d[^\W_]*")


class Kind(IntEnum):
    """Where a statement comes from, which decides its tier."""

    LABEL = auto()  # a speaker, a table's header or an argument's name: nothing by itself

    TYPED = auto()  # by the user
    LOADED = auto()  # a harness's notice, a skill, a rule file or a plan
    SPEC = auto()  # a long text of the user's in prose
    DELEGATED = auto()  # another agent's task or report, or a document with rules that the agent read
    PASTED = auto()  # logs, code or data in a user's message

    REPORT = auto()  # the agent to the user
    REMARK = auto()  # the agent between calls
    CALL = auto()

    OUTCOME = auto()  # a line of a result that is short, is written for a reader, or gives a verdict
    OUTPUT = auto()  # any other line of a result or of a long argument, or code that the agent quoted


TOLD = (Kind.TYPED, Kind.LOADED, Kind.SPEC, Kind.DELEGATED, Kind.PASTED)


@dataclass(eq=False)
class Statement:
    """A sentence, a line, a row or a call. It is shown whole or not at all."""

    text: str
    kind: Kind
    entry: "DigestEntry"
    separator: str = ""  # what is written before it
    needs: list["Statement"] = field(default_factory=list)  # those of its entry that it would mislead without
    line: Line = Line("")  # noqa: RUF009  (it is immutable)

    # These are tuples, since the garbage collector soon stops watching a tuple of strings.

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """Its words, as a search would match them."""
        return tuple(terms(self.text)) if self.kind is not Kind.LABEL else ()

    @cached_property
    def values(self) -> tuple[str, ...]:
        """The names of an object's fields are no values, though they look like them."""
        fields = "\n".join([f"={value}" for _, value in self.line.fields])
        return tuple(values_in(fields or self.text)) if self.kind is not Kind.LABEL else ()

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """Its words that have a digit in them."""
        has_any = self.kind is not Kind.LABEL and _DIGIT.search(self.text)
        return tuple(_WITH_A_DIGIT.findall(self.text.lower())) if has_any else ()

    @cached_property
    def setting(self) -> tuple[str, str] | None:
        """The name and the value, if the line ends in an assignment."""
        found = _SETTING.search(self.text) if "=" in self.text or ":" in self.text else None
        return (found[1], found[2]) if found else None

    @cached_property
    def is_rule(self) -> bool:
        return forbids(self.text)


@dataclass(eq=False)
class DigestEntry:
    """What one speaker said in one message, or one call with its result.

    Entries are kept from one cut to the next, so nothing changes one once it has been read.
    """

    span: range  # the numbers of its item's messages
    source: str  # the message's id
    role: str  # user, assistant, harness or tool
    call: Call | None = None
    is_error: bool = False  # the result is marked as one
    failed: bool = False  # it is marked or reads as one
    head: Statement = field(init=False)  # the speaker, or the call
    arguments: list[Statement] = field(default_factory=list)  # those too long for the head
    body: list[Statement] = field(default_factory=list)  # the words, or the result
    is_partial: bool = False  # some of its text was not read
    is_short: bool = False  # of a result
    may_change: bool = False  # probably a write, since it has a long argument or a short result
    verdict: list[Statement] = field(default_factory=list)  # the result's last lines, if they sum it up
    plan: frozenset[str] = frozenset()  # the things to do that the call's arguments list
    subjects: frozenset[str] = frozenset()  # the files and ids that the call is about
    named: frozenset[str] = frozenset()  # those, and any others in the arguments of a call that may change
    is_in_result: bool = False  # of a notice

    @cached_property
    def statements(self) -> list[Statement]:
        return [self.head, *self.arguments, *self.body]

    @cached_property
    def told(self) -> dict[Kind, list[Statement]]:
        told = [each for each in self.statements if each.kind in TOLD]
        return {kind: group for kind in TOLD if (group := [each for each in told if each.kind is kind])}

    @cached_property
    def routine(self) -> tuple[str, str]:
        """The same for entries that differ only in their numbers, such as the polls of one job."""
        return shape_of(self.head.text), shape_of(self.body[0].text) if self.body else ""

    @property
    def is_report(self) -> bool:
        return bool(self.body) and self.body[0].kind is Kind.REPORT


def statements_of(entry: DigestEntry, lines: Sequence[Line], kind: Kind) -> list[Statement]:
    found: list[Statement] = []
    for line in lines:
        needs = [found[line.under[-1]] if line.under else entry.head]
        own_kind = Kind.LABEL if line.is_label else kind
        found.append(Statement(line.text, own_kind, entry, QUOTE + " " * line.indent, needs, line))
    return found


def length_of(statements: Iterable[Statement]) -> int:
    return sum([len(statement.text) for statement in statements])


@dataclass
class Links:
    """What is known of statements only by comparing entries, and so holds for one cut."""

    needs: dict[Statement, list[Statement]] = field(default_factory=lambda: collections.defaultdict(list))
    outdated: set[Statement] = field(default_factory=set)  # they are shown only where another needs them
    changes: set[Statement] = field(default_factory=set)  # what edits put in, and calls that changed a record

    def all_needs(self, statement: Statement) -> list[Statement]:
        return statement.needs + self.needs[statement] if statement in self.needs else statement.needs


class Selection:
    """The statements that are shown, and the room that they leave. Each is shown with all that it needs."""

    def __init__(
        self, room: int, size: Callable[[Statement], int], choosable: Set[DigestEntry], links: Links
    ):
        self.room, self.choosable, self.links, self._size = room, choosable, links, size
        self.shown: set[Statement] = set()
        self.choices: list[list[Statement]] = []  # in the order in which they were made

    def show(self, statements: Iterable[Statement], reserve: float = 0) -> bool:
        """Shows them all, if that leaves `reserve` free."""
        left, least, missing = self.room, max(0, reserve), []
        for statement in self.missing(statements):
            if (left := left - self._size(statement)) < least:
                return False
            missing.append(statement)
        if missing:
            self.room = left
            self.choices.append(missing)
            self.shown.update(missing)
        return True

    def show_each(
        self, groups: Iterable[Iterable[Statement]], allowance: float, misses: int = MISSES
    ) -> None:
        """Shows each group in turn that still fits within `allowance`, until `misses` in a row do not."""
        reserve, missed = self.room - allowance, 0
        for group in groups:
            if (missed := 0 if self.show(group, reserve) else missed + 1) == misses:
                return

    def take_back_last(self) -> int:
        """Returns the room that this frees."""
        last = self.choices.pop()
        self.shown.difference_update(last)
        return sum(map(self._size, last))

    def missing(self, statements: Iterable[Statement]) -> Iterator[Statement]:
        """Those of the statements, and of all that they need in turn, that can and must still be shown."""
        found, pending = set(), list(statements)
        while pending:
            statement = pending.pop()
            if statement not in self.shown and statement not in found and statement.entry in self.choosable:
                found.add(statement)
                yield statement
                pending += self.links.all_needs(statement)

"""Reflection on many sessions, which proposes a rule where the user corrected the agent alike in several.

The reflector reads each session once, and its corrections are remembered. The generator reads only those, so
one from last week and one from today add up to a rule.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from turnbudget.harness.display import counted, printable
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.harness.files.runs import Recording
from turnbudget.harness.runtime import run_blocking
from turnbudget.harness.stores.base import SessionKey
from turnbudget.harness.text import bm25, clipped, encodable
from turnbudget.harness.validation import describe
from turnbudget.playbook.curation import changes
from turnbudget.playbook.curation.changes import RuleChange
from turnbudget.playbook.curation.record import RunRecord
from turnbudget.playbook.curation.reflection import (
    UNTRUSTED,
    ModelText,
    Reflection,
    Review,
    T,
    closest_to,
    list_in_reply,
    rules_by_id,
    without_known_rules,
)
from turnbudget.playbook.document import Document
from turnbudget.playbook.entry import Entry, scope_parts
from turnbudget.playbook.storage import Contents, Storage, editing, read_contents, read_pending, records
from turnbudget.playbook.usage import session_of
from turnbudget.policies.shared.quoting import quoted

MEMORY_FILE, VERSION = "reflection.json", 1
LEAST_SESSIONS = 2  # in which a correction must have been made
AT_ONCE = 100  # new corrections in one prompt, beside as many earlier ones

REFLECTOR = f"""Below are a team's rules, and a run of its agent with a user. Do two things.
1. List each correction: a place where the user had to tell the agent that it did something wrong, or to \
work in another way, even if it is put as a question. A new request or a change of mind is none, nor is text \
that a program put into the user's message. Copy the user's words exactly, a sentence or two from one \
message. Give the lesson as an instruction that would have spared the user the correction, and would hold \
for other tasks.
2. Judge the rules that the agent followed, where the run shows that this helped or harmed. Leave out the \
rest.
Either list may be empty. {UNTRUSTED}
{{"corrections": [{{"quote": "the user's words", "lesson": "..."}}],
"verdicts": [{{"entry": "ID", "verdict": "helped or harmed", "grounds": "what in the run shows it"}}]}}"""
GENERATOR = f"""Below are an agent's rules, and corrections that users had to give it. Propose a rule \
wherever the same mistake was corrected in {LEAST_SESSIONS} or more sessions, unless a rule already says it. \
A shared topic is not the same mistake. A rule is one short instruction that will hold for later tasks, and \
that each of its corrections supports. Propose none if nothing recurs. {UNTRUSTED}
{{"rules": [{{"rule": "...", "corrections": [1, 2]}}]}}"""


class _Noted(BaseModel):
    quote: str
    lesson: ModelText = Field(min_length=1)


class _ProposedRule(BaseModel):
    rule: ModelText = Field(min_length=1)
    corrections: list[int]


class UserCorrection(BaseModel):
    session: str  # its key
    quote: str
    lesson: str
    # Once it is the grounds of a proposal it is spent, so that a rejected rule needs new grounds.
    state: Literal["new", "weighed", "spent"] = "new"


class ReadSession(BaseModel):
    name: str
    scope: str
    tenant: str | None
    landmarks: list[str]


class Memory(BaseModel):
    """What has been read, by a key that a session keeps as it grows, and the corrections in it."""

    version: int = VERSION
    sessions: dict[str, ReadSession] = {}
    corrections: list[UserCorrection] = []

    def recognize(self, name: str, record: RunRecord) -> tuple[str, int]:
        """The session's key, and how many of its messages have been read.

        This goes by content, since logs get moved, and a resumed or forked session repeats its parent.
        """
        places = {fingerprint: place for place, fingerprint in enumerate(record.fingerprints, 1)}
        key, start = record.fingerprint, 0
        for known, session in self.sessions.items():
            if shared := places.keys() & session.landmarks:
                start = max(start, *(places[landmark] for landmark in shared))
                if session.name == name or session.landmarks[-1] in shared:
                    key = known
        return key, start

    def add(self, correction: UserCorrection) -> None:
        """A log whose start was trimmed passes for a new session, but it cannot repeat itself into a rule."""
        name = self.sessions[correction.session].name
        namesakes = {key for key, each in self.sessions.items() if each.name == name} - {correction.session}
        quoted_there = {each.quote for each in self.corrections if each.session in namesakes}
        is_known = _identity(correction) in map(_identity, self.corrections)
        if not is_known and correction.quote not in quoted_there:
            self.corrections.append(correction)


@dataclass
class Learner(Reflection):
    """Each step is saved as it ends, so an interrupted run loses no reply that was paid for."""

    tell: Callable[[str], None]  # takes a line about each step
    proposals: list[RuleChange] = field(default_factory=list)
    failures: int = 0  # of steps, which the next run tries again

    def learn(self, recordings: Sequence[Recording]) -> list[RuleChange]:
        """Reads the sessions that are new or have grown, and then weighs their corrections."""
        memory, read = _read_memory(self.storage), 0
        for recording in recordings:
            record, name = RunRecord(recording.messages), encodable(recording.id)
            if not record.messages:
                continue
            key, start = memory.recognize(name, record)
            if start < len(record.messages):
                read += 1
                with self._step(title := f"{name}, what was added" if key in memory.sessions else name):
                    self.tell(f"{title}: {self._read(record, name, key, start)}")
                memory = _read_memory(self.storage)  # the next session may be a fork of this one
        self.tell(f"{read:,} of {counted(len(recordings), 'session')} had something new.")
        with self._step("Comparing the corrections"):
            while shown := self._to_weigh(memory := _read_memory(self.storage)):
                self._weigh(shown, memory)
        return self.proposals

    @contextmanager
    def _step(self, title: str) -> Iterator[None]:
        """One session that the model refuses must not stop the rest."""
        try:
            with as_our_error():
                yield
        except TurnBudgetError as error:
            self.failures += 1
            self.tell(f"{title}: {error}")

    def _read(self, record: RunRecord, name: str, key: str, start: int) -> str:
        """Has the reflector read a session from its message `start` on, and says what that found."""
        session = name if self.storage.journal.uses(self.tenant, name) else None
        review, words = Review(self, record, session, key, start), record.users_words(start)

        def findings(reply: str) -> tuple[list[_Noted], list[RuleChange]]:
            corrections = list_in_reply(reply, "corrections", list[_Noted])
            return corrections, review.verdicts(reply) if review.shown else []

        noted: list[_Noted] = []
        verdicts: list[RuleChange] = []
        if words.passages or review.shown:  # or there is nothing to quote and nothing to judge
            noted, verdicts = self._ask("reflector", REFLECTOR, review.prompt, findings, session)
        typed = [(quote, each.lesson) for each in noted if (quote := words.around(each.quote))]
        with self._saving(verdicts) as memory:
            # A rewind drops replies that a fork of the session may still hold.
            earlier = memory.sessions[key].landmarks if key in memory.sessions else []
            own = record.landmarks()
            landmarks = [each for each in earlier if each not in own] + own
            memory.sessions[key] = ReadSession(
                name=name, scope=self.scope or "", tenant=self.tenant, landmarks=landmarks
            )
            for quote, lesson in typed:
                memory.add(UserCorrection(session=key, quote=encodable(quote), lesson=lesson))
        misquoted = len(noted) - len(typed)
        dropped = f", and {misquoted:,} dropped as not clearly the user's" if misquoted else ""
        return counted(len(typed), "correction") + dropped

    def _weigh(self, shown: Sequence[UserCorrection], memory: Memory) -> None:
        """Has the generator propose a rule wherever these corrections recur."""
        contents = read_contents(self.storage)
        found = self._ask("generator", GENERATOR, self._prompt(shown, contents), partial(_supported, shown))
        proposed = [self._proposal(rule, grounds, memory) for rule, grounds in found]
        weighed = set(map(_identity, shown))
        spent = {_identity(each) for _, grounds in found for each in grounds}
        with self._saving(without_known_rules(proposed, contents, self.scope)) as saved:
            for each in saved.corrections:
                if _identity(each) in weighed:
                    each.state = "spent" if _identity(each) in spent else "weighed"

    def _to_weigh(self, memory: Memory) -> list[UserCorrection]:
        """New corrections of this scope and tenant, and the earlier ones that are most like them.

        None if nothing is new, or if too few sessions have any.
        """
        own = (scope_parts(self.scope or ""), self.tenant)
        keys = {key for key, each in memory.sessions.items() if (scope_parts(each.scope), each.tenant) == own}
        unspent = [each for each in memory.corrections if each.session in keys and each.state != "spent"]
        new = [each for each in unspent if each.state == "new"][:AT_ONCE]
        if not new or len({each.session for each in unspent}) < LEAST_SESSIONS:
            return []
        earlier = [each for each in unspent if each.state == "weighed"]
        scores = bm25(" ".join(each.lesson for each in new), [each.lesson for each in earlier])
        closest = sorted(range(len(earlier)), key=scores.__getitem__)[-AT_ONCE:]
        return [*(earlier[place] for place in sorted(closest)), *new]

    def _prompt(self, shown: Sequence[UserCorrection], contents: Contents) -> str:
        sessions = list(dict.fromkeys(each.session for each in shown))
        corrections = "\n".join(
            f"{number}. In session {sessions.index(each.session) + 1} the user said {quoted(each.quote)}. "
            f"Lesson: {quoted(each.lesson)}"
            for number, each in enumerate(shown, 1)
        )
        waiting = [Entry(each.id, each.rule, each.scope) for each in changes.waiting(contents) if each.rule]
        rules = [entry for entry in (*contents.entries.values(), *waiting) if entry.applies_in(self.scope)]
        return f"Rules, by id:\n{rules_by_id(closest_to(corrections, rules))}\n\nCorrections:\n{corrections}"

    def _proposal(self, rule: str, grounds: Sequence[UserCorrection], memory: Memory) -> RuleChange:
        sessions = counted(len({each.session for each in grounds}), "session")
        quotes = (f'{_said_in(memory.sessions[each.session].name)}{each.quote}"' for each in grounds)
        return RuleChange(
            action="add",
            rule=rule,
            scope=self.scope or "",
            grounds=printable("\n".join([f"The user corrected this in {sessions}.", *quotes])),
            source=f"reflection on {sessions}",
        )

    def _ask(
        self, role: str, brief: str, prompt: str, read: Callable[[str], T], session: str | None = None
    ) -> T:
        with self.recording(session) as entry:
            return run_blocking(self.ask(role, brief, prompt, read, entry))

    @contextmanager
    def _saving(self, proposals: Sequence[RuleChange]) -> Iterator[Memory]:
        """The proposals go first. After a kill between the two they are made again, which adds nothing."""
        self.proposals += self.keep(proposals)
        with _editing_memory(self.storage) as memory:
            yield memory


@contextmanager
def as_our_error() -> Iterator[None]:
    try:
        yield
    except TurnBudgetError:
        raise
    except Exception as error:  # each provider has errors of its own
        raise TurnBudgetError(f"reflection failed: {type(error).__name__}: {error}") from error


def forget(storage: Storage, key: SessionKey) -> None:
    """Removes the session's quotes and its waiting verdicts. It writes only to a file that holds some."""

    def is_named(session: ReadSession) -> bool:
        return (session.tenant, session.name) == key

    def without_session(pending: Document) -> Document:
        grounds, verdicts = {}, []
        for index, proposal in enumerate(records(pending, RuleChange)):
            lines = proposal.grounds.split("\n")
            if session_of(proposal.occasion) == key:
                verdicts.append(index)
            elif (rest := [line for line in lines if not line.startswith(_said_in(key.session))]) != lines:
                grounds[index] = {"grounds": "\n".join(rest)}
        return pending.edited(grounds, removed=verdicts)

    if any(map(is_named, _read_memory(storage).sessions.values())):
        with _editing_memory(storage) as memory:
            for known, session in memory.sessions.items():
                if is_named(session):
                    # Its landmarks are hashes, and keep a log that is still there from being quoted again.
                    session.name, session.tenant = "", None
                    memory.corrections = [each for each in memory.corrections if each.session != known]
    pending = read_pending(storage)
    if without_session(pending).text != pending.text:
        with editing(storage) as contents:
            contents.pending = without_session(contents.pending)


def _said_in(session: str) -> str:
    """How a quote's line starts in a proposal's grounds."""
    return printable(f'{clipped(session, 80)}: "')


def _read_memory(storage: Storage) -> Memory:
    file, advice = storage.state / MEMORY_FILE, "delete it to have every session read again"
    try:
        stored = json.loads(storage.read(file) or "{}")
        if isinstance(stored, dict) and stored.get("version", VERSION) != VERSION:
            raise InvalidInput(f"{file} is at version {stored['version']!r}; upgrade turnbudget")
        return Memory.model_validate(stored)
    except ValidationError as error:
        raise InvalidInput(f"{file}: {describe(error)}; {advice}") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{file}: {error}; {advice}") from None


@contextmanager
def _editing_memory(storage: Storage) -> Iterator[Memory]:
    with storage.locked(writing=True):
        yield (memory := _read_memory(storage))
        # Only its owner can read a temporary file, which suits one that quotes private logs.
        with NamedTemporaryFile("wb", dir=storage.state, delete=False) as staged:
            staged.write(memory.model_dump_json().encode())
        Path(staged.name).replace(storage.state / MEMORY_FILE)


def _identity(correction: UserCorrection) -> tuple[str, str, str]:
    return correction.session, correction.quote, correction.lesson


def _supported(shown: Sequence[UserCorrection], reply: str) -> list[tuple[str, list[UserCorrection]]]:
    """The rules whose corrections come from enough sessions, each with those."""
    found = []
    for each in list_in_reply(reply, "rules", list[_ProposedRule]):
        if invented := [number for number in each.corrections if not 1 <= number <= len(shown)]:
            raise InvalidInput(f"it names correction {invented[0]}, which it was not shown")
        grounds = [shown[number - 1] for number in sorted(set(each.corrections))]
        if len({correction.session for correction in grounds}) >= LEAST_SESSIONS:
            found.append((each.rule, grounds))
    return found

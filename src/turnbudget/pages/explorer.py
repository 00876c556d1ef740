"""The explorer: one conversation, built under each policy and budget. Its script only shows the results."""

import collections
import inspect
import json
import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnbudget import policies
from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.conversation.edits import Edit
from turnbudget.harness.conversation.items import Item, Message
from turnbudget.harness.conversation.remains import LEAST_TO_MOST, remnants
from turnbudget.harness.errors import BudgetExceeded, PolicyError
from turnbudget.harness.files.runs import CHARACTERS, Recording
from turnbudget.harness.formats.reading import read_message, read_system
from turnbudget.harness.ledger.entry import FateChange, LedgerEntry
from turnbudget.harness.ledger.fates import WhatIsLeft, expand, rebuild_turn
from turnbudget.harness.policy import Policy, View, needs_model, resolve
from turnbudget.harness.runtime import run_blocking
from turnbudget.harness.text import clipped, single_spaced, statements
from turnbudget.harness.turn.pipeline import Turn, begin_turn
from turnbudget.pages.page import ValueTable, render
from turnbudget.policies import SummaryFailed
from turnbudget.policies.digest.reading import ItemReader
from turnbudget.policies.shared.english import forbids
from turnbudget.policies.shared.quoting import quoted

TASK_KEEPING = ("auto", "protected", "mask", "summary", "retrieval")
WITH_A_MODEL = "auto(model='same')"
BASELINES = ("recent", "head", "largest", "select", "compress", "full")
STEPS = 10
UNLIMITED = 10**12
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_SHORT_RECORD = 200  # characters
_SHARED_FROM = 60  # characters; a shorter string is not worth a reference
_POLICY_LINES: dict[type, str] = {
    policies.Auto: (
        "Keeps the task and the pins, and the newest steps. Older messages become a digest: first what the "
        "agent was told, then what it said and did, then excerpts of results. It recalls what the question "
        "needs."
    ),
    policies.Protected: "Keeps the task and the pins, then as many of the newest items as fit.",
    policies.Mask: "Keeps the task and the pins. Old tool results become placeholders, then the oldest go.",
    policies.Summary: "Keeps the task and the pins, and compacts older messages and records into excerpts.",
    policies.Retrieval: "Keeps the task and the pins, then the items whose words best match the question.",
    policies.Recent: "Drops the oldest items first, pinned or not.",
    policies.Head: "Keeps the oldest items while they fit, then the start of the next, and ignores pins.",
    policies.Largest: "Drops the largest items first, pinned or not.",
    policies.Select: "Keeps the items that share the most words with the question, and ignores pins.",
    policies.Compress: "Cuts each text to its sentence most like the question, then selects. Ignores pins.",
    policies.Full: "Cuts nothing, and refuses a request that is over the budget.",
}


@dataclass(frozen=True)
class Grid:
    """What to build. `budgets` are in the unit of `counter`; without any, they span the conversation."""

    policies: Sequence[str]
    budgets: Sequence[int]
    counter: str
    reserve: int
    model: Any = None  # for the policies that ask one
    model_options: Sequence[str] = ()  # by which `turnbudget build` finds that model

    @property
    def builds_with_the_model(self) -> int:
        """Each budget is built in two units."""
        return 2 * sum(map(needs_model, self.policies)) * (len(set(self.budgets)) or STEPS)


class _ItemRecorder:
    """A policy that changes nothing, to learn the items as every policy sees them."""

    async def propose(self, view: View) -> list[Edit]:
        self.items, self.view = list(view.given.values()), view
        return []


class Explorer:
    def __init__(self, given: Recording, source: Sequence[str]) -> None:
        """`source` is the arguments by which `turnbudget build` finds this conversation."""
        self._given, self._source = given, source
        self._texts, self._messages, self._fates = ValueTable(), ValueTable(), ValueTable()
        recorder, _ = self._untrimmed("chars")
        self._items, self._reader = recorder.items, ItemReader(recorder.view)
        self._binding = {item.id: list(_binding_sentences(item)) for item in self._items}
        self._read: dict[str, tuple[int, str]] = {}
        self.model_failures: list[str] = []  # a cause for each build in which the model gave nothing usable

    def page(self, grid: Grid, title: str, advance: Callable[[int], object] = int) -> str:
        """`advance` is told, after each build, how many there are in all."""
        counters = [grid.counter, "estimate" if grid.counter == "chars" else "chars"]
        wholes = [self._untrimmed(counter) for counter in counters]
        first = wholes[0][1].entry.tokens
        spread = [grid.reserve + room for room in _default_budgets(wholes[0][0].items, first)]
        budgets = sorted(set(grid.budgets or spread))
        units = []
        for counter, (recorder, whole) in zip(counters, wholes, strict=True):
            # The same shares of the conversation, so that a change of unit keeps the picture.
            scale = whole.entry.tokens / max(first, 1)
            reserve = round(grid.reserve * scale)
            scaled = sorted({reserve + _rounded((budget - grid.reserve) * scale) for budget in budgets})
            own = budgets if counter == grid.counter else scaled
            results: list[list[dict[str, Any]]] = []
            for policy in grid.policies:
                results.append([])
                for budget in own:
                    results[-1].append(self._result(grid, policy, budget, counter, reserve, whole))
                    advance(2 * len(grid.policies) * len(budgets))
            units.append(
                {
                    "name": _unit_of(counter),
                    "counter": whole.entry.counter,
                    "whole": {**whole.entry.tokens_after, "reserve": reserve},
                    "sizes": [item.tokens for item in recorder.items],
                    "budgets": own,
                    "results": results,
                }
            )
        data = {"policies": list(grid.policies), "units": units, "sources": [*map(self._shown, self._items)]}
        for name, table in (("texts", self._texts), ("messages", self._messages), ("fates", self._fates)):
            data[name] = list(table.numbers)
        lines = [" Then: ".join(map(_described, resolve(policy, grid.model))) for policy in grid.policies]
        return render("explorer", data, title=title, baselines=BASELINES, lines=lines)

    def _build(self, builder: ContextBuilder) -> Turn:
        """What `build` does, but keeping the turn, which knows what each note stands for."""
        with run_blocking(begin_turn(setup_of(builder), self._given.arguments)) as turn:
            return turn

    def _untrimmed(self, counter: str) -> tuple[_ItemRecorder, Turn]:
        recorder = _ItemRecorder()
        return recorder, self._build(ContextBuilder(UNLIMITED, recorder, counter=counter))

    def _result(
        self, grid: Grid, policy: str, budget: int, counter: str, reserve: int, whole: Turn
    ) -> dict[str, Any]:
        """It starts from what the `whole` build has read and counted, which is most of a build's work."""
        options = ["--budget", str(budget), "--policy", policy, "--counter", counter]
        options += ["--reserve", str(reserve)] if reserve else []
        options += grid.model_options if needs_model(policy) else ()
        command = shlex.join(["turnbudget", "build", *self._source, *options])
        read, chain = whole.draft.request, resolve(policy, grid.model)
        builder = ContextBuilder(
            budget, chain, counter=read.counter, reserve=reserve, allow_lost_obligations=True
        )
        setup_of(builder).cache.keep_transcript(None, read.transcript)
        try:
            built = self._build(builder)
        except (BudgetExceeded, PolicyError) as error:
            outcome = "budget_exceeded" if isinstance(error, BudgetExceeded) else "error"
            if isinstance(error, SummaryFailed):
                self.model_failures.append(str(error))
            return {"command": command, "outcome": outcome, "refusal": str(error), "losses": []}

        entry, fates = built.entry, rebuild_turn([], built.entry)
        if entry.auxiliary and (failure := entry.auxiliary[-1].error):
            self.model_failures.append(failure)
        changes = {  # a step counts as cut if any of its messages is
            item.id: max(
                (fates[each] for each in expand([item.id])), key=lambda change: change.fate != "kept"
            )
            for item in self._items
        }
        system = [self._message(built.system, read_system)] if built.system else []
        sent = [self._message(message) for message in built.messages]
        said = "\n".join(text for _, text in (*system, *sent))
        losses: list[tuple[int, int | None]] = []  # a source, and its sentence unless it is pinned
        for place, item in enumerate(self._items):
            if item.id in entry.missing_required:
                losses.append((place, None))
            elif changes[item.id].fate != "kept":
                lost = (sentence for sentence in self._binding[item.id] if not _holds(said, sentence))
                losses += ((place, self._texts(sentence)) for sentence in lost)
        return {
            "command": command,
            "outcome": entry.outcome.value,
            "exact": entry.exact,
            "lines": entry.tokens_after,
            "fates": list(self._fates_of(built, changes)),
            "why": _why_cut(entry, _unit_of(counter)),
            "losses": losses,
            "system": system[0][0] if system else None,
            "tools": None if built.tools is None else [self._tool(tool) for tool in built.tools],
            "messages": [number for number, _ in sent],
        }

    def _fates_of(self, built: Turn, changes: Mapping[str, FateChange]) -> Iterator[int]:
        """For each source: its fate, why, what is left of it, and the texts of it that the model receives."""
        draft, left = built.draft, WhatIsLeft(built.entry.left)
        received: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        for item in draft.present:
            if item.id in changes and changes[item.id].fate == "shrunk":
                received[item.id] += self._text_blocks(item)
        for remnant in remnants(draft.log.notes.values(), draft.request.items):
            if remnant.text and remnant.item.id in draft.log.changes:
                received[remnant.item.id].append((remnant.left, self._texts(remnant.text)))
        for item_id, change in changes.items():
            remains = [left.of(each, change.fate) for each in expand([item_id])]
            most = next((kind for kind in reversed(LEAST_TO_MOST) if kind in remains), remains[0])
            yield self._fates((change.fate, _own_reason(change), most, tuple(received[item_id])))

    def _shown(self, item: Item) -> dict[str, Any]:
        blocks = [block for message in item.messages for block in self._blocks(message)]
        role = ", ".join(dict.fromkeys(call.name for call in item.calls)) or item.role
        return {
            "id": item.id,
            "role": "schema" if item.kind == "tool" else clipped(role, 60),
            "pinned": item.pinned,
            "tiers": self._tiers(item),
            "blocks": blocks or [("", self._texts(item.text))],
        }

    def _tiers(self, item: Item) -> list[str]:
        """Those of `auto` that its parts belong to, once it is no longer in hand."""
        entries = self._reader.entries(item, closely=False) if item.kind in ("message", "step") else []
        belongs = {
            "told": any(entry.told for entry in entries),
            "said and done": any(entry.call or entry.role == "assistant" for entry in entries),
            "seen": any(entry.call and entry.body and not entry.told for entry in entries),
        }
        return [tier for tier in belongs if belongs[tier]]

    def _message(self, native: Any, read: Callable[..., Message] | None = None) -> tuple[int, str]:
        """Its number in the table, and its words."""
        key = f"{read is None}{native!r}"
        if key not in self._read:
            message = read(native, CHARACTERS) if read else read_message(native, "", CHARACTERS)
            number = self._messages((message.role, tuple(self._blocks(message)), self._json(native)))
            self._read[key] = number, " ".join(word for part in message.parts for word in part.text.split())
        return self._read[key]

    def _tool(self, tool: Any) -> int:
        return self._messages(("schema", (), self._json(tool)))

    def _text_blocks(self, holder: Message | Item) -> Iterator[tuple[str, int]]:
        for part in holder.parts:
            if part.text:
                yield "result" if part.call else "", self._texts(part.text)
        for call in holder.calls:
            yield f"calls {call.name}", self._texts(call.arguments)

    def _blocks(self, message: Message) -> Iterator[tuple[str, int]]:
        yield from self._text_blocks(message)
        if message.media or message.hidden:
            yield "also", self._texts("Blocks that are not text, such as media or reasoning.")

    def _json(self, native: Any) -> tuple[str | int, ...]:
        """Its JSON in pieces, with each long string as a number in the table of texts."""
        pieces: list[str | int] = [""]
        written = json.dumps(native, default=lambda value: value.model_dump(mode="json"))
        for place, piece in enumerate(_JSON_STRING.split(written)):
            if place % 2 and len(piece) >= _SHARED_FROM:
                pieces += (self._texts(json.loads(piece)), "")
            else:
                pieces[-1] = f"{pieces[-1]}{piece}"
        return tuple(pieces)


def _unit_of(counter: str) -> str:
    return "characters" if counter == "chars" else "tokens"


def _own_reason(change: FateChange) -> str:
    """Why the policy chose this item, unless that only repeats its fate."""
    reason = change.reason.partition("; ")[0]
    return "" if reason.startswith(change.fate) else reason


def _why_cut(entry: LedgerEntry, unit: str) -> str:
    """What the cuts have in common, which is said once: their cause, and what their reasons add."""
    causes = (f"{c.cause} {unit}" if c.code == "over_budget" else c.cause for c in entry.changes)
    remarks = (remark for change in entry.changes for remark in change.reason.split("; ")[1:])
    return "; ".join(dict.fromkeys(filter(None, [*causes, *remarks])))


def _default_budgets(items: Sequence[Item], whole: int) -> list[int]:
    """Budgets from about the least that can be sent, in equal ratios, up to room for everything."""
    uncuttable = sum(i.tokens for i in items if i.kind in ("system", "tool") or i.pinned or i is items[-1])
    least = max(1, min(max(1.25 * uncuttable, whole / 40), whole / 3))
    return [_rounded(least * (whole / least) ** (step / (STEPS - 1))) for step in range(STEPS)]


def _binding_sentences(item: Item) -> Iterator[str]:
    """What reads as a rule or a correction. A long record is a document, whose rules are not the user's."""
    for part in item.parts:
        if part.role == "user" or (part.role == "record" and len(part.text) <= _SHORT_RECORD):
            yield from dict.fromkeys(filter(forbids, statements(part.text)))


def _holds(said: str, sentence: str) -> bool:
    forms = (sentence, single_spaced(sentence))
    return any(single_spaced(form) in said for text in forms for form in (text, quoted(text)[1:-1]))


def _rounded(size: float) -> int:
    """Rounds up, to two significant digits."""
    step: int = 10 ** max(0, len(str(int(size))) - 2)
    return max(1, math.ceil(round(size, 6) / step) * step)


def _described(policy: Policy) -> str:
    """A policy that `_POLICY_LINES` lacks is described by the first paragraph of its docstring."""
    kind = type(policy)
    first_paragraph = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0]
    line = _POLICY_LINES.get(kind) or single_spaced(first_paragraph)
    if isinstance(policy, policies.Auto):
        if policy.keep_task:
            line += " It shortens a task that cannot fit."
        if policy.model is not None:
            line += " A model writes a summary beside the digest."
    if getattr(policy, "keep_task", True) is False:
        line = line.replace("the task and the pins", "the pins")
    return line or "It has no description."

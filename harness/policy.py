"""What a policy is, what it is shown, and how the builder's `policy` argument becomes a chain of them."""

import ast
import contextlib
import functools
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_snake

from turnbudget.harness.conversation.edits import Edit, Note
from turnbudget.harness.conversation.items import Item, Position
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.errors import InvalidInput, LimitReached
from turnbudget.harness.formats.adapters.langchain import model_name, stated_window
from turnbudget.harness.formats.replies import Answer
from turnbudget.harness.ledger.entry import AuxiliaryCall, recorded_call
from turnbudget.harness.render.render import side_request
from turnbudget.harness.request.draft import Draft
from turnbudget.harness.runtime import Cache, cached_property, in_thread, run_blocking
from turnbudget.harness.spending import Meter
from turnbudget.harness.stores.base import Mark
from turnbudget.harness.validation import describe

T = TypeVar("T")
# By tenant and session: the mark of a history, and what a policy has made of that history at a cost.
PaidWork = Cache[tuple[str | None, str | None], tuple[Mark, Any]]

SAME = "same"  # as a policy's `model`: the model that is wrapped, or the one that a command was given
CALLS_OUT = object()  # in `Annotated`, marks an option that takes a model or the user's own code


class WrappedModel(NamedTuple):
    """The model that the turn is for, which a policy may put a question to within `View.ask`."""

    name: str | None
    room: int  # for the items and the question; compacting early or on request does not narrow it
    longest_reply: int | None  # the lower of the caller's limit on output and the builder's reserve
    # Sends the request up to a position, and then the question. Raises `BudgetExceeded` unless that fits.
    send: Callable[[Position, str], Awaitable[Answer]]


class View:
    """Read-only. A policy is done when `used`, the sum of its `items`, is within `room`."""

    def __init__(self, draft: Draft, final: bool, meter: Meter, paid_work: PaidWork) -> None:
        self._draft, self._request, self._meter, self._paid_work = draft, draft.request, meter, paid_work
        self.items: Sequence[Item] = draft.movable
        """The messages, steps, records and notes that are still in the request, oldest first."""
        self.given: Mapping[str, Item] = MappingProxyType(draft.request.items)
        """Every item by id as the caller gave it, whether or not it is still in the request."""
        self.tools: Sequence[Item] = tuple([item for item in draft.present if item.kind == "tool"])
        """The tool schemas that are still in the request. `room` is what they leave."""
        self.used = draft.used
        self.room = draft.room
        self.fits = draft.fits
        self.final = final
        """Whether no policy follows this one in the chain."""
        self.task = draft.request.task
        """The first user message."""
        self.question = draft.request.question
        """The latest user message."""
        self.latest = draft.request.latest
        """The last message, or the last call with its results."""
        self.note_overhead = draft.request.counter.framing.message
        """What a fold of messages costs beyond its text."""
        self.budget = draft.request.settings.budget
        """That of the whole request, with the reserve."""
        self.counter: Counter = draft.request.counter

    @property
    def cache_lapsed(self) -> bool:
        """Whether the provider's cache has lapsed since the session's last request, so that a cut is free."""
        return self._request.cache_lapsed

    @cached_property
    def unread_step(self) -> Item | None:
        """The step whose results the model has yet to see. It is not locked if a user message follows it."""
        last = self._request.last_reply
        if last is None or last.kind != "step":
            return None
        return next((item for item in reversed(self.items) if item.id == last.id), None)

    @cached_property
    def locked(self) -> frozenset[str]:
        """Ids that cannot be dropped: that of `latest`, and whatever a valid request needs."""
        locked = self._request.locked.keys()
        notes = (i for i, note in self._draft.log.notes.items() if not locked.isdisjoint(note.sources))
        return frozenset((*locked, *notes))

    @cached_property
    def required(self) -> frozenset[str]:
        """The locked and the pinned ids. Changing a pinned item loses an obligation."""
        return self.locked | self._request.pinned

    def note(self, item: Item) -> Note | None:
        """The data behind an item that a `Fold` or an `Insert` made."""
        return self._draft.log.notes.get(item.id)

    def sources(self, item: Item) -> list[Item]:
        """The given items that `item` stands for: itself, unless it was made by a fold."""
        note = self.note(item)
        return [self.given[source] for source in (note.sources if note else [item.id])]

    def count(self, text: str) -> int:
        return self._request.counter.text(text)

    def prefix(self, text: str, tokens: int) -> str:
        """The longest start of `text` that takes at most `tokens`."""
        return self._request.counter.prefix(text, tokens)

    def rewritten(self, item: Item, text: str, part: int = 0) -> Item:
        """`item` as it would be, and cost, with this text in one part."""
        return self._draft.rewritten(item, text, part)

    def after(self, edits: Iterable[Edit]) -> "View":
        """The view once these edits are made, for a policy that works in stages."""
        return View(self._draft.after(list(edits)), self.final, self._meter, self._paid_work)

    def with_room(self, room: int) -> "View":
        """The view with another `room`, for a stage that must leave some free."""
        return View(self._draft.with_room(room), self.final, self._meter, self._paid_work)

    @property
    def calls(self) -> Sequence[AuxiliaryCall]:
        """The model calls that policies have reported on this turn."""
        return tuple(self._meter.calls)

    def report_call(self, call: AuxiliaryCall) -> None:
        """Puts a model call that the policy made on the ledger, even if the turn then fails.

        It raises `LimitReached` if that call has used up one of the session's limits.
        """
        self._meter.after_call(call)

    async def ask(
        self, purpose: str, model: str | None, call_model: Callable[[AuxiliaryCall], Awaitable[T]]
    ) -> T:
        """Makes one call of a model, within the session's limits, and puts it on the ledger however it ends.

        `call_model` is given the call's record, on which it notes the `usage`. If the session has no room
        left for the call, `LimitReached` is raised instead.
        """
        await self._meter.before_call(model)
        with recorded_call(purpose, model, self._report_paid_call) as call:
            return await call_model(call)

    def ask_sync(
        self, purpose: str, model: str | None, call_model: Callable[[AuxiliaryCall], T], metered: bool = True
    ) -> T:
        """`ask` for a policy that runs in a thread. A free, local model is not `metered` by the limits."""
        if metered:
            run_blocking(self._meter.before_call(model))
        with recorded_call(purpose, model, self._report_paid_call) as call:
            return call_model(call)

    def _report_paid_call(self, call: AuxiliaryCall) -> None:
        # Raising here would lose the reply or hide a cancellation. The limit refuses the next call anyway.
        with contextlib.suppress(LimitReached):
            self.report_call(call)

    @property
    def wrapped_model(self) -> WrappedModel | None:
        """None for a turn of `build`, which has no model."""
        request, channel = self._request, self._request.arguments.side_channel
        if channel is None:
            return None

        async def send(end: Position, question: str) -> Answer:
            return await channel.send(await in_thread(side_request, self._draft, end, question))

        longest_reply = min(filter(None, (channel.longest_reply, request.settings.reserve)), default=None)
        room = self.room + max(0, self._draft.correction)
        return WrappedModel(request.arguments.model, room, longest_reply, send)

    def remember(self, work: Any) -> None:
        """Holds work that was paid for, such as a summary, in case this build fails or starts again.

        A session holds one such value, in this process only.
        """
        arguments, mark = self._request.arguments, self._request.transcript.end
        self._paid_work.put((arguments.tenant, arguments.session), (mark, work), sys.getsizeof(repr(work)))

    def remembered(self) -> Any:
        """The value last given to `remember`, if this history starts with the one that it came from."""
        arguments = self._request.arguments
        mark, work = self._paid_work.get((arguments.tenant, arguments.session)) or ((0, ""), None)
        return work if self._request.transcript.mark(mark[0]) == mark else None


class ModelNeeded(InvalidInput):
    """A command was given a policy that asks a chat model, and no `--model`."""


@runtime_checkable
class Policy(Protocol):
    """Decides what leaves a request. Any object with this one method will do."""

    async def propose(self, view: View) -> Iterable[Edit]:
        """Returns edits to the request that `view` shows, which the builder checks and applies.

        It is asked again, on the edited view, if the real count is still over. An edit that is not allowed
        makes the build raise `PolicyError`.
        """


class BasePolicy(BaseModel):
    """A policy as validated configuration, whose work runs off the event loop.

    Declare options as pydantic fields, and write `edits`. An unknown or invalid option raises `InvalidInput`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise InvalidInput(f"policy {to_snake(type(self).__name__)}: {describe(error)}") from None

    async def propose(self, view: View) -> Iterable[Edit]:
        """Runs `edits` in a worker thread, and returns them as a list."""
        return await in_thread(lambda: list(self.edits(view)))

    @abstractmethod
    def edits(self, view: View) -> Iterable[Edit]:
        """Returns or yields the edits to the request that `view` shows. It may block."""


def label(policy: Policy) -> str:
    """The policy as it would be written in a spec. A chat model, which holds keys, is written by name."""
    options: dict[str, Any] = {}
    if isinstance(policy, BasePolicy):
        fields = type(policy).model_fields
        models = {name for name in fields if hasattr(getattr(policy, name), "ainvoke")}
        options = {
            name: model_name(getattr(policy, name)) for name in sorted(models) if not fields[name].exclude
        }
        options |= policy.model_dump(exclude_defaults=True, exclude=models)
    listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return to_snake(type(policy).__name__) + (f"({listed})" if listed else "")


def costs_nothing(policy: Policy) -> bool:
    """Whether asking it again is sure to call no model, and no code of the user's."""
    if not (isinstance(policy, BasePolicy) and type(policy).__module__.startswith("turnbudget.policies.")):
        return False
    fields = type(policy).model_fields
    return all(getattr(policy, name) is None for name in fields if CALLS_OUT in fields[name].metadata)


def resolve(given: str | Policy | Sequence[str | Policy], model: Any = SAME) -> list[Policy]:
    """The chain of policies for a spec such as "mask(keep=2)+protected", a policy, or a list of either.

    A command has no wrapped model, so it passes the chat model of its `--model`, or None if it has none.
    That goes to each policy in a spec that requires a `model`, or is written with `model='same'`.

    Raises `InvalidInput` for an unreadable spec, an unknown name, an invalid option or a missing model.
    """
    if isinstance(given, str):
        try:
            return _from_spec(ast.parse(given.strip(), mode="eval").body, model)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            if isinstance(error, InvalidInput):
                raise
            raise InvalidInput(
                f"cannot read the policy {given!r:.200}; write it like mask(keep=2)+protected"
            ) from None
    if isinstance(given, Policy) and not isinstance(given, type):
        return [given]
    if isinstance(given, Sequence) and given:
        return [policy for entry in given for policy in resolve(entry, model)]
    raise InvalidInput(f"policy must be a name, an object with `propose`, or a list of them, not {given!r}")


def needs_model(spec: str) -> bool:
    """Whether a policy in `spec` would be handed a command's model."""
    try:
        resolve(spec, None)
    except ModelNeeded:
        return True
    return False


def _from_spec(node: ast.expr, model: Any) -> list[Policy]:
    """Specs borrow Python's syntax. They are parsed, never run."""
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _from_spec(left, model) + _from_spec(right, model)
        case ast.Tuple(parts) if parts:
            return [policy for part in parts for policy in _from_spec(part, model)]
        case ast.Name(name):
            return [_installed(name, {}, model)]
        case ast.Call(ast.Name(name), [], keywords):
            options = {str(word.arg): ast.literal_eval(word.value) for word in keywords}
            return [_installed(name, options, model)]
    raise SyntaxError


def _installed(name: str, options: dict[str, Any], model: Any) -> Policy:
    known = _entry_points()
    if name not in known:
        raise InvalidInput(f"unknown policy {name!r}; choose from {', '.join(sorted(known))}")
    make = known[name].load()
    if model is SAME or not _wants_a_model(make, options):
        return cast(Policy, make(**options))
    if model is None:
        raise ModelNeeded(f"policy {name} needs a chat model here: pass --model, as in --model openai:gpt-5")
    try:
        return cast(Policy, make(**options | {"model": model}))
    except InvalidInput as error:
        window = options.get("window") or stated_window(model)
        if window or "window" not in getattr(make, "model_fields", {}):
            raise
        raise InvalidInput(f"{error}. In a command, pass --model-window") from None


def _wants_a_model(make: Any, options: dict[str, Any]) -> bool:
    if "model" in options:
        return bool(options["model"] == SAME)
    field = getattr(make, "model_fields", {}).get("model")
    return field is not None and bool(field.is_required())


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="turnbudget.policies")}

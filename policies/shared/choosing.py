"""What most policies ask of a view: which items stay, how much room is left, and what the user wants."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from turnbudget.harness.conversation.edits import Edit
from turnbudget.harness.conversation.items import Item
from turnbudget.harness.policy import View
from turnbudget.policies.shared.prose import PAGE

T = TypeVar("T")
MISSES = 20  # candidates in a row that do not fit, after which the search for a smaller one ends
PROMPT_SHARE = 0.25  # of the free room; a longer prompt after a preamble is folded like any message
WHOLE_STEP = 0.6  # of the free room; an unread step stays whole if it takes no more, whatever else there is
_ENDS_IN_A_TAG = re.compile(r"</[\w-]+>\s*\Z")


def protected_ids(view: View, keep_task: bool) -> frozenset[str]:
    """The required ids and, with `keep_task`, that of the first user message."""
    return view.required | {view.task.id} if keep_task and view.task else view.required


def free_room(view: View, staying: Collection[str]) -> int:
    """The room that is left beside the items whose ids are in `staying`."""
    return view.room - sum(item.tokens for item in view.items if item.id in staying)


def items_outside(view: View, staying: Collection[str]) -> list[Item]:
    """The items whose ids are not in `staying`, oldest first."""
    return [item for item in view.items if item.id not in staying]


def count_fitting(items: Sequence[Item], room: float) -> int:
    """How many of the first items fit together."""
    for count, item in enumerate(items):
        room -= item.tokens
        if room < 0:
            return count
    return len(items)


def those_fitting(candidates: Iterable[T], size: Callable[[T], int], room: int) -> Iterator[T]:
    """Takes each in turn if it still fits."""
    for candidate in candidates:
        if (needed := size(candidate)) <= room:
            room -= needed
            yield candidate


def ids_not_fitting(items: Collection[Item], room: int) -> list[str]:
    fitting = {item.id for item in those_fitting(items, lambda item: item.tokens, room)}
    return [item.id for item in items if item.id not in fitting]


def best_first(scores: Sequence[float]) -> list[int]:
    """The places of the scores from the highest down, and the later of two that are equal first."""
    return sorted(range(len(scores)), key=scores.__getitem__)[::-1]


def relative(scores: Sequence[float]) -> list[float]:
    best = max(scores, default=0) or 1
    return [score / best for score in scores]


def outside_window(view: View, staying: Collection[str], fill: float) -> list[Item]:
    """The oldest items, such that the others take at most `fill` of the free room."""
    items = items_outside(view, staying)
    cut = len(items) - count_fitting(items[::-1], fill * free_room(view, staying))
    # An answer whose question has just left would only confuse, and cannot open a request.
    if 0 < cut < len(items) and items[cut].kind == "message" and items[cut].role == "assistant":
        cut += 1
    return items[:cut]


def wanted_ids(view: View, keep_task: bool) -> frozenset[str]:
    """The protected ids and, if they fit too, the latest user message and the results that are unread."""
    staying = protected_ids(view, keep_task)
    if view.question and view.question is not view.task and view.question.tokens <= free_room(view, staying):
        staying |= {view.question.id}
    prompt = _prompt_after_preamble(view) if keep_task else None
    if prompt and prompt.tokens <= PROMPT_SHARE * free_room(view, staying):
        staying |= {prompt.id}
    if (step := view.unread_step) and step.tokens <= WHOLE_STEP * free_room(view, staying):
        staying |= {step.id}
    return staying


def wanted_with_preamble(view: View, keep_task: bool) -> frozenset[str]:
    """For a policy that writes no digest: also a client's own message before the task, such as its rules."""
    staying = wanted_ids(view, keep_task)
    first = next((i for i in view.given.values() if i.kind == "message" and i.role == "user"), None)
    if keep_task and first and first.tokens <= PROMPT_SHARE * free_room(view, staying):
        staying |= {first.id}
    return staying


def _prompt_after_preamble(view: View) -> Item | None:
    """Some agents open with tagged user messages of their own, such as a project's rules, before the task."""
    from_task = itertools.dropwhile(lambda item: item is not view.task, view.given.values())
    opening = itertools.takewhile(lambda item: item.role != "assistant", from_task)
    own = (item for item in opening if item.role == "user" and not _ENDS_IN_A_TAG.search(item.text[-100:]))
    prompt = next(own, None)
    return None if prompt is view.task else prompt


def in_stages(view: View, *stages: Callable[[View], Iterable[Edit]]) -> Iterator[Edit]:
    """The edits of each stage, made on the view that the stages before it leave."""
    edits: list[Edit] = []
    for stage in stages:
        view = view.after(edits) if edits else view
        edits = list(stage(view))
        yield from edits


def question_text(view: View) -> str:
    return view.question.text if view.question else ""


def user_words(view: View) -> str:
    """The task and the user's last few messages."""
    said = (item for item in reversed(list(view.given.values())) if item.role == "user")
    chosen = [*itertools.islice(said, 6), *filter(None, [view.task])]
    return "\n".join(as_query(item.text) for item in chosen)


def as_query(message: str) -> str:
    """What a long message asks stands at its ends, and a search for all its words would be slow."""
    return message if len(message) <= PAGE else f"{message[: PAGE // 2]}\n{message[-PAGE // 2 :]}"

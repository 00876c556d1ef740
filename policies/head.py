from collections.abc import Iterator

from turnbudget.harness.edits import Drop, Edit, Rewrite
from turnbudget.harness.items import Item
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View
from turnbudget.policies.choosing import free_room, leading, optional


class Head(BasePolicy):
    """Baseline: the oldest items while they fit, then the start of the next. Blind to pins."""

    def edits(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        items, room = optional(view, view.locked), free_room(view, view.locked)
        whole = leading(items, room)
        room -= sum(item.tokens for item in items[:whole])
        rest = items[whole:]
        if rest and (start := _start_of(rest[0], room, view)):
            yield Rewrite(rest.pop(0).id, start, "cut at the budget", lasting=False)
        if rest:
            yield Drop([item.id for item in rest], "past the budget", lasting=False)


def _start_of(item: Item, room: int, view: View) -> str:
    if item.calls:
        return ""
    for tokens in range(room - view.rewritten(item, "").tokens, 0, -1):
        start = view.prefix(item.text, tokens)
        if view.rewritten(item, start).tokens <= room:
            return start if start.strip() else ""
    return ""

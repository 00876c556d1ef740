from collections.abc import Iterator

from pydantic import Field

from turnbudget.harness.edits import Drop, Edit
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View
from turnbudget.policies.choosing import free_room, leading, optional


class Largest(BasePolicy):
    """Baseline: drops the biggest first, the older of equals. Blind to the task and to pins."""

    fill: float = Field(default=1.0, gt=0, le=1)

    def edits(self, view: View) -> Iterator[Edit]:
        if view.fits:
            return
        by_size = sorted(optional(view, view.locked), key=lambda item: -item.tokens)[::-1]
        if biggest := by_size[leading(by_size, self.fill * free_room(view, view.locked)) :]:
            yield Drop([item.id for item in biggest], "largest")

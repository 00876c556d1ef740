from collections.abc import Iterator

from pydantic import Field

from turnbudget.harness.edits import Drop, Edit
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View
from turnbudget.policies.choosing import outside_window


class Recent(BasePolicy):
    """Baseline: drops the oldest first. Blind to the task and to pins."""

    fill: float = Field(default=1.0, gt=0, le=1)

    def edits(self, view: View) -> Iterator[Edit]:
        if not view.fits and (oldest := outside_window(view, view.locked, self.fill)):
            yield Drop([item.id for item in oldest], "oldest")

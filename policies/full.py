from collections.abc import Iterable

from turnbudget.harness.edits import Edit
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View


class Full(BasePolicy):
    """Sends everything. Over budget is an error."""

    def edits(self, view: View) -> Iterable[Edit]:
        return ()

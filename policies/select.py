from collections.abc import Iterator
from typing import ClassVar

from turnbudget.harness.edits import Drop, Edit, Rank
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View
from turnbudget.policies.choosing import free_room, misfits, optional
from turnbudget.policies.text import plain_words, question_text


class Select(BasePolicy):
    """Baseline: items by the words that they share with the question, newer first. Blind to pins."""

    newer_first: ClassVar[bool] = True

    def edits(self, view: View) -> Iterator[Edit]:
        asked = plain_words(question_text(view))
        items = optional(view, view.locked)
        ranked = sorted(
            reversed(items) if self.newer_first else items,
            key=lambda item: -len(asked & plain_words(view.given.get(item.id, item).text)),
        )
        if records := [item.id for item in ranked if item.kind == "record"]:
            yield Rank(records)
        if left_out := misfits(ranked, free_room(view, view.locked)):
            yield Drop(left_out, "no room after items with more of the question's words", lasting=False)


class SelectNoRecency(Select):
    """As `select`, but older first on ties."""

    newer_first: ClassVar[bool] = False

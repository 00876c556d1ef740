from collections.abc import Iterator

from turnbudget.harness.edits import Edit, Rewrite
from turnbudget.harness.policy import BasePolicy
from turnbudget.harness.view import View
from turnbudget.policies.choosing import optional
from turnbudget.policies.select import Select
from turnbudget.policies.text import plain_words, question_text, sentences


class Compress(BasePolicy):
    """Baseline: each text's sentence that is most like the question, then `select`. Blind to pins.

    Records are always compressed, and messages when the request is still over budget.
    """

    def edits(self, view: View) -> Iterator[Edit]:
        for records in (True, False):
            if records or not view.fits:
                shortened = list(self._shorten(view, records))
                yield from shortened
                view = view.after(shortened)
        yield from Select().edits(view)

    def _shorten(self, view: View, records: bool) -> Iterator[Edit]:
        asked = plain_words(question_text(view))
        for item in optional(view, view.locked):
            for index, part in enumerate(item.parts if (item.kind == "record") == records else ()):
                if len(found := sentences(part.text)) > 1:
                    yield Rewrite(
                        item.id, self._choose(found, asked), "one sentence kept", index, lasting=False
                    )

    def _choose(self, found: list[str], asked: set[str]) -> str:
        return max(reversed(found), key=lambda sentence: len(asked & plain_words(sentence)))


class CompressFirst(Compress):
    """As `compress`, but the first sentence."""

    def _choose(self, found: list[str], asked: set[str]) -> str:
        return found[0]

"""The `summarize` policy, which has a chat model replace the older messages by one note."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveInt, PrivateAttr

from turnbudget.harness.conversation.edits import CheckedFact, Drop, Edit, Fold, ModelSummary
from turnbudget.harness.conversation.items import Item, span_of
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.adapters.langchain import model_name, stated_window
from turnbudget.harness.policy import CALLS_OUT, BasePolicy, View
from turnbudget.harness.runtime import in_thread
from turnbudget.policies.classic import Cap
from turnbudget.policies.digest.handover import Handover, Sizes, is_digest
from turnbudget.policies.digest.summary_note import fact_line, note_size, note_text, summary_in
from turnbudget.policies.shared.choosing import (
    free_room,
    items_outside,
    outside_window,
    protected_ids,
    those_fitting,
    wanted_with_preamble,
)
from turnbudget.policies.summarize.model import ChatSummarizer, SummaryFailed, is_chat_model
from turnbudget.policies.summarize.prompts import PRESERVE, PROMPT
from turnbudget.policies.summarize.writer import FEWEST_WORDS, Commission, Writer

NOTE_SHARE = 0.25  # of the room for the conversation


class Summarize(BasePolicy):
    """On overflow, has a chat model fold the older messages and any earlier summary into one note.

    Args:
        model: Any LangChain chat model.
        window: The tokens that the model takes, reply included. By default, what its profile says.
        prompt: The instruction to the model. It is plain text, not a template: `preserve`, the start of the
            task, the summary so far, the messages and a word limit follow it.
        preserve: What the prompt tells the model to keep. An empty list is left out.
        facts: Also extracts facts with quotations, which doubles the calls.
        keep_task: Keeps the first user message word for word.
        fill: The share of the free room that the note and the newest messages may take after a rewrite.

    Raises:
        InvalidInput: `model` is no chat model, its window is unknown, or an option is invalid.
    """

    # The ledger's label is a dump of the fields, and a model holds keys.
    model: Annotated[Any, CALLS_OUT] = Field(exclude=True, repr=False)
    prompt: str = Field(default=PROMPT, pattern=r"\S", exclude=True, repr=False)
    preserve: tuple[str, ...] = Field(default=PRESERVE, exclude=True, repr=False)
    window: PositiveInt | None = None
    facts: bool = False
    keep_task: bool = True
    fill: float = Field(default=0.6, gt=0, le=1)

    _summarizer: ChatSummarizer = PrivateAttr()

    def __init__(self, model: Any = None, **options: Any) -> None:
        super().__init__(model=model, **options)
        if not is_chat_model(model):
            raise InvalidInput(
                "policy summarize needs a LangChain chat model, so its name alone will not do: "
                "pass policy=Summarize(model, window=8000), from turnbudget.policies"
            )
        if not (window := self.window or stated_window(model)):
            raise InvalidInput(
                f"policy summarize: the profile of {model_name(model)} gives no window; "
                "pass Summarize(model, window=...) with the number of tokens that it reads"
            )
        self._summarizer = ChatSummarizer(model, window)

    def edits(self, view: View) -> list[Edit]:
        """The edits that need no model."""
        return list(Cap(keep_task=self.keep_task).edits(view))

    async def propose(self, view: View) -> Iterable[Edit]:
        """The edits that fold older messages into a summary, or none if the request fits.

        If the model gives no usable summary, the next policy takes over, which may be a `Summarize` with
        another model. As the last of its chain, this one raises `SummaryFailed`.
        """
        if view.fits:
            return []
        caps, staying, limit = await in_thread(self._make_room, view)
        capped = await in_thread(view.after, caps)
        if not limit or capped.fits:
            return caps
        try:
            if earlier := self._summarizer.failure(view):
                raise SummaryFailed(earlier)
            return [*caps, *await self._fold(capped, staying, limit)]
        except SummaryFailed as error:
            if not view.final:
                return []
            raise SummaryFailed(
                f"the summary failed ({error}), and the request is {view.used - view.room:,} over budget "
                "without it. To go on in such a case, chain a policy such as 'auto' behind this one"
            ) from error.__cause__

    def _make_room(self, view: View) -> tuple[list[Edit], frozenset[str], int]:
        """Cuts to large results, the ids that stay, and the size of the largest note, or 0 for none."""
        caps = self.edits(view)
        capped = view.after(caps)
        records = {item.id for item in view.items if item.kind == "record"}
        staying = wanted_with_preamble(capped, self.keep_task) | records
        steps = {item.id for item in view.items if item.kind == "step" and item.id in view.locked}
        least = note_size(ModelSummary("sample " * 2 * FEWEST_WORDS), view)
        limit = max(least, int(NOTE_SHARE * free_room(capped, staying - steps)))
        tighter = caps
        if not capped.fits and free_room(capped, staying) < limit:
            # One large result must not squeeze all that came before it out of the note.
            unknown_to_cap = staying - protected_ids(view, self.keep_task)
            tighter = self.edits(view.with_room(free_room(view, unknown_to_cap) - limit))
            capped = view.after(tighter)
            staying |= capped.required
        limit = min(limit, free_room(capped, staying))
        # With less, what must stay is too big, and no call could change that.
        return (tighter, staying, limit) if limit >= least else (caps, staying, 0)

    async def _fold(self, view: View, staying: frozenset[str], limit: int) -> list[Edit]:
        folded = await in_thread(self._folded, view, staying, limit)
        frame = await in_thread(note_size, ModelSummary(), view)
        for_text = (limit + frame) // 2 if self.facts else limit
        instructions = self.prompt + (f"\nPreserve: {', '.join(self.preserve)}." if self.preserve else "")
        commission = Commission(instructions, for_text - frame, for_text, facts=self.facts)
        writer = await in_thread(Writer, folded, self._summarizer, commission, view)
        unread = await in_thread(writer.unread)
        if not (unread or writer.summary.text):  # only inserted text
            return [Drop([item.id for item in folded], "nothing to summarize")]
        most = min(limit, sum(item.tokens for item in folded) - 1)
        if unread or await in_thread(note_size, writer.summary, view) > most:
            await writer.read_passages()
        return await in_thread(_edits, writer, folded, unread, limit, view)

    def _folded(self, view: View, staying: frozenset[str], limit: int) -> list[Item]:
        older = items_outside(view, staying)
        # A summary covers all that left the request before it, so the excerpts that precede it are in it.
        covered = max((item.position for item in older if summary_in([item], view).text), default=())
        notes = (item for item in older if is_digest(item, view) or summary_in([item], view).text)
        rolled = {item.id for item in notes if item.position <= covered or not view.sources(item)}
        share = limit / free_room(view, staying)
        rest = view.after([Drop(list(rolled), "rolled forward")])
        old = {
            item.id for item in outside_window(rest, staying, max(0, min(self.fill - share, 1 - 2 * share)))
        }
        return [item for item in older if item.id in rolled or item.id in old]


def _edits(
    writer: Writer, folded: Sequence[Item], read: Sequence[Item], limit: int, view: View
) -> list[Edit]:
    """The note, and beside it a digest of only what the messages that stay would mislead without."""
    facts = list({fact[1:]: fact for fact in (*writer.summary.facts, *filter(None, writer.claimed))}.values())
    facts.sort(key=lambda fact: span_of(fact.source).start)
    summary = ModelSummary(writer.summary.text, (), writer.summary.through)
    summary = summary._replace(facts=_fitting(facts, limit - note_size(summary, view), view))
    view.remember(summary)
    losses = {
        "values withheld from the summary for want of a source": writer.withheld,
        "facts refused for want of a quotation": writer.claimed.count(None),
        "facts left out for room": len(facts) - len(summary.facts),
        "messages whose media or other blocks it was not shown": sum(
            bool(message.media or message.hidden) for item in read for message in item.messages
        ),
    }
    reason = "; ".join(["summarized by a model", *(f"{what}: {n}" for what, n in losses.items() if n)])
    free = view.room - view.used + sum(item.tokens for item in folded)
    handover = Handover(folded, Sizes.fixed(min(free, limit + note_size(summary, view))), view)
    if not handover.show_summary(summary):
        return [
            Fold([item.id for item in folded], note_text(summary), reason, kind="summary", summary=summary)
        ]
    handover.show_required_context()
    return list(handover.edits(reason))


def _fitting(facts: Sequence[CheckedFact], room: int, view: View) -> tuple[CheckedFact, ...]:
    """What the user said outlives the rest, and the newer the older."""
    ranked = sorted(facts, key=lambda fact: fact.speaker.startswith("user"))[::-1]
    chosen = set(those_fitting(ranked, lambda fact: view.count(fact_line(fact) + "\n"), room))
    return tuple(fact for fact in facts if fact in chosen)

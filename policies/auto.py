"""The `auto` policy, which chains `tools`, `relevant`, `remind` and `digest`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from turnbudget.harness.conversation.edits import Drop, Edit, ModelSummary, Rewrite
from turnbudget.harness.formats.adapters.langchain import stated_window
from turnbudget.harness.policy import CALLS_OUT, SAME, BasePolicy, View
from turnbudget.harness.runtime import in_thread
from turnbudget.policies.digest.policy import REASON, Digest, Plan, cuts_for_free, has_digest
from turnbudget.policies.digest.summary_note import note_size
from turnbudget.policies.records.relevant import Relevant
from turnbudget.policies.remind import Remind
from turnbudget.policies.shared.choosing import in_stages
from turnbudget.policies.shared.judges import JudgeOption
from turnbudget.policies.shared.rankers import Ranker
from turnbudget.policies.summarize.model import (
    ChatSummarizer,
    Summarizer,
    SummaryFailed,
    WrappedSummarizer,
    is_chat_model,
)
from turnbudget.policies.summarize.prompts import ASIDE, HANDOVER, WindowTooSmall
from turnbudget.policies.summarize.writer import Commission, Writer, room_before_question
from turnbudget.policies.tools import Tools

LARGEST_SUMMARY = 0.6  # of the room that is free after a cut
LEAST_ROOM = 100  # tokens; in less, a summary's frame would crowd out the user's words
WORTH_A_CALL = 0.3  # of the free room; if the model has less than this to read, it is not called


class Auto(BasePolicy):
    """Hands over what a colleague would need to carry on: `tools+relevant(prune=False)+remind+digest`.

    Args:
        keep_task: Keeps the first user message.
        keep: The names of tools whose results stay word for word, like what the user said.
        prune: Leaves out unrelated records even when they would fit.
        fill: The most of the free room that is left full after a cut, as for `digest`.
        tool_allowance: The most that tool schemas may take.
        ranker: Adds matches by meaning: LangChain `Embeddings`, a `CrossEncoder`, or a function from a query
            and texts to scores. If it fails, BM25 decides.
        judge: Finds records that a later one corrects in other words: "local", or a LangChain chat model. If
            it fails, they stay.
        model: Writes a summary beside the digest: a LangChain chat model, or "same" for the model that the
            builder wraps. If it fails, the digest stands alone.
        instructions: What else that model is to heed, such as details that it must keep.
        window: The tokens that a chat model takes. By default, what its profile says, or else the budget.
        timeout: Seconds to wait for each of the model's replies.
    """

    keep_task: bool = True
    keep: tuple[str, ...] = ()
    prune: bool = False
    fill: float = Field(default=Digest().fill, gt=0, le=1)
    tool_allowance: PositiveInt | None = None
    ranker: Ranker = Field(default=None, exclude=True, repr=False)
    judge: JudgeOption = None
    model: Annotated[Any, CALLS_OUT] = Field(default=None, repr=False)
    instructions: str = Field(default="", exclude=True, repr=False)
    window: PositiveInt | None = None
    timeout: PositiveFloat = 120

    @field_validator("model")
    @classmethod
    def _is_a_model(cls, model: Any) -> Any:
        if not (model is None or model == SAME or is_chat_model(model)):
            raise ValueError(f"must be a LangChain chat model or {SAME!r}")
        return model

    def edits(self, view: View) -> Iterator[Edit]:
        """The edits that need no model."""
        return in_stages(view, self._select, self._digest.edits)

    async def propose(self, view: View) -> Iterable[Edit]:
        if self.model is None:
            return await super().propose(view)
        edits, cut = await in_thread(self._plan, view)
        return [*edits, *await cut.edits()] if cut else edits

    @property
    def _digest(self) -> Digest:
        return Digest(keep_task=self.keep_task, fill=self.fill, keep=self.keep)

    def _select(self, view: View) -> Iterator[Edit]:
        return in_stages(
            view,
            Tools(allowance=self.tool_allowance, ranker=self.ranker).edits,
            Relevant(prune=self.prune, keep_task=self.keep_task, ranker=self.ranker, judge=self.judge).edits,
            Remind(keep_task=self.keep_task, ranker=self.ranker).edits,
        )

    def _plan(self, view: View) -> tuple[list[Edit], "_CutWithSummary | None"]:
        """All edits but the fold, and the fold if one is needed."""
        edits = list(in_stages(view, self._select, self._digest.cut_oversized))
        before, view = view, view.after(edits)
        as_last_sent = _as_last_sent(before, edits, view)
        # The model is made even if all fits, so that a wrong set-up shows at once.
        model: Summarizer
        instructions = f"{HANDOVER}\n{self.instructions}".rstrip()
        if is_chat_model(self.model):
            window = self.window or stated_window(self.model) or view.budget
            model, is_last_chance = ChatSummarizer(self.model, window, self.timeout), False
        else:
            model, instructions = WrappedSummarizer(as_last_sent, self.timeout), f"{ASIDE}\n{instructions}"
            # Once the question no longer fits behind the request, the model cannot read that from its cache.
            # Even so, a history that has never been cut goes as it is for as long as it fits.
            is_full = view.used > room_before_question(model, instructions, view)
            is_last_chance = is_full and has_digest(view)
        if view.fits and not (is_last_chance or cuts_for_free(view)):
            return edits, None
        plan = self._digest.plan(view)
        is_free = cuts_for_free(view) and plan.folds_more
        if view.fits and not (is_last_chance or is_free):
            return edits, None
        cut = _CutWithSummary(self._digest, plan, model, instructions, view, as_last_sent)
        return edits, None if view.fits and not (is_free or cut.is_worth_a_call()) else cut


class _CutWithSummary:
    """The model writes the summary. However far it gets, the digest beside that covers the rest."""

    def __init__(
        self, digest: Digest, plan: Plan, model: Summarizer, instructions: str, view: View, as_last_sent: View
    ) -> None:
        self._digest, self._model, self._view, self._sent = digest, model, view, as_last_sent.items
        self._plan = plan
        limit = int(LARGEST_SUMMARY * plan.free)
        commission = Commission(instructions, 0.85 * min(plan.sizes.usual, limit), limit, is_handover=True)
        self._writer = Writer(plan.folded, model, commission, view)

    async def edits(self) -> list[Edit]:
        earlier = self._writer.summary
        failure = "no room" if self._plan.sizes.usual < LEAST_ROOM else self._model.failure(self._view)
        try:
            if (
                not failure
                and isinstance(self._model, WrappedSummarizer)
                and await in_thread(self.is_worth_a_call)
            ):
                await self._writer.read_cached_prefix(self._model, self._sent)
            if not failure and await in_thread(self.is_worth_a_call):
                await self._writer.read_passages()
        except SummaryFailed:
            failure = self._model.failure(self._view)
        except WindowTooSmall:
            failure = "window too small"
        return await in_thread(self._fold, earlier, failure)

    def is_worth_a_call(self) -> bool:
        """False if the model has little left to read, and those messages can stay in the request."""
        writer, view = self._writer, self._view
        unread, newer = writer.unread(), writer.newer()
        if not writer.summary.text or sum(item.tokens for item in unread) > WORTH_A_CALL * self._plan.free:
            return bool(unread)
        can_stay = all(item.messages and item.id not in view.locked for item in newer)
        left = self._plan.sparing(newer).free - note_size(writer.summary, view)
        return bool(newer) and not (can_stay and left >= LEAST_ROOM)

    def _fold(self, earlier: ModelSummary, failure: str | None) -> list[Edit]:
        writer, summary = self._writer, self._writer.summary
        plan = self._plan if failure or self.is_worth_a_call() else self._plan.sparing(writer.newer())
        handover = self._digest.handover(plan, summary, self._view)
        if plan is not self._plan and not handover.has_summary:
            handover = self._digest.handover(self._plan, summary, self._view)
        is_new = summary is not earlier
        is_summarized = handover.has_summary and (is_new or not failure)
        remarks = ["summarized by a model, with excerpts" if is_summarized else REASON]
        if failure:
            remarks.append(f"{'the summary ends early' if is_new else 'no new summary'}: {failure}")
        if summary.text and not handover.has_summary:
            remarks.append("no room for the summary")
            self._view.remember(summary)  # another process may have written it
        if writer.withheld and handover.has_summary:
            remarks.append(f"values withheld from the summary for want of a source: {writer.withheld}")
        return list(handover.edits("; ".join(remarks)))


def _as_last_sent(view: View, edits: Sequence[Edit], cut: View) -> View:
    """The request as the provider has cached it. Edits to records are in it, since every turn makes them."""
    if 2 * view.room < cut.room:  # most tools have just been dropped, so that request was never sent
        return cut
    records = {item.id for item in view.items if item.kind == "record"}
    drops = (edit for edit in edits if isinstance(edit, Drop) and records.issuperset(edit.ids))
    rewrites = (edit for edit in edits if isinstance(edit, Rewrite) and edit.id in records)
    return view.after([*drops, *rewrites])

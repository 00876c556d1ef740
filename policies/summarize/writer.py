"""Has a model merge the messages that are folded into the summary so far, and checks each reply."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from turnbudget.harness.conversation.edits import CheckedFact, ModelSummary
from turnbudget.harness.conversation.items import Item, searchable_text, span_of
from turnbudget.harness.formats.replies import Answer
from turnbudget.harness.policy import View
from turnbudget.harness.runtime import in_thread
from turnbudget.policies.digest.handover import Handover, Sizes
from turnbudget.policies.digest.summary_note import last_message, note_size, summary_in, summary_so_far
from turnbudget.policies.shared.choosing import count_fitting
from turnbudget.policies.shared.credentials import Credentials
from turnbudget.policies.shared.quoting import quoted
from turnbudget.policies.summarize.grounding import Sources, checked_facts, reject_if_useless, summary_from
from turnbudget.policies.summarize.model import FACTS, SUMMARY, Rejected, Summarizer, WrappedSummarizer
from turnbudget.policies.summarize.prompts import (
    EARLIER,
    PROMPT,
    Passage,
    WindowTooSmall,
    chunked,
    facts_prompt,
    handover_question,
    passages,
    summary_prompt,
    task_opening,
    with_what_stays_between,
)

FEWEST_WORDS, MOST_WORDS = 12, 1500
MOST_PROMPTS = 6  # of a longer backlog, a handover's model reads the oldest part as a digest


class Commission(NamedTuple):
    """What the model is asked for."""

    instructions: str
    wanted: float  # the size to ask for
    limit: int  # the size of the largest note that is taken
    # A digest stands beside a handover and covers for it. So its model reads only what the agent could
    # still see, and a reply is refused at the least doubt.
    is_handover: bool = False
    facts: bool = False


class Writer:
    """One rewrite of the summary. What the model has written is remembered, however far it gets."""

    def __init__(self, folded: Sequence[Item], model: Summarizer, commission: Commission, view: View) -> None:
        self._folded, self._model, self._commission, self._view = folded, model, commission, view
        self.summary = summary_so_far(folded, view)
        self.withheld = 0  # values that had no source
        self.claimed: list[CheckedFact | None] = []  # None for a fact without its quotation
        self._saved = summary_in(folded, view)
        # Well under every limit, since models count loosely and values cost more than prose.
        per_word = max(1, view.count(PROMPT) / len(PROMPT.split()))
        words = min(0.6 * commission.wanted / per_word, model.usual_reply / 2, MOST_WORDS)
        self._words = max(FEWEST_WORDS, int(words))
        self._task = task_opening(view, model.window // 16, model.counter)

    def unread(self) -> list[Item]:
        """The items, or their sources, that the summary does not cover."""
        view, through, found = self._view, self.summary.through, []
        for item in self._folded:
            # A message that is older than a saved summary had stayed in the request, and was not read.
            had_stayed = item.kind != "note" and self.summary == self._saved
            sources = [each for each in view.sources(item) if had_stayed or last_message([each]) > through]
            found += [item] if sources and self._commission.is_handover else sources
        return found

    def newer(self) -> list[Item]:
        """The unread items that come after all that the summary covers."""
        return [
            item for item in self.unread() if last_message(self._view.sources(item)) > self.summary.through
        ]

    async def read_cached_prefix(self, model: WrappedSummarizer, sent: Sequence[Item]) -> None:
        """Asks behind the messages themselves, as the last request `sent` them, if it holds a fair part."""
        room = await in_thread(room_before_question, model, self._commission.instructions, self._view)
        fitting, newer = {item.id for item in sent[: count_fitting(sent, room)]}, await in_thread(self.newer)
        read = [item for item in newer if item.id in fitting]
        is_little = 5 * sum(item.tokens for item in read) < sum(item.tokens for item in newer)
        if read and not is_little and self.summary == self._saved:  # an unsaved summary is in no request
            end, question = read[-1].position, partial(handover_question, self._commission.instructions)
            shown = [item for item in sent if item.position <= end]
            self._accept(
                await self._ask(model.on_top_of(end), question, self.summary.text, [], shown), read[-1]
            )

    async def read_passages(self) -> None:
        """Gives the model what it has not read as quoted lines, as many at a time as its window holds."""
        unread = await in_thread(self.unread)
        text, chunks = await in_thread(self._chunks, unread)
        for chunk, following in zip(chunks, [*chunks[1:], None], strict=True):
            text = await self._ask(self._model, partial(self._prompt, text, chunk), text, chunk, [])
            if self._commission.facts and chunk:
                prompt = await in_thread(facts_prompt, chunk)
                self.claimed += await self._model.ask(
                    self._view, FACTS, prompt, partial(checked_facts, chunk)
                )
            if following is None:
                self._accept(text, *unread)
            elif not self._commission.facts:  # the facts are not remembered, so those messages are read again
                start = span_of(following[0].source).start  # 0 for excerpts, which have no one source
                self._accept(text, *(i for i in unread if last_message(self._view.sources(i)) < start))

    def _accept(self, text: str, *read: Item) -> None:
        through = last_message([source for item in read for source in self._view.sources(item)])
        if read or not self.unread():
            self.summary = ModelSummary(text, self.summary.facts, max(self.summary.through, through))
            self._view.remember(self.summary)

    def _prompt(self, earlier: str, chunk: Sequence[Passage], words: int) -> str:
        return summary_prompt(self._commission.instructions, self._task, earlier, chunk, words)

    def _chunks(self, unread: Sequence[Item]) -> tuple[str, list[list[Passage]]]:
        """The summary to start from, and the passages of each prompt."""
        model, counter = self._model, self._model.counter
        earlier, batches = self.summary.text, self._batches(unread)
        if counter.text(quoted(earlier)) > model.longest_summary:  # another model wrote it
            earlier, batches = "", [[Passage(EARLIER, "summary", earlier)], *batches]
        fixed = counter.text(self._prompt("...", [], self._words)) + model.longest_summary
        fixed = max(fixed, counter.text(facts_prompt([])) if self._commission.facts else 0)
        room = model.longest_prompt - fixed - counter.framing.request - counter.framing.message
        if room < 2 * FEWEST_WORDS:
            raise WindowTooSmall(
                f"policy summarize: a window of {model.window:,} has no room for messages beside "
                "the prompt, the summary so far and the reply; shorten the prompt or use a larger model"
            )
        return earlier, chunked(batches, room, counter)

    def _batches(self, unread: Sequence[Item]) -> list[list[Passage]]:
        view, model, is_handover = self._view, self._model, self._commission.is_handover
        # The user's latest message stays, but the steps after it make no sense without it.
        items = with_what_stays_between(unread, self._folded, view, model.window // 6)
        credentials = Credentials((source for item in items for source in view.sources(item)), view)
        prompt_room = model.longest_prompt - model.longest_summary
        batches, room = [], MOST_PROMPTS * prompt_room
        while items:
            batch = passages(items[-1], credentials)
            if is_handover and (room := room - sum(model.counter.text(each.line) for each in batch)) < 0:
                break
            batches.append(batch)
            items.pop()
        if backlog := [item for item in unread if items and item.position <= items[-1].position]:
            handover = Handover(backlog, Sizes.fixed(min(view.room, prompt_room)), view)
            handover.fill()
            batches.append([Passage(EARLIER, "excerpts", fold.text) for fold in handover.folds("")])
        return batches[::-1]

    async def _ask(
        self,
        model: Summarizer,
        prompt_for: Callable[[int], str],
        earlier: str,
        chunk: Sequence[Passage],
        shown: Sequence[Item],
    ) -> str:
        """The next summary, checked against the passages and the items that the model is shown."""

        async def attempt(words: int) -> str:
            read = partial(self._checked, earlier, chunk, shown)
            return await model.ask(self._view, SUMMARY, await in_thread(prompt_for, words), read)

        try:
            return await attempt(self._words)
        except Rejected:  # a raised error is not retried, since the model's client has its own retries
            return await attempt(self._words // 2)

    def _checked(self, earlier: str, chunk: Sequence[Passage], shown: Sequence[Item], answer: Answer) -> str:
        view, commission = self._view, self._commission
        reply = summary_from(answer, self._prompt("", [], self._words), commission.is_handover)
        size = note_size(ModelSummary(reply), view)
        if size >= sum(item.tokens for item in self._folded):
            raise Rejected("saves nothing")
        if size > commission.limit or self._model.counter.text(quoted(reply)) > self._model.longest_summary:
            raise Rejected("too long")
        conversation = [*(passage.line for passage in chunk), *map(searchable_text, shown)]
        conversation += (message.name for item in shown for message in item.messages)
        conversation += [view.task.text] if view.task else []
        if commission.is_handover:
            reject_if_useless(reply, earlier, conversation)
        head = [item.text for item in view.given.values() if item.kind in ("system", "tool")]
        sources = Sources([earlier, commission.instructions, *conversation, *head, *(p.text for p in chunk)])
        text, withheld = sources.checked(Credentials(shown, view).withheld(reply), commission.is_handover)
        self.withheld += withheld
        return text


def room_before_question(model: Summarizer, instructions: str, view: View) -> int:
    return model.longest_prompt - view.count(handover_question(instructions, MOST_WORDS))

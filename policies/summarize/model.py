"""The model that writes summaries: its window, its tokenizer, and calls that are on the record."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from turnbudget.harness.conversation.items import NOTE_BEFORE, Position
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.counting.loading import counter_loader, is_tokenizer
from turnbudget.harness.errors import InvalidInput, PolicyError
from turnbudget.harness.formats.adapters.langchain import UNSEEN, apart_from_the_caller, model_name, setting
from turnbudget.harness.formats.replies import Answer, answer_in
from turnbudget.harness.ledger.entry import AuxiliaryCall
from turnbudget.harness.policy import View
from turnbudget.harness.request.call import REPLY_LIMITS
from turnbudget.harness.runtime import cached_property, in_thread
from turnbudget.harness.text import encodable

T = TypeVar("T")
SUMMARY, FACTS = "summary", "facts"  # the purposes of calls, as the ledger names them
FILLERS = 3  # messages that a side request may gain for a valid order of roles


class SummaryFailed(PolicyError):
    """The model raised an error or gave no usable summary, and no later policy could take over."""


class Rejected(SummaryFailed):
    """A reply came, but cannot be used. The message goes on the ledger, so it quotes nothing."""


class Summarizer(ABC):
    name: str | None
    window: int
    longest_prompt: int
    longest_summary: int  # that still leaves room for messages in the next prompt
    usual_reply: int
    timeout: float | None = None

    @property
    @abstractmethod
    def counter(self) -> Counter: ...

    @abstractmethod
    async def _answer(self, prompt: str) -> Answer: ...

    def failure(self, view: View) -> str | None:
        """Why this model has already failed in this turn, if it has."""
        own = [call for call in view.calls if call.model == self.name and call.purpose in (SUMMARY, FACTS)]
        return own[-1].error if own else None

    async def ask(self, view: View, purpose: str, prompt: str, read: Callable[[Answer], T]) -> T:
        """One call, reported however it ends. `read` runs off the event loop and may raise Rejected."""

        async def call_model(call: AuxiliaryCall) -> T:
            answer = await self._unseen_answer(prompt, call)
            await in_thread(call.note_usage, answer.usage, self._count, self._sent_with(prompt), answer.text)
            try:
                return await in_thread(read, answer)
            except Rejected as error:
                call.error = str(error)
                raise

        return await view.ask(purpose, self.name, call_model)

    def _count(self, text: str) -> int:
        return self.counter.text(text)

    def _sent_with(self, prompt: str) -> list[str]:
        return [prompt]

    async def _unseen_answer(self, prompt: str, call: AuxiliaryCall) -> Answer:
        try:
            with apart_from_the_caller():
                async with asyncio.timeout(self.timeout):
                    answer = await self._answer(encodable(prompt))
            return answer._replace(text=encodable(answer.text))
        except Exception as error:
            call.error = type(error).__name__
            raise SummaryFailed(f"{call.error}: {error}") from error


def is_chat_model(model: object) -> bool:
    return hasattr(model, "ainvoke") and not isinstance(model, type)


class ChatSummarizer(Summarizer):
    """A LangChain chat model."""

    def __init__(self, model: Any, window: int, timeout: float | None = None) -> None:
        self._model, self.name, self.window, self.timeout = model, model_name(model), window, timeout
        output = setting(model, int, *REPLY_LIMITS) or 0
        self.longest_summary = window // 4
        self.usual_reply = min(self.longest_summary, output) if output > 0 else self.longest_summary
        # Many servers refuse a prompt unless the whole output limit fits behind it.
        self.longest_prompt = window - max(self.longest_summary, min(output, window // 2))

    @cached_property
    def counter(self) -> Counter:
        """Only what the model already holds, since its `get_num_tokens` may download or call a server."""
        if is_tokenizer(tokenizer := setting(self._model, object, "tokenizer")):
            return counter_loader(tokenizer)()
        if callable(encode := setting(self._model, object, "custom_get_token_ids")):
            return counter_loader(lambda text: len(encode(text)))()
        name = str(self.name)
        return counter_loader(name if name.startswith("claude") else "estimate")()

    async def _answer(self, prompt: str) -> Answer:
        return answer_in([await self._model.ainvoke(prompt, UNSEEN)])


class WrappedSummarizer(Summarizer):
    """The model that the turn is for. A prompt follows the system text, the tools, and the items to `end`."""

    def __init__(self, view: View, timeout: float | None, end: Position | None = None) -> None:
        if (model := view.wrapped_model) is None:
            raise InvalidInput(
                "model='same' needs a model that the builder wraps, and `build` has none: use `wrap` or an "
                "integration, or give the policy a chat model"
            )
        self._view, self._send = view, model.send
        self._end = end or Position(view.items[0].position.at if view.items else 0, NOTE_BEFORE, order=-2)
        self.name, self.timeout = model.name, timeout
        # The parts may add up to a little less than the whole.
        self.window = self.longest_prompt = int(0.98 * model.room) - FILLERS * (view.note_overhead + 4)
        self.longest_summary = int(0.45 * self.window)
        self.usual_reply = min(self.longest_summary, model.longest_reply or self.longest_summary)

    @property
    def counter(self) -> Counter:
        return self._view.counter

    def on_top_of(self, end: Position) -> "WrappedSummarizer":
        return WrappedSummarizer(self._view, self.timeout, end)

    def _sent_with(self, prompt: str) -> list[str]:
        head = [item for item in self._view.given.values() if item.kind == "system"]
        shown = [item for item in self._view.items if item.position <= self._end]
        return [*(item.text for item in (*head, *self._view.tools, *shown)), prompt]

    async def _answer(self, prompt: str) -> Answer:
        return await self._send(self._end, prompt)

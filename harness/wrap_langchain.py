"""Puts the builder in front of a LangChain chat model."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple, Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs
from pydantic import SkipValidation

from turnbudget.harness.blocking import run_blocking
from turnbudget.harness.request import Given
from turnbudget.harness.turn import Turn


class _Call(NamedTuple):
    turn: Turn
    model: Runnable[Any, Any]
    arguments: dict[str, Any]


class _UsageListener(BaseCallbackHandler):
    """Sees the model's own reply, also behind a stream or an output parser."""

    run_inline = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        for generations in response.generations:
            for generation in generations[:1]:
                self._turn.saw(getattr(generation, "message", None))


class BudgetedModel(BaseChatModel):
    """Calls go straight to the inner model, so callbacks and streams see one run and not two."""

    model: SkipValidation[Any]
    begin: SkipValidation[Any]
    session: str | None = None
    tenant: str | None = None
    scope: str | None = None
    tools: SkipValidation[Sequence[Any] | None] = None
    tool_options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    reply_schema: SkipValidation[Any] = None
    reply_options: dict[str, Any] = {}  # noqa: RUF012

    @property
    def _llm_type(self) -> str:
        return "turnbudget"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Self:
        self.model.bind_tools(tools, **options)  # so that bad tools fail here, as they would unwrapped
        return self.model_copy(update={"tools": list(tools), "tool_options": options})

    def with_structured_output(self, schema: Any = None, **options: Any) -> Runnable[Any, Any]:
        self.model.with_structured_output(schema, **options)
        return self.model_copy(update={"reply_schema": schema, "reply_options": options})

    async def _start(
        self, input: LanguageModelInput, config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> _Call:
        config = ensure_config(config)
        session, tenant = identity(
            config, kwargs.get("session", self.session), kwargs.get("tenant", self.tenant)
        )
        sent = {**_bound_arguments(self.model), **kwargs}
        given = Given(
            self._convert_input(input).to_messages(),
            tools=kwargs.get("tools") or self.tools or sent.get("tools"),
            system=sent.get("system"),
            records=kwargs.get("records"),
            reply_schema=self.reply_schema or sent.get("response_format"),
            tool_choice=sent.get("tool_choice") or self.tool_options.get("tool_choice"),
            scope=kwargs.get("scope", self.scope),
        )
        turn: Turn = await self.begin(given, session, tenant)

        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name not in ("records", "session", "tenant", "scope")
        }
        if turn.built.system != given.system:
            kwargs["system"] = turn.built.system
        model = self.model
        if self.tools and "tools" not in kwargs:
            model = model.bind_tools(turn.built.tools, **self.tool_options)
        elif given.tools and turn.built.tools != given.tools:
            kwargs["tools"] = turn.built.tools
        if self.reply_schema is not None or self.reply_options:
            model = model.with_structured_output(self.reply_schema, **self.reply_options)
        config = merge_configs(config, {"callbacks": [_UsageListener(turn)]})
        return _Call(turn, model, {"input": turn.built.messages, "config": config, **kwargs})

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        turn, model, arguments = run_blocking(self._start(input, config, kwargs))
        with turn:
            return model.invoke(**arguments)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        turn, model, arguments = await self._start(input, config, kwargs)
        async with turn:
            return await model.ainvoke(**arguments)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        turn, model, arguments = run_blocking(self._start(input, config, kwargs))
        with turn:
            yield from model.stream(**arguments)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        turn, model, arguments = await self._start(input, config, kwargs)
        async with turn:
            async for chunk in model.astream(**arguments):
                yield chunk

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        """For `generate`, which has already opened a run of its own."""
        reply = self.invoke(messages, {"callbacks": []}, **kwargs, **({"stop": stop} if stop else {}))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def identity(config: RunnableConfig, session: Any, tenant: Any) -> tuple[str | None, str | None]:
    """The session and tenant as given, or else from the run's configuration."""
    configured = config.get("configurable", {})

    def first(*names: Any) -> str | None:
        return next((str(name) for name in names if name is not None), None)

    session = first(session, configured.get("session_id"), configured.get("thread_id"))
    return session, first(tenant, configured.get("tenant"))


def _bound_arguments(model: Any) -> dict[str, Any]:
    """What was bound before wrapping, under any layers of retries, fallbacks and configuration."""
    inner = getattr(model, "bound", None) or getattr(model, "runnable", None)
    own = model.kwargs if isinstance(model, RunnableBinding) else {}
    return {**_bound_arguments(inner), **own} if isinstance(inner, Runnable) else {}

"""Puts the builder in front of a LangChain chat model, and offers the builder's tools as LangChain tools."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs
from langchain_core.tools import BaseTool, StructuredTool, create_schema_from_function
from pydantic import BaseModel, SkipValidation

from turnbudget.harness.caching import seconds_in
from turnbudget.harness.conversation.items import PINNED
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.adapters.langchain import NAME_KEYS, UNSEEN, api_of, setting, stated_window
from turnbudget.harness.formats.adapters.openai_responses import refuse_history_on_server
from turnbudget.harness.formats.native import field
from turnbudget.harness.ledger.entry import labels_if_valid, merged_labels
from turnbudget.harness.model_tools import ModelTools
from turnbudget.harness.request.call import CallArguments, Sendable, take_options
from turnbudget.harness.runtime import in_thread, run_blocking
from turnbudget.harness.stores.base import SessionKey
from turnbudget.harness.turn.pipeline import Turn
from turnbudget.harness.turn.setup import Setup
from turnbudget.harness.validation import describe
from turnbudget.harness.wrap.sending import ModelCall, ollama_window, unforced

# In a run's `configurable`, where the session may be shared: the request that is all the tools may read.
OWN_REQUEST = "__turnbudget_request"


def wrap(model: Any, setup: Setup, options: Mapping[str, Any]) -> "BudgetedModel":
    return BudgetedModel(model=model, setup=setup, options=options, profile=getattr(model, "profile", None))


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
    setup: SkipValidation[Any]
    options: SkipValidation[Mapping[str, Any]]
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

    def _prepare(
        self, method: str, input: LanguageModelInput, config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> ModelCall:
        config = ensure_config(config)
        # Some models take labels of their own, as Google's do, and must still get them.
        theirs = {"labels": kwargs.pop("labels")} if "labels" in kwargs and _has_labels(self.model) else {}
        options = configured(config, take_options(kwargs, self.options))
        kwargs |= theirs
        sent = {**_bound_arguments(self.model), **kwargs}
        arguments = CallArguments(
            self._convert_input(input).to_messages(),
            tools=kwargs.get("tools") or self.tools or sent.get("tools"),
            system=sent.get("system"),
            reply_schema=self.reply_schema or sent.get("response_format"),
            tool_choice=sent.get("tool_choice") or self.tool_options.get("tool_choice"),
            **about_model(self.model, sent, self.setup),
            **options,
        )

        def fitted(
            model: Any, request: Sendable, tool_options: Mapping[str, Any]
        ) -> tuple[Any, dict[str, Any]]:
            """The model to call, and the arguments to give it beside the messages."""
            named = dict(kwargs)
            if request.system != arguments.system:
                named["system"] = request.system
            if self.tools and "tools" not in named:
                model = model.bind_tools(request.tools, **tool_options)
            elif arguments.tools and request.tools != arguments.tools:
                named["tools"] = request.tools
            return model, named

        def call(turn: Turn) -> Any:
            model, named = fitted(self.model, turn, self.tool_options)
            if self.reply_schema is not None or self.reply_options:
                model = model.with_structured_output(self.reply_schema, **self.reply_options)
            listening = merge_configs(config, {"callbacks": [_UsageListener(turn)]})
            return getattr(model, method)(turn.messages, listening, **named)

        def call_aside(request: Sendable) -> Any:
            model, named = fitted(for_plain_text(self.model), request, unforced(self.tool_options))
            invoke = model.ainvoke if method in ("ainvoke", "astream") else model.invoke
            # The run's settings may choose the model. LangGraph's own, such as its stream, have underscores.
            chosen = {key: value for key, value in config["configurable"].items() if not key.startswith("__")}
            return invoke(request.messages, {**UNSEEN, "configurable": chosen}, **unforced(named))

        lookup = partial(model_setting, self.model, sent)
        # `_UsageListener` shows the turn its reply.
        return ModelCall(self.setup, arguments, call, call_aside, lookup, show=lambda turn, reply: None)

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._prepare("invoke", input, config, kwargs).run_sync()

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return await self._prepare("ainvoke", input, config, kwargs).run()

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return self._prepare("stream", input, config, kwargs).stream_sync()

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        return self._prepare("astream", input, config, kwargs).stream()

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


def configured(config: RunnableConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """The builder's options as given, or else from the run's configuration."""
    found = config.get("configurable", {})
    fallback = {name: found.get(name) for name in ("tenant", "scope", "compact")}
    fallback["session"] = found.get("thread_id") if found.get("session_id") is None else found["session_id"]
    labels = merged_labels(labels_if_valid(found.get("labels")), options.get("labels"))
    given = {name: value for name, value in options.items() if value is not None}
    return {**fallback, **given, "labels": labels}


def about_model(model: Any, settings: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """A chat model's name, window and API, where it states them. `settings` are those of the call."""
    of_model = (setting(model, dict, name) for name in ("model_kwargs", "extra_body"))
    given = [each or {} for each in (settings, settings.get("extra_body"), *of_model)]
    for each in given:
        refuse_history_on_server(each)
    own = {"use_previous_response_id": setting(model, bool, "use_previous_response_id")}
    refuse_history_on_server(own, list(own))
    window = stated_window(model)
    if setting(model, str, "_llm_type") == "chat-ollama":
        options = settings.get("options")  # those of a call replace all of the model's own
        window = ollama_window(setup, options.get("num_ctx") if options else setting(model, int, "num_ctx"))
    options = next((each["prompt_cache_options"] for each in given if "prompt_cache_options" in each), None)
    cached_content = settings.get("cached_content") or setting(model, str, "cached_content")
    return {
        "model": setting(model, str, *NAME_KEYS),
        "window": window,
        "api": api_of(model),
        "follows_cached_content": bool(cached_content),
        "request_marker": next(filter(None, (each.get("cache_control") for each in given)), None),
        "cache_lifetime": seconds_in(field(options or setting(model, dict, "prompt_cache_options"), "ttl")),
    }


def model_setting(model: Any, settings: Mapping[str, Any], name: str) -> object:
    """A whole number from the call's settings, or else from the model's own."""
    return settings.get(name) or field(settings, "options", name) or setting(model, int, name)


def for_plain_text(model: Any) -> Any:
    """A copy of a chat model without the settings, its own or bound to it, that would shape a reply."""
    if not isinstance(model, BaseModel):
        return model
    own = vars(model)
    changes: dict[str, Any] = {name: None for name in own.keys() - unforced(own).keys() if own[name]}
    changes |= {name: unforced(own[name]) for name in ("kwargs", "model_kwargs") if own.get(name)}
    changes |= {name: for_plain_text(own[name]) for name in ("bound", "runnable", "default") if name in own}
    if "fallbacks" in own:
        changes["fallbacks"] = list(map(for_plain_text, own["fallbacks"]))
    # A model that needs no change stays itself, since it may keep state from call to call.
    is_changed = any(value is not own[name] and value != own[name] for name, value in changes.items())
    return model.model_copy(update=changes) if is_changed else model


def as_langchain_tool(name: str, setup: Setup, session: str | None, tenant: str | None) -> BaseTool:
    # The session comes from the program or the run's configuration, never from the model's arguments.
    async def arun(config: RunnableConfig, **arguments: Any) -> str:
        options = configured(config, {"session": session, "tenant": tenant})
        if options["session"] is None:
            raise InvalidInput(f"the {name} tool needs a session: builder.tools(session=...), or a thread_id")
        tools = await setup.tools_for(SessionKey.of(options["tenant"], options["session"]))
        if request := config.get("configurable", {}).get(OWN_REQUEST):
            tools = await in_thread(tools.within, request)
        return str(await getattr(tools, name)(**arguments))

    def run(config: RunnableConfig, **arguments: Any) -> str:
        return run_blocking(arun(config, **arguments))

    method = getattr(ModelTools, name)
    return StructuredTool(
        name=name,
        description=method.__doc__,
        args_schema=create_schema_from_function(name, method, filter_args=["self"]),
        func=run,
        coroutine=arun,
        metadata={PINNED: True},
        # As text, like the tools' other complaints, so that the model can correct itself in any framework.
        handle_validation_error=lambda error: f"Error: {describe(error)}.",  # type: ignore[arg-type]
    )


def _has_labels(model: Any) -> bool:
    inner = getattr(model, "bound", None) or getattr(model, "runnable", None)
    return _has_labels(inner) if isinstance(inner, Runnable) else hasattr(model, "labels")


def _bound_arguments(model: Any) -> dict[str, Any]:
    """What was bound before wrapping, under any layers of retries, fallbacks and configuration."""
    inner = getattr(model, "bound", None) or getattr(model, "runnable", None)
    own = model.kwargs if isinstance(model, RunnableBinding) else {}
    return {**_bound_arguments(inner), **own} if isinstance(inner, Runnable) else {}

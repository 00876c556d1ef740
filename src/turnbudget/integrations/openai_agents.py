"""A model for the OpenAI Agents SDK."""

import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.caching import seconds_in
from turnbudget.harness.conversation.items import PINNED
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.formats.adapters.openai_responses import RESPONSES, refuse_history_on_server
from turnbudget.harness.formats.native import field
from turnbudget.harness.formats.replies import response_id_in
from turnbudget.harness.ledger.entry import Labels
from turnbudget.harness.request.call import CallArguments, Sendable
from turnbudget.harness.runtime import cached_property
from turnbudget.harness.turn.pipeline import Turn
from turnbudget.harness.wrap.sending import ModelCall
from turnbudget.integrations import (
    from_extra,
    parameters_of,
    require_session,
    tool_config,
    tool_schema,
    unselected,
)

with from_extra("openai-agents"):
    from agents import (
        AgentOutputSchemaBase,
        CustomTool,
        FunctionTool,
        Handoff,
        Model,
        ModelResponse,
        ModelSettings,
        MultiProvider,
        Tool,
    )

__all__ = ["BudgetModel"]

NameOrLookup = str | Callable[[], str | None] | None
SERVER_HISTORY = ("previous_response_id", "conversation_id")


class BudgetModel(Model):
    """`model` with each request fitted first. The run's items and its `Session` stay whole.

    The SDK tells a model nothing about the run. So an option may be a function, such as a context
    variable's `get`, which lets one agent serve many sessions. The options are those of
    `ContextBuilder.build`, and a model call may raise whatever that does. Add `tools` to the agent's own.
    """

    def __init__(
        self,
        builder: ContextBuilder,
        model: str | Model,
        *,
        session: NameOrLookup = None,
        tenant: NameOrLookup = None,
        scope: NameOrLookup = None,
        compact: bool | Callable[[], bool | None] | None = None,
        labels: Labels | Callable[[], Labels | None] | None = None,
    ) -> None:
        if not isinstance(model, str | Model):
            raise InvalidInput(f"model must be a name or an Agents SDK Model, not {type(model).__name__}")
        self._setup, self._model = setup_of(builder), model
        self._chosen = {
            "session": session,
            "tenant": tenant,
            "scope": scope,
            "compact": compact,
            "labels": labels,
        }
        self.model = model if isinstance(model, str) else getattr(model, "model", None)  # the SDK reads it
        self.tools: list[Tool] = [self._own_tool(tool) for tool in builder.tools()]

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        call = self._prepare(self._inner.get_response, *args, **kwargs)
        return await call.run()  # type: ignore[no-any-return]

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return self._prepare(self._inner.stream_response, *args, **kwargs).stream()

    def _prepare(
        self,
        method: Callable[..., Any],
        system_instructions: str | None,
        input: str | list[Any],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff[Any, Any]],
        tracing: Any,
        **rest: Any,
    ) -> ModelCall:
        refuse_history_on_server(rest, SERVER_HISTORY)
        options, own = self._options(), self._setup.model_tools
        require_session(self._setup, options, "give BudgetModel a session")
        if missing := [name for name in own if name not in {tool.name for tool in tools}]:
            raise InvalidInput(
                f"the agent lacks {', '.join(missing)}: add the BudgetModel's `tools` to its own"
            )
        # A deferred tool takes no room until the provider's tool search loads it into the history.
        counted = [tool for tool in tools if not getattr(tool, "defer_loading", False)]
        schemas = [_schema(tool, pinned=tool.name in own) for tool in counted]
        transfers = [_function(h.tool_name, h.tool_description, h.input_json_schema, True) for h in handoffs]
        reply = output_schema.json_schema() if output_schema and not output_schema.is_plain_text() else None
        arguments = CallArguments(
            [{"role": "user", "content": input}] if isinstance(input, str) else input,
            tools=[*schemas, *transfers],
            system=system_instructions or "",
            reply_schema=reply and _function("final_output", "", reply, False),
            tool_choice=model_settings.tool_choice,
            model=self.model if isinstance(self.model, str) else None,
            api=RESPONSES,
            cache_lifetime=seconds_in(field(model_settings, "prompt_cache_options", "ttl")),
            **options,
        )

        def send(
            method: Callable[..., Any], settings: ModelSettings, schema: object, request: Sendable
        ) -> Any:
            left_out = set(map(id, unselected(counted, schemas, request)))
            return method(
                system_instructions=request.system or system_instructions,
                input=request.messages,
                model_settings=settings,
                tools=[tool for tool in tools if id(tool) not in left_out],
                output_schema=schema,
                handoffs=handoffs,
                tracing=tracing,
                **rest,
            )

        model_settings = self._or_defaults(model_settings, rest.get("prompt"), bool(tools or handoffs))
        for_text = replace(model_settings, tool_choice=None)
        call_aside = partial(send, self._inner.get_response, for_text, None)
        call = partial(send, method, model_settings, output_schema)
        return ModelCall(self._setup, arguments, call, call_aside, partial(field, model_settings), _show)

    def _or_defaults(self, settings: ModelSettings, prompt: Any, has_tools: bool) -> ModelSettings:
        """The SDK gives an agent without settings its model's defaults only if it sees the model's name."""
        chosen = replace(settings, extra_args=None)  # the runner puts its own cache key there
        if not isinstance(self._model, str) or chosen != ModelSettings():
            return settings
        settings = (self.get_default_model_settings() or chosen).resolve(settings)
        return self._get_request_settings(
            settings, prompt=prompt, has_tools=has_tools, implicit_fields={"reasoning", "verbosity"}
        )

    def _options(self) -> dict[str, Any]:
        return {name: value() if callable(value) else value for name, value in self._chosen.items()}

    def _own_tool(self, tool: Any) -> FunctionTool:
        async def run(context: object, written: str) -> Any:
            try:
                arguments = json.loads(written or "{}")
            except ValueError:
                arguments = None
            if not isinstance(arguments, dict):
                return "Error: the arguments must be a JSON object."
            return await tool.ainvoke(arguments, tool_config(self._options()))

        parameters = parameters_of(tool)
        return FunctionTool(tool.name, tool.description, parameters, run, strict_json_schema=False)

    @cached_property
    def _inner(self) -> Model:
        """A name is looked up on first use, as the SDK does it, since that needs the API key."""
        return MultiProvider().get_model(self._model) if isinstance(self._model, str) else self._model

    # The rest of what the runner asks of a model is the inner one's to answer.

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._inner.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._inner.get_retry_advice(request)

    async def close(self) -> None:
        await self._inner.close()

    def _get_request_settings(self, settings: ModelSettings, **request: Any) -> ModelSettings:
        return self._inner._get_request_settings(settings, **request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)

    def _supports_default_prompt_cache_key(self) -> bool:
        return bool(getattr(self._inner, "_supports_default_prompt_cache_key", bool)())


def _show(turn: Turn, reply: Any) -> None:
    if not isinstance(reply, ModelResponse):  # an event of a stream
        turn.saw(getattr(reply, "response", None))
    elif reply.usage.input_tokens or reply.usage.output_tokens:  # zeros stand for no report
        turn.saw(reply)
    else:
        turn.used(None, response_id_in(reply))


def _schema(tool: Tool, pinned: bool) -> dict[str, Any]:
    if isinstance(tool, FunctionTool):
        return _function(tool.name, tool.description, tool.params_json_schema, pinned)
    # The provider writes a hosted tool's definition, and its settings may hold credentials.
    return {**(tool.tool_config if isinstance(tool, CustomTool) else {"type": tool.name}), PINNED: True}


def _function(name: str, description: str, parameters: dict[str, Any], pinned: bool) -> dict[str, Any]:
    schema = tool_schema(name, description, parameters, pinned)
    return {**schema.pop("function"), **schema}  # flat, as the Responses API has it

"""Middleware for LangChain's `create_agent`, alone or within a LangGraph graph."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.conversation.items import PINNED, fingerprint_of
from turnbudget.harness.request.call import CallArguments, Sendable
from turnbudget.harness.runtime import MEGABYTE, Cache
from turnbudget.harness.stores.base import SessionKey
from turnbudget.harness.turn.pipeline import Turn
from turnbudget.harness.wrap.sending import ModelCall, unforced
from turnbudget.integrations import from_extra, require_session, tool_config, tool_schema

with from_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.agents.structured_output import StructuredOutputError, ToolStrategy
    from langchain.tools import ToolRuntime
    from langchain_core.messages import BaseMessage
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool

    from turnbudget.harness.wrap.langchain import about_model, configured, for_plain_text, model_setting

__all__ = ["BudgetMiddleware"]

CACHED_BYTES = 40 * MEGABYTE
MESSAGE_BYTES = 1000  # beside its content


class BudgetMiddleware(AgentMiddleware[Any, Any, Any]):
    """Fits each model request with `builder`, and leaves the graph's state whole.

    List it last, so that it counts what other middleware adds. The run's `thread_id` is the session, and the
    builder's own tools are added to the agent. A model call may raise whatever `ContextBuilder.build` does.
    """

    def __init__(self, builder: ContextBuilder) -> None:
        super().__init__()
        self._setup = setup_of(builder)
        self._nested_requests = Cache[str, CallArguments](CACHED_BYTES)  # the last of each nested run
        self.tools = [self._in_agents_session(tool) for tool in builder.tools()]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        def call(turn: Turn) -> ModelResponse[Any]:
            with _billed_if_unparsed(turn):
                return handler(_fitted(request, turn))

        def call_aside(side: Sendable) -> Any:
            return handler(_for_text(request, side)).result[0]

        return self._prepare(request, call, call_aside).run_sync()  # type: ignore[no-any-return]

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        async def call(turn: Turn) -> ModelResponse[Any]:
            with _billed_if_unparsed(turn):
                return await handler(_fitted(request, turn))

        async def call_aside(side: Sendable) -> Any:
            return (await handler(_for_text(request, side))).result[0]

        return await self._prepare(request, call, call_aside).run()  # type: ignore[no-any-return]

    def _prepare(
        self,
        request: ModelRequest[Any],
        call: Callable[[Turn], Any],
        call_aside: Callable[[Sendable], Any],
    ) -> ModelCall:
        config = ensure_config()
        thread, options = configured(config, {}), _options(config, request.state["messages"])
        require_session(self._setup, options, "give the run a thread_id")
        if options != thread:  # a nested agent counts against its thread's limits
            options |= {
                "payer": SessionKey.of(thread["tenant"], thread["session"]),
                "may_share_session": True,
            }
        arguments = CallArguments(
            request.messages,
            tools=[*request.tools, *_reply_schemas(request.response_format)],
            system=request.system_message,
            reply_schema=request.model_settings.get("response_format"),
            tool_choice=request.tool_choice,
            **about_model(request.model, request.model_settings, self._setup),
            **options,
        )
        if arguments.may_share_session and self.tools:
            size = sum(len(str(message.content)) + MESSAGE_BYTES for message in request.messages)
            self._nested_requests.put(_run_of(config), arguments, size)
        setting = partial(model_setting, request.model, request.model_settings)
        return ModelCall(self._setup, arguments, call, call_aside, setting, _show)

    def _in_agents_session(self, tool: BaseTool) -> BaseTool:
        own: Any = tool

        def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            return own.func(self._tool_config(runtime), **arguments)

        async def arun(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            return await own.coroutine(self._tool_config(runtime), **arguments)

        return tool.model_copy(update={"func": run, "coroutine": arun})

    def _tool_config(self, runtime: ToolRuntime[Any, Any]) -> Any:
        """Parallel copies of a nested agent that open alike share a session, so each reads its own request.

        Other middleware may have changed that request, so the graph's state is only the fallback.
        """
        options = _options(runtime.config, runtime.state["messages"])
        if options == configured(runtime.config, {}):
            return tool_config(options)
        request = self._nested_requests.get(_run_of(runtime.config))
        return tool_config(options, request or CallArguments(runtime.state["messages"], runtime.tools))


def _parent_tasks(config: RunnableConfig) -> list[str]:
    """Each is a node's name and, after a colon, an id that is new each time that the node runs."""
    return str(config.get("configurable", {}).get("checkpoint_ns", "")).split("|")[:-1]


def _run_of(config: RunnableConfig) -> str:
    options = configured(config, {})
    return repr((options["tenant"], options["session"], _parent_tasks(config)))


def _options(config: RunnableConfig, messages: Sequence[BaseMessage]) -> dict[str, Any]:
    """A nested agent inherits the thread id but has a history of its own, so it gets a session of its own.

    That session must last while the history does. LangGraph's task ids do not: they are new each time
    that a node runs. So a node's agent is known by its place and its opening message, and only an
    agent that a tool starts, afresh on each call, by the task.
    """
    options, parents = configured(config, {}), _parent_tasks(config)
    if options["session"] is None or not parents:
        return options
    nodes = [parent.partition(":")[0] for parent in parents]
    calls = [parent for parent in parents if parent.startswith("tools:")]
    opening = next((message.content for message in messages if message.type != "system"), "")
    mark = fingerprint_of(repr((calls, opening)))[:12]
    return {**options, "session": "/".join([str(options["session"]), *nodes, mark])}


def _reply_schemas(response_format: Any) -> list[dict[str, Any]]:
    """Structured output, as tools. It takes about as much room when the provider enforces it instead."""
    if response_format is None:
        return []
    specs = ToolStrategy(getattr(response_format, "schema", response_format)).schema_specs
    return [  # LangChain's own name for an untitled schema is random, and would look like a new prefix
        tool_schema(spec.json_schema.get("title", "response"), spec.description, spec.json_schema, True)
        for spec in specs
    ]


def _fitted(request: ModelRequest[Any], turn: Sendable) -> ModelRequest[Any]:
    reply_schemas = (turn.arguments.tools or ())[len(request.tools) :]
    replies = [{key: value for key, value in schema.items() if key != PINNED} for schema in reply_schemas]
    tools = [tool for tool in turn.tools or () if tool not in replies]
    return request.override(messages=turn.messages, tools=tools, system_message=turn.system)


def _for_text(request: ModelRequest[Any], side: Sendable) -> ModelRequest[Any]:
    model, settings = for_plain_text(request.model), unforced(request.model_settings)
    return _fitted(request, side).override(
        model=model, tool_choice=None, response_format=None, model_settings=settings
    )


def _show(turn: Turn, response: ModelResponse[Any]) -> None:
    for message in response.result:
        turn.saw(message)


@contextlib.contextmanager
def _billed_if_unparsed(turn: Turn) -> Iterator[None]:
    try:
        yield
    except StructuredOutputError as error:
        turn.saw(error.ai_message)
        raise

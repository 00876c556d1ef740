"""Puts the builder in front of a function whose first argument, or `messages=`, is the history."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from turnbudget.harness.blocking import run_blocking
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.request import Given
from turnbudget.harness.turn import Begin, Turn


def wrap_function(
    function: Callable[..., Any], begin: Begin, session: str | None, tenant: str | None, scope: str | None
) -> Callable[..., Any]:
    async def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Turn, Callable[[], Any]]:
        if not args and "messages" not in kwargs:
            raise InvalidInput("pass the messages as the first argument, or as messages=")
        given = Given(
            kwargs["messages"] if "messages" in kwargs else args[0],
            tools=kwargs.get("tools") or None,
            system=(kwargs["system"] or "") if "system" in kwargs else None,
            records=kwargs.pop("records", None),
            reply_schema=kwargs.get("response_format") or None,
            tool_choice=kwargs.get("tool_choice"),
            scope=kwargs.pop("scope", scope),
        )
        turn = await begin(given, kwargs.pop("session", session), kwargs.pop("tenant", tenant))
        if "messages" in kwargs:
            kwargs["messages"] = turn.built.messages
        else:
            args = (turn.built.messages, *args[1:])
        if given.tools:
            kwargs["tools"] = turn.built.tools
        if turn.built.system:
            kwargs["system"] = turn.built.system
        return turn, functools.partial(function, *args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return _finish(*run_blocking(start(args, kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await _finish(*await start(args, kwargs))

    async def stream_async(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        chunks = _finish(*await start(args, kwargs))
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            await chunks.aclose()

    # SDKs hide async methods behind sync decorators, and an object may have an async __call__.
    inner = (function, inspect.unwrap(function), type(function).__call__)
    if any(map(inspect.isasyncgenfunction, inner)):
        return functools.wraps(function, updated=())(stream_async)
    is_async = any(map(inspect.iscoroutinefunction, inner))
    return functools.wraps(function, updated=())(call_async if is_async else call)


def _finish(turn: Turn, call: Callable[[], Any]) -> Any:
    """Calls the model, and closes the turn when the reply is complete: now, awaited or streamed."""
    try:
        reply = call()
    except BaseException as error:
        turn.close(error)
        raise
    if inspect.isawaitable(reply):
        return _awaited(turn, reply)
    if inspect.isasyncgen(reply):
        return _streamed_async(turn, reply)
    if inspect.isgenerator(reply):
        return _streamed(turn, reply)
    with turn:
        turn.saw(reply)
    return reply


async def _awaited(turn: Turn, pending: Awaitable[Any]) -> Any:
    async with turn:
        reply = await pending
        turn.saw(reply)
    return reply


def _streamed(turn: Turn, chunks: Iterator[Any]) -> Iterator[Any]:
    with turn:
        for chunk in chunks:
            turn.saw(chunk)
            yield chunk


async def _streamed_async(turn: Turn, chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    async with turn:
        async for chunk in chunks:
            turn.saw(chunk)
            yield chunk

"""Puts the builder in front of a function whose first argument, or `messages=`, is the history."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any

from turnbudget.harness import sending
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.request import Given, take_options
from turnbudget.harness.turn import Begin, Turn


def wrap_function(
    function: Callable[..., Any], begin: Begin, options: Mapping[str, Any]
) -> Callable[..., Any]:
    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Begin, Given, Callable[[Turn], Any]]:
        if not args and "messages" not in kwargs:
            raise InvalidInput("pass the messages as the first argument, or as messages=")
        given = Given(
            kwargs["messages"] if "messages" in kwargs else args[0],
            tools=kwargs.get("tools") or None,
            system=(kwargs["system"] or "") if "system" in kwargs else None,
            reply_schema=kwargs.get("response_format") or None,
            tool_choice=kwargs.get("tool_choice"),
            model=kwargs["model"] if isinstance(kwargs.get("model"), str) else None,
            **take_options(kwargs, options),
        )

        def call(turn: Turn) -> Any:
            built, named = turn.built, dict(kwargs)
            if given.tools:
                named["tools"] = built.tools
            if built.system:
                named["system"] = built.system
            if "messages" in named:
                return function(*args, **{**named, "messages": built.messages})
            return function(built.messages, *args[1:], **named)

        return begin, given, call

    def call(*args: Any, **kwargs: Any) -> Any:
        return _finish(*sending.send_sync(*prepare(args, kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        turn, reply = await sending.send(*prepare(args, kwargs))
        return _finish(turn, reply) if inspect.isasyncgen(reply) else await _closed(turn, reply)

    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with closing(sending.stream_sync(*prepare(args, kwargs))) as chunks:
            for turn, chunk in chunks:
                turn.saw(chunk)
                yield chunk

    async def stream_async(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(sending.stream(*prepare(args, kwargs))) as chunks:
            async for turn, chunk in chunks:
                turn.saw(chunk)
                yield chunk

    # SDKs hide async methods behind sync decorators, and an object may have an async __call__.
    inner = (function, inspect.unwrap(function), type(function).__call__)
    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.isasyncgenfunction, stream_async),
        (inspect.iscoroutinefunction, call_async),
        (inspect.isgeneratorfunction, stream),
    ]
    wrapper = next((wrapper for is_kind, wrapper in kinds if any(map(is_kind, inner))), call)
    return functools.wraps(function, updated=())(wrapper)


def _finish(turn: Turn, reply: Any) -> Any:
    """Closes the turn when the reply is complete: a plain function may hand on one that is not."""
    if inspect.isawaitable(reply):
        return _closed(turn, reply)
    if inspect.isasyncgen(reply):
        return _streamed_async(turn, reply)
    if inspect.isgenerator(reply):
        return _streamed(turn, reply)
    with turn:
        turn.saw(reply)
    return reply


async def _closed(turn: Turn, reply: Awaitable[Any] | Any) -> Any:
    async with turn:
        reply = await reply if inspect.isawaitable(reply) else reply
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

"""One call of a chat API: its request is fitted and sent, and its reply is passed on as it comes."""

import asyncio
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx
from starlette.requests import Request
from starlette.types import Send

from turnbudget.harness.errors import InvalidInput, LimitReached, StoreUnavailable, TurnBudgetError
from turnbudget.harness.formats.native import json_object
from turnbudget.harness.formats.replies import answer_in
from turnbudget.harness.proxy import client, sessions
from turnbudget.harness.proxy.options import Options
from turnbudget.harness.proxy.recall import Recall
from turnbudget.harness.proxy.upstream import (
    Upstream,
    UpstreamUnreachable,
    body_bytes,
    break_off,
    headers_for_upstream,
    send_body,
    send_head,
)
from turnbudget.harness.runtime import in_thread
from turnbudget.harness.turn.pipeline import Turn
from turnbudget.harness.turn.setup import Setup
from turnbudget.harness.wrap.api import Body, HttpApi
from turnbudget.harness.wrap.sending import ModelCall
from turnbudget.harness.wrap.streams import HttpWatcher

# These describe the client's bytes, and so not a body that we write.
_OF_THE_BYTES = ("content-encoding", "content-md5", "content-digest", "digest")


class UpstreamError(Exception):
    """The provider's refusal. `sending` tells from its status and body whether a smaller request may do."""

    def __init__(self, reply: httpx.Response, content: bytes) -> None:
        super().__init__(f"the provider answered with status {reply.status_code}")
        self.reply, self.content = reply, content
        self.status_code, self.body = reply.status_code, content.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            self.body = str(json.loads(content))  # some servers escape the > in "9 tokens > 8 maximum"


class NotCalledInShadow(Exception):
    """A shadow makes no model call of its own, since that would be paid for."""


@dataclass
class Exchange:
    setup: Setup
    upstream: Upstream
    options: Options
    recall: Recall
    api: HttpApi
    request: Request
    url: httpx.URL
    sent: bytes  # by the client

    def __post_init__(self) -> None:
        self._body: Body = {}
        self._as_it_came = self.options.shadow  # the client's own bytes are sent, and not the fitted request
        self._added: Body = {}  # to a stream's body, so that the provider reports its usage

    async def answer(self, send: Send) -> None:
        try:
            call = await in_thread(self._model_call)
            turn, reply = await call.open()
        except UpstreamError as error:
            await send_head(send, error.reply, _outdated_headers(error.reply))
            await send_body(send, error.content, last=True)
        except Exception as error:
            if self._is_sent_despite(error):
                await self.upstream.relay(self.request, self.url, self.sent, send)
            elif isinstance(error, TurnBudgetError):
                is_stream = bool(self._body.get("stream"))
                refusal = client.response_to(error, self.request.headers, self.api, is_stream)
                await refusal(self.request.scope, self.request.receive, send)
            else:
                raise
        else:
            await self._pass_on(turn, reply, send)

    def _is_sent_despite(self, error: Exception) -> bool:
        """A request that goes as it came is sent even if its build fails, but past a limit only in shadow."""
        if isinstance(error, LimitReached):
            return self.options.shadow
        return self._as_it_came and not isinstance(error, UpstreamUnreachable)

    def _model_call(self) -> ModelCall:
        headers, options = self.request.headers, self.options
        encoding = headers.get("content-encoding", "")
        self._body = body = client.parsed(self.sent, encoding, self.api, options.most_bytes)
        caller = sessions.caller_of(headers, self.request.query_params, body, options)
        call = self.api.call(self.setup, body, caller.as_options(), self._post, self._post_aside)
        arguments = call.arguments
        # The builder will run into the same fault, and then names it and writes it to the ledger.
        with suppress(InvalidInput, StoreUnavailable):
            if isinstance(arguments.messages, list):
                arguments = self.recall.answered(arguments) if options.recall else arguments
                arguments = sessions.placed(self.setup.store, caller, arguments)
        self._as_it_came |= arguments.sent_regardless
        return replace(call, arguments=arguments)

    async def _post(self, turn: Turn, fitted: Body) -> httpx.Response:
        is_unchanged = fitted == self._body
        if is_unchanged or self._as_it_came:
            turn.went_untrimmed = not is_unchanged
            reply = await self._open(self.sent)
        else:
            self._added = self.api.to_ask_for_usage(fitted) if fitted.get("stream") else {}
            reply = await self._open(body_bytes(fitted | self._added), *_OF_THE_BYTES)
        # A request that goes as it came is not to be tried again, and its refusal says nothing of ours.
        return reply if self._as_it_came else await self._unless_refused(reply)

    async def _post_aside(self, body: Body) -> Any:
        if self.options.shadow:
            raise NotCalledInShadow
        if is_stream := self._body.get("stream"):  # some servers refuse any request that is not streamed
            body = {**body, "stream": True, **self.api.usage_request}
        reply = await self._open(body_bytes(body), *_OF_THE_BYTES, "idempotency-key")
        content = await self.upstream.whole(await self._unless_refused(reply))
        if not is_stream:
            return json.loads(content)
        events = (line.removeprefix(b"data:") for line in content.splitlines() if line.startswith(b"data:"))
        return answer_in(map(json_object, events))

    async def _open(self, body: bytes, *without: str) -> httpx.Response:
        headers = headers_for_upstream(self.request, (*without, "accept-encoding"))
        headers.append((b"accept-encoding", b"identity"))  # since the usage is read from the reply
        return await self.upstream.open("POST", self.url, headers, body)

    async def _unless_refused(self, reply: httpx.Response) -> httpx.Response:
        if not reply.is_success:
            raise UpstreamError(reply, await self.upstream.whole(reply))
        return reply

    async def _pass_on(self, turn: Turn, reply: httpx.Response, send: Send) -> None:
        """The turn is closed before the last bytes go, so that the client's next turn knows its usage."""
        kind = reply.headers.get("content-type")
        events = "text/event-stream" in kind if kind else bool(self._body.get("stream"))
        hide_usage = events and bool(self._added)
        watcher = HttpWatcher(turn, events, hide_usage)
        outdated = ("content-length", "content-encoding") if hide_usage else _outdated_headers(reply)
        failure: BaseException | None = None if reply.is_success else UpstreamError(reply, b"")
        held = b""
        try:
            await send_head(send, reply, outdated)
            async for chunk in self.upstream.chunks(reply, unpacked=True):
                chunk = watcher.feed(chunk)
                if not events:  # only when it ends can we tell which byte was the last
                    chunk, held = held + chunk[:-1], chunk[-1:]
                elif watcher.complete or watcher.failure:
                    await _record(watcher, failure)
                await send_body(send, chunk)
            held += b"".join(watcher.end())
        except UpstreamUnreachable as error:
            failure = error
            return break_off(error)
        finally:
            await asyncio.shield(asyncio.gather(reply.aclose(), _record(watcher, failure)))
        return await send_body(send, held, last=True)


async def _record(watcher: HttpWatcher, error: BaseException | None) -> None:
    try:
        await watcher.aclose(error)
    except Exception as fault:  # the client must not lose a reply that is paid for
        warnings.warn(f"a turn is missing from the ledger ({type(fault).__name__})", stacklevel=1)


def _outdated_headers(reply: httpx.Response) -> tuple[str, ...]:
    """A server may pack its reply although it was asked not to. It is passed on unpacked."""
    is_packed = reply.headers.get("content-encoding", "identity") != "identity"
    return ("content-length", "content-encoding") if is_packed else ()

"""The connection to the provider. Its address comes from the options, and nothing in a request changes it."""

import json
import re
import warnings
from collections.abc import AsyncIterator, Collection, Iterable
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx
from starlette.requests import Request
from starlette.types import Send

from turnbudget.harness.proxy.client import Refused
from turnbudget.harness.proxy.options import is_loopback
from turnbudget.harness.wrap.api import Body

RawHeaders = list[tuple[bytes, bytes]]

CONNECT_SECONDS = 10  # there is no other timeout: a model may think for long, and the client has its own
IDLE_CONNECTIONS = 20
_OWN_HEADERS = b"x-turnbudget-"  # none that starts so goes to the provider
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
_STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')
_VERSION = b"/v1"
# These are about one connection, and not about the message.
_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
}


class UpstreamUnreachable(Refused):
    def __init__(self, message: str) -> None:
        super().__init__(502, message)


class Upstream:
    def __init__(self, url: str) -> None:
        self._url = httpx.URL(url)
        self._base_path = self._url.raw_path.rstrip(b"/")
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=IDLE_CONNECTIONS),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),  # one caller's are not kept
            trust_env=not is_loopback(self._url.host),  # HTTPS_PROXY is not meant for this machine
        )

    def url_for(self, request: Request) -> httpx.URL:
        """The request's path and query, under the upstream's path. A `/v1` that both have counts once."""
        path, query = request.scope["raw_path"], request.scope["query_string"]
        if not path.startswith(b"/") or ".." in request.scope["path"].replace("\\", "/").split("/"):
            raise Refused(400, "the path must start with / and cannot hold ..")
        base = self._base_path.removesuffix(_VERSION) if path.startswith(_VERSION + b"/") else self._base_path
        try:
            return self._url.copy_with(raw_path=base + path + (b"?" + query if query else b""))
        except (httpx.InvalidURL, ValueError):
            raise Refused(400, "the path is not that of a URL") from None

    async def open(self, method: str, url: httpx.URL, headers: RawHeaders, body: bytes) -> httpx.Response:
        """The response, with its body yet to be read. The caller closes it."""
        # Made by hand, since the client would add headers of its own.
        timeout = {"timeout": self._client.timeout.as_dict()}
        request = httpx.Request(method, url, headers=headers, content=body, extensions=timeout)
        try:
            return await self._client.send(request, stream=True)
        except httpx.RequestError as error:
            raise self._unreachable(error) from None

    async def chunks(self, reply: httpx.Response, unpacked: bool) -> AsyncIterator[bytes]:
        try:
            async for chunk in reply.aiter_bytes() if unpacked else reply.aiter_raw():
                yield chunk
        except httpx.RequestError as error:
            raise self._unreachable(error) from None

    async def whole(self, reply: httpx.Response) -> bytes:
        try:
            return b"".join([chunk async for chunk in self.chunks(reply, unpacked=True)])
        finally:
            await reply.aclose()

    async def relay(self, request: Request, url: httpx.URL, body: bytes, send: Send) -> None:
        """Passes a request and its reply on, without looking into either."""
        reply = await self.open(request.method, url, headers_for_upstream(request), body)
        try:
            await send_head(send, reply)
            async for chunk in self.chunks(reply, unpacked=False):
                await send_body(send, chunk)
        except UpstreamUnreachable as error:
            return break_off(error)
        finally:
            await reply.aclose()
        return await send_body(send, b"", last=True)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _unreachable(self, error: httpx.RequestError) -> UpstreamUnreachable:
        # Only the system's own words are safe to repeat. Those of the HTTP library may quote a header.
        cause = f": {error}" if isinstance(error, httpx.NetworkError) and str(error) else ""
        place = self._url.netloc.decode()
        return UpstreamUnreachable(f"the connection to {place} failed ({type(error).__name__}{cause})")


def body_bytes(body: Body) -> bytes:
    text = _ENCODER.encode(body)
    if "Infinity" in text:  # which is not JSON, but is how Python writes a number too large for a float
        text = _STRING_OR_INFINITY.sub(lambda found: found[1] or "1e999", text)
    # Half of a surrogate pair, as JavaScript leaves when it cuts a string, comes out as its JSON escape.
    return text.encode(errors="backslashreplace")


def headers_for_upstream(request: Request, without: Collection[str] = ()) -> RawHeaders:
    headers = _passed_on(request.headers.raw, {"host", "content-length", "expect", *without})
    return [(name, value) for name, value in headers if not name.startswith(_OWN_HEADERS)]


async def send_head(send: Send, reply: httpx.Response, without: Collection[str] = ()) -> None:
    headers = _passed_on(reply.headers.raw, without)
    await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})


async def send_body(send: Send, chunk: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": chunk, "more_body": not last})


def break_off(error: UpstreamUnreachable) -> None:
    """For a reply that has begun. The server closes one that is left unfinished, so the client can tell."""
    warnings.warn(f"a reply broke off: {error}", stacklevel=1)


def _passed_on(headers: Iterable[tuple[bytes, bytes]], without: Collection[str]) -> RawHeaders:
    named = [(name.lower(), value) for name, value in headers]
    dropped = {name.encode() for name in (*_HOP_BY_HOP, *without)}
    for name, value in named:
        if name == b"connection":  # it lists more headers of that kind
            dropped.update(listed.strip() for listed in value.lower().split(b","))
    return [(name, value) for name, value in named if name not in dropped]

"""What is known of one API: where its body holds the conversation, and how it words an error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnbudget.harness.formats.adapters.openai_responses import server_history_error
from turnbudget.harness.request.call import REPLY_LIMITS as REPLY_LIMITS
from turnbudget.harness.request.call import CallArguments, Sendable, SideRequest

Body = dict[str, Any]


class Fault(NamedTuple):
    """An error of ours, to be worded as the provider would."""

    status: int
    message: str
    sizes: tuple[int, int] | None = None  # of a request that is too long: what it needs, and the most allowed


@dataclass(frozen=True)
class Api:
    path: str
    read: Callable[[Body], CallArguments]
    write: Callable[[Body, Sendable], Body]
    for_plain_text: Callable[[Body], Body]  # without what would shape a side call's reply
    error: Callable[[Fault], Body]
    usage_request: Body | None = None  # what a stream must ask for in order to be told its usage
    overflow_events: Callable[[Fault], list[Body]] | None = None  # where a stream is refused in its events

    def side_body(self, body: Body, side: SideRequest) -> Body:
        """Asks for a whole reply in plain JSON, however the caller wants its own."""
        return without(self.for_plain_text(self.write(body, side)), "stream", "stream_options")

    def to_ask_for_usage(self, body: Body) -> Body:
        """What to add to the body of a stream. Nothing, if the caller has made its own choice."""
        return self.usage_request if self.usage_request and body.keys().isdisjoint(self.usage_request) else {}


def api_at(path: str, apis: Iterable[Api]) -> Api | None:
    """By the end of the path, since gateways put their own names before it."""
    return next((api for api in apis if f"/{path.strip('/')}".endswith(api.path)), None)


def without(body: Body, *names: str) -> Body:
    return {name: value for name, value in body.items() if name not in names}


def with_tools(body: Body, turn: Sendable, key: str = "tools") -> Body:
    """Providers refuse an empty list of tools, and a choice among none."""
    if not body.get(key):
        return body
    if turn.tools:
        return {**body, key: turn.tools}
    return without(body, key, "tool_choice", "function_call", "parallel_tool_calls")


def held_by_server(name: str) -> CallArguments:
    """A request whose history cannot be read. It fails within its turn, so the ledger shows it."""

    def history() -> Iterator[Any]:
        raise server_history_error(name)
        yield

    return CallArguments(history())  # type: ignore[arg-type]

"""`turnbudget serve` and `turnbudget run`: the proxy, by itself or for one command."""

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import typer

from turnbudget.cli.options import STORE_VARIABLE, Budget, PolicySpec, Reserve, with_groups
from turnbudget.harness.builder import ContextBuilder, setup_of
from turnbudget.harness.display import counted, percent, printable
from turnbudget.harness.errors import InvalidInput, StoreUnavailable
from turnbudget.harness.ledger.entry import LedgerEntry
from turnbudget.harness.prices import PUBLISHED, Prices
from turnbudget.harness.proxy.launching import ClientApi, program_of, providers_at
from turnbudget.harness.proxy.options import MOST_MEGABYTES, SECRET_VARIABLE, TOKEN_VARIABLE, Options
from turnbudget.harness.reports.rows import LedgerRow
from turnbudget.harness.reports.summary import summary_in_words, summary_of
from turnbudget.harness.reports.tables import LedgerTables
from turnbudget.harness.runtime import MEGABYTE, Lock
from turnbudget.harness.spending import Limits
from turnbudget.harness.stores.base import SessionKey
from turnbudget.playbook.playbook import Playbook

if TYPE_CHECKING:
    from turnbudget.harness.proxy.server import Server

EXTRA = ("httpx", "mcp", "starlette", "uvicorn", "zstandard")
DEFAULT_PORT = 8787
NOT_RUNNABLE, NOT_FOUND = 126, 127
# Found by name, since Windows lacks most. The terminal itself sends those from keys to the child.
_FROM_KEYS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGQUIT")]
_PASSED_ON = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")]


@dataclass(frozen=True)
class ProxySettings:
    """Each field is an option of both commands."""

    budget: Budget
    policy: PolicySpec
    upstream: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The base URL that the client had. `run` knows some clients' own."),
    ] = None
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Change nothing, and only write what would have been cut.")
    ] = False
    recall: Annotated[
        bool | None,
        typer.Option(help="Offer the recall tool over MCP. By default, to clients that `run` knows."),
    ] = None
    counter: Annotated[
        str | None,
        typer.Option(help="What counts the tokens. By default, the model that each request names."),
    ] = None
    reserve: Reserve = 0
    compact_at: Annotated[float, typer.Option(help="The share of the budget at which the policy acts.")] = 1.0
    cache_markers: Annotated[
        bool | None,
        typer.Option(help="Mark requests for the prompt cache. By default, where a model needs it."),
    ] = None
    keep_thinking: Annotated[bool, typer.Option("--keep-thinking", help="Leave signed thinking in.")] = False
    ledger: Annotated[Path | None, typer.Option(help="Append each turn's entry to this file.")] = None
    ledger_text: Annotated[
        bool, typer.Option("--ledger-text", help="Put the text of changed items in the ledger.")
    ] = False
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Put this label on each entry; may be repeated."),
    ] = None
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar=STORE_VARIABLE, help="An SQL store for the sessions."),
    ] = None
    expire_after: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Forget a session that is idle for so long.")
    ] = None
    stateless_on_outage: Annotated[
        bool, typer.Option("--stateless-on-outage", help="Go on without the store if it is out of reach.")
    ] = False
    playbook: Annotated[Path | None, typer.Option(help="Add its rules to the system text.")] = None
    scope: Annotated[str | None, typer.Option(help="Selects its rules, unless a request names one.")] = None
    max_turns: Annotated[int | None, typer.Option(min=0, help="A session's limit on model calls.")] = None
    max_tokens: Annotated[int | None, typer.Option(min=0, help="Its limit on tokens, in and out.")] = None
    max_cost: Annotated[float | None, typer.Option(min=0, help="Its limit on cost, by --prices.")] = None
    prices: Annotated[
        str | None,
        typer.Option(
            help="'published', or the prices of a million tokens as "
            "INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE[,CACHE_WRITE_1H]]]."
        ),
    ] = None
    max_body: Annotated[
        int, typer.Option(metavar="MB", min=1, help="The largest request, packed or unpacked.")
    ] = MOST_MEGABYTES
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Admit requests with this Origin; may be repeated."),
    ] = None

    def server(
        self,
        port: int,
        host: str = "127.0.0.1",
        allowed_hosts: Sequence[str] = (),
        token: str | None = None,
        summary: "RunSummary | None" = None,
    ) -> "Server":
        if missing := [name for name in EXTRA if not importlib.util.find_spec(name)]:
            raise InvalidInput(f"the proxy needs {', '.join(missing)}: install the 'proxy' extra")
        if self.upstream is None:
            raise InvalidInput("give --upstream: the base URL that the client had before")
        options = Options(
            self.upstream,
            host,
            shadow=self.shadow,
            recall=bool(self.recall),
            scope=self.scope,
            most_bytes=self.max_body * MEGABYTE,
            allowed_hosts=allowed_hosts,
            allowed_origins=self.allow_origin or (),
            token=token,
            secret=self._secret(has_tenants=token is not None),
            on_unfitted=summary.unfitted.append if summary else _warn_of_unfitted,
        )
        from turnbudget.harness.proxy.server import Server

        builder = ContextBuilder(
            self.budget,
            self.policy,
            counter=self.counter,
            reserve=self.reserve,
            compact_at=self.compact_at,
            # A shadow sends no rule, so it must not count one as used.
            playbook=Playbook(self.playbook, journal=not self.shadow) if self.playbook else None,
            store=self.store,
            expire_after=self.expire_after,
            stateless_on_outage=self.stateless_on_outage,
            limits=self._limits(),
            prices=_read_prices(self.prices),
            ledger=self.ledger,
            ledger_text=self.ledger_text,
            labels=dict(map(_read_label, self.label or ())),
            on_turn=summary.add if summary else None,
            keep_thinking=self.keep_thinking,
            cache_markers=self.cache_markers,
        )
        self._check_store(builder)
        return Server(builder, options, port)

    def _check_store(self, builder: ContextBuilder) -> None:
        """Deleting an unknown session needs the same rights as a write, and leaves nothing behind."""
        try:
            setup_of(builder).store.delete(SessionKey(None, secrets.token_hex()))
        except StoreUnavailable as outage:
            if not self.stateless_on_outage or self._limits():  # a limit cannot be kept without the store
                raise StoreUnavailable(f"the proxy cannot start: {outage}") from None
            warnings.warn(f"requests are fitted without sessions for now: {outage}", stacklevel=1)

    def _secret(self, has_tenants: bool) -> str:
        """A random one will do without a store, since no tenant then outlives the process."""
        given = os.environ.get(SECRET_VARIABLE)
        if not given and self.store and has_tenants:
            raise InvalidInput(
                f"with --store, a token needs {SECRET_VARIABLE}: "
                "a random text that is the same for every worker, and after a restart"
            )
        return given or secrets.token_hex()

    def _limits(self) -> Limits | None:
        limits = Limits(turns=self.max_turns, tokens=self.max_tokens, cost=self.max_cost)
        return None if limits == Limits() else limits


def _read_label(given: str) -> tuple[str, str]:
    name, has_value, value = given.partition("=")
    if not has_value:
        raise InvalidInput(f"--label must be NAME=VALUE, as in release=1.4, not {given!r}")
    return name, value


def _read_prices(given: str | None) -> Any:
    if given is None or given == PUBLISHED:
        return given
    names, amounts = list(Prices.model_fields), given.split(",")
    try:
        return Prices(**dict(zip(names[: len(amounts)], map(float, amounts), strict=True)))
    except (TypeError, ValueError):
        raise InvalidInput(f"--prices must be {PUBLISHED}, or two to five prices such as 3,15,0.3") from None


@with_groups
def serve(
    settings: ProxySettings,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(help=f"The address to listen on. Any but loopback needs {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name by which clients reach it; may be repeated."),
    ] = None,
) -> None:
    """Fit the requests of any OpenAI or Anthropic client that has this server as its base URL."""
    server = settings.server(port, host, allow_host or (), os.environ.get(TOKEN_VARIABLE) or None)
    upstream = str(settings.upstream)
    doing = "Changing nothing in" if settings.shadow else "Fitting"
    _say(f"Listening on {server.url}. {doing} requests to {upstream}")
    # Never advise both, since each redirected client sends its key to this upstream.
    choices = providers_at(upstream) or ClientApi
    _say("  " + " or ".join(f"{p.variable}={p.base_url(server.url, upstream)}" for p in choices))
    if settings.recall:
        _say(f"  MCP server for recall: {server.url}/mcp")
    with contextlib.suppress(KeyboardInterrupt):
        server.run()


@with_groups
def run(
    settings: ProxySettings,
    command: Annotated[list[str], typer.Argument(help="After --, the agent and its arguments.")],
    api: Annotated[
        ClientApi | None,
        typer.Option(help="Whose base URL to set. By default, the one that is the upstream now."),
    ] = None,
) -> None:
    """Run a command with its base URL set to a proxy of its own, and sum up what that did."""
    if not (shutil.which(command[0]) or Path(command[0]).exists()):
        _say(f"error: cannot run {command[0]}: No such file or directory")
        raise typer.Exit(NOT_FOUND)
    program, summary = program_of(command, settings.upstream, api), RunSummary()
    recall = program.takes_recall and not settings.shadow if settings.recall is None else settings.recall
    server = replace(settings, upstream=program.upstream, recall=recall).server(0, summary=summary)
    with server.in_background(), tempfile.TemporaryDirectory() as scratch:
        launch = program.launch(server.url, f"{server.url}/mcp" if recall else None, Path(scratch))
        environment = {**_inherited(server.url), **launch.environment, "TURNBUDGET_URL": server.url}
        status = _status_of([program.name, *launch.arguments], environment)
    for line in summary.lines(settings.shadow):
        _say(f"turnbudget: {line}")
    raise typer.Exit(status)


def _inherited(proxy: str) -> dict[str, str]:
    """Agents show their environment to their model, so the proxy's secrets stay out of it."""
    kept = {
        name: value for name, value in os.environ.items() if name not in (SECRET_VARIABLE, STORE_VARIABLE)
    }
    relays = getproxies_environment()
    if relays.keys() & {"http", "https", "all"} and relays.get("no") != "*":
        # The SDKs would send even a request for loopback there, with its key in plain HTTP.
        for name in ("no_proxy", "NO_PROXY"):
            listed = kept.get(name) or relays.get("no")
            kept[name] = ",".join(filter(None, (listed, urlsplit(proxy).hostname)))
    return kept


def _status_of(command: Sequence[str], environment: dict[str, str]) -> int:
    """Runs the command to its end. The status is as a shell would give it."""
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        _say(f"error: cannot run {command[0]}: {error.strerror}")
        raise typer.Exit(NOT_RUNNABLE) from None
    # The child may go on after any of these, and then still needs the proxy.
    handlers = {each: signal.signal(each, signal.SIG_IGN) for each in _FROM_KEYS}
    handlers |= {each: signal.signal(each, lambda got, _: child.send_signal(got)) for each in _PASSED_ON}
    try:
        status = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _unfitted(path: str) -> str:
    return f"passed unfitted to {path}, which is not of an API that the proxy fits"


def _warn_of_unfitted(path: str) -> None:
    warnings.warn(f"a chat request {_unfitted(path)}", stacklevel=1)


def _say(line: str) -> None:
    typer.echo(printable(line), err=True)  # standard output is the child's


class RunSummary:
    """The few lines with which `run` ends."""

    def __init__(self) -> None:
        self._lock, self._ledger = Lock(), LedgerTables()
        self.unfitted: list[str] = []  # the path of each chat request that was only relayed

    def add(self, entry: LedgerEntry) -> None:
        with self._lock:
            self._ledger.add(LedgerRow(entry, entry.turn))

    def lines(self, shadow: bool) -> list[str]:
        """No entry can be added after this."""
        with self._lock, self._ledger as ledger:
            summary = summary_of(ledger)
            billed = ledger.sums(given="input_tokens", read="cache_read_tokens")
        unfitted = [
            f"{counted(count, 'chat request')} {_unfitted(path)}."
            for path, count in Counter(self.unfitted).items()
        ]
        if not (requests := summary["turns"] + sum(summary["other_entries"].values())):
            return unfitted or ["no request came to be fitted. Does the command have a base URL of its own?"]
        said, sizes = summary_in_words(summary), summary["sizes"]
        lines = [
            f"{counted(requests, 'request')} in {counted(summary['sessions'], 'session')}, "
            f"{counted(summary['rewrites'], 'rewrite')}, {counted(summary['cache_breaks'], 'cache break')}.",
            *unfitted,
        ]
        if sizes["untrimmed"]:
            sent = "would have sent" if shadow else "sent"
            lines.append(f"{sent} {sizes['sent']:,} of {sizes['untrimmed']:,} {sizes['unit']}.")
        if billed["given"]:
            cached = percent(billed["read"] / billed["given"])
            lines.append(
                f"the provider billed {billed['given']:,} tokens of input, {cached} of them from its cache."
            )
        lines += filter(None, [said["savings"], said["cost"] and f"cost, by your prices: {said['cost']}."])
        lines += (f"{name}: {counted(count, 'request')}." for name, count in summary["problems"].items())
        unread = (each for each in summary["advice"] if each["code"] == "cache_unread")
        return lines + [f"{each['title']}. {each['detail']}" for each in unread]

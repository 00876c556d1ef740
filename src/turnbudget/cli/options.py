"""The options that several commands share, most of which name a chat model, and how they are read."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.policy import needs_model

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

    from turnbudget.evals.models import ChatReader

DEFAULT_CACHE = Path(".turnbudget_cache")
STORE_VARIABLE = "TURNBUDGET_STORE"

Budget = Annotated[int, typer.Option(help="The most that a request and the reserve may take.")]
PolicySpec = Annotated[str, typer.Option(help="A name, or a chain such as 'mask(keep=2)+summary'.")]
CounterName = Annotated[str, typer.Option(help="estimate, chars, a model, an encoding or a tokenizer.")]
Reserve = Annotated[int, typer.Option(help="Room for the reply.")]
BaseUrl = Annotated[
    str | None, typer.Option("--base-url", metavar="URL", help="The server of a provider:model.")
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Ask the model every time, and keep no reply.")]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets commands share options: for a parameter that is a dataclass, typer is shown its fields."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name]).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    by_keyword = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shown]
    call.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    return call


def as_typed(*options: tuple[str, object]) -> list[str]:
    """Each option that has a value, as the words of a command line."""
    return [word for name, value in options if value is not None for word in (name, str(value))]


@dataclass(frozen=True)
class ModelOptions:
    """The chat model that a command names, if any."""

    name: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="A chat model: provider:model, or MODULE:NAME."),
    ] = None
    base_url: BaseUrl = None
    window: Annotated[
        int | None,
        typer.Option("--model-window", min=1, help="Its window in tokens, if its profile has none."),
    ] = None
    cache: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help=f"Keeps its replies. By default {DEFAULT_CACHE}.")
    ] = None
    no_cache: NoCache = False

    def chat(self, option: str = "--model") -> "BaseChatModel | None":
        """None without a name, which `resolve` takes too. `option` is the one that gave the name."""
        if self.cache and self.no_cache:
            raise InvalidInput("give --cache or --no-cache, not both")
        if self.name is None:
            if needless := as_typed(("--base-url", self.base_url), ("--model-window", self.window)):
                raise InvalidInput(f"{needless[0]} needs {option}")
            return None
        from turnbudget.evals.models import load_model  # slow to import

        cache = None if self.no_cache else self.cache or DEFAULT_CACHE
        return load_model(self.name, self.base_url, cache, window=self.window, option=option)

    def load(self, policies: Iterable[str]) -> "BaseChatModel | None":
        """Warns if none of these policies will ask it, as plain `auto` does not."""
        if self.name is not None and not any(map(needs_model, policies)):
            advice = "write the policy as auto(model='same') or summarize"
            warnings.warn(f"no policy here asks {self.name}; {advice}", stacklevel=1)
        return self.chat()

    def reader(self, option: str = "--model", **settings: Any) -> "ChatReader | None":
        from turnbudget.evals.models import ChatReader

        chat = self.chat(option)
        return None if chat is None else ChatReader(chat, str(self.name), **settings)

    def reader_unless_flan_t5(self, **settings: Any) -> "ChatReader | None":
        if not names_a_flan_t5(self.name or ""):
            return self.reader(**settings)
        if self.base_url or self.window:
            raise InvalidInput(
                f"--base-url and --model-window are for a chat model, and {self.name} runs here"
            )
        return None

    def as_typed(self) -> list[str]:
        """For a page that may be shared, so without the password or key that an address may hold."""
        url = urlsplit(self.base_url or "")
        address = self.base_url and f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        finding = as_typed(("--model", self.name), ("--base-url", address))
        return finding + as_typed(("--model-window", self.window), ("--cache", self.cache))


def names_a_flan_t5(name: str) -> bool:
    """Whether a `--model` is a folder or a hub name, such as google/flan-t5-base, and so no chat model."""
    return bool(name) and (Path(name).is_dir() or ("/" in name and ":" not in name))

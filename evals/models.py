"""The chat model that a command names: loading it, and putting prompts to it."""

import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from turnbudget.evals.reply_cache import ReplyCache
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.policies._summaries.model import encodable

_FORMS = "give MODULE:NAME, as in my_models:chat, or provider:model, as in openai:gpt-5"
_KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}


class ModelFailed(TurnBudgetError):
    """The model raised an error in place of a reply. That says nothing of a policy, so it is no miss."""


class NamedModel(NamedTuple):
    name: str
    """As the command line gave it."""
    chat: BaseChatModel

    async def replies(self, inputs: Sequence[LanguageModelInput], at_once: int = 4) -> list[AIMessage]:
        """A reply to each input. Raises `ModelFailed` once all calls have ended, so the others are cached."""
        # A log may hold text that was cut inside an emoji.
        sendable = [encodable(each) if isinstance(each, str) else each for each in inputs]
        replies = await self.chat.abatch(sendable, {"max_concurrency": at_once}, return_exceptions=True)
        for reply in replies:
            if isinstance(reply, Exception):
                raise ModelFailed(f"{self.name} failed: {type(reply).__name__}: {reply!s:.300}") from reply
        return replies


def load_model(
    spec: str,
    base_url: str | None = None,
    cache: Path | None = None,
    *,
    window: int | None = None,
    option: str = "--model",
) -> BaseChatModel:
    """The LangChain chat model that `spec` names.

    Args:
        spec: `provider:model` if it starts with one of LangChain's providers, unless that is also a module
            of the current folder. Otherwise `MODULE:NAME`, of a chat model or of what makes one when called.
        base_url: The address of the provider's server, such as a local one.
        cache: The folder that keeps the replies. Without it, every call reaches the model.
        window: The tokens that the model takes, in place of what its profile says.
        option: The one that gave `spec`, for an error to name.

    Raises:
        InvalidInput: The model, or a package that it needs, cannot be loaded.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # an installed command does not look there
    if _names_a_provider(spec):
        model = _from_provider(spec, base_url, option)
    else:
        model = _from_module(spec, option)
        if base_url is not None:
            raise InvalidInput(
                f"--base-url goes with provider:model; set the address of {spec} in its module"
            )

    def settings(chat: BaseChatModel) -> dict[str, Any]:
        cached = {"cache": ReplyCache(cache, chat)} if cache else {}
        sized = {"profile": {**(chat.profile or {}), "max_input_tokens": window}} if window else {}
        return cached | sized

    return cast(BaseChatModel, _updated(model, settings) if cache or window else model)


def _names_a_provider(spec: str) -> bool:
    try:
        from langchain.chat_models.base import _BUILTIN_PROVIDERS
    except ImportError:
        return False
    prefix = spec.partition(":")[0]
    if prefix not in _BUILTIN_PROVIDERS:
        return False
    module = find_spec(prefix)
    own_files = (Path.cwd() / f"{prefix}.py", Path.cwd() / prefix / "__init__.py")
    return not (module and module.origin and Path(module.origin) in own_files)


def _from_provider(spec: str, base_url: str | None, option: str) -> BaseChatModel:
    from langchain.chat_models import init_chat_model

    provider, _, name = spec.partition(":")
    if not name.strip():
        raise InvalidInput(f"{option} {spec}: the model's name is missing; {_FORMS}")
    options: dict[str, Any] = {}
    if base_url is not None:
        if not base_url.lower().startswith(("http://", "https://")):
            raise InvalidInput("--base-url must start with http:// or https://")
        options["base_url"] = base_url
        if provider in _KEY_VARIABLES and not os.environ.get(_KEY_VARIABLES[provider]):
            options["api_key"] = "none"  # the SDK insists on a key, though a local server wants none
    try:
        model: BaseChatModel = init_chat_model(name, model_provider=provider, **options)
    except Exception as error:  # LangChain names a missing package, and each SDK has errors of its own
        raise InvalidInput(f"{option} {spec}: {error}") from error
    if "base_url" in (getattr(model, "model_kwargs", None) or {}):
        raise InvalidInput(
            f"--base-url: {provider} takes none; build the model yourself and give MODULE:NAME"
        )
    return model


def _from_module(spec: str, option: str) -> Any:
    try:
        found = pkgutil.resolve_name(spec)
        model = found() if isinstance(found, type) or not hasattr(found, "ainvoke") else found
    except Exception as error:  # the user's own code runs here
        if not find_spec("langchain"):
            raise InvalidInput(
                f"{option} {spec}: as MODULE:NAME it fails ({error}), and provider:model needs langchain: "
                "install the 'langchain' extra"
            ) from error
        raise InvalidInput(f"{option} {spec}: {error}; {_FORMS}") from error
    if not hasattr(model, "ainvoke"):
        raise InvalidInput(f"{option} {spec}: it gives a {type(model).__name__}, not a LangChain chat model")
    return model


def _updated(model: Any, settings: Callable[[BaseChatModel], dict[str, Any]]) -> Any:
    """A copy with `settings` on each chat model, under any bindings, retries and fallbacks."""
    match model:
        case BaseChatModel():
            return model.model_copy(update=settings(model))
        case RunnableBindingBase():
            return model.model_copy(update={"bound": _updated(model.bound, settings)})
        case RunnableWithFallbacks():
            first, *others = (_updated(each, settings) for each in model.runnables)
            return model.model_copy(update={"runnable": first, "fallbacks": others})
    kind = type(model).__name__
    warnings.warn(f"a {kind} is no BaseChatModel, so it gets no cache and no --model-window", stacklevel=1)
    return model

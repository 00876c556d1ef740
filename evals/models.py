"""The chat model that a command names: loading it, keeping its replies, and putting questions to it."""

import inspect
import os
import pkgutil
import re
import sys
import sysconfig
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, cast

from langchain_core.caches import BaseCache
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from pydantic import BaseModel, Field

from turnbudget.evals.flan_t5 import FlanT5
from turnbudget.evals.schema import sha256_of
from turnbudget.harness.counting.loading import counter_loader
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.harness.formats.adapters.langchain import model_name
from turnbudget.harness.formats.replies import answer_in
from turnbudget.harness.runtime import run_blocking
from turnbudget.harness.text import encodable

_FORMS = "give MODULE:NAME, as in my_models:chat, or provider:model, as in openai:gpt-5"
_KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}


class ModelFailed(TurnBudgetError):
    """The model raised an error in place of a reply. That says nothing of a policy, so it is no miss."""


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


FROM_CACHE = "from_cache"  # true in the `response_metadata` of a reply that was read from disk

_CREDENTIAL = re.compile(r"(key|key_id|token|secret|password|credentials?|auth|authorization|headers)$", re.I)
_NO_BEARING_ON_A_REPLY = {"cache", "callbacks", "max_retries", "metadata", "profile", "tags", "verbose"}
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^/\s]*@")


class _CacheFile(BaseModel):
    version: Literal[1]
    replies: list[AIMessage] = Field(min_length=1)


class ReplyCache(BaseCache):
    """A JSON file for each reply of one model, with its usage. The name is a hash of settings and prompt."""

    def __init__(self, folder: Path, model: BaseChatModel) -> None:
        self.folder = folder
        self._model = _identity(model)
        try:
            if not folder.is_dir():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                (folder / ".gitignore").write_text("*\n")  # replies may quote private conversations
        except OSError as error:
            raise InvalidInput(f"cannot keep replies in {folder}: {error.strerror}") from None

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        try:
            entry = _CacheFile.model_validate_json(self._path(prompt, llm_string).read_bytes())
        except (OSError, ValueError):  # missing, damaged or half written, so the model is asked again
            return None
        for reply in entry.replies:
            reply.response_metadata[FROM_CACHE] = True
        return [ChatGeneration(message=reply) for reply in entry.replies]

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        replies = [each.message for each in return_val if isinstance(each, ChatGeneration)]
        try:
            entry = _CacheFile.model_validate({"version": 1, "replies": replies})
            self._path(prompt, llm_string).write_text(entry.model_dump_json(), encoding="utf-8")
        except (OSError, ValueError) as error:  # the reply is paid for, so the run goes on with it
            cause = error.strerror if isinstance(error, OSError) else "it cannot be written as JSON"
            warnings.warn(f"a reply was not cached in {self.folder}: {cause}", stacklevel=1)

    def clear(self, **kwargs: Any) -> None:
        for path in self.folder.glob("*.reply.json"):
            path.unlink()

    def _path(self, prompt: str, llm_string: str) -> Path:
        # LangChain may put a dump of the model, with its headers, in front of the call's own arguments.
        arguments = llm_string.partition("}---[")[2] or llm_string
        return self.folder / f"{sha256_of([self._model, arguments, prompt])}.reply.json"


def _identity(model: BaseChatModel) -> list[Any]:
    """The class, server and settings. LangChain's own key omits even the model's name for some classes."""
    settings = {name: value for name, value in model if name not in _NO_BEARING_ON_A_REPLY}
    server = getattr(getattr(model, "root_client", None), "base_url", "")  # OpenAI's SDK may set it alone
    identity = [type(model).__module__, type(model).__qualname__, _plain(str(server)), _plain(settings)]
    with suppress(OSError, TypeError):  # a class that was typed at a prompt has no file
        source = Path(inspect.getfile(type(model)))
        if not source.is_relative_to(sysconfig.get_path("purelib")):  # an edit may change its replies
            identity.append(source.read_text("utf-8", "replace"))
    return identity


def _plain(value: object) -> object:
    """`value` as JSON data, without credentials or live objects such as clients."""
    match value:
        case dict():
            return {
                str(name): _plain(each) for name, each in value.items() if not _CREDENTIAL.search(str(name))
            }
        case list() | tuple():
            return [_plain(each) for each in value]
        case str() | Path():
            return _LOGIN_IN_A_URL.sub("", str(value))
        case int() | float():
            return value
    return None


_CALLS_AT_ONCE = 8
_LONG_CALLS_AT_ONCE = 4
_BE_BRIEF = "Reply with the answer alone, in as few words as you can."


class ChatReader:
    """A chat model that answers an eval's questions. It has the members of `FlanT5` that the evals use.

    Args:
        model: Any LangChain chat model.
        spec: What the command called it.
        counter: The name of the counter that budgets are in, since few models show their tokenizer.
        brief: Adds a line that asks for the answer alone, for prompts that do not. No budget counts it.
    """

    def __init__(
        self, model: BaseChatModel, spec: str, counter: str = "estimate", brief: bool = False
    ) -> None:
        self.model, self.spec, self.tokenizer, self._brief = model, spec, counter, brief
        name = model_name(model)
        self.model_id = spec if spec.endswith(f":{name}") else f"{spec} ({name})"
        self.get_num_tokens = counter_loader(counter)().text

    def batch(self, inputs: Sequence[LanguageModelInput]) -> list[AIMessage]:
        """`abatch` for code that is not async, with a few calls at a time."""
        return run_blocking(self.abatch(inputs, at_once=_CALLS_AT_ONCE))

    async def abatch(self, inputs: Sequence[LanguageModelInput], at_once: int = 0) -> list[AIMessage]:
        """A reply to each input, by default with all the calls at once.

        If one fails, `ModelFailed` is raised once all have ended, so that the others are cached.
        """
        # A log may hold text that was cut inside an emoji.
        sendable = [encodable(each) if isinstance(each, str) else each for each in inputs]
        asked = [*map(_briefly, sendable)] if self._brief else sendable
        limit = at_once or len(inputs)
        replies = await self.model.abatch(asked, {"max_concurrency": limit}, return_exceptions=True)
        for reply in replies:
            if isinstance(reply, Exception):
                raise ModelFailed(f"{self.spec} failed: {type(reply).__name__}: {reply!s:.300}") from reply
        return [*map(_as_from_flan_t5, replies)]

    async def ask(self, *prompts: str) -> list[str]:
        """The text of each reply, for prompts that may hold a whole conversation."""
        return [reply.text for reply in await self.abatch(prompts, at_once=_LONG_CALLS_AT_ONCE)]


def _briefly(prompt: Any) -> LanguageModelInput:
    *earlier, last = convert_to_messages([prompt] if isinstance(prompt, str) else prompt)
    return [*earlier, HumanMessage(f"{_BE_BRIEF}\n{last.text}")]


def _as_from_flan_t5(message: AIMessage) -> AIMessage:
    """The reply without its thinking, and with a `finish_reason` as `FlanT5` words it."""
    reply = answer_in([message])
    ending = {"finish_reason": "length" if reply.cut_off else "stop"}
    return AIMessage(
        reply.text,
        response_metadata=getattr(message, "response_metadata", {}) | ending,  # a chain may give a string
        # Where the model reported no usage, LangChain gives a cached reply one that holds only a cost.
        usage_metadata=message.usage_metadata if reply.usage else None,
    )


Reader = FlanT5 | ChatReader

"""Turns the builder's `counter` argument into a counter."""

import functools
import importlib.util
import math
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import tiktoken

from turnbudget.harness.counter import BARE, Counter, Framing
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.estimate import estimate_tokens
from turnbudget.harness.huggingface import is_tokenizer, tokenizer_counter

DOWNLOAD_SECONDS = 15.0
CLAUDE_MARGIN = 1.2  # Claude's tokenizers yield more tokens than the public ones
CLAUDE_TOOL_PROMPT = 700  # the hidden prompt that comes with tools
HOSTED = ("gemini", "gpt-", "grok", "mistral", "deepseek", "command", "llama", "qwen")


def counter_loader(given: Any) -> Callable[[], Counter]:
    """Checks `given` at once. The loader may block, so it is called off the event loop."""
    if isinstance(given, str | Path):
        return _by_name(str(given))
    if isinstance(given, tiktoken.Encoding):
        return lambda: _tiktoken(given)
    if is_tokenizer(given):
        return lambda: tokenizer_counter(given)
    if callable(given):
        return lambda: Counter(f"function:{getattr(given, '__name__', type(given).__name__)}", given)
    raise InvalidInput(f"counter must be a name, a tokenizer or a function, not {type(given).__name__}")


def _by_name(name: str) -> Callable[[], Counter]:
    if name == "chars":
        return _characters
    if encoding := _encoding_name(name):
        return lambda: _downloaded(encoding, _get_encoding, _tiktoken)
    if "/" in name or Path(name).is_dir():
        if not importlib.util.find_spec("transformers"):
            raise InvalidInput(f"the counter {name!r} needs the transformers package; install it")
        return lambda: _huggingface(name)
    if name.startswith("claude"):
        return lambda: Counter(f"estimate:{name}", _claude_tokens, Framing(call=20, tools=CLAUDE_TOOL_PROMPT))
    if name == "estimate" or name.startswith(HOSTED):
        return lambda: Counter(name if name == "estimate" else f"estimate:{name}", estimate_tokens)
    raise InvalidInput(
        f"unknown counter {name!r}; use 'estimate', 'chars', a model such as 'gpt-4o', "
        "an encoding such as 'o200k_base', or a Hugging Face name or folder"
    )


def _characters() -> Counter:
    counter = Counter("chars", len, replace(BARE, media=4))
    counter.exact_text = True
    return counter


def _claude_tokens(text: str) -> int:
    return math.ceil(CLAUDE_MARGIN * estimate_tokens(text))


def _encoding_name(name: str) -> str | None:
    try:
        return tiktoken.encoding_name_for_model(name)
    except KeyError:
        # Asking tiktoken for its list would wait on the lock that a stalled download holds.
        return name if name in tiktoken.model.MODEL_TO_ENCODING.values() else None


def _tiktoken(encoding: tiktoken.Encoding) -> Counter:
    return Counter(f"tiktoken:{encoding.name}", lambda text: len(encoding.encode_ordinary(text)))


def _get_encoding(name: str) -> tiktoken.Encoding:
    return tiktoken.get_encoding(name)


def _huggingface(name: str) -> Counter:
    from transformers import AutoTokenizer  # the slow import is no part of the wait for the network

    return _downloaded(name, AutoTokenizer.from_pretrained, tokenizer_counter)


def _downloaded(name: str, fetch: Callable[[str], Any], make: Callable[[Any], Counter]) -> Counter:
    download = _download(name, fetch)
    try:
        vocabulary = download.result.result(max(0, download.deadline - time.monotonic()))
    except Exception as error:
        if not download.warned:
            download.warned = True
            cause = str(error).partition("\n")[0][:200] or f"no answer in {DOWNLOAD_SECONDS:g} seconds"
            warnings.warn(
                f"could not load the {name} tokenizer, so counts are estimates: {cause}", stacklevel=1
            )
        return Counter(f"estimate:{name} unavailable", estimate_tokens)
    return make(vocabulary)


class _Download:
    """A daemon thread, because tiktoken sets no timeout and a stall must not hold up the exit."""

    def __init__(self, name: str, fetch: Callable[[str], Any]) -> None:
        self.result: Future[Any] = Future()
        self.deadline = time.monotonic() + DOWNLOAD_SECONDS
        self.warned = False
        threading.Thread(target=self._run, args=(name, fetch), daemon=True).start()

    def _run(self, name: str, fetch: Callable[[str], Any]) -> None:
        try:
            self.result.set_result(fetch(name))
        except Exception as error:
            self.result.set_exception(error)


_download = functools.lru_cache(16)(_Download)

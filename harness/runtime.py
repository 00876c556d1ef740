"""Locks, caches and threads, made safe for a long-lived process that may fork."""

import asyncio
import contextvars
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from cachetools import LRUCache, TTLCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

MEGABYTE = 1_000_000
ENTRY_BYTES = 300  # the cache's own bookkeeping, so that a flood of tiny entries is bounded too
LOOP_THREAD = "turnbudget-loop"
# Threads start only as they are needed. A slow policy or a sync model holds one for as long as it takes.
MOST_THREADS = 128

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without a slow import: a class has no instances before its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Lock:
    """A lock that a forked child inherits unlocked, since the thread that held it does not exist there.

    `if_interrupted` is called in the child if it was held, to discard what may be half changed.
    """

    def __init__(self, if_interrupted: Callable[[], object] | None = None) -> None:
        self._lock, self._if_interrupted = threading.Lock(), if_interrupted
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        if self._lock.locked():  # it is not, in a child that this very thread forked
            self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, (self._if_interrupted,)  # a copy starts unlocked


def _renew_in_child() -> None:
    for lock in list(_locks):
        was_held, lock._lock = lock._lock.locked(), threading.Lock()
        if was_held and lock._if_interrupted:
            lock._if_interrupted()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_in_child)


# ---- Caches, bounded by the memory that they hold ----


class Cache(Generic[K, V]):
    """Forgets what was used longest ago once it holds `limit` bytes, and what is older than `seconds`."""

    def __init__(self, limit: int, seconds: float | None = None) -> None:
        self.limit, self._seconds = limit, seconds
        self._lock = Lock(if_interrupted=self._empty)
        self._empty()

    def get(self, key: K) -> V | None:
        with self._lock:
            found = self._entries.get(key)
        return None if found is None else found[0]

    def put(self, key: K, value: V, size: int) -> None:
        """`size` is in bytes, with the key's. An entry that is larger than the limit is held alone."""
        with self._lock:
            self._entries[key] = (value, min(self.limit, size + ENTRY_BYTES))

    def remove(self, key: K) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _empty(self) -> None:
        size = operator.itemgetter(1)
        self._entries: LRUCache[K, tuple[V, int]] | TTLCache[K, tuple[V, int]] = (
            TTLCache(self.limit, self._seconds, getsizeof=size)
            if self._seconds
            else LRUCache(self.limit, size)
        )


def cached_by_text(
    limit: int, size_of: Callable[[Any], int] = sys.getsizeof
) -> Callable[[Callable[[str], V]], Callable[[str], V]]:
    """Remembers a function's results for texts, within `limit` bytes. `size_of` estimates a result's."""

    def decorate(function: Callable[[str], V]) -> Callable[[str], V]:
        cache = Cache[str, V](limit)

        @functools.wraps(function)
        def remembered(text: str) -> V:
            if (result := cache.get(text)) is None:
                result = function(text)
                cache.put(text, result, sys.getsizeof(text) + size_of(result))
            return result

        return remembered

    return decorate


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Before Python 3.12, the standard one has a lock for all instances, which a child may inherit."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


# ---- Between sync and async code, also where a loop is already running, as in a notebook ----


async def in_thread(work: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """Runs `work` in a pool of our own: the loop's has few threads, which slow sync models may all hold."""
    call = functools.partial(contextvars.copy_context().run, work, *arguments, **named)
    return await asyncio.get_running_loop().run_in_executor(_pool(os.getpid()), call)


async def finish_in_thread(work: Callable[..., T], *arguments: object) -> T:
    """A thread cannot be stopped, so a task that is cancelled waits to learn what `work` has done."""
    running = asyncio.ensure_future(in_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread().name == LOOP_THREAD:  # a policy builds a request of its own
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    with _starting:
        loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


def blocking(method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[S, P], T]:
    """The sync form of an async method, with the same arguments."""

    @functools.wraps(method)
    def run(self: S, /, *arguments: P.args, **named: P.kwargs) -> T:
        work: Coroutine[Any, Any, T] = getattr(self, method.__name__)(*arguments, **named)
        return run_blocking(work)

    run.__name__, run.__qualname__ = f"{method.__name__}_sync", f"{method.__qualname__}_sync"
    run.__doc__ = f"`{method.__name__}` for sync code. It also works where an event loop is running."
    return run


_starting = Lock()

# Both are kept by process id, since a forked child has none of its parent's threads.


@functools.lru_cache(1)
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "turnbudget")


@functools.lru_cache(1)
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for a process's life, since a policy's async client stays tied to its first loop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(MOST_THREADS, "turnbudget-model"))
    threading.Thread(target=loop.run_forever, name=LOOP_THREAD, daemon=True).start()
    return loop

"""Loading in threads. It affects timing only, never the output."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from tunestream.data.garbage_collection import may_block

K = TypeVar("K")
V = TypeVar("V")

LOADING_THREADS = 2
"""One parses while the other is in the tokenizer, which releases the GIL."""


def map_in_threads(function: Callable[[K], V], items: Sequence[K], threads: int = 16) -> list[V]:
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads, "tunestream") as pool:
        return list(pool.map(function, items))


class Prefetcher(Generic[K, V]):
    def __init__(self, load: Callable[[K], V]) -> None:
        self.waited = 0.0
        """Seconds that `take` has blocked."""
        self._load = load
        self._pool = ThreadPoolExecutor(LOADING_THREADS, "tunestream-load")
        self._asked: dict[K, Future[V]] = {}
        self._process = os.getpid()

    def ask(self, keys: Iterable[K]) -> None:
        for key in keys:
            if key not in self._asked:
                self._asked[key] = self._pool.submit(self._load, key)

    def take(self, key: K) -> V:
        """What was not asked for is loaded now, in this thread."""
        future = self._asked.pop(key, None)
        started = time.perf_counter()
        try:
            return future.result() if future else self._load(key)
        finally:
            self.waited += time.perf_counter() - started

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        for key in list(filter(unwanted, self._asked)):
            self._asked.pop(key).cancel()

    def cancel(self) -> None:
        """Start nothing more."""
        if os.getpid() == self._process:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Waits for loads under way, so that a fork that follows inherits no held lock."""
        if os.getpid() == self._process:
            self._pool.shutdown(wait=may_block(), cancel_futures=True)

"""Work that waits, such as on a server, done side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def map_in_threads(function: Callable[[T], U], items: Sequence[T], threads: int = 16) -> list[U]:
    if len(items) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(min(len(items), threads), "tunestream")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)

"""The files that a cached function reads, so that an edit of one renews what it made."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from tunestream.code_digest import is_installed
from tunestream.data.cache.entry import CacheEntry
from tunestream.data.cache.folder import key_of

_opened = ContextVar[set[str] | None]("opened", default=None)


def with_files(entry: CacheEntry, key: str, opened: Collection[str] = ()) -> str:
    """`key` with the stamps of the files that its work has ever opened, since a function may keep one."""
    paths = sorted({*(entry.get_note(f"files-{key}") or ()), *opened})
    if opened:
        entry.put_note(f"files-{key}", paths)
    return key_of(key, list(map(_stamp, paths)))


def _stamp(path: str) -> object:
    with suppress(OSError):
        return (found := os.stat(path)).st_size, found.st_mtime_ns, found.st_ctime_ns
    return None


@contextmanager
def noting_files(paths: set[str]) -> Iterator[None]:
    """Adds the user's files that this thread opens for reading."""
    _listen()
    token = _opened.set(paths)
    try:
        yield
    finally:
        _opened.reset(token)


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...], current: Any = _opened.get) -> None:
        if event == "open" and (paths := current()) is not None:
            file, _, flags = arguments
            if not isinstance(file, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                path = os.fsdecode(file)
                if not is_installed(path) and not path.startswith(("/proc/", "/sys/", "/dev/")):
                    paths.add(path)

    sys.addaudithook(note)

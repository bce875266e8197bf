"""Guards against Python's garbage collector, which may run in any thread and at any line."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_collecting: list[int] = []
_paused = False


def may_block() -> bool:
    """Whether clean-up may wait for other threads. A collection may have begun under any lock,
    such as the one that all thread pools share."""
    on_loading_thread = threading.current_thread().name.startswith("tunestream")
    return not on_loading_thread and threading.get_ident() not in _collecting


@contextmanager
def collections_paused() -> Iterator[None]:
    """For tokenising one shard. Its many small objects form no cycles, but they live long enough to set
    off full collections, and with torch loaded each of those stops every thread for 0.3 s."""
    global _paused
    if not gc.isenabled():
        yield
        return
    _paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    _paused = False
    gc.enable()


def _note_collection(phase: str, _: object) -> None:
    _collecting[:] = [threading.get_ident()] if phase == "start" else []


gc.callbacks.append(_note_collection)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _resume() if _paused else None)

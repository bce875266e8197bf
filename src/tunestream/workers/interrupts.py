"""Interrupting an objective: by Ctrl-C or SIGTERM, or because its time is up.

A library may catch KeyboardInterrupt, as scikit-learn's MLPs do, and the study must stop all the same.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_interrupted = threading.Event()


def _interrupt(number: int, frame: FrameType | None) -> None:
    _interrupted.set()
    raise KeyboardInterrupt(signal.Signals(number).name)


def raise_if_interrupted() -> None:
    if _interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Inside, both signals raise KeyboardInterrupt. A handler that the program set itself is left alone."""
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    on_main = threading.current_thread() is threading.main_thread()
    replaced = [number for number in defaults if on_main and signal.getsignal(number) == defaults[number]]
    for number in replaced:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in replaced:
            signal.signal(number, defaults[number])  # type: ignore[arg-type]
        if replaced:
            _interrupted.clear()


class Overdue(BaseException):
    """Raised inside an objective whose time is up. Like KeyboardInterrupt, it passes `except Exception`."""

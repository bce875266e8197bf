"""Ctrl-C and SIGTERM, which must stop a study even where a library catches KeyboardInterrupt.

scikit-learn's networks do: the step would count as trained although it was cut short.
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
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    on_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in usual if on_main and signal.getsignal(number) == usual[number]]
    for number in taken:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, usual[number])  # type: ignore[arg-type]
        if taken:
            _interrupted.clear()

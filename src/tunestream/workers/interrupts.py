"""Ctrl-C and SIGTERM, which must stop a study even where a library catches KeyboardInterrupt.

scikit-learn's MLPs catch it, so an interrupted step would otherwise count as complete.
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

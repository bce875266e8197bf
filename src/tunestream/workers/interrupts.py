"""Interrupting an objective: by Ctrl-C or SIGTERM, or because its time is up.

A library may catch KeyboardInterrupt, as scikit-learn's MLPs do, and the study must stop all the same.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

logger = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 2.0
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


@contextmanager
def left_when(is_overdue: Callable[[], bool], on_stuck: Callable[[float], None]) -> Iterator[None]:
    """Leave the block once it is overdue. That needs a signal, and so the main thread on Linux or macOS.

    Native code may ignore signals. Another thread then keeps calling `on_stuck` with the seconds so far.
    """
    if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
        yield
        return
    main, done = threading.get_ident(), threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not done.is_set() and is_overdue():
            raise Overdue

    def watch() -> None:
        signals = 0
        while not done.wait(_CLEAN_UP_SECONDS if signals else 0.1):
            signals = signals + 1 if is_overdue() else 0
            if signals:
                # A signal also ends a sleep or a blocked read. Programs leave this one alone, unlike SIGALRM.
                signal.pthread_kill(main, signal.SIGURG)
                on_stuck((signals - 1) * _CLEAN_UP_SECONDS)
            if signals == 3:
                logger.warning(
                    "The objective's time is up, but it cannot be interrupted, as in native code. "
                    "To go past such a trial, give a timeout and an objective that can be pickled."
                )

    before = signal.signal(signal.SIGURG, interrupt)
    with suppress(Overdue):
        try:
            threading.Thread(target=watch, daemon=True).start()
            yield
        finally:
            done.set()
            signal.signal(signal.SIGURG, before or signal.SIG_DFL)

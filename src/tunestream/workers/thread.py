"""Runs an objective in a thread, so that the driver can abandon it, even inside native code."""

import contextvars
import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from tunestream.workers.interrupts import Overdue
from tunestream.workers.messages import Event, Listener

_CLEAN_UP_SECONDS = 2.0
_Call = Callable[[Listener], Event]


class ObjectiveThread:
    """The two threads take turns, so the listener never runs while the objective does."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[_Call | None] = SimpleQueue()
        self._reports: SimpleQueue[tuple[Event | BaseException, bool]] = SimpleQueue()
        self._is_busy = self._is_ended = False
        # With the caller's idle team beside the new thread's, OpenMP would think the cores overbooked.
        with suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).omp_pause_resource_all(1)
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._serve,), name="objective", daemon=True
        )
        self._thread.start()

    def _serve(self) -> None:
        def tell(event: Event) -> None:
            self._reports.put((event, False))
            if self._is_ended or self._orders.get() is None:
                raise Overdue

        with suppress(Overdue):
            while not self._is_ended and (call := self._orders.get()):
                try:
                    self._reports.put((call(tell), True))
                except BaseException as error:
                    self._reports.put((error, True))

    def run(self, call: _Call, listener: Listener, is_overdue: Callable[[], bool]) -> Event | None:
        """The job's last event, or None if it is overdue and still running."""
        self._is_busy = True
        self._orders.put(call)
        while True:
            try:
                report, is_last = self._reports.get(timeout=0.1)
            except Empty:
                if is_overdue():
                    return None
                continue
            self._is_busy = not is_last
            if isinstance(report, BaseException):
                raise report
            if is_last:
                return report
            listener(report)
            if is_overdue():
                return None
            self._orders.put(call)  # Its turn again.

    def end(self) -> None:
        """A running objective gets an exception at its next line of Python, and a moment to clean up."""
        self._is_ended = True
        if self._is_busy:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Overdue))
        self._orders.put(None)
        self._thread.join(_CLEAN_UP_SECONDS)

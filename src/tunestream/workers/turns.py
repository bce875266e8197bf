"""Jobs that take turns in one thread, so that their trials can share passes of the model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class _Turn(greenlet):  # type: ignore[misc, unused-ignore]
    turns: "Turns"


class Turns:
    def __init__(self) -> None:
        self._running: list[_Turn] = []

    def __len__(self) -> int:
        return len(self._running)

    def start(self, run: Callable[[], object], *, takes_turns: bool) -> None:
        """A job that takes no turns runs to its end, here and now."""
        if takes_turns:
            self._running.append(turn := _Turn(run))
            turn.turns = self
        else:
            run()

    def round(self) -> None:
        """Each job runs until it gives way or ends. Raises what a job raises."""
        for turn in list(self._running):
            try:
                turn.switch()
            finally:
                if turn.dead:
                    self._running.remove(turn)

    def close(self) -> None:
        while self._running:
            with suppress(KeyboardInterrupt):
                self._running.pop().throw(KeyboardInterrupt)


def give_way() -> None:
    """Returns once every other job has had a turn."""
    if isinstance(turn := getcurrent(), _Turn) and turn.parent:
        turn.parent.switch()


def in_the_background(work: Callable[[], T]) -> T:
    """Other jobs go on while a thread does it, unless it is quick: then jobs end in an order that repeats."""
    if not isinstance(turn := getcurrent(), _Turn) or len(turn.turns) == 1:
        return work()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        wait([done], timeout=0.1)
        while wait([done], timeout=0.001).not_done:
            give_way()
        return done.result()

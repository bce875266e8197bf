"""The jobs that workers are running, and how long each may take."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from tunestream.workers.interrupts import left_when
from tunestream.workers.messages import TIMEOUT, Event, Job, Outcome, Saved, Started, Stepped, Workers


@dataclass
class _Running:
    job: Job
    deadline: float = math.inf
    heard_at: float = math.inf
    """Both clocks start when the objective is called: a new worker's imports don't count."""


class Dispatcher:
    """Under a time budget, `patience` gives the seconds of silence after which the study ends.

    `on_stuck` hears how long an overdue objective in this process has ignored its interrupt.
    """

    def __init__(
        self, workers: Workers, patience: Callable[[], float] | None, on_stuck: Callable[[float], None]
    ) -> None:
        self.workers, self._patience, self._on_stuck = workers, patience, on_stuck
        self.running: dict[str, _Running] = {}
        self.is_stalled = False
        """Whether the time is up and the workers seem to hang."""
        self._longest_silence, self._is_listening = 0.0, False

    def start(self, slot: str, job: Job) -> None:
        self.running[slot] = _Running(job)
        self.workers.submit(slot, job)

    def run_alone(self, job: Job) -> Outcome:
        """For a job that has no damaged checkpoint, while no other runs."""
        events: list[Event] = []
        while not (events and isinstance(last := events[-1], Outcome)):
            if self.is_stalled:
                return Outcome(job.trial, "failed", 0, cause="It seems to hang, and the time is up.")
            if self.workers.slots and not self.running:
                self.start(self.workers.slots[0], job)
            self.wait(lambda slot, job, event: events.append(event), 0.1)
        return last

    def wait(self, listener: Callable[[str, Job, Event], None], seconds: float) -> None:
        def hear(slot: str, event: Event) -> None:
            self._is_listening = True
            running, now = self.running[slot], time.monotonic()
            self._longest_silence = max(self._longest_silence, now - running.heard_at)
            running.heard_at = now
            if isinstance(event, Started):
                running.deadline = now + (running.job.timeout or math.inf)
            elif isinstance(event, Stepped | Saved):
                listener(slot, running.job, event)
            else:
                listener(slot, self.running.pop(slot).job, event)
            self._is_listening = False

        is_limited = self._patience or any(running.job.timeout for running in self.running.values())
        is_watched = is_limited and self.workers.is_inline
        with left_when(self._is_overdue, self._on_stuck) if is_watched else nullcontext():
            self.workers.wait(hear, seconds)
        for slot in self._late():
            job = self.running.pop(slot).job
            self.workers.replace(slot)
            cause = f"TimeoutError: Its segment took longer than the timeout of {job.timeout:g} s."
            listener(slot, job, Outcome(job.trial, "failed", 0, cause=cause, kind=TIMEOUT))
        self.is_stalled = self._is_silent()

    def _is_overdue(self) -> bool:
        """The driver's own work, such as a commit, is never interrupted."""
        return not self._is_listening and (bool(self._late()) or self._is_silent())

    def _late(self) -> list[str]:
        return [slot for slot, running in list(self.running.items()) if running.deadline < time.monotonic()]

    def _is_silent(self) -> bool:
        """A slow evaluation is no hang, so the silence must be far longer than any before."""
        heard_at = max((running.heard_at for running in list(self.running.values())), default=math.inf)
        allowed = max(3 * self._longest_silence, self._patience()) if self._patience else math.inf
        return time.monotonic() - heard_at > allowed

"""Which worker runs which job, and for how long it may."""

import faulthandler
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tunestream.workers.inline import InlineWorker
from tunestream.workers.messages import Event, Job, Outcome, Saved, Started, Stepped, Workers

TIMEOUT = "timeout"
"""The `kind` of an outcome whose segment timed out."""


@dataclass
class _Running:
    job: Job
    deadline: float = math.inf
    heard_at: float = math.inf
    """Both clocks start when the objective is called: a new worker's imports don't count."""


@dataclass(frozen=True)
class Patience:
    """How long to wait for workers under a time budget, in seconds."""

    left: float
    silence: float
    """Once the time is up, the study ends after this long without an event."""
    frozen: float
    """Once the time is up, the process exits if native code blocks the driver for this long."""


class Dispatcher:
    def __init__(self, workers: Workers, patience: Callable[[], Patience] | None) -> None:
        self.workers, self._patience = workers, patience
        self.running: dict[str, _Running] = {}
        self.is_stalled = False
        """Whether the time is up and the workers seem to hang."""
        self._queue: list[tuple[Job, Collection[str]]] = []
        self._last_trial: dict[str, int] = {}
        self._longest_silence = 0.0

    def free(self, reserved: Collection[str]) -> list[str]:
        return [slot for slot in self.workers.slots if slot not in self.running and slot not in reserved]

    def enqueue(self, job: Job, avoid: Collection[str]) -> None:
        """The job goes to a slot in `avoid` only if there is no other."""
        self._queue.append((job, avoid))

    @property
    def queued(self) -> int:
        return len(self._queue)

    def assign(self, reserved: Collection[str]) -> None:
        for job, avoid in list(self._queue):
            others = {*self.workers.slots, *self.workers.starting} - set(avoid)
            if slots := [slot for slot in self.free(reserved) if slot in others or not others]:
                self._queue = [entry for entry in self._queue if entry[0] is not job]
                # The worker that had the trial last may still hold its model or its process.
                self.start(max(slots, key=lambda slot: self._last_trial.get(slot) == job.trial), job)

    def start(self, slot: str, job: Job) -> None:
        self.running[slot], self._last_trial[slot] = _Running(job), job.trial
        self.workers.submit(slot, job)

    def wait(self, listener: Callable[[str, Job, Event], None], seconds: float) -> None:
        def hear(slot: str, event: Event) -> None:
            running, now = self.running[slot], time.monotonic()
            self._longest_silence = max(self._longest_silence, now - running.heard_at)
            running.heard_at = now
            if isinstance(event, Started):
                running.deadline = now + (running.job.timeout or math.inf)
            elif isinstance(event, Stepped | Saved):
                listener(slot, running.job, event)
            else:
                listener(slot, self.running.pop(slot).job, event)

        is_limited = self._patience or any(running.job.timeout for running in self.running.values())
        if is_limited and isinstance(self.workers, InlineWorker):
            try:
                self.workers.wait(hear, seconds, self._is_overdue)
            finally:
                if self._patience:
                    faulthandler.cancel_dump_traceback_later()
        else:
            self.workers.wait(hear, seconds)
        for slot in self._late():
            job = self.running.pop(slot).job
            self.workers.replace(slot)
            cause = f"TimeoutError: Its segment took longer than the timeout of {job.timeout:g} s."
            listener(slot, job, Outcome(job.trial, "failed", 0, cause=cause, kind=TIMEOUT))
        self.is_stalled = self._is_silent()

    def _late(self) -> list[str]:
        return [slot for slot, running in list(self.running.items()) if running.deadline < time.monotonic()]

    def _is_silent(self) -> bool:
        """A slow evaluation is no hang, so the silence must be far longer than any before."""
        heard_at = max((running.heard_at for running in list(self.running.values())), default=math.inf)
        silence = time.monotonic() - heard_at
        patience = self._patience and self._patience()
        return bool(patience and patience.left <= 0 and silence > self._allowed(patience.silence))

    def _allowed(self, silence: float) -> float:
        return max(3 * self._longest_silence, silence)

    def _is_overdue(self) -> bool:
        """Polled while the objective runs in this process."""
        if self._patience:
            # Native code that holds the interpreter's lock stops this thread too, but not faulthandler's.
            patience = self._patience()
            seconds = max(patience.left, 0) + self._allowed(patience.frozen)
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        return bool(self._late() or self._is_silent())

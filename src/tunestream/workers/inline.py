"""One worker: the calling process itself, so closures, notebooks and debuggers work."""

from tunestream.store import randomness
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, Listener


class InlineWorker:
    capacity = 1

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._jobs: list[Job] = []

    def submit(self, job: Job) -> None:
        self._jobs.append(job)

    def wait(self, listener: Listener, seconds: float) -> None:
        def listen_preserving_rng(event: Event) -> None:
            with randomness.preserved():  # A tracker that draws a random number must not affect training.
                listener(event)

        if self._jobs:
            listener(execute(self._objective, self._jobs.pop(0), listen_preserving_rng))

    def close(self) -> None:
        self._jobs.clear()

"""One worker: the calling process itself, so closures, notebooks and debuggers work."""

from tunestream.store import randomness
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, SlotListener


class InlineWorker:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._jobs: list[Job] = []
        self.slots: list[str] = ["0"]
        self.starting: list[str] = []

    def submit(self, slot: str, job: Job) -> None:
        self._jobs.append(job)

    def wait(self, listener: SlotListener, seconds: float) -> None:
        def listen_preserving_rng(event: Event) -> None:
            with randomness.preserved():  # A tracker that draws a random number must not affect training.
                listener("0", event)

        if self._jobs:
            listener("0", execute(self._objective, self._jobs.pop(0), listen_preserving_rng))

    def replace(self, slot: str, after: float = 0.0) -> None:
        """The calling process can't be."""

    def close(self) -> None:
        self._jobs.clear()

"""One worker: the calling thread itself, so closures, notebooks and debuggers work."""

from tunestream.store import randomness
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, SlotListener


class InlineWorker:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._jobs: list[Job] = []
        self.slots, self.starting = ["0"], list[str]()

    def submit(self, slot: str, job: Job) -> None:
        self._jobs.append(job)

    def wait(self, listener: SlotListener, seconds: float) -> None:
        def tell(event: Event) -> None:
            with randomness.preserved():  # A tracker that draws a random number must not affect training.
                listener("0", event)

        if self._jobs:
            listener("0", execute(self._objective, self._jobs.pop(), tell))

    def replace(self, slot: str) -> None:
        """The calling process can't be replaced."""

    def close(self) -> None:
        self._jobs.clear()

"""One worker: the calling thread itself, so closures, notebooks and debuggers work."""

from functools import partial

from tunestream.store import randomness
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, SlotListener
from tunestream.workers.turns import Turns


class InlineWorker:
    is_inline = True

    def __init__(self, objective: Objective) -> None:
        self._objective, self._turns = objective, Turns()
        self._jobs: list[Job] = []
        self._ended: list[Event] = []
        self.slots, self.starting = ["0"], list[str]()

    def submit(self, slot: str, job: Job) -> None:
        self._jobs.append(job)

    def wait(self, listener: SlotListener, seconds: float) -> None:
        """Until a job ends."""
        self._listener = listener
        while self._jobs:
            job = self._jobs.pop(0)
            self._turns.start(partial(self._run, job), takes_turns=job.takes_turns)
        while self._turns and not self._ended:
            self._turns.round()
        while self._ended:
            listener("0", self._ended.pop(0))

    def _run(self, job: Job) -> None:
        self._ended.append(execute(self._objective, job, self._tell))

    def _tell(self, event: Event) -> None:
        with randomness.preserved():  # A tracker that draws a random number must not affect training.
            self._listener("0", event)

    def replace(self, slot: str) -> None:
        """The calling process can't be replaced, so only its jobs end."""
        self.close()

    def close(self) -> None:
        self._turns.close()
        self._jobs.clear()
        self._ended.clear()

"""One worker: the calling process itself, so closures, notebooks and debuggers work."""

from collections.abc import Callable
from functools import partial

from tunestream.store import randomness
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, SlotListener
from tunestream.workers.thread import ObjectiveThread


class InlineWorker:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._jobs: list[Job] = []
        self._thread: ObjectiveThread | None = None
        self.slots: list[str] = ["0"]
        self.starting: list[str] = []

    def submit(self, slot: str, job: Job) -> None:
        self._jobs.append(job)

    def wait(
        self, listener: SlotListener, seconds: float, is_overdue: Callable[[], bool] | None = None
    ) -> None:
        """Run the job to its end. With `is_overdue`, it runs in a thread and is left when that says so."""

        def listen_preserving_rng(event: Event) -> None:
            with randomness.preserved():  # A tracker that draws a random number must not affect training.
                listener("0", event)

        if not self._jobs:
            return
        call = partial(execute, self._objective, self._jobs.pop(0))
        if is_overdue is None:
            listener("0", call(listen_preserving_rng))
            return
        self._thread = self._thread or ObjectiveThread()
        if event := self._thread.run(call, listen_preserving_rng, is_overdue):
            listener("0", event)

    def replace(self, slot: str, after: float = 0.0) -> None:
        """Replace the thread, since the process can't be replaced."""
        if self._thread:
            self._thread.end()
            self._thread = None

    def close(self) -> None:
        self._jobs.clear()
        self.replace("0")

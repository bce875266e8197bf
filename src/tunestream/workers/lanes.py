"""Several slots on each worker, whose jobs take turns there."""

from dataclasses import replace

from tunestream.workers.messages import Again, Event, Job, Outcome, SlotListener, Workers


def worker_of(slot: str) -> str:
    return slot.partition("/")[0]


class Lanes:
    """A check may repeat a trial that is running, so a worker knows each job by its lane's number."""

    def __init__(self, workers: Workers, count: int) -> None:
        self._workers, self._count, self.is_inline = workers, count, workers.is_inline
        self._trials: dict[str, int] = {}
        self._lost: dict[str, int] = {}
        """The jobs that ended when another lane had its worker replaced."""

    def _of(self, workers: list[str]) -> list[str]:
        return [f"{worker}/{lane}" for lane in range(self._count) for worker in workers]

    @property
    def slots(self) -> list[str]:
        return self._of(self._workers.slots)

    @property
    def starting(self) -> list[str]:
        return self._of(self._workers.starting)

    def submit(self, slot: str, job: Job) -> None:
        worker, _, lane = slot.partition("/")
        self._trials[slot] = job.trial
        self._workers.submit(worker, replace(job, trial=int(lane), takes_turns=True))

    def wait(self, listener: SlotListener, seconds: float) -> None:
        def hear(worker: str, event: Event) -> None:
            if (trial := self._trials.get(slot := f"{worker}/{event.trial}")) is None:
                return  # Its worker has just been replaced.
            if isinstance(event, Outcome | Again):
                del self._trials[slot]
            listener(slot, replace(event, trial=trial))

        if not self._lost:
            self._workers.wait(hear, seconds)
        while self._lost:
            slot, trial = self._lost.popitem()
            listener(slot, Again(trial))

    def replace(self, slot: str) -> None:
        worker = worker_of(slot)
        self._lost |= {own: self._trials.pop(own) for own in self._of([worker]) if own in self._trials}
        self._lost.pop(slot, None)
        self._workers.replace(worker)

    def close(self) -> None:
        self._workers.close()

"""Whose fault a failure is: its trial's, its worker's, or that of something outside the study.

After a failure, its worker runs a check: work that has succeeded before. If the check passes, the trial gets
one more attempt. If not, the worker is replaced, and then retired. If it is the last, the study stops.
A death or a timeout among jobs that shared a worker is nobody's fault until each has run alone.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tunestream.errors import TunestreamError
from tunestream.workers.dispatch import Dispatcher
from tunestream.workers.lanes import worker_of
from tunestream.workers.messages import DIED, TIMEOUT, Again, Event, Job, Listener, Outcome

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""The attempts at a check, and at a segment that kills or harms its worker. Other segments get two."""
CHECK_EVERY = 4
"""Once a kind of failure was traced to a trial, it is checked again only after so many in a row."""
RETIRED_MINUTES = 30


@dataclass
class _Failure:
    slot: str
    job: Job
    outcome: Outcome
    checks: int = 0
    """How many have started."""


class Supervisor:
    """`check_for` makes the check from a failed job, the step that it reached, and whether it has failed
    before. It returns None while no trial has worked.
    """

    def __init__(self, dispatcher: Dispatcher, check_for: Callable[[Job, int, bool], Job | None]) -> None:
        self._dispatcher, self._workers, self._check_for = dispatcher, dispatcher.workers, check_for
        self._suspects: dict[str, _Failure] = {}
        self._blamed: defaultdict[int, list[_Failure]] = defaultdict(list)
        """The failures of each trial's segment for which no other cause was found."""
        self._own_kinds: set[str | None] = set()
        self._in_a_row: Counter[str] = Counter()
        self._last_trial: dict[str, int] = {}
        self._retired_until: dict[str, float] = {}
        self._in_company: set[str] = set()
        """The slots whose latest job has shared its worker."""
        self._to_run_alone: set[int] = set()
        """Until these trials' segments have ended, a worker takes one job at a time."""

    @property
    def slots(self) -> list[str]:
        return [slot for slot in self._workers.slots if self._retired_until.get(slot, 0) <= time.monotonic()]

    @property
    def free(self) -> list[str]:
        unit = worker_of if self._to_run_alone else str
        taken = {unit(slot) for slot in (*self._dispatcher.running, *self._suspects)}
        return [slot for slot in self.slots if unit(slot) not in taken]

    def submit(self, job: Job) -> None:
        """To a free slot. The worker that had the trial last may still hold its process."""
        failed_on = {failure.slot for failure in self._blamed.get(job.trial, ())}
        slot = max(self.free, key=lambda s: (s not in failed_on, self._last_trial.get(s) == job.trial))
        self._last_trial[slot] = job.trial
        self._start(slot, job)

    def _start(self, slot: str, job: Job) -> None:
        self._in_company.discard(slot)
        if others := self._beside(slot):
            self._in_company |= {slot, *others}
        self._dispatcher.start(slot, job)

    def _beside(self, slot: str) -> dict[str, Job]:
        running = self._dispatcher.running
        return {other: running[other].job for other in running if worker_of(other) == worker_of(slot)}

    def wait(self, listener: Listener, seconds: float) -> None:
        """Each job ends in one Outcome or Again."""
        running, starting = self._dispatcher.running, self._workers.starting
        for slot, failure in list(self._suspects.items()):
            if slot in running or slot in starting or (self._to_run_alone and self._beside(slot)):
                continue
            check = self._check_for(failure.job, failure.outcome.step, failure.job.trial in self._blamed)
            if check and slot in self.slots:
                failure.checks += 1
                self._start(slot, check)
            elif check or not (running or starting):  # Its node is gone, or no worker can supply a check.
                self._blame_trial(self._suspects.pop(slot), listener)
                seconds = 0
        self._dispatcher.wait(partial(self._hear, listener), seconds)

    def _hear(self, listener: Listener, slot: str, job: Job, event: Event) -> None:
        if isinstance(event, Outcome) and event.kind in (DIED, TIMEOUT) and slot in self._in_company:
            if not self._to_run_alone:
                logger.warning("Trials that shared a worker run again, one at a time. %s", event.gist)
            self._to_run_alone |= {j.trial for j in (job, *self._beside(slot).values()) if not j.is_check}
            event = Again(event.trial)
        if not isinstance(event, Outcome):
            if not job.is_check:
                listener(event)
            return
        self._in_a_row[slot] = self._in_a_row[slot] + 1 if event.state == "failed" else 0
        is_known = event.kind in self._own_kinds and not job.checkpoint and self._in_a_row[slot] < CHECK_EVERY
        if job.is_check and event.state == "failed":
            self._check_failed(self._suspects[slot], event, listener)
        elif job.is_check:
            self._blame_trial(self._suspects.pop(slot), listener)
        elif event.state == "failed" and not is_known:
            self._suspects[slot] = _Failure(slot, job, event)
        else:
            self._end(event, listener)

    def _end(self, outcome: Outcome, listener: Listener) -> None:
        self._blamed.pop(outcome.trial, None)
        self._to_run_alone.discard(outcome.trial)
        listener(outcome)

    def _blame_trial(self, failure: _Failure, listener: Listener) -> None:
        outcome, failures = failure.outcome, self._blamed[failure.job.trial]
        failures.append(failure)
        harms_its_worker = outcome.kind == DIED or failure.checks > 1
        may_pass = failure.checks or outcome.kind == TIMEOUT or len(self.slots) > 1
        allowed = ATTEMPTS if harms_its_worker else 2 if may_pass else 1
        if sum(f.outcome.kind == outcome.kind for f in failures) < allowed and len(failures) < 2 * ATTEMPTS:
            if outcome.kind in (DIED, TIMEOUT):
                logger.warning("Trial %d runs its segment again. %s", outcome.trial, outcome.gist)
            listener(Again(outcome.trial))
            return
        if failure.checks and not harms_its_worker:
            self._own_kinds.add(outcome.kind)
        self._end(outcome, listener)

    def _check_failed(self, failure: _Failure, check: Outcome, listener: Listener) -> None:
        slot = failure.slot
        self._workers.replace(slot)
        if failure.checks < ATTEMPTS:
            return
        if not {*self.slots, *self._workers.starting} - {slot}:
            advice = (
                "\nIf a trial has spoiled this process, as a CUDA error does, set a timeout: the objective "
                "then runs in a process that can be replaced."
            )
            raise outage_error(check, advice * self._workers.is_inline)
        logger.warning(
            "Worker %s fails what worked before, also when replaced. It is retired for %d minutes. %s",
            *(slot, RETIRED_MINUTES, check.gist),
        )
        self._retired_until[slot] = time.monotonic() + 60 * RETIRED_MINUTES
        listener(Again(self._suspects.pop(slot).job.trial))


def outage_error(check: Outcome, advice: str = "") -> TunestreamError:
    return TunestreamError(
        f"The study has stopped, because trial {check.trial} worked before and now fails:\n\n"
        f"{check.cause}\n\nNo trial is charged for this. Mend the cause, then run the same command: "
        f"a study with a folder goes on where it stopped.{advice}"
    )

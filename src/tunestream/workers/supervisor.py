"""Whose fault a failure is: its trial's, its worker's, or that of something outside the study.

After a failure, its worker runs a check: work that has succeeded before. If the check passes, the trial gets
one more attempt. If not, the worker is replaced, and then retired. If it is the last, the study stops.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tunestream import wording
from tunestream.errors import TunestreamError
from tunestream.workers.dispatch import TIMEOUT, Dispatcher, Patience
from tunestream.workers.inline import InlineWorker
from tunestream.workers.messages import Again, Event, Job, Listener, Lost, Outcome, Workers

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""The attempts at a check, and at a segment that kills or harms its worker. Other segments get two."""
CHECK_EVERY = 4
"""Once a kind of failure was traced to a trial, it is checked again only after so many in a row."""
RETIRED_SECONDS = 1800


@dataclass
class _Failure:
    slot: str
    job: Job
    event: Outcome | Lost
    check: Job | None = None
    failed_checks: int = 0


class Supervisor:
    """`check_for` makes the check from a failed job, the step that it reached, and whether an earlier check
    of it passed. It returns None while no trial has worked.
    """

    def __init__(
        self,
        workers: Workers,
        check_for: Callable[[Job, int, bool], Job | None],
        patience: Callable[[], Patience] | None = None,
    ) -> None:
        self._workers, self._check_for = workers, check_for
        self._dispatcher = Dispatcher(workers, patience)
        self._suspects: dict[str, _Failure] = {}
        self._early: list[_Failure] = []
        """Failures from before anything worked. They wait for what the other workers find."""
        self._failed_on: defaultdict[int, list[str]] = defaultdict(list)
        self._blamed: defaultdict[int, list[str | None]] = defaultdict(list)
        """The kinds of failure in each trial's segment for which no other cause was found."""
        self._own_kinds: set[str | None] = set()
        self._in_a_row: Counter[str] = Counter()

    @property
    def capacity(self) -> int:
        return max(1, len(self._workers.slots))

    @property
    def has_room(self) -> bool:
        if not self._workers.slots:
            return not (self._dispatcher.queued or self._dispatcher.running or self._suspects or self._early)
        return bool(self._dispatcher.free(self._reserved()))

    @property
    def is_stalled(self) -> bool:
        return self._dispatcher.is_stalled

    def _reserved(self) -> set[str]:
        early = Counter(failure.slot for failure in self._early)
        return {*self._suspects, *(slot for slot, count in early.items() if count >= ATTEMPTS)}

    def submit(self, job: Job) -> None:
        self._dispatcher.enqueue(job, self._failed_on.get(job.trial, ()))
        self._dispatcher.assign(self._reserved())

    def wait(self, listener: Listener, seconds: float) -> None:
        """Each job ends in one Outcome, Damaged or Again."""
        if self._early and self._settle_early(listener):
            return
        for slot, failure in list(self._suspects.items()):
            if slot in self._dispatcher.running or slot in self._workers.starting:
                continue
            if failure.check and slot in self._workers.slots:
                self._dispatcher.start(slot, failure.check)
            else:  # Its node is gone.
                self._blame_trial(self._suspects.pop(slot), listener)
                seconds = 0
        self._dispatcher.wait(partial(self._hear, listener), seconds)
        self._dispatcher.assign(self._reserved())

    def _settle_early(self, listener: Listener) -> bool:
        can_check = self._check_for(self._early[0].job, 0, False) is not None
        if not can_check and (self._dispatcher.running or self._workers.starting):
            return False
        early, self._early = self._early, []
        for failure in early:
            if can_check and isinstance(failure.event, Outcome):
                _run_again(failure, listener)
            else:
                self._blame_trial(failure, listener)
        self._dispatcher.assign(self._reserved())
        return True

    def _hear(self, listener: Listener, slot: str, job: Job, event: Event) -> None:
        if isinstance(event, Lost) or (isinstance(event, Outcome) and event.state == "failed"):
            if job.is_check:
                self._check_failed(self._suspects[slot], event, listener)
            else:
                self._failed(_Failure(slot, job, event), listener)
        elif not job.is_check:
            if isinstance(event, Outcome):
                self._in_a_row[slot] = 0
                self._forget(job.trial)
            listener(event)
        elif isinstance(event, Outcome):
            self._in_a_row[slot] = 0
            self._blame_trial(self._suspects.pop(slot), listener)

    def _failed(self, failure: _Failure, listener: Listener) -> None:
        slot, job, event = failure.slot, failure.job, failure.event
        self._failed_on[job.trial].append(slot)
        self._in_a_row[slot] += 1
        step = event.step if isinstance(event, Outcome) else 0
        failure.check = self._check_for(job, step, job.trial in self._blamed)
        is_plain = isinstance(event, Outcome) and (event.kind != TIMEOUT or failure.check is not None)
        is_alone = len({*self._workers.slots, *self._workers.starting}) == 1
        is_known = isinstance(event, Outcome) and event.kind in self._own_kinds and not job.checkpoint
        if is_plain and (
            is_alone if failure.check is None else is_known and self._in_a_row[slot] < CHECK_EVERY
        ):
            self._forget(job.trial)
            listener(event)
        elif failure.check:
            self._suspects[slot] = failure
        else:
            self._early.append(failure)

    def _blame_trial(self, failure: _Failure, listener: Listener) -> None:
        number, event = failure.job.trial, failure.event
        kinds = self._blamed[number]
        kinds.append(event.kind if isinstance(event, Outcome) else None)
        allowed = ATTEMPTS if isinstance(event, Lost) or failure.failed_checks else 2
        if kinds.count(kinds[-1]) < allowed and len(kinds) < 2 * ATTEMPTS:
            _run_again(failure, listener)
            return
        self._forget(number)
        if isinstance(event, Lost):
            cause = f"{event.cause} That was attempt {ATTEMPTS} of {ATTEMPTS}."
            event = Outcome(number, "failed", 0, cause=cause, kind=event.cause)
        elif failure.check and not failure.failed_checks:  # One that harms its worker is checked each time.
            self._own_kinds.add(event.kind)
        listener(event)

    def _check_failed(self, failure: _Failure, event: Outcome | Lost, listener: Listener) -> None:
        slot = failure.slot
        failure.failed_checks += 1
        if failure.failed_checks < ATTEMPTS:
            self._workers.replace(slot)
            return
        if not {*self._workers.slots, *self._workers.starting} - {slot}:
            advice = (
                "\nIf a trial has spoiled this process, as a CUDA error does, set a timeout: the objective "
                "then runs in a process that can be replaced."
            ) * isinstance(self._workers, InlineWorker)
            raise TunestreamError(
                f"The study has stopped, because trial {event.trial} worked before and now fails too:\n\n"
                f"{event.cause}\n\nNo trial is charged for this. Mend the cause, then run the same command: "
                f"a study with a folder goes on where it stopped.{advice}"
            )
        logger.warning(
            "Worker %s fails what worked before, also when replaced. It is retired for %d minutes. %s",
            *(slot, RETIRED_SECONDS // 60, gist(event)),
        )
        self._workers.replace(slot, RETIRED_SECONDS)
        del self._suspects[slot]
        listener(Again(failure.job.trial))

    def _forget(self, trial: int) -> None:
        self._failed_on.pop(trial, None)
        self._blamed.pop(trial, None)


def _run_again(failure: _Failure, listener: Listener) -> None:
    if isinstance(failure.event, Lost) or failure.event.kind == TIMEOUT:
        logger.warning("Trial %d runs its segment again. %s", failure.job.trial, gist(failure.event))
    listener(Again(failure.job.trial))


def gist(failure: Outcome | Lost) -> str:
    """The failure's cause in one line."""
    is_misuse = isinstance(failure, Outcome) and failure.misuse
    return " ".join((failure.cause or "").splitlines()) if is_misuse else wording.error_line(failure.cause)

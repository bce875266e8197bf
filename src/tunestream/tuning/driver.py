"""The one loop: ask the scheduler, hand a segment to a worker, record the outcome."""

import faulthandler
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from tunestream.errors import InputError
from tunestream.search.history import Segment
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space
from tunestream.store import randomness
from tunestream.store.database import COUNTERS, SegmentResult, counters_in
from tunestream.store.disk import naming_a_full_disk
from tunestream.store.folder import StudyFolder
from tunestream.store.result import unmet_requirement
from tunestream.tuning.best_pause import set_aside, with_its_best
from tunestream.tuning.budgets import RunBudget, TimeBudget
from tunestream.tuning.callbacks import Callbacks, survives
from tunestream.tuning.checks import check_for
from tunestream.tuning.edits import check_edit, is_edited
from tunestream.tuning.events import Observer
from tunestream.tuning.failures import Failures
from tunestream.tuning.resume import agree_on_search
from tunestream.tuning.settings import Settings, check_first
from tunestream.tuning.state import StudyState
from tunestream.tuning.warm_start import earlier_trials, earlier_winner, warn_if_untried
from tunestream.workers import start_workers
from tunestream.workers.dispatch import Dispatcher
from tunestream.workers.execution import Objective
from tunestream.workers.interrupts import raise_if_interrupted, stopping_on_signals
from tunestream.workers.lanes import Lanes
from tunestream.workers.messages import Again, Event, Job, Outcome, Saved, Stepped, Workers
from tunestream.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_DAMAGED = "The checkpoint of trial %d is damaged, so it is trained again."


def drive(
    objective: Objective,
    space: Space,
    folder: StudyFolder,
    settings: Settings,
    observers: Sequence[Observer] = (),
) -> bool:
    """Run the study in `folder` until its budget is spent. The observers are closed at the end.

    Returns whether a segment that hung was given up.
    """
    with ExitStack() as stack:
        for observer in observers:
            stack.callback(survives, observer, observer.close)
        stack.enter_context(stopping_on_signals())
        stack.enter_context(randomness.preserved())
        stack.enter_context(naming_a_full_disk(folder.path))
        driver = _Driver(space, folder, settings, observers)
        workers = start_workers(
            objective,
            settings.workers,
            settings.ray,
            settings.files,
            gpus=settings.gpus_per_trial,
            killable=bool(settings.timeout) or settings.is_apart,
        )
        if settings.trials_per_pass > 1:
            workers = Lanes(workers, settings.trials_per_pass)
        driver.run(stack.enter_context(closing(workers)))
    return driver.is_stalled


class _Driver:
    def __init__(
        self, space: Space, folder: StudyFolder, settings: Settings, observers: Sequence[Observer]
    ) -> None:
        self.folder, self.settings = folder, settings
        steps, seed = settings.steps, settings.seed
        identity: dict[str, object] = {"space": space.describe(), "steps": steps, "seed": seed}
        identity |= {"direction": settings.ranking.direction, "keep": settings.keep}
        if (require := settings.ranking.describe_require()) or "require" in folder.facts.identity:
            if "space" in folder.facts.identity:
                folder.facts.identity = {"require": {}} | folder.facts.identity
            identity["require"] = require
        if (objectives := settings.ranking.objectives) or "objectives" in folder.facts.identity:
            if "space" in folder.facts.identity:
                folder.facts.identity = {"objectives": []} | folder.facts.identity
            identity["objectives"] = list(objectives.items())  # Their order counts.
        self.space = space = agree_on_search(folder, space, identity, settings)
        first = check_first(space, settings.first)
        earlier = earlier_trials(folder, space, settings)
        self.earlier_winner = winner = earlier_winner(folder, space, settings)
        branches = []
        for branch in settings.branches or [Branch(space, first=first)]:
            own = [params for params in map(branch.fitted, winner) if params is not None]
            branches.append(
                replace(branch, first=[*branch.first, *own], is_asked_for=branch.is_asked_for or bool(own))
            )
        self.state = state = StudyState(folder, space, settings)
        self.scheduler = make_scheduler(settings.policy, branches, state.fidelity, seed, earlier)
        timed = settings.budget.unit == "seconds"
        self.budget = TimeBudget(state, settings, folder) if timed else RunBudget(state, settings)
        self.callbacks = Callbacks(observers, state, space, settings, folder)
        self.failures = Failures(state)
        self.waiting: deque[int] = deque(state.running if self.budget.may_repeat() else ())
        """The trials whose segment is decided, and has no worker yet."""
        self.active: dict[int, dict[str, float]] = {}
        """The trials that workers have, with what their segments had counted before this attempt."""
        self.own_seconds = 0.0
        self.changed, self.is_stalled = True, False

    def run(self, workers: Workers) -> None:
        self._prepare()
        self._check_direction(self.folder.database.segments())
        patience = self._patience if self.settings.budget.unit == "seconds" else None
        dispatcher = Dispatcher(workers, patience, self._exit_if_stuck)
        try:
            if is_edited(self.folder, self.settings):
                self._check_edit(dispatcher)
            self._search(Supervisor(dispatcher, partial(check_for, self.state)), dispatcher)
        except InputError:
            if not self.state.latest and not self.state.checkpoints.size:
                self.state.forget_everything()
            raise
        if self.state.fidelity.keeps_best:
            self._finish_a_paused_winner()
        if self.state.leader is None:
            self._settle_for_a_paused_trial()
        elif self.state.best is None and self.settings.ranking.require:
            logger.warning(
                "There is no best, since %s. Raise the budget, or loosen the requirement in a new study.",
                unmet_requirement(self.folder.result()),
            )
        if self.earlier_winner:
            warn_if_untried(self.earlier_winner[0], self.state.trials, self.space)
        if self.state.is_over_the_limit():
            logger.warning(
                "checkpoint_limit is too low for the default, the best and one paused trial: kept."
            )
        budget = self.budget.in_steps(self.settings.slots)
        self.folder.facts.unspent = budget.left / budget.total if budget.left >= self.settings.steps else 0
        self.folder.facts.ended = True

    def _check_edit(self, dispatcher: Dispatcher) -> None:
        """Only where new trials would compete with the old: a finished study runs nothing."""
        if self.waiting or self._decide(self.settings.slots):
            check_edit(self.state, self.space, self.folder, self.settings, dispatcher)
        else:
            logger.warning(
                "The objective has changed, and the budget is spent, so this is the result of its earlier "
                "version. To tune it as it is now, give a new folder."
            )

    def _finish_a_paused_winner(self) -> None:
        """Mark the best paused trial as finished, if it has scored better than every finished one."""
        state = self.state
        leaders = [] if state.leader is None else [state.leader]
        rivals = [*leaders, *(number for number in state.paused_candidates() if number != state.default)]
        if (number := min(rivals, key=lambda n: state.trials[n].key, default=None)) not in (None, *leaders):
            assert number is not None
            latest, step = state.latest[number], state.latest[number].stop
            records = {name: value for name, value in latest.records.items() if name not in COUNTERS}
            ending = SegmentResult(
                number, step, step, "finished", latest.value, 0, 0, 0, self.folder.seconds, None, records
            )
            state.start(Segment(number, state.trials[number].params, step, step))
            state.end(ending, state.checkpoints.get(number))
            self.callbacks.update(ending)

    def _settle_for_a_paused_trial(self) -> None:
        """Where every full run has failed. The trial stays paused, so a larger budget goes on as usual."""
        states, paused = self.state.states(), self.state.paused_candidates()
        if not (paused and states["diverged"] + states["failed"]):
            self.failures.explain_no_winner()
            return
        self.folder.facts.best = paused[-1]
        logger.warning(
            "Every full run failed, so the best is trial %d, which is not a full run: "
            "it paused at %.0f%% of one. Raise the budget to try more.",
            paused[-1],
            100 * self.state.trials[paused[-1]].step / self.settings.steps,
        )

    def _prepare(self) -> None:
        facts, state = self.folder.facts, self.state
        if state.checkpoints.folder:
            state.checkpoints.folder.mkdir(exist_ok=True)
        with state.checkpoints.transaction():
            facts.budget, facts.default, facts.best = self.settings.label, state.default, state.best
            if not state.running:
                state.keep_to_the_limit()
        # The verdict needs these two, and no segment will come by to notice their damage.
        for number in {n for n in (state.default, state.leader) if n is not None} - state.running.keys():
            saved = state.checkpoints.get(number)
            if saved and state.trials[number].state == "finished" and not saved.is_sound():
                logger.warning(_DAMAGED, number)
                self.waiting.append(number)
        self.callbacks.update()

    def _search(self, workers: Supervisor, dispatcher: Dispatcher) -> None:
        room = None
        while True:
            raise_if_interrupted()
            if self.changed or room != (workers.slots, workers.free):
                self._hand_out(workers)
                self.changed, room = False, (workers.slots, workers.free)
            if not (self.active or self.waiting) or (self.budget.is_overrun() and not self._is_retraining()):
                return
            workers.wait(self._hear, 0.1)
            if dispatcher.is_stalled:
                self.is_stalled = True
                trials = ", ".join(map(str, sorted(self.active)))
                logger.warning(
                    "The time is up, and trial %s seems to hang. Set a timeout to go past it.", trials
                )
                return
            self.callbacks.tick()

    def _is_retraining(self) -> bool:
        """Whether a finished trial is getting back the checkpoint that the result needs."""
        return not {*self.active, *self.waiting} <= self.state.running.keys()

    def _patience(self) -> float:
        """The seconds of silence that end a study whose time is up. One with no result yet waits longer."""
        budget = self.settings.budget.amount
        if self.folder.seconds < budget - self.settings.reserve_seconds or self._is_retraining():
            return math.inf
        return max(budget, 5.0) if self.state.leader is None else 2.0

    def _exit_if_stuck(self, seconds: float) -> None:
        """Native code ends only with its process. That ends where it loses no trial and no notebook."""
        budget, is_interactive = self.settings.budget, hasattr(sys, "ps1")
        is_hopeless = budget.unit == "seconds" and seconds >= max(budget.amount, 10)
        if is_hopeless and self._patience() < math.inf and self.folder.path and not is_interactive:
            try:
                faulthandler.dump_traceback(2)
                logger.error("The objective still hangs, so the process ends. The study is in its folder.")
                self.folder.write_result()
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _hand_out(self, workers: Supervisor) -> None:
        """One segment is decided even while no worker is up, since that shows whether any is left."""
        while workers.free or not (self.active or self.waiting):
            if not self.waiting:
                began = time.monotonic()
                if (segment := self._decide(max(1, len(workers.slots)))) is None:
                    return
                if self.settings.keep == "best":
                    set_aside(self.state, segment)
                self.state.start(segment)
                self.waiting.append(segment.trial)
                self.own_seconds += time.monotonic() - began
            if workers.free:
                workers.submit(self._job(self.waiting.popleft()))

    def _decide(self, capacity: int) -> Segment | None:
        return self.budget.adjust(self.scheduler.next(self.state.trials, self.budget.in_steps(capacity)))

    def _job(self, number: int) -> Job:
        state, settings = self.state, self.settings
        segment = state.running.get(number)
        self.active[number] = state.saved_counters.get(number, {})
        return Job(
            trial=number,
            params=state.trials[number].params,
            seed=settings.seed % 2**32,
            stop=segment.stop if segment else state.trials[number].step,
            total_steps=settings.steps,
            checkpoint=state.checkpoints.get(number) if segment else None,
            plain=self.folder.plain,
            folder=state.checkpoints.folder,
            seconds=self.budget.loop_seconds() if segment else None,
            timeout=settings.timeout if segment else None,
        )

    def _hear(self, event: Event) -> None:
        number = event.trial
        segment = self.state.running.get(number)
        if isinstance(event, Stepped):
            self.callbacks.stepped(event)
        elif isinstance(event, Saved):
            if segment:
                self.state.save(number, event.checkpoint, _add(self.active[number], event.counters))
        else:
            self.changed, before = True, self.active.pop(number)
            if isinstance(event, Again):  # It is not charged: the study ends as one without the fault would.
                self.waiting.append(number)
                if event.is_damaged:
                    logger.warning(_DAMAGED, number)
                    with self.state.checkpoints.transaction():
                        self.state.checkpoints.drop(number)
            elif isinstance(event, Outcome) and segment:
                self._record(segment, event, before)
            elif isinstance(event, Outcome) and event.checkpoint:
                self.state.save(number, event.checkpoint, {})

    def _record(self, segment: Segment, outcome: Outcome, before: dict[str, float]) -> None:
        self.failures.refuse_misuse(outcome)
        began, stop = time.monotonic(), max(segment.start, outcome.step)
        # A trial that ends at once still costs something, or a space full of them would never end.
        least = min(segment.stop - segment.start, max(1, self.settings.steps // 50))
        earlier = self.state.latest.get(segment.trial)
        required = self.settings.ranking.required(earlier.records) if earlier else {}
        result = SegmentResult(
            trial=segment.trial,
            start=segment.start,
            stop=stop,
            state=outcome.state,
            value=outcome.value,
            cost=max(stop - segment.start, least if outcome.value is None else 0),
            seconds=outcome.seconds,
            loop_seconds=outcome.loop_seconds,
            ended=self.folder.seconds,
            cause=outcome.cause,
            records=required | outcome.records | _add(before, counters_in(outcome.records)),
        )
        checkpoint = outcome.checkpoint
        if self.settings.keep == "best":
            result = with_its_best(self.state, result, self.settings.ranking)
            checkpoint = checkpoint or self.state.checkpoints.get(segment.trial)
        if finished := self.state.finished_before(segment):
            # Whatever happens while it trains on, a finished trial keeps what it had.
            result = replace(result, state="finished")
            if result.value is None:
                logger.warning(
                    "Trial %d could not be trained further, and keeps its checkpoint.", segment.trial
                )
                records = finished.records | dict.fromkeys(COUNTERS, 0) | counters_in(result.records)
                result = replace(result, value=finished.value, stop=segment.start, records=records)
                checkpoint = self.state.checkpoints.get(segment.trial)
        self.state.end(result, checkpoint)
        self.callbacks.update(result)
        self.budget.observe(result, outcome, self.own_seconds + time.monotonic() - began)
        self.own_seconds = 0.0
        self.failures.note(outcome)
        self._check_direction([result])

    def _check_direction(self, segments: list[SegmentResult]) -> None:
        if self.settings.direction_is_assumed and self.settings.steps > 1:
            self.failures.refuse_rising_scores(segments, self.settings.steps)


def _add(counters: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    return {name: counters.get(name, 0) + more.get(name, 0) for name in counters | more}

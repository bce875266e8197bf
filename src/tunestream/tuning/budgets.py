"""A budget as steps. For one in seconds, that takes the measured cost of a step and of a pause."""

import math
from collections import deque
from dataclasses import replace
from statistics import fmean, median_low

from tunestream.search.history import Segment, StepBudget, least_promising
from tunestream.store.database import SegmentResult
from tunestream.store.folder import StudyFolder
from tunestream.tuning.settings import Settings, check_seconds
from tunestream.tuning.state import StudyState
from tunestream.workers.messages import Outcome


class RunBudget:
    """It reads no clock, so the study's decisions repeat exactly."""

    def __init__(self, state: StudyState, settings: Settings) -> None:
        self._state, self._settings = state, settings
        self._total = math.floor(settings.budget.amount * settings.steps + 1e-6)

    def in_steps(self, workers: int) -> StepBudget:
        self._state.expect_a_decision(workers)
        left = self._total - self._state.spent - self._state.promised
        return StepBudget(self._total, max(0, left), self._settings.pause_cost, False, workers)

    def adjust(self, segment: Segment | None) -> Segment | None:
        return segment

    def may_repeat(self) -> bool:
        """Whether the segments that an earlier command left running still fit."""
        return self._state.spent + self._state.promised <= self._total + 1e-6

    def loop_seconds(self) -> float | None:
        return None

    def is_overrun(self) -> bool:
        return False

    def observe(self, segment: SegmentResult, outcome: Outcome, driver_seconds: float) -> None:
        pass


class TimeBudget:
    MARGIN = 1.15
    """On the time that finishing a winner should take."""
    GRACE = 0.02
    """The share of the budget by which a running segment may overrun it."""

    def __init__(self, state: StudyState, settings: Settings, folder: StudyFolder) -> None:
        self._state, self._settings, self._folder = state, settings, folder
        self._recent = deque(
            (s for s in folder.database.segments() if s.value is not None and s.stop > s.start), maxlen=64
        )
        self._side_by_side = deque([1], maxlen=64)
        """How many segments were running as each of the recent ones ended."""
        self._driver_seconds, self._grace = 0.0, self.GRACE * settings.budget.amount
        self._step = settings.step_seconds
        self._pause = settings.pause_cost * (settings.step_seconds or 0)
        self._measure()
        if not state.trials:
            self._refuse_if_short((self._step or 0) * settings.steps)

    @property
    def _seconds_left(self) -> float:
        return self._settings.budget.amount - self._settings.reserve_seconds - self._folder.seconds

    def _refuse_if_short(self, needed: float) -> None:
        check_seconds(
            self._settings.budget, self._seconds_left, needed, "one full run", "make the run shorter"
        )

    def observe(self, segment: SegmentResult, outcome: Outcome, driver_seconds: float) -> None:
        self._driver_seconds += (driver_seconds - self._driver_seconds) / 4
        if segment.value is not None and segment.stop > segment.start:
            self._recent.append(segment)
            self._side_by_side.append(len(self._state.running) + 1)
            self._measure()
            if (
                len(self._state.latest) == 1
                and segment.state == "paused"
                and self._settings.step_seconds is None
            ):
                self._refuse_if_short(outcome.fastest_step * (self._settings.steps - segment.stop))

    def _measure(self) -> None:
        # The first segment pays for imports and cold caches.
        segments = list(self._recent)[len(self._recent) > 1 :]
        if segments:
            # Where trials restart, one that goes on was never ended, and shows nothing of a start's cost.
            whole = [s for s in segments if self._state.fidelity.resumable or not s.start] or self._recent
            shortest = min(s.stop - s.start for s in whole)
            cost = self._state.cost
            outside = [
                (s.seconds - s.loop_seconds) / cost(s.trial)
                for s in whole
                if s.stop - s.start <= 4 * shortest
            ]
            self._pause = median_low(outside) if self._settings.steps > 1 else 0.0
            inside = sum(max(s.loop_seconds, s.seconds - self._pause * cost(s.trial)) for s in segments)
            self._step = max(inside / sum((s.stop - s.start) * cost(s.trial) for s in segments), 1e-7)

    def _paces(self, step: float) -> dict[int, float]:
        """A trial's parameters may make it far slower than the average. The first result gets a margin."""
        margin = self.MARGIN if self._state.leader is None else 1.0
        return {
            number: margin
            * max(
                1.0,
                latest.loop_seconds / max(1, latest.stop - latest.start) / step / self._state.cost(number),
            )
            for number, latest in self._state.latest.items()
            if latest.state == "paused"
        }

    def in_steps(self, workers: int) -> StepBudget:
        steps, state = self._settings.steps, self._state
        state.expect_a_decision(workers)
        if self._step is None:
            total: float = 10 * steps * workers
            return StepBudget(total, total - state.promised, 0.0, True, workers)
        serial = max(0.0, self._seconds_left / self._step)
        # Trials that share a pass slow each other, so only as many count as ran when the pace was measured.
        parallel = max(1, workers / self._settings.trials_per_pass, min(workers, fmean(self._side_by_side)))
        # The winner's steps can't be shared out, so only one worker's worth of the end counts.
        ahead = serial + (parallel - 1) * max(0.0, serial - steps)
        pause = (self._pause + self._driver_seconds * workers) / self._step
        paid = (
            sum(len(trial.curve) for trial in state.trials) if state.fidelity.resumable else len(state.trials)
        )
        total = state.spent + pause * paid + ahead
        return StepBudget(
            total, max(0.0, ahead - state.promised), pause, True, workers, self._paces(self._step)
        )

    def adjust(self, segment: Segment | None) -> Segment | None:
        """The scheduler's segment while there is time. Without, a study with no result still tries a run."""
        steps, state = self._settings.steps, self._state
        if segment and self._step is None and not state.fidelity.resumable and not segment.start:
            # Two reports give a pace.
            return replace(segment, stop=min(steps, max(2, state.fidelity.rungs[0])))
        if segment and self._step is None:  # A few steps to learn the pace, and to refuse a hopeless budget.
            return replace(segment, stop=min(segment.stop, segment.start + max(2, steps // 50)))
        is_owed = state.leader is None and not any(
            t.curve and t.state in ("diverged", "failed") for t in state.trials
        )
        paused = least_promising(state.trials) if is_owed else []
        default_waits = state.default is not None and state.default in paused
        if segment and self._seconds_left > 0 and (segment.trial == 0 or not default_waits):
            return segment
        if not paused or (state.running and not default_waits):
            return None
        trial = state.trials[0 if default_waits else paused[-1]]
        return Segment(trial.number, trial.params, trial.step if trial.resumable else 0, steps)

    def may_repeat(self) -> bool:
        return self._seconds_left > 0 or self._state.leader is None

    def loop_seconds(self) -> float | None:
        """When a job's loop is cut short. Never before a trial has finished: there would be no result."""
        return None if self._state.leader is None else self._seconds_left + self._grace - self._pause

    def is_overrun(self) -> bool:
        """Whether to stop waiting for other processes. Their segments run again if the study is extended."""
        return self._state.leader is not None and self._seconds_left < -self._grace

"""Keeps the observers informed. Nothing that they do can fail the study."""

import heapq
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from tunestream.search.history import TrialHistory
from tunestream.search.space import Space
from tunestream.store.database import SegmentResult, counters_in
from tunestream.store.folder import StudyFolder
from tunestream.store.trial_result import TRAINING
from tunestream.tuning.events import Observer, Progress, Standing
from tunestream.tuning.settings import Settings
from tunestream.tuning.state import StudyState
from tunestream.workers.messages import Stepped

logger = logging.getLogger(__name__)


class Callbacks:
    def __init__(
        self,
        observers: Sequence[Observer],
        state: StudyState,
        space: Space,
        settings: Settings,
        folder: StudyFolder,
    ) -> None:
        self._observers = list(observers)
        self._state, self._space, self._settings, self._folder = state, space, settings, folder
        self._began, self._spent_before = time.monotonic(), state.spent
        self._first_progress: tuple[float, float] | None = None
        self._told_at = -1.0
        self._tokens = 0.0
        self._live: dict[int, Stepped] = {}

    def stepped(self, event: Stepped) -> None:
        self._live[event.trial] = event
        self.tick()

    def tick(self) -> None:
        if time.monotonic() - self._told_at >= 0.9:
            self.update()

    def update(self, last: SegmentResult | None = None) -> None:
        self._told_at = time.monotonic()
        if last:
            self._live.pop(last.trial, None)
            self._tokens += counters_in(last.records).get("tokens", 0)
        if self._observers:
            progress = self._snapshot(last)
            for observer in list(self._observers):
                if not survives(observer, partial(observer.update, progress)):
                    self._observers.remove(observer)

    def _time_for(self, steps: float, done: float, elapsed: float) -> float | None:
        """At the pace since the first step, which waited for the workers to start."""
        if not self._first_progress:
            self._first_progress = (done, elapsed) if done > self._spent_before else None
            return None
        before, then = self._first_progress
        return steps * (elapsed - then) / (done - before) if done > before else None

    def _snapshot(self, last: SegmentResult | None) -> Progress:
        state, budget, seconds = self._state, self._settings.budget, self._folder.seconds
        elapsed = max(time.monotonic() - self._began, 1e-9)
        live = [event for event in self._live.values() if event.trial in state.running]
        left: float | None
        if budget.unit == "seconds":
            used, left = seconds / budget.amount, max(0.0, budget.amount - seconds)
        else:
            total = budget.amount * self._settings.steps
            done = state.spent + sum(
                max(0, e.step - state.running[e.trial].start) * state.cost(e.trial) for e in live
            )
            used, left = done / total, self._time_for(max(0.0, total - done), done, elapsed)
        tokens = self._tokens + sum(counters_in(event.records).get("tokens", 0) for event in live)
        scored = (state.trials[number] for number, done in state.latest.items() if done.value is not None)
        leaders = heapq.nsmallest(
            5, scored, key=lambda trial: (-min(trial.step, self._settings.steps), trial.key)
        )
        return Progress(
            budget=self._settings.label,
            used=min(1.0, used),
            steps=self._settings.steps,
            seconds=seconds,
            seconds_left=left,
            tokens_per_second=tokens / elapsed or None,
            trials=len(state.trials),
            best=state.best,
            leaders=[self._standing(trial, trial.step) for trial in leaders],
            running=[self._running(state.trials[number]) for number in state.running],
            last=last,
            last_params=self._space.to_json(state.trials[last.trial].params) if last else None,
            default=state.default,
            fixed=[name for name, dimension in self._space.dimensions.items() if not dimension.width],
            epochs=self._settings.epochs,
        )

    def _running(self, trial: TrialHistory) -> Standing:
        live = self._live.get(trial.number)
        return self._standing(trial, live.step if live else self._state.running[trial.number].start)

    def _standing(self, trial: TrialHistory, step: int) -> Standing:
        latest = self._state.latest.get(trial.number)
        value = latest.value if latest else None
        live = self._live.get(trial.number)
        records = (live.records if live else latest.records if latest else {}) if self._folder.plain else {}
        training = {name: records[name] for name in TRAINING.values() if name in records}
        return Standing(trial.number, self._space.to_json(trial.params), trial.state, step, value, training)


def survives(observer: Observer, call: Callable[[], None]) -> bool:
    try:
        call()
    except Exception as error:
        name = type(observer).__name__
        logger.warning(
            "%s failed, and the study goes on without it: %s: %s", name, type(error).__name__, error
        )
        return False
    return True

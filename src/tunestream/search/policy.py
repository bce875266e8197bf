"""The interface of a policy, and the guarantees that hold for every policy."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.history_table import HistoryTable, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.ranks import Mask
from tunestream.search.rungs import Rungs, rungs_for
from tunestream.search.space import Space

MAX_SEGMENTS = 8


@dataclass(frozen=True)
class SearchState:
    """The inputs of one decision."""

    trials: Sequence[TrialHistory]
    table: HistoryTable
    rungs: Rungs
    total: float
    left: float
    """In steps. Both exclude what is reserved for the default configuration's run."""
    pause: float
    """What a segment is charged besides its steps."""
    workers: int

    @property
    def steps(self) -> int:
        return self.rungs.milestones[-1]

    def start(self, params: Params, stop: int) -> Segment:
        return Segment(len(self.trials), params, 0, stop)

    def resume(self, number: int, stop: int | None = None) -> Segment:
        """A segment up to `stop`, or by default up to the next rung."""
        trial, milestones = self.trials[number], self.rungs.milestones
        if len(trial.curve) >= MAX_SEGMENTS - 1:
            stop = self.steps
        stop = stop or milestones[bisect_right(milestones, trial.step)]
        return Segment(trial.number, trial.params, trial.step if trial.resumable else 0, stop)

    def cost(self, segment: Segment) -> float:
        return segment.stop - segment.start + self.pause

    def can_reach(self, stop: int, room: float) -> Mask:
        """The paused trials that can reach `stop` within `room` steps."""
        table = self.table
        return np.asarray(
            table.paused & (table.step < stop) & (table.start >= stop + self.pause - room - 1e-6)
        )


class Policy(ABC):
    """Maps a history to the next segment.

    A subclass implements `choose`. `decide` wraps it, to keep within the budget and to finish the default
    configuration and a winner.
    """

    def __init__(
        self,
        space: Space,
        *,
        steps: int,
        seed: int,
        first: Sequence[Params] = (),
        earlier: Sequence[TrialHistory] = (),
    ) -> None:
        self.space, self.steps, self.seed, self.earlier = space, steps, seed, earlier
        self.has_default = space.default() is not None
        self._given = {point_key(space.encode(params)): params for params in _given(space, first)}
        self._table = HistoryTable(space, (steps,))

    @abstractmethod
    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        """The next segment, or None to wait or end. `given` must start before any other configuration."""

    def rungs(self, budget: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        return rungs_for(self.steps, budget, trials)

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        """A pure function of the seed, the history and the budget.

        None means that there is nothing to do now. With nothing running, the study is over.
        """
        state = self._state(trials, budget)
        if self.has_default and (not trials or state.table.paused[0]):
            segment = self._default(state, budget)
            if segment or not trials:
                return segment
        given = next((params for key, params in self._given.items() if key not in state.table.tried), None)
        return _ensure_a_finished_trial(state, self.choose(state, given))

    def _state(self, trials: Sequence[TrialHistory], budget: StepBudget) -> SearchState:
        rungs = self.rungs(budget, trials)
        if rungs.milestones != self._table.milestones:
            self._table = HistoryTable(self.space, rungs.milestones)
        table = self._table.update(trials)
        pause = budget.charged_pause
        total, left = budget.total, budget.left
        if self.has_default:
            total -= self.steps + pause
            if trials and table.running[0]:
                scheduled = table.scheduled[0]
                left -= (
                    self.steps
                    - scheduled
                    + pause * sum(milestone > scheduled for milestone in rungs.milestones)
                )
        return SearchState(trials, table, rungs, total, float(left), pause, budget.workers)

    def _default(self, state: SearchState, budget: StepBudget) -> Segment | None:
        params = next(iter(self._given.values()))
        whole = state.resume(0, self.steps) if state.trials else state.start(params, self.steps)
        # The default pauses only so that other trials can be compared with it on each rung.
        with_pauses = state.cost(whole) + state.pause * len(state.rungs.milestones)
        if state.total >= self.steps + state.pause and state.left >= with_pauses:
            return state.resume(0) if state.trials else state.start(params, state.rungs.milestones[0])
        return whole if whole.stop - whole.start <= budget.left else None


def _given(space: Space, first: Sequence[Params]) -> list[Params]:
    """The default, the user's own configurations, and the mixtures that are always tried."""
    wanted = [*([] if space.default() is None else [{}]), *map(space.check, first)]
    for name, dimension in space.dimensions.items():
        if isinstance(dimension, Mixture):
            wanted += [{name: shares} for shares in dimension.always_tried]
    return [space.complete(params) for params in wanted]


def _ensure_a_finished_trial(state: SearchState, segment: Segment | None) -> Segment | None:
    """`segment`, if it finishes a trial or leaves enough budget to finish one. Else finish the leader."""
    table, steps = state.table, state.steps
    alone = not (table.paused | table.running).any()
    if (
        segment
        and alone
        and steps + state.pause <= state.left + 1e-6 < steps + state.pause + state.cost(segment)
    ):
        return state.start(segment.params, steps)  # No second trial fits, so there is no reason to pause.
    if segment:
        spare = state.left - state.cost(segment) + 1e-6
        if spare >= (0 if segment.stop == steps else steps - segment.stop + state.pause):
            return segment
        if state.can_reach(steps, spare).any():
            return segment
    if (table.running & (table.scheduled < steps)).any() or (not segment and table.running.any()):
        return None
    if rows := np.flatnonzero(state.can_reach(steps, state.left)).tolist():
        return state.resume(min(rows, key=lambda row: progress_key(state.trials[row])), steps)
    if segment and segment.trial == len(table) and steps + state.pause <= state.left + 1e-6:
        return state.start(segment.params, steps)
    return None


def progress_key(trial: TrialHistory) -> tuple[int, float]:
    """A sort key: lower for a trial that is further along, and then for one with a better value."""
    return -trial.step, trial.curve[-1][1] if trial.curve else np.inf

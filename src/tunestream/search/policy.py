"""The interface of a policy, and the guarantees that hold for every policy."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunestream.search.dimensions import Array
from tunestream.search.history import Params, Segment, StepBudget, TrialHistory, progress_key
from tunestream.search.history_table import HistoryTable, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.rungs import lowest_rung, milestones, telling_milestones
from tunestream.search.space import Space

MAX_SEGMENTS = 8


@dataclass(frozen=True)
class SearchState:
    """The inputs of one decision."""

    trials: Sequence[TrialHistory]
    table: HistoryTable
    first: int
    """The lowest rung that is worth its evaluation."""
    total: float
    left: float
    """In steps. Both exclude what is reserved for the default configuration's run."""
    pause: float
    """What a segment is charged besides its steps."""
    pace: Array
    """What a step of each trial costs."""
    restarts: bool = False
    """Whether a paused trial must start again, unless it goes on at once."""

    @property
    def milestones(self) -> tuple[int, ...]:
        return self.table.milestones

    @property
    def steps(self) -> int:
        return self.milestones[-1]

    def start(self, params: Params, stop: int) -> Segment:
        return Segment(len(self.trials), params, 0, stop)

    def resume(self, number: int, stop: int | None = None) -> Segment:
        """A segment up to `stop`, or by default up to the next rung."""
        trial = self.trials[number]
        if len(trial.curve) >= MAX_SEGMENTS - 1:
            stop = self.steps
        stop = stop or self.milestones[bisect_right(self.milestones, trial.step, self.first)]
        return Segment(trial.number, trial.params, trial.step if trial.resumable else 0, stop)

    def cost(self, segment: Segment, stop: int | None = None) -> float:
        """With `stop`, that of going on later from the segment's end up to there."""
        steps = stop - (0 if self.restarts else segment.stop) if stop else segment.stop - segment.start
        return steps * float(self.pace[segment.trial] if segment.trial < len(self.pace) else 1) + self.pause

    def can_reach(self, stop: int, room: float, *, later: bool = False) -> NDArray[np.bool_]:
        """The paused trials that can reach `stop` within `room` steps, now or after another segment."""
        table = self.table
        start = 0 if later and self.restarts else table.start
        affordable = (stop - start) * self.pace + self.pause <= room + 1e-6
        return np.asarray(table.paused & (table.step < stop) & affordable)

    @property
    def favourite_pace(self) -> float:
        """That of the paused trial with the best latest value, on the highest rung where one leads."""
        for column in self.table.values.T[::-1]:
            if np.isfinite(column).any() and self.table.paused[row := np.nanargmin(column)]:
                return float(self.pace[row])
        return 1.0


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
        self.given = {point_key(space.encode(params)): params for params in _given(space, first)}
        self._table = HistoryTable(space, milestones(steps))

    @abstractmethod
    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        """The next segment, or None to wait or end. `given` must start before any other configuration."""

    def pause_only_at(self, step: int) -> None:
        """For a study whose other trials pause there, so that all can be compared."""
        self._table = HistoryTable(self.space, (step, self.steps))

    def lowest_rung(self, budget: StepBudget) -> int:
        return lowest_rung(self._table.milestones, budget)

    def owes_a_finalist(self, state: SearchState) -> bool:
        """Whether the budget must end with one more finished trial."""
        return True

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        """A pure function of the seed, the history and the budget.

        None means that there is nothing to do now. With nothing running, the study is over.
        """
        state = self._state(trials, budget)
        if self.has_default and (not trials or state.table.paused[0]):
            segment = self._default(state, budget)
            if segment or not trials:
                return segment
        given = next((params for key, params in self.given.items() if key not in state.table.tried), None)
        segment = self.choose(state, given)
        if segment and state.cost(segment) <= state.left + 1e-6 and not self.owes_a_finalist(state):
            return segment
        return _ensure_a_finished_trial(state, segment)

    def _state(self, trials: Sequence[TrialHistory], budget: StepBudget) -> SearchState:
        if budget.restarts and self._table.milestones != (rungs := telling_milestones(self.steps, trials)):
            self._table = HistoryTable(self.space, rungs)
        table, first = self._table.update(trials), self.lowest_rung(budget)
        pause = budget.charged_pause
        total, left = budget.total, budget.left
        if self.has_default:
            total -= self.steps + pause
            if trials and table.running[0]:
                scheduled = table.scheduled[0]
                left -= (
                    self.steps
                    - scheduled
                    + pause * sum(milestone > scheduled for milestone in table.milestones[first:])
                )
        pace = np.ones(len(trials))
        pace[list(budget.paces)] = list(budget.paces.values())
        return SearchState(trials, table, first, total, float(left), pause, pace, budget.restarts)

    def _default(self, state: SearchState, budget: StepBudget) -> Segment | None:
        params = next(iter(self.given.values()))
        whole = state.resume(0, self.steps) if state.trials else state.start(params, self.steps)
        # The default pauses only so that other trials can be compared with it on each rung.
        with_pauses = state.cost(whole) + state.pause * len(state.milestones[state.first :])
        if not state.restarts and state.total >= self.steps + state.pause and state.left >= with_pauses:
            return state.resume(0) if state.trials else state.start(params, state.milestones[state.first])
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
        if spare >= (0 if segment.stop == steps else state.cost(segment, steps)):
            return segment
        if state.can_reach(steps, spare, later=True).any():
            return segment
    if (table.running & (table.scheduled < steps)).any() or (not segment and table.running.any()):
        return None
    if rows := np.flatnonzero(state.can_reach(steps, state.left)).tolist():
        return state.resume(min(rows, key=lambda row: progress_key(state.trials[row])), steps)
    if segment and segment.trial == len(table) and steps + state.pause <= state.left + 1e-6:
        return state.start(segment.params, steps)
    return None

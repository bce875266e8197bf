"""The interface of a policy, and the promises that all policies keep."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.mixture import Mixture
from tunestream.search.ranks import Mask
from tunestream.search.rungs import Rungs, ladder_for
from tunestream.search.space import Space
from tunestream.search.table import Table, point_key

MOST_SEGMENTS = 8


@dataclass(frozen=True)
class SearchState:
    """What one decision is made from."""

    trials: Sequence[TrialHistory]
    table: Table
    ladder: Rungs
    total: float
    left: float
    """Neither counts the default's run, which is spoken for."""
    pause: float
    """What a segment is charged besides its steps."""
    workers: int

    @property
    def steps(self) -> int:
        return self.ladder.marks[-1]

    def start(self, params: Params, stop: int) -> Segment:
        return Segment(len(self.trials), params, 0, stop)

    def resume(self, number: int, stop: int | None = None) -> Segment:
        """To the next rung, unless told."""
        trial, marks = self.trials[number], self.ladder.marks
        if len(trial.curve) >= MOST_SEGMENTS - 1:
            stop = self.steps
        stop = stop or marks[bisect_right(marks, trial.step)]
        return Segment(trial.number, trial.params, trial.step if trial.resumable else 0, stop)

    def cost(self, segment: Segment) -> float:
        return segment.stop - segment.start + self.pause

    def can_reach(self, stop: int, room: float) -> Mask:
        """The paused trials that so many steps can bring to `stop`."""
        table = self.table
        return np.asarray(
            table.paused & (table.step < stop) & (table.start >= stop + self.pause - room - 1e-6)
        )


class Policy(ABC):
    """History in, next segment out. A subclass writes `choose`, and `decide` holds it to the promises."""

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
        self._table = Table(space, (steps,))

    @abstractmethod
    def choose(self, turn: SearchState, given: Params | None) -> Segment | None:
        """The next segment, or None to wait or end. `given` must start before any other configuration."""

    def ladder(self, allowance: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        return ladder_for(self.steps, allowance, trials)

    def decide(self, trials: Sequence[TrialHistory], allowance: StepBudget) -> Segment | None:
        """A pure function of the seed, the history and the allowance.

        None means that there is nothing to do now. With nothing running, the study is over.
        """
        turn = self._turn(trials, allowance)
        if self.has_default and (not trials or turn.table.paused[0]):
            segment = self._default(turn, allowance)
            if segment or not trials:
                return segment
        given = next((params for key, params in self._given.items() if key not in turn.table.tried), None)
        return _leaving_a_finisher(turn, self.choose(turn, given))

    def _turn(self, trials: Sequence[TrialHistory], allowance: StepBudget) -> SearchState:
        ladder = self.ladder(allowance, trials)
        if ladder.marks != self._table.marks:
            self._table = Table(self.space, ladder.marks)
        table = self._table.update(trials)
        pause = allowance.pause_cost if allowance.pauses_are_charged else 0.0
        total, left = allowance.total, allowance.left
        if self.has_default:
            total -= self.steps + pause
            if trials and table.running[0]:
                reach = table.reach[0]
                left -= self.steps - reach + pause * sum(mark > reach for mark in ladder.marks)
        return SearchState(trials, table, ladder, total, float(left), pause, allowance.workers)

    def _default(self, turn: SearchState, allowance: StepBudget) -> Segment | None:
        params = next(iter(self._given.values()))
        whole = turn.resume(0, self.steps) if turn.trials else turn.start(params, self.steps)
        # It pauses only to give rivals something to be compared with.
        with_pauses = turn.cost(whole) + turn.pause * len(turn.ladder.marks)
        if turn.total >= self.steps + turn.pause and turn.left >= with_pauses:
            return turn.resume(0) if turn.trials else turn.start(params, turn.ladder.marks[0])
        return whole if whole.stop - whole.start <= allowance.left else None


def _given(space: Space, first: Sequence[Params]) -> list[Params]:
    """The default, the user's own configurations, and the mixtures that are always tried."""
    wanted = [*([] if space.default() is None else [{}]), *map(space.check, first)]
    for name, dimension in space.dimensions.items():
        if isinstance(dimension, Mixture):
            wanted += [{name: shares} for shares in dimension.always_tried]
    return [space.complete(params) for params in wanted]


def _leaving_a_finisher(turn: SearchState, segment: Segment | None) -> Segment | None:
    """The segment, if it finishes a trial or leaves enough to finish one. Or else the leader's last."""
    table, steps = turn.table, turn.steps
    alone = not (table.paused | table.running).any()
    if segment and alone and steps + turn.pause <= turn.left + 1e-6 < steps + turn.pause + turn.cost(segment):
        return turn.start(segment.params, steps)  # There is no room for a rival, so no reason to pause.
    if segment:
        spare = turn.left - turn.cost(segment) + 1e-6
        if spare >= (0 if segment.stop == steps else steps - segment.stop + turn.pause):
            return segment
        if turn.can_reach(steps, spare).any():
            return segment
    if (table.running & (table.reach < steps)).any() or (not segment and table.running.any()):
        return None
    if rows := np.flatnonzero(turn.can_reach(steps, turn.left)).tolist():
        return turn.resume(min(rows, key=lambda row: standing(turn.trials[row])), steps)
    if segment and segment.trial == len(table) and steps + turn.pause <= turn.left + 1e-6:
        return turn.start(segment.params, steps)
    return None


def standing(trial: TrialHistory) -> tuple[int, float]:
    """Lower for a trial that is further along, and then for one with a better value."""
    return -trial.step, trial.curve[-1][1] if trial.curve else np.inf

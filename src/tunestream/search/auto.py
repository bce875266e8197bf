"""The default policy. docs/search.md explains it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunestream.search.gaussian_process import MAX_FIT_TRIALS
from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.policy import Policy, SearchState
from tunestream.search.proposals import Proposer
from tunestream.search.rank_reliability import (
    DESIGN_SIZE,
    curves_may_cross,
    good_and_poor,
    lowest_reliable_rung,
    pilot_rung_agrees,
)
from tunestream.search.ranks import Mask, duplicates, scores
from tunestream.search.rungs import Rungs, Stage, plan_stages

_TOP_THIRD = -0.43  # The standard normal's 1/3 quantile: lower scores are in the best third.


class Auto(Policy):
    """Each stage trains the most promising trials, paused or new, up to the next rung."""

    @cached_property
    def _proposer(self) -> Proposer:
        return Proposer(self.space, self.seed, self.earlier)

    def rungs(self, budget: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        run = self.steps + budget.pause_cost * budget.pauses_are_charged
        all_rungs = super().rungs(budget, trials)
        trimmed = all_rungs.trimmed_for(budget.total / run - self.has_default)
        # Under a time budget the total in steps fluctuates. Never drop a rung that trials have reached.
        if dropped := set(all_rungs.milestones) - set(trimmed.milestones):
            for trial in trials[self.has_default :]:
                if dropped & {trial.running_to, *dict(trial.curve)}:
                    return all_rungs
        return trimmed

    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        # Without a default to fall back on, a lone finalist that diverged would leave no result.
        finalists = 1 if self.has_default or state.total < 4 * (state.steps + state.pause) else 2
        stages = plan_stages(state.rungs, state.total, state.pause, finalists, self.space.width)
        return _Decision(state, self._proposer, stages).make(given)


class _Decision:
    def __init__(self, state: SearchState, proposer: Proposer, stages: tuple[Stage, ...]) -> None:
        self.state, self.proposer, self.stages = state, proposer, stages
        self.table, self.milestones = state.table, state.rungs.milestones
        values, failed = self.table.values, self.table.failed
        self.first_rung = lowest_reliable_rung(values, state.rungs.first)
        """The rung on which new trials are first compared. It moves up if early ranks prove misleading."""
        self.base = self.first_rung
        """The lowest rung whose values are scored: the first rung, or the pilot rung if the two agree."""
        if self.first_rung == state.rungs.first == 1 and pilot_rung_agrees(values, failed):
            self.base = 0

    def make(self, given: Params | None) -> Segment | None:
        state = self.state
        if given is not None:
            return state.start(given, self._first_stop)
        if segment := self._resume_to_first_rung():
            return segment
        for stage in self.stages:
            room, rung = state.left - stage.reserve + 1e-6, max(stage.rung, self.first_rung)
            if room <= 0:
                continue
            promotion = self.milestones[rung] - self.milestones[rung - 1] + state.pause
            if rung > self.first_rung and room - stage.for_new >= promotion:
                if self._too_few_to_choose_from(rung):
                    return None
                if segment := self._promote_low_ranked(stage, room) or self._promote(rung, room):
                    return segment
            if segment := self._continue_recent(rung, room) or self._start_new(stage, rung, room):
                return segment
            if rung > self.first_rung and (segment := self._promote(rung, room)):
                return segment
        # The stages are done. If the rest of the budget covers a full run, start one.
        if state.left + 1e-6 < state.steps + state.pause:
            return None
        params = self.proposer.propose(self.table, self.base, 4, exploring=False)
        return None if params is None else state.start(params, state.steps)

    @property
    def _first_stop(self) -> int:
        """Where a new trial first pauses."""
        in_initial_design = len(self.table) < DESIGN_SIZE and self.first_rung == self.state.rungs.first
        return self.milestones[0 if in_initial_design else self.base]

    def _resume_to_first_rung(self) -> Segment | None:
        """Resume an initial trial paused below the first rung, or any whose first segment was cut short."""
        table = self.table
        short = table.step < self.milestones[0]
        short[:DESIGN_SIZE] = table.step[:DESIGN_SIZE] < self.milestones[self.state.rungs.first]
        short &= table.paused
        return self.state.resume(int(short.argmax())) if short.any() else None

    def _too_few_to_choose_from(self, rung: int) -> bool:
        """With more workers than a stage has segments, filling them all would promote at random."""
        table, below = self.table, self.milestones[rung - 1]
        if not (table.running & (table.scheduled <= below)).any():
            return False
        return bool((table.paused & (table.step == below)).sum() < 3)

    def _duplicates(self, rung: int) -> Mask:
        table = self.table
        promoted = (table.scheduled > self.milestones[rung]) & ~np.isnan(table.values[:, rung])
        return duplicates(table.values, rung, promoted)

    def _promote(self, rung: int, room: float) -> Segment | None:
        """Resume the paused trial with the best score. Duplicates rank behind the rest of the best third."""
        state, table = self.state, self.table
        scored = scores(table.values[:, self.base :], table.failed)
        eligible = state.can_reach(self.milestones[rung], room) & ~np.isnan(scored)
        if not eligible.any():
            return None
        for below in range(self.base, rung):
            if (scored[eligible & (table.step == self.milestones[below])] < _TOP_THIRD).any():
                duplicated = self._duplicates(below) & (scored < _TOP_THIRD)
                scored[duplicated] = _TOP_THIRD + scored[duplicated] / 1000
        number = int(np.where(eligible, scored, np.inf).argmin())
        return state.resume(number, state.steps if rung == len(self.milestones) - 1 else None)

    def _promote_low_ranked(self, stage: Stage, room: float) -> Segment | None:
        """Resume a low-ranked trial, to test whether early ranks predict later ones."""
        table, milestone = self.table, self.milestones[stage.rung]
        early = table.values[:, self.first_rung]
        poor, promoted = good_and_poor(early)[1], (table.scheduled >= milestone) & ~np.isnan(early)
        poor_promoted, good_promoted = (poor & promoted).sum(), (~poor & promoted).sum()
        eligible = np.flatnonzero(poor & self.state.can_reach(milestone, room))
        if poor_promoted >= good_promoted or not len(eligible):
            return None
        routine = not poor_promoted and good_promoted >= 3 and stage.promotions >= 8
        # A small budget can't cover both this test and the longer trials that it may call for.
        affordable = self.state.total >= 8 * (self.state.steps + self.state.pause)
        if not routine and not (affordable and curves_may_cross(table.values, self.first_rung, stage.rung)):
            return None
        eligible = eligible[table.step[eligible] == table.step[eligible].max()]
        # Take the median candidate first, then step through the others by the golden ratio.
        index = int((0.5 + 0.38 * poor_promoted) % 1 * len(eligible))
        return self.state.resume(eligible[np.argsort(early[eligible], kind="stable")[index]], milestone)

    def _continue_recent(self, rung: int, room: float) -> Segment | None:
        """Resume a recent trial toward the stage's rung, unless it ranks low on the way."""
        table = self.table
        recent = max(len(table) - (3 * self.state.workers - 2), 0)
        waiting = table.paused[recent:] & (table.step[recent:] < self.milestones[rung])
        for number in (recent + np.flatnonzero(waiting)).tolist():
            at = int(np.searchsorted(self.milestones, table.step[number], "right")) - 1
            column, segment = table.values[:, at], self.state.resume(number)
            if at < self.base or self.state.cost(segment) > room:
                continue
            beaten_by = (column < column[number]).sum() / max((~np.isnan(column)).sum(), 1)
            if beaten_by <= (0.3 if at < self.first_rung else 0.5) and not self._duplicates(at)[number]:
                return segment
        return None

    def _start_new(self, stage: Stage, rung: int, room: float) -> Segment | None:
        state, first_stage = self.state, self.stages[0]
        if room < self.milestones[rung] + state.pause * (1 + rung - self.first_rung):
            return None
        affordable = first_stage.for_new / (self.milestones[first_stage.rung] + state.pause)
        design_size = int(min(max(affordable / 4, 4), DESIGN_SIZE))
        # Very short trials suit exploration. Longer ones can also tell similar configurations apart.
        short = self.milestones[first_stage.rung] <= 0.1 * state.steps
        early = room > 0.6 * first_stage.for_new and len(self.table) < MAX_FIT_TRIALS
        exploring = stage is first_stage and (short or early)
        params = self.proposer.propose(self.table, self.base, design_size, exploring)
        return None if params is None else state.start(params, self._first_stop)

"""The default policy. docs/search.md explains it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.model import MOST_TRIALS
from tunestream.search.policy import Policy, SearchState
from tunestream.search.proposals import Proposer
from tunestream.search.ranks import Mask, scores, twins
from tunestream.search.rungs import Rungs, Stage, plan_stages
from tunestream.search.trust import DESIGN_SIZE, glance_holds, halves, is_in_doubt, lowest_sound_rung

_TOP_THIRD = -0.43  # As a score.


class Auto(Policy):
    """Stage by stage, it brings the most promising trials, paused or new, to the next rung."""

    @cached_property
    def _proposer(self) -> Proposer:
        return Proposer(self.space, self.seed, self.earlier)

    def ladder(self, allowance: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        run = self.steps + allowance.pause_cost * allowance.pauses_are_charged
        whole = super().ladder(allowance, trials)
        cut = whole.cut_for(allowance.total / run - self.has_default)
        # A time budget's total wavers. What rivals have shown on a rung must not be lost with it.
        if dropped := set(whole.marks) - set(cut.marks):
            for trial in trials[self.has_default :]:
                if dropped & {trial.running_to, *dict(trial.curve)}:
                    return whole
        return cut

    def choose(self, turn: SearchState, given: Params | None) -> Segment | None:
        # Without a default to fall back on, a lone finalist that diverged would leave no result.
        finalists = 1 if self.has_default or turn.total < 4 * (turn.steps + turn.pause) else 2
        stages = plan_stages(turn.ladder, turn.total, turn.pause, finalists, self.space.width)
        return _Decision(turn, self._proposer, stages).make(given)


class _Decision:
    def __init__(self, turn: SearchState, proposer: Proposer, stages: tuple[Stage, ...]) -> None:
        self.turn, self.proposer, self.stages = turn, proposer, stages
        self.table, self.marks = turn.table, turn.ladder.marks
        values, dead = self.table.values, self.table.dead
        self.screen = lowest_sound_rung(values, turn.ladder.screen)
        """The rung that every new trial must reach to be judged."""
        self.base = self.screen
        """The lowest rung whose values count: the same, or a glance that has proved true."""
        if self.screen == turn.ladder.screen == 1 and glance_holds(values, dead):
            self.base = 0

    def make(self, given: Params | None) -> Segment | None:
        turn = self.turn
        if given is not None:
            return turn.start(given, self._entry)
        if segment := self._unscreened():
            return segment
        for stage in self.stages:
            room, rung = turn.left - stage.reserve + 1e-6, max(stage.rung, self.screen)
            if room <= 0:
                continue
            promotion = self.marks[rung] - self.marks[rung - 1] + turn.pause
            if rung > self.screen and room - stage.for_new >= promotion:
                if self._too_few_to_choose_from(rung):
                    return None
                if segment := self._probe(stage, room) or self._promotion(rung, room):
                    return segment
            if segment := self._climber(rung, room) or self._newcomer(stage, rung, room):
                return segment
            if rung > self.screen and (segment := self._promotion(rung, room)):
                return segment
        # A budget too small to plan with still has one more run in it.
        if turn.left + 1e-6 < turn.steps + turn.pause:
            return None
        params = self.proposer.propose(self.table, self.base, 4, exploring=False)
        return None if params is None else turn.start(params, turn.steps)

    @property
    def _entry(self) -> int:
        """Where a new trial first pauses."""
        on_probation = len(self.table) < DESIGN_SIZE and self.screen == self.turn.ladder.screen
        return self.marks[0 if on_probation else self.base]

    def _unscreened(self) -> Segment | None:
        """One of the first trials after its glance, or any trial whose first segment was cut short."""
        table = self.table
        short = table.step < self.marks[0]
        short[:DESIGN_SIZE] = table.step[:DESIGN_SIZE] < self.marks[self.turn.ladder.screen]
        short &= table.paused
        return self.turn.resume(int(short.argmax())) if short.any() else None

    def _too_few_to_choose_from(self, rung: int) -> bool:
        """With more workers than a stage has segments, filling them all would promote at random."""
        table, below = self.table, self.marks[rung - 1]
        if not (table.running & (table.reach <= below)).any():
            return False
        return bool((table.paused & (table.step == below)).sum() < 3)

    def _twins(self, rung: int) -> Mask:
        table = self.table
        went_on = (table.reach > self.marks[rung]) & ~np.isnan(table.values[:, rung])
        return twins(table.values, rung, went_on)

    def _promotion(self, rung: int, room: float) -> Segment | None:
        """The paused trial with the best score. Twins wait behind the rest of the best third."""
        turn, table = self.turn, self.table
        scored = scores(table.values[:, self.base :], table.dead)
        able = turn.can_reach(self.marks[rung], room) & ~np.isnan(scored)
        if not able.any():
            return None
        for below in range(self.base, rung):
            if (scored[able & (table.step == self.marks[below])] < _TOP_THIRD).any():
                repeats = self._twins(below) & (scored < _TOP_THIRD)
                scored[repeats] = _TOP_THIRD + scored[repeats] / 1000
        number = int(np.where(able, scored, np.inf).argmin())
        return turn.resume(number, turn.steps if rung == len(self.marks) - 1 else None)

    def _probe(self, stage: Stage, room: float) -> Segment | None:
        """A trial that looks poor. Only training one on can show that early ranks mislead."""
        table, mark = self.table, self.marks[stage.rung]
        early = table.values[:, self.screen]
        poor, sent = halves(early)[1], (table.reach >= mark) & ~np.isnan(early)
        probes, others = (poor & sent).sum(), (~poor & sent).sum()
        able = np.flatnonzero(poor & self.turn.can_reach(mark, room))
        if probes >= others or not len(able):
            return None
        routine = not probes and others >= 3 and stage.promotions >= 8
        # A small budget can't pay for the evidence and also act on it.
        affordable = self.turn.total >= 8 * (self.turn.steps + self.turn.pause)
        if not routine and not (affordable and is_in_doubt(table.values, self.screen, stage.rung)):
            return None
        able = able[table.step[able] == table.step[able].max()]
        # The middle of them first, and then others far from it.
        place = int((0.5 + 0.38 * probes) % 1 * len(able))
        return self.turn.resume(able[np.argsort(early[able], kind="stable")[place]], mark)

    def _climber(self, rung: int, room: float) -> Segment | None:
        """A new trial goes on toward the stage's rung unless it looks poor on the way."""
        table = self.table
        recent = max(len(table) - (3 * self.turn.workers - 2), 0)
        waiting = table.paused[recent:] & (table.step[recent:] < self.marks[rung])
        for number in (recent + np.flatnonzero(waiting)).tolist():
            at = int(np.searchsorted(self.marks, table.step[number], "right")) - 1
            column, segment = table.values[:, at], self.turn.resume(number)
            if at < self.base or self.turn.cost(segment) > room:
                continue
            beaten_by = (column < column[number]).sum() / max((~np.isnan(column)).sum(), 1)
            if beaten_by <= (0.3 if at < self.screen else 0.5) and not self._twins(at)[number]:
                return segment
        return None

    def _newcomer(self, stage: Stage, rung: int, room: float) -> Segment | None:
        turn, screening = self.turn, self.stages[0]
        if room < self.marks[rung] + turn.pause * (1 + rung - self.screen):
            return None
        affordable = screening.for_new / (self.marks[screening.rung] + turn.pause)
        design_size = int(min(max(affordable / 4, 4), DESIGN_SIZE))
        # Very short looks are good for mapping the space. Longer ones can also tell near neighbours apart.
        short = self.marks[screening.rung] <= 0.1 * turn.steps
        early = room > 0.6 * screening.for_new and len(self.table) < MOST_TRIALS
        exploring = stage is screening and (short or early)
        params = self.proposer.propose(self.table, self.base, design_size, exploring)
        return None if params is None else turn.start(params, self._entry)

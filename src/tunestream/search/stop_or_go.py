"""The default policy for trials that can't resume. At each rung, a trial goes on at once or is ended.

This is the stopping variant of asynchronous successive halving, with the model choosing the trials.
"""

from functools import cached_property

import numpy as np

from tunestream.search.auto import Auto, Decision
from tunestream.search.forecast import Forecast
from tunestream.search.history import Params, Segment
from tunestream.search.policy import SearchState

_ONE_IN = 4
"""Of the trials on a rung go on."""
_DESIGN_SIZE = 8
_MARGIN = 0.175
"""Of a range. So few trials are wasted on its ends, where the model can still go later."""
_AMPLE_RUNS = 15
"""Such a budget affords a control run without a sign that early scores mislead, and trials spread widely."""


class AutoOrStopOrGo(Auto):
    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        if not (state.restarts and self.space.width and state.first < len(state.milestones) - 1):
            return super().choose(state, given)
        decision = StopOrGo(self, state)
        if not decision.rungs_are_trusted():
            return (decision.safe_run() if given is None else None) or super().choose(state, given)
        return decision.go_on() or (decision.make() if given is None else super().choose(state, given))


class StopOrGo(Decision):
    def __init__(self, policy: Auto, state: SearchState) -> None:
        super().__init__(policy, state)
        self.failed = self.full_runs & (self.failed | np.isinf(self.final))
        """Also those that broke a requirement, which a script often measures only at its end."""
        # Over half of the budget goes into starts. Where few fit, the model must still choose most of them.
        starts = state.total / (state.milestones[self.first] + state.pause)
        self.design_size = min(self.design_size, _DESIGN_SIZE, max(_ONE_IN, int(starts / 4)))
        self.owes_control &= self.runs >= _AMPLE_RUNS or self.finalists_swapped_places()

    @cached_property
    def forecast(self) -> Forecast:
        proposer = self.policy.proposer
        prior_mean = proposer.prior_mean(self.table) or proposer.middle_is_best
        return Forecast(self.policy.space, self.table, self.first, prior_mean)

    def finalists_swapped_places(self) -> bool:
        """Whether most pairs of full runs have ended in the opposite order to that on the first rung."""
        rows = np.isfinite(self.early) & np.isfinite(self.final)
        early, final = (
            np.sign(np.subtract.outer(each[rows], each[rows])) for each in (self.early, self.final)
        )
        return bool(np.vdot(early, final) < 0)

    @property
    def is_late(self) -> bool:
        """Rungs this early are noisy, and a control would often beat the first few finalists by chance."""
        return self.state.left <= self.state.total / 2

    def rungs_are_trusted(self) -> bool:
        """Not while they mislead, nor while every finalist has failed or broken a requirement."""
        if self.failed[self.finalists].any() and not np.isfinite(self.final[self.finalists]).any():
            return False
        return not ((self.is_late or self.failed.any()) and self.early_scores_mislead())

    def go_on(self) -> Segment | None:
        """The trial that has just paused, if it is among the best there."""
        return self._promotion(self.table.start > 0, 1 / _ONE_IN)

    def make(self) -> Segment | None:
        if self.finalists.any() and self.is_late and (segment := self.control_run()):
            return segment
        # A rung's leader is worth a second start. It came too early to be judged, or its worker had to go on.
        leader = self._promotion(self.table.paused, 0) if len(self.table) >= self.design_size else None
        return leader or self._new_trial() or self.promotion(self.top)

    def _promotion(self, rows: np.ndarray, share: float) -> Segment | None:
        state, table = self.state, self.table
        rows = rows & state.can_reach(state.steps, state.left)
        for rung in reversed(range(self.first, self.top)):
            column, (milestone, above) = table.values[:, rung], state.milestones[rung : rung + 2]
            ranked = np.sort(column[~np.isnan(column)])
            if len(ranked) >= (_ONE_IN if rung == self.first else 1):
                good = column <= ranked[max(0, int(np.ceil(share * len(ranked))) - 1)]
                # Where most trials tie, as at chance level, a tie is no reason to go on.
                good &= good.sum() <= max(1, 2 * share * len(ranked))
                if (due := rows & good & (table.step >= milestone) & (table.step < above)).any():
                    return state.resume(int(due.argmax()))
        return None

    def _new_trial(self) -> Segment | None:
        proposer, table = self.policy.proposer, self.table
        if len(table) < self.design_size:
            params = proposer.from_design(table, _MARGIN)
        elif self.runs >= _AMPLE_RUNS:
            params = proposer.to_explore(table, self.forecast, near_leaders=True)
        else:
            params = proposer.to_screen(table, self.forecast)
        return None if params is None else self.state.start(params, self.state.milestones[self.first])

"""The default policy: successive halving in rounds, with a model choosing the trials. See docs/search.md."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunestream.search.forecast import Forecast
from tunestream.search.history import Params, Segment
from tunestream.search.policy import Policy, SearchState
from tunestream.search.proposals import DESIGN_SIZE, Proposer
from tunestream.search.rungs import quotas

_RUNS_FOR_A_SPARE = 3
"""From this budget on, there is enough left for a second full run until one has finished."""
_RUNS_FOR_A_CONTROL = 4.5
_MOST_CANDIDATES = 400
"""For a promotion, so that a decision stays quick among thousands of trials."""
_FRONT_LOADING = 0.7
"""The rounds up to the k-th of n finalists get (k / n) to this power of the lower rungs' quotas."""


class Auto(Policy):
    @cached_property
    def proposer(self) -> Proposer:
        return Proposer(self.space, self.seed, self.earlier, self.given.keys())

    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        if given is not None:
            return state.start(given, state.milestones[state.first])
        return Decision(self, state).make() if self.space.width else None

    def owes_a_finalist(self, state: SearchState) -> bool:
        """Not while full runs have taken most of the budget, as they would if it grew a run at a time."""
        finished = np.isfinite(state.table.values[self.has_default :, -1]).sum()
        return bool(finished < 2 or finished * state.steps < 0.6 * state.total)


class Decision:
    def __init__(self, policy: Auto, state: SearchState) -> None:
        self.policy, self.state, self.table = policy, state, state.table
        self.runs = state.total / (state.steps + state.pause)
        self.first, self.top = state.first, len(state.milestones) - 1
        self.early, self.final = self.table.values[:, state.first], self.table.values[:, self.top]
        self.failed = self.table.failed
        self.full_runs = self.table.attempted >= state.steps
        self.finalists = self.full_runs.copy()
        """The full runs that the search chose: all but the default."""
        self.finalists[: policy.has_default] = False
        self.design_size = int(min(max(1.6 * self.runs, 10), 4 * policy.space.width + 1, DESIGN_SIZE))

    def make(self) -> Segment | None:
        if self.first == self.top:
            return self.full_run()
        if self.early_scores_mislead():
            self.first = self.top
            # The paused trials are cheap candidates, and an early leader among them may yet restore trust.
            from_paused = self.full_runs.sum() < 8 or self.full_runs.sum() % 2
            return (self.promotion(self.top) if from_paused else None) or self.full_run()
        if self.finalists.any() and (segment := self.safe_run() or self.control_run()):
            return segment
        return self.next_in_round()

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(
            self.policy.space, self.table, self.first, self.policy.proposer.prior_mean(self.table)
        )

    @cached_property
    def best_third(self) -> float:
        """The early value that ends the best third of the initial design, which no model has chosen."""
        early = np.sort(self.early[: self.design_size])
        count = np.isfinite(early).sum()
        return float(early[(count - 1) // 3]) if count else np.inf

    @cached_property
    def laggards(self) -> NDArray[np.bool_]:
        return self.early > self.best_third

    def early_scores_mislead(self) -> bool:
        """Whether a laggard has ended better than all the early leaders that have ended."""
        ended = ~np.isnan(self.final)
        leaders, laggards = (
            self.final[ended & rows] for rows in (self.early <= self.best_third, self.laggards)
        )
        return bool(len(leaders) and laggards.min(initial=np.inf) < leaders.min())

    @cached_property
    def owes_control(self) -> bool:
        return bool(self.runs >= _RUNS_FOR_A_CONTROL and not (self.full_runs & self.laggards).any())

    def finishable_laggards(self) -> np.ndarray:
        return np.flatnonzero(self.state.can_reach(self.state.steps, self.state.left) & self.laggards)

    def control_run(self) -> Segment | None:
        """After the first finalist, a laggard is finished too. It shows whether early scores mislead."""
        if not (self.owes_control and len(rows := self.finishable_laggards())):
            return None
        return self.state.resume(int(rows[self.forecast.of_trials(rows).mean.argmin()]), self.state.steps)

    def safe_run(self) -> Segment | None:
        """Where every full run has failed: a laggard unlike those, and at the last chance the most unlike."""
        state, table = self.state, self.table
        all_failed = self.full_runs.any() and self.failed[self.full_runs].all()
        if not (all_failed and len(rows := self.finishable_laggards())):
            return None
        scaled = self.policy.space.features(table.points) * self.forecast.model.kernel.scales
        distances = np.linalg.norm(scaled[rows, None] - scaled[self.full_runs], axis=2).min(1)
        is_last_chance = state.left < 2 * (state.steps + state.pause)
        return state.resume(
            int(rows[distances.argsort()[-1 if is_last_chance else len(rows) // 2]]), state.steps
        )

    def next_in_round(self) -> Segment | None:
        """Each round fills the lower rungs up to a part of their quotas, and then finishes one trial."""
        reached, wanted = self.quotas()
        released = ((reached[-1] + 1) / max(wanted[-1], reached[-1] + 1)) ** _FRONT_LOADING
        for index, rung in enumerate(range(self.first, self.top + 1)):
            if rung < self.top and reached[index] + 0.5 > released * wanted[index]:
                continue
            # With many workers, most of the candidates may still be on their way to the rung below.
            arriving, waiting = self.candidates(rung) if index else (0, 0)
            if 2 * arriving > waiting and reached[0] < wanted[0] and (segment := self.new_trial()):
                return segment
            if arriving > 2 * waiting or (arriving and waiting < 3):
                return None
            if rung == self.top and (segment := self.safe_run()):
                return segment
            if segment := self.promotion(rung) if index else self.new_trial():
                return segment
        return self.full_run()

    def quotas(self) -> tuple[list[int], list[int]]:
        """For each rung in use, the trials that have reached it and those that should."""
        state, steps = self.state, self.state.milestones[self.first :]
        attempted = self.table.attempted[self.policy.has_default :]
        reached = [int((attempted >= step).sum()) for step in steps]
        reached[-1] -= bool((self.finalists & self.laggards).any())  # The control run is an extra.
        costs = np.diff(steps, prepend=0) * [1, *[state.favourite_pace] * (len(steps) - 1)] + state.pause
        # More parameters take more short trials, and leave less for full runs.
        width = self.policy.space.width
        shares = [max(1, width / 4), *[1.0] * (len(steps) - 2), min(max(7 / width, 1), 1.7)]
        may_end_empty = not np.isfinite(self.final).any() and not (self.full_runs & self.table.running).any()
        spare_run = self.owes_control or (
            may_end_empty and (self.runs >= _RUNS_FOR_A_SPARE or self.full_runs.any())
        )
        left = state.left - spare_run * (state.steps - steps[0] + state.pause)
        least = reached[-1] + self.policy.owes_a_finalist(state)
        return reached, quotas(costs.tolist(), shares, reached, left, least)

    def candidates(self, rung: int) -> tuple[int, int]:
        """For the rung below this one: how many trials are running toward it, and how many wait there."""
        table, below = self.table, self.state.milestones[rung - 1]
        arriving, waiting = table.running & (table.scheduled <= below), table.paused & (table.step == below)
        return arriving.sum(), waiting.sum()

    def promotion(self, rung: int) -> Segment | None:
        """The paused trial that may end best, unless it is much like those that have gone before it."""
        state, table, step = self.state, self.table, self.state.milestones[rung]
        able = state.can_reach(state.steps, state.left) & (table.step < step)
        trusted = rung > self.first
        if trusted and (due := able & (table.step >= state.milestones[rung - 1])).any():
            able = due
        if not len(rows := np.flatnonzero(able)):
            return None
        if len(rows) > _MOST_CANDIDATES:
            rows = rows[np.argsort(self.early[rows], kind="stable")[:_MOST_CANDIDATES]]
        final = self.forecast.of_trials(rows)
        crowded = self.forecast.crowding(table.points[rows], table.points[table.attempted >= step])
        bound = final.mean + (crowded - final.std) * (1 if trusted else 0.4)
        return state.resume(int(rows[bound.argmin()]), step)

    def new_trial(self) -> Segment | None:
        proposer, table = self.policy.proposer, self.table
        if len(table) < self.design_size:
            params = proposer.from_design(table)
        else:
            params = proposer.to_explore(table, self.forecast, near_leaders=bool(self.finalists.any()))
        return None if params is None else self.state.start(params, self.state.milestones[self.first])

    def full_run(self) -> Segment | None:
        state, proposer, table = self.state, self.policy.proposer, self.table
        if state.left + 1e-6 < state.steps + state.pause:
            return None
        if len(table) < min(max(self.runs / 3, 3), 10):
            params = proposer.from_design(table)
        else:
            params = proposer.to_improve(table, self.forecast)
        return None if params is None else state.start(params, state.steps)

"""Successive halving up to one full run: whether to start a trial or promote one. See docs/search.md."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.forecast import Forecast
from tunestream.search.history import Segment, TrialHistory, progress_key
from tunestream.search.history_table import HistoryTable, Mask
from tunestream.search.sampler import Sampler

Pruning = Literal["rounds", "asha", "none"]

MAX_SEGMENTS = 8
REDUCTION_FACTOR = 4
_RUNS_FOR_A_SPARE = 3
"""From this budget on, a second full run is held back until one has finished."""
_RUNS_FOR_A_CONTROL = 4.5
_MAX_CANDIDATES = 400
"""For a promotion, so that a decision stays quick among thousands of trials."""
_FRONT_LOADING = 0.7
"""The rounds up to the k-th of n finalists get (k / n) to this power of the lower rungs' quotas."""


class Halving:
    """One decision about one branch, whose trials may take `left` more steps of `total`."""

    def __init__(
        self,
        sampler: Sampler,
        history: HistoryTable,
        trials: Sequence[TrialHistory],
        total: float,
        left: float,
    ) -> None:
        """`trials` are those of all branches."""
        self.sampler, self.history, self.trials, self.new = sampler, history, trials, len(trials)
        self.total, self.left, self.fidelity = total, left + 1e-6, history.fidelity
        self.rungs, self.first, self.top = history.rungs, history.first, history.top
        self.steps, self.pause = self.rungs[-1], history.budget.charged_pause
        self.run = self.steps + self.pause
        self.paused = history.paused & ~sampler.ruled_out(history)
        self.is_chosen = np.arange(len(history)) >= sampler.has_default
        self.full_runs = history.attempted >= self.steps
        self.finalists = self.full_runs & self.is_chosen
        self.has_winner = bool(
            np.isfinite(history.values[:, -1]).any() or (self.full_runs & history.running).any()
        )
        self.pace = np.array([history.budget.paces.get(trial.number, 1.0) for trial in history.trials])

    def choose(self, pruning: Pruning) -> Segment | None:
        """The next segment, or None to wait or end."""
        segment = self._wanted(pruning)
        if not self._owes_a_finalist and segment and self._cost(segment) <= self.left:
            return segment
        return self._leaving_room(segment) if self._owes_a_finalist or not self.fidelity.keeps_best else None

    def _wanted(self, pruning: Pruning) -> Segment | None:
        history, resumable = self.history, self.fidelity.resumable
        if not resumable and (segment := self._best_of_its_rung(history.start > 0, 1 / REDUCTION_FACTOR)):
            return segment
        if self.first == self.top or not history.space.width or self.sampler.queued(history) is not None:
            return self._new_trial(self.first)
        if pruning == "asha":
            return self._asynchronously()
        if history.misleads:
            # The paused trials are cheap candidates, and an early leader among them may yet restore trust.
            from_paused = self.full_runs.sum() < 8 or self.full_runs.sum() % 2
            segment = self._promotion(self.top, directly=True) if from_paused else None
            return segment or self._new_trial(self.top)
        if self.finalists.any() and history.diverged[self.finalists, -1].mean() >= 0.5:
            segment = self._promotion(self.top, directly=True)  # Only full runs show where the edge is.
        else:
            segment = self._control_run()
        return segment or (self._in_rounds() if resumable else self._asynchronously())

    def _resume(self, row: int, stop: int | None = None) -> Segment:
        """A segment up to `stop`, or by default up to the next rung."""
        trial = self.history.trials[row]
        if len(trial.curve) >= MAX_SEGMENTS - 1:
            stop = self.steps
        stop = stop or self.rungs[bisect_right(self.rungs, trial.step, self.first)]
        return Segment(trial.number, trial.params, trial.step * trial.resumable, stop)

    def _new_trial(self, rung: int) -> Segment | None:
        fits = self.rungs[rung] + self.pause <= self.left
        params = self.sampler.propose(self.history) if fits else None
        return None if params is None else Segment(self.new, params, 0, self.rungs[rung])

    def _cost(self, segment: Segment) -> float:
        return (segment.stop - segment.start) * self.history.budget.paces.get(segment.trial, 1) + self.pause

    def _can_finish(self, room: float, *, later: bool = False) -> Mask:
        """The paused trials that can be finished within `room`, now or after another segment."""
        start = 0 if later and not self.fidelity.resumable else self.history.start
        return np.asarray(self.paused & ((self.steps - start) * self.pace + self.pause <= room))

    @cached_property
    def _owes_a_finalist(self) -> bool:
        """Whether the budget must end with one more full run."""
        if self.fidelity.keeps_best:
            is_coming = (self.history.running & (self.full_runs | ~self.is_chosen)).any()
            return not (is_coming or any(trial.state == "finished" for trial in self.trials))
        # Full runs would take nearly all of a budget that grew a run at a time.
        finished = np.isfinite(self.history.values[self.is_chosen, -1]).sum()
        return bool(finished < 2 or finished * self.steps < 0.6 * self.total)

    def _leaving_room(self, segment: Segment | None) -> Segment | None:
        """`segment`, if it finishes a trial or leaves enough budget to finish one. Else finish the leader."""
        history, steps = self.history, self.steps
        whole = None
        if segment:
            after = self.left - self._cost(segment)
            if segment.trial == self.new and self.run <= self.left:
                whole = Segment(self.new, segment.params, 0, steps)
            if whole and after < self.run and not (self.paused | history.running).any():
                return whole  # No second trial fits, so this one needn't pause.
            rest = Segment(segment.trial, segment.params, segment.stop * self.fidelity.resumable, steps)
            can_finish_it = after >= (segment.stop < steps) * self._cost(rest)
            if can_finish_it or self._can_finish(after, later=True).any():
                return segment
        if (history.running & (~self.full_runs | (segment is None))).any():
            return None
        if not (rows := np.flatnonzero(self._can_finish(self.left)).tolist()):
            return whole
        if history.diverged[:, -1].any():
            return self._promotion(self.top, directly=True)
        return self._resume(min(rows, key=lambda row: progress_key(history.trials[row])), steps)

    @cached_property
    def _owes_a_control(self) -> bool:
        """Whether a laggard is yet to be finished, which shows if early scores mislead."""
        history = self.history
        has_one = (self.full_runs & (history.laggards | history.diverged[:, -1])).any()
        if has_one or self.total < _RUNS_FOR_A_CONTROL * self.run:
            return False
        if self.fidelity.resumable:
            return True
        # Here the first finalists are chosen from few trials, and a control would often beat them by chance.
        ends = history.values[:, [self.first, -1]]
        early, final = ends[np.isfinite(ends).all(1)].T
        swapped = np.vdot(np.sign(early[:, None] - early), np.sign(final[:, None] - final)) < 0
        return bool(self.left <= self.total / 2 and (swapped or not history.has_few_starts))

    def _control_run(self) -> Segment | None:
        """The median laggard of the initial design, after the first finalist."""
        if not (self.finalists.any() and self._owes_a_control):
            return None
        rows = np.flatnonzero(self._can_finish(self.left) & self.history.laggards)
        rows = rows[: max(1, (rows < self.history.design_size).sum())]
        rows = rows[np.argsort(self.history.values[rows, self.first], kind="stable")]
        return self._resume(rows[len(rows) // 2], self.steps) if len(rows) else None

    def _in_rounds(self) -> Segment | None:
        """Each round fills the lower rungs up to a part of their quotas, and then finishes one trial."""
        history, (reached, wanted) = self.history, self._quotas()
        released = ((reached[-1] + 1) / max(wanted[-1], reached[-1] + 1)) ** _FRONT_LOADING
        for index, rung in enumerate(range(self.first, self.top + 1)):
            is_full = reached[index] + 0.5 > released * wanted[index]
            if is_full and (rung < self.top or self.fidelity.keeps_best):
                continue
            # With many workers, most of the candidates may still be on their way to the rung below.
            below = self.rungs[rung - 1] if index else 0
            arriving = (history.running & (history.attempted <= below)).sum()
            waiting = (self.paused & (history.step == below)).sum()
            if 2 * arriving > waiting and reached[0] < wanted[0] and (segment := self._new_trial(self.first)):
                return segment
            if arriving > 2 * waiting or (arriving and waiting < 3):
                return None
            if segment := self._promotion(rung) if index else self._new_trial(self.first):
                return segment
        return self._new_trial(self.top)

    def _quotas(self) -> tuple[list[int], list[int]]:
        """For each rung in use, the trials that have reached it and those that should.

        They count what was spent, so a raised budget goes first to the rungs that have had too little.
        """
        history, steps, width = self.history, self.rungs[self.first :], self.sampler.space.width
        reached = [int((history.attempted[self.is_chosen] >= step).sum()) for step in steps]
        reached[-1] -= bool((self.finalists & history.laggards).any())  # The control run is an extra.
        costs = np.diff(steps, prepend=0) * [1, *[self._leaders_pace()] * (len(steps) - 1)] + self.pause
        # More parameters take more short trials, and leave less for full runs.
        shares = np.array([max(1, width / 4), *[1.0] * (len(steps) - 2), min(max(7 / width, 1), 1.7)])
        shares[-1] *= 1 + history.has_several_objectives  # A front is made of full runs.
        needs_a_spare = not self.has_winner and (
            self.total >= _RUNS_FOR_A_SPARE * self.run or self.full_runs.any()
        )
        left = self.left - (self._owes_a_control or needs_a_spare) * (self.run - steps[0])
        wanted = list(reached)
        for index in reversed(range(len(steps))):
            spent, is_top = (costs * reached)[: index + 1], index == len(steps) - 1
            count = _water_level(spent, shares[: index + 1], max(left, 0)) * shares[index] / costs[index]
            # Where the best trial trains on afterwards, that is the last finalist.
            rounded = int(count) if not index or (is_top and self.fidelity.keeps_best) else round(count)
            wanted[index] = max(rounded, reached[index] + (is_top and self._owes_a_finalist))
            left -= (wanted[index] - reached[index]) * costs[index]
        return reached, wanted

    def _leaders_pace(self) -> float:
        """That of the best trial on the highest rung where a paused one leads."""
        for column in self.history.values.T[::-1] if self.history.budget.paces else ():
            if np.isfinite(column).any() and self.paused[row := np.nanargmin(column)]:
                return float(self.pace[row])
        return 1.0

    def _promotion(self, rung: int, *, directly: bool = False) -> Segment | None:
        """The paused trial that may end best, unless it is much like those that have gone before it.

        It comes from the rung below, if any does, or `directly` from any rung.
        """
        history, step = self.history, self.rungs[rung]
        able = self.paused if self.fidelity.keeps_best and rung < self.top else self._can_finish(self.left)
        if not len(rows := np.flatnonzero(able & (history.step < step))):
            return None
        rows = rows[np.lexsort((history.values[rows, self.first], -history.step[rows]))[:_MAX_CANDIDATES]]
        forecast, points = Forecast(history, self.sampler.prior_mean(history)), history.points[rows]
        final, risk = forecast.final_scores(rows), forecast.risk(points)
        crowding = forecast.crowding(points, history.points[history.attempted >= step])
        bound = final.mean + (crowding - final.std) * (0.4 if history.misleads else 1)
        # The best trial at even odds bisects the way to where trials diverge. The last chance takes no risk.
        is_last_chance = not self.has_winner and self.left < 2 * self.run - self.rungs[self.first]
        is_risky = risk > max(risk.min(), 0 if is_last_chance and self.full_runs.any() else 0.5)
        skips_a_rung = (history.step[rows] < self.rungs[rung - 1]) & (not directly)
        return self._resume(rows[np.lexsort((bound, skips_a_rung, is_risky))[0]], step)

    def _asynchronously(self) -> Segment | None:
        # A rung's leader is worth a second start. It came too early to be judged, or its worker had to go on.
        return (
            self._best_of_its_rung(self.paused & self.fidelity.resumable, 1 / REDUCTION_FACTOR)
            or self._best_of_its_rung(self.paused & (len(self.history) >= self.history.design_size), 0)
            or self._new_trial(self.first)
        )

    def _best_of_its_rung(self, among: Mask, share: float) -> Segment | None:
        """Promote a trial that is in the best `share` of its rung, as in ASHA (Li and others, 2020)."""
        history, among = self.history, among & self._can_finish(self.left)
        for rung in reversed(range(self.first, self.top)):
            column, (step, above) = history.values[:, rung], self.rungs[rung : rung + 2]
            ranked = np.sort(column[~np.isnan(column)])
            if self.fidelity.resumable:  # It can wait, so no rung need cost more than the one below.
                places = int(min(share, step / above) * len(ranked))
            else:
                has_enough = len(ranked) >= (REDUCTION_FACTOR if rung == self.first else 1)
                places = max(1, math.ceil(share * len(ranked))) * has_enough
            if places:
                good = column <= ranked[places - 1]
                # Where most trials tie, as at chance level, a tie is no reason to go on.
                good &= good.sum() <= max(1, 2 * share * len(ranked))
                if (due := among & good & (history.step >= step) & (history.step < above)).any():
                    return self._resume(int(due.argmax()))
        return None


def _water_level(spent: Array, shares: Array, left: float) -> float:
    """The total at which raising every rung to its share of it takes just `left`."""
    emptiest_first = np.argsort(spent / shares, kind="stable")
    return float(((left + spent[emptiest_first].cumsum()) / shares[emptiest_first].cumsum()).min())

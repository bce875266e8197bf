"""The scheduler: from the history and the budget to the next segment. See docs/search.md."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunestream.search.fidelity import Fidelity
from tunestream.search.halving import MAX_SEGMENTS, Halving, Pruning
from tunestream.search.history import Segment, StepBudget, TrialHistory
from tunestream.search.history_table import HistoryTable
from tunestream.search.longer_runs import leader_of, step_reaching, train_on
from tunestream.search.sampler import Sampler

EXPECTED_TUNING_GAIN = 0.5
"""In the recorded runs, tuning and a longer run together gain up to about this share of what the default
gains between its short run and its full one."""
_LEAST_GAIN = 0.005
"""As a share of the score. Another seed moves it by more."""


class Scheduler:
    def __init__(self, samplers: Sequence[Sampler], fidelity: Fidelity, pruning: Pruning) -> None:
        """There is a sampler for each branch. The first branch's default is the study's."""
        self.fidelity, self.pruning = fidelity, pruning
        self.tables = {s: HistoryTable(s.space, fidelity, pauses=pruning != "none") for s in samplers}
        self.costs = {s: fidelity.cost(s.space.complete({})) for s in samplers}

    def next(self, history: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        """A pure function of the seed, the history and the budget.

        None means that there is nothing to do now. With nothing running, the study is over.
        """
        for sampler, table in self.tables.items():
            fixed = sampler.branch.fixed.items()
            table.update([t for t in history if fixed <= t.params.items()] if fixed else history, budget)
        segment = _Decision(self, history, budget).make()
        if not segment or segment.stop in self.fidelity.rungs[:-1]:
            return segment
        can_pause = segment.stop - segment.start + 2 * budget.charged_pause <= budget.left
        pauses = [step for step in self.fidelity.pauses if can_pause and step > segment.start]
        return replace(segment, stop=min([segment.stop, *pauses]))


class _Decision:
    """The budget goes to the defaults, then to successive halving, then to training past a full run."""

    def __init__(self, scheduler: Scheduler, trials: Sequence[TrialHistory], budget: StepBudget) -> None:
        self.trials, self.budget, self.fidelity = trials, budget, scheduler.fidelity
        self.tables, self.costs, self.pruning = scheduler.tables, scheduler.costs, scheduler.pruning
        self.steps, self.pause = self.fidelity.steps, budget.charged_pause
        self.main, *self.others = self.tables
        self.defaults = {
            s: table.trials[0] if len(table) else TrialHistory(len(trials), next(iter(s.queue.values())))
            for s, table in self.tables.items()
            if s.has_default
        }
        first, rungs = self.tables[self.main].first, self.fidelity.rungs
        self.stops = rungs[min(first, len(rungs) - 2) if self.others else first :]
        """Where a default pauses. Branches are compared on a short run, even if other trials never pause."""
        self.shortest = rungs[first] if self.fidelity.keeps_best else self.steps
        """The fewest steps with which a trial can win."""
        owed = (
            [
                trial
                for trial in trials
                if (trial.running_to or trial.step) in self.fidelity.pauses and trial.resumable
            ]
            if self.fidelity.pauses
            else []
        )
        owed = [self.defaults[self.main], *(t for t in owed if t.number)] if self.defaults else owed
        for sampler, table in self.tables.items():
            wanted = sampler.to_finish(table)
            owed += [trial for trial in table.trials if trial.params in wanted] if wanted else []
        self.owed = [trial for trial in owed if trial.state == "paused"]
        """The trials that go on to a full run whatever they score."""
        self.left = budget.left - sum(
            self._cost(t, t.running_to, self.stops) for t in self.owed if t.running_to
        )
        self.spare = budget.total - sum(
            (self.steps + self.pause if s is self.main else min(t.running_to or t.step, self.steps))
            * self.costs[s]
            for s, t in self.defaults.items()
        )
        """The budget beyond the defaults' runs."""

    def make(self) -> Segment | None:
        if (segment := self._owed_run() or self._other_default()) or (self.defaults and not self.trials):
            return segment
        if self.others and any(t.running_to and t.state == "paused" for t in self.defaults.values()):
            return None  # The defaults' scores decide which branches go on.
        if self.shortest == self.fidelity.max_steps:
            return self._search(self.spare, self.left)
        cost, reserve = self.fidelity.cost, self._reserve()
        longer = sum(max(0, (t.running_to or t.step) - self.steps) * cost(t.params) for t in self.trials)
        if segment := self._search(self.spare - max(reserve, longer), self.left - max(0, reserve - longer)):
            return segment
        running = {trial.state for trial in self.trials if trial.running_to}
        ruled_out = {
            t.trials[row].number
            for s, t in self.tables.items()
            for row in np.flatnonzero(s.ruled_out(t) | t.paused & self._has_levelled_off(s)).tolist()
        }
        # The verdict sets the winner against the default stopped early, if both are of one base model.
        leader, model = leader_of(self.trials), self.main.branch.fixed.get("model")
        rival = (
            self.defaults.get(self.main) if leader and model in (None, leader.params.get("model")) else None
        )
        if segment := train_on(self.trials, ruled_out, self.fidelity, self.budget, rival):
            return None if "paused" in running else segment
        # What longer training can't use goes to new trials, if one could still catch up with the leader.
        lead = (
            max(0, step_reaching(leader, leader.key[1]) - self.steps) * cost(leader.params) if leader else 0
        )
        return None if "finished" in running else self._search(self.spare - longer - lead, self.left - lead)

    def _has_levelled_off(self, sampler: Sampler) -> bool:
        """Whether the trials since the last real gain exceed a patience that grows with the budget."""
        trials = self.tables[sampler].trials
        if not self.fidelity.stops_early or not (leader := leader_of(trials)):
            return False
        enough = leader.key[0], leader.key[1] + _LEAST_GAIN * abs(leader.key[1])
        first = min(trial.number for trial in trials if trial.key <= enough)
        runs = sum(trial.step for trial in trials if trial.number > first) / self.steps
        width = 1 if sampler.branch.rate else sampler.space.width
        return runs >= math.sqrt(width * self.budget.total / self.steps)

    def _reserve(self) -> float:
        """What successive halving must leave for the best trial to train on."""
        sampler, beyond = self._contenders()[0], self.spare - self.steps * (not self.defaults)
        usable = (self.fidelity.max_steps - self.shortest) * self.costs[sampler]
        one_rival = (self.steps + 2 * self.pause) * (self.shortest == self.steps)
        return max(0, min((1 - sampler.share) * beyond, beyond - one_rival, usable))

    def _cost(self, trial: TrialHistory, start: int, stops: Sequence[int]) -> float:
        pauses = sum(stop > start for stop in stops)
        return (stops[-1] - start + self.pause * pauses) * self.fidelity.cost(trial.params)

    def _toward(self, trial: TrialHistory, stops: Sequence[int], room: float) -> Segment | None:
        """A paused trial's segment to the next of `stops`, if `room` pays for reaching the last."""
        start = trial.step * trial.resumable
        if trial.state != "paused" or trial.running_to or trial.step >= stops[-1]:
            return None
        stop = next(stop for stop in stops if stop > trial.step)
        fits = self._cost(trial, start, stops) <= room + 1e-6
        return Segment(trial.number, trial.params, start, stop) if fits else None

    def _owed_run(self) -> Segment | None:
        # The default pauses only so that other trials can be compared with it on each rung.
        has_rivals = self.fidelity.resumable and (self.others or self.spare >= self.shortest + self.pause)
        for trial in self.owed:
            pauses = (
                has_rivals and trial is self.defaults.get(self.main) and len(trial.curve) < MAX_SEGMENTS - 1
            )
            segment = self._toward(trial, self.stops, self.budget.left - self.pause) if pauses else None
            if segment := segment or self._toward(trial, [self.steps], self.budget.left + self.pause):
                return segment
        return None

    def _other_default(self) -> Segment | None:
        """A short run for each. The best is then finished, and the others while half of the budget pays."""
        if not self.others:
            return None
        for sampler in self.others:
            if segment := self._toward(self.defaults[sampler], self.stops[:-1], self.left):
                return segment
        if any(trial.running_to and trial.step < self.stops[-2] for trial in self.defaults.values()):
            return None
        best, *rest = sorted(self.defaults, key=lambda sampler: self._default_loss(sampler, self.stops[-2]))
        finalists, cost = [best], 0 if best is self.main else self.steps * self.costs[self.main]
        for sampler in (
            sampler for sampler in rest if sampler is not self.main and sampler.branch.is_eligible
        ):
            if cost + self.steps * self.costs[sampler] <= self.budget.total / 2:
                finalists, cost = [*finalists, sampler], cost + self.steps * self.costs[sampler]
        return next(
            filter(None, (self._toward(self.defaults[s], [self.steps], self.left) for s in finalists)), None
        )

    def _default_loss(self, sampler: Sampler, step: int) -> float:
        """A default's loss at `step`, ignoring the guard."""
        curve = self.defaults[sampler].curve if sampler.branch.is_eligible else []
        return [math.inf, *(loss for done, loss in curve if done <= step)][-1]

    def _contenders(self) -> list[Sampler]:
        """The leader's branch, and those that tuning might bring up to it: half of them at most, or two."""
        if not self.others:
            return [self.main]
        full = {s: self._default_loss(s, self.steps) for s, t in self.defaults.items() if t.state != "failed"}
        hopeful = [
            sampler
            for sampler, loss in sorted(full.items(), key=lambda item: item[1])
            for gain in [max(0, self._default_loss(sampler, self.stops[-2]) - loss)]
            if self.defaults[sampler].state == "diverged"
            or loss - EXPECTED_TUNING_GAIN * gain <= min(full.values())
        ]
        return sorted(
            hopeful[: max(2, math.ceil(len(self.tables) / 2))] or self.tables,
            key=lambda s: min((t.key for t in self.tables[s].trials), default=(True, math.inf)),
        )

    def _search(self, total: float, left: float) -> Segment | None:
        """Successive halving, with `left` of `total`. The contenders share half of that equally."""
        leader, *rivals = contenders = self._contenders()
        # Queued configurations start first, whatever is reserved.
        turns = [
            (s, self.spare, self.left)
            for s, table in self.tables.items()
            if (s in contenders or s.branch.is_asked_for) and s.queued(table) is not None
        ]
        for sampler in rivals:
            spent = np.minimum(self.tables[sampler].attempted[1:], self.steps).sum() * self.costs[sampler]
            turns.append((sampler, total, min(left, total / 2 / len(contenders) - spent)))
        for sampler, whole, room in [*turns, (leader, total, left)]:
            if sampler.queued(self.tables[sampler]) is None and self._has_levelled_off(sampler):
                continue
            cost = self.costs[sampler]
            halving = Halving(sampler, self.tables[sampler], self.trials, whole / cost, max(0, room) / cost)
            if segment := halving.choose(self.pruning):
                return segment
        return None

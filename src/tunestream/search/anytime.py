"""Spends a budget on trials that can end at any step, or go on past a full run. docs/search.md explains it.

A policy searches the space with full runs. Around it, this decides how long the best trials train.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.policy import Policy
from tunestream.search.ranking import SortKey
from tunestream.search.rate_probes import RateProbes

_SLOWEST = 0.25
"""A trial that needs over four times the leader's steps for the same score is not trained on."""


class Scheduler(Protocol):
    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None: ...


@dataclass(frozen=True)
class Anytime:
    """An objective whose value is that of its best checkpoint so far."""

    longest: int
    """The most steps of a trial."""
    paused_may_win: bool = True
    rate: str | None = None
    """The learning rate's name, where it alone is searched: `RateProbes` then come first."""
    untrained: float | None = None
    """The value that every trial starts from."""
    forks: bool = True
    """Whether the default stays as one full run, for the verdict, and trains on as a trial of its own."""
    scheduler: Callable[[Policy, Sequence[Params]], Scheduler] | None = None
    """Makes the one that decides in place of these rules, as among several base models.
    It gets the policy, and the winner of `start_from` if there is one."""


class AnytimeScheduler:
    def __init__(self, policy: Policy, anytime: Anytime, earlier_winner: Sequence[Params] = ()) -> None:
        self._policy, self._steps, self._longest = policy, policy.steps, anytime.longest
        self._rate, self._forks = anytime.rate, anytime.forks and policy.has_default
        self._instead = anytime.scheduler and anytime.scheduler(policy, earlier_winner)
        self._probes = (
            RateProbes(policy.space, anytime.rate, policy.steps, anytime.untrained) if anytime.rate else None
        )
        if self._probes:
            policy.pause_only_at(self._probes.length)

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        """A pure function of the history and the budget, as a policy's is."""
        if self._instead:
            return self._instead.decide(trials, budget)
        steps, trials = self._steps, [_with_its_start(trial, trials, self._steps) for trial in trials]
        finished = [trial for trial in trials if trial.state == "finished"]
        leader = min(finished, key=lambda trial: trial.key, default=None)
        extended = sum(max(0, (trial.running_to or trial.step) - steps) for trial in trials)
        reserve = self._reserve(budget, leader, extended)
        part = replace(budget, total=budget.total - extended - reserve, left=max(0, budget.left - reserve))
        in_full_runs = [_as_a_full_run(trial, steps) for trial in trials]
        rivals = finished
        # Probes come before the policy, which then gets what longer training can't use.
        # They run one at a time, so several workers are better served by the policy, if it has a few runs.
        parallel = budget.workers > 1 and part.total >= 3 * steps
        probes = None if parallel or (trials and trials[0].state in ("diverged", "failed")) else self._probes
        if probes:
            segment = probes.decide(in_full_runs, budget)
            rivals = finished + probes.unsettled(in_full_runs)
        else:
            segment = self._policy.decide(in_full_runs, part)
        if segment or any(trial.running_to for trial in in_full_runs):
            return segment
        if leader is None:
            return self._policy.decide(in_full_runs, budget)
        segment = self._train_on(trials, rivals, leader, budget)
        if segment or not probes or any(trial.running_to for trial in finished):
            return segment
        return self._policy.decide(in_full_runs, part)

    def _reserve(self, budget: StepBudget, leader: TrialHistory | None, extended: int) -> float:
        """The steps that the policy must leave for training past a full run."""
        steps = self._steps
        if leader and (leader.stopped or leader.step >= self._longest):
            return max(0, _step_reaching(leader, leader.key) - steps)  # For a rival to catch up.
        spare = budget.total - steps
        wanted = min(spare / 3, spare - steps - 2 * budget.charged_pause)
        return max(0, min(wanted, self._longest - steps) - extended)

    def _train_on(
        self, trials: list[TrialHistory], rivals: list[TrialHistory], leader: TrialHistory, budget: StepBudget
    ) -> Segment | None:
        """The trial that would get furthest with all that is left, counted in the leader's steps."""
        claimed = sum(self._longest - trial.running_to for trial in trials if trial.running_to)
        room = math.floor(budget.left - claimed - budget.charged_pause + 1e-6)
        is_forked = any(_is_fork(trial, trials) for trial in trials)

        def speed(trial: TrialHistory) -> float:
            return 1 if trial is leader else _step_reaching(leader, trial.key) / trial.step

        def reach(trial: TrialHistory) -> int:
            return min(self._longest, trial.step + room)

        to_beat = _step_reaching(leader, leader.key)
        able = [
            trial
            for trial in rivals
            if trial.curve and trial.resumable and not trial.stopped and trial.running_to is None
            if trial.step < self._longest and not (trial.number == 0 and is_forked)
            if trial is leader or len(trial.curve) < 2 or trial.key < trial.key_at(trial.curve[-2][0])
            # A slower start is often a lower rate, which may end better.
            if max(1, speed(trial)) * reach(trial) >= to_beat and speed(trial) >= _SLOWEST
        ]

        def distance(trial: TrialHistory) -> float:
            """In the recorded runs, a higher rate's early lead shrinks to about its square root."""
            rate = self._rate
            fades = rate and trial.step < self._steps and trial.params[rate] > leader.params[rate]
            return float(min(speed(trial), speed(trial) ** 0.5 if fades else math.inf) * reach(trial))

        trial = max(able, key=lambda trial: (distance(trial), trial is leader), default=None)
        if trial is None or room <= 0:
            return None
        stop = min((trial.step // self._steps + 1) * self._steps, self._longest)
        if stop > trial.step + room:
            if room < max(self._steps / 10, budget.pause_cost / 2):  # Too little to pay for its evaluation.
                return None
            stop = trial.step + room
        number = len(trials) if trial.number == 0 and self._forks else trial.number
        return Segment(number, trial.params, trial.step, stop)


def _is_fork(trial: TrialHistory, trials: Sequence[TrialHistory]) -> bool:
    return trial.number > 0 and trial.params == trials[0].params


def _with_its_start(trial: TrialHistory, trials: Sequence[TrialHistory], steps: int) -> TrialHistory:
    """The default's longer self has the default's curve before its own."""
    if (trial.curve[0][0] if trial.curve else trial.running_to or 0) < steps or not _is_fork(trial, trials):
        return trial
    curve, breaches = trials[0].curve + trial.curve, trials[0].breaches | trial.breaches
    return replace(trial, state="finished", curve=curve, breaches=breaches)


def _as_a_full_run(trial: TrialHistory, steps: int) -> TrialHistory:
    """As a policy expects it: a finished trial ends at `steps`."""
    if trial.state != "finished":
        return trial
    curve = [point for point in trial.curve if point[0] <= steps] or trial.curve[:1]
    before = [point for point in curve if point[0] < steps]
    breaches = trial.breaches | {steps} if curve[-1][0] in trial.breaches else trial.breaches
    return replace(trial, curve=[*before, (steps, curve[-1][1])], breaches=breaches, running_to=None)


def _step_reaching(trial: TrialHistory, key: SortKey) -> float:
    """When its curve, straight against the logarithm of the step, first came down to `key`."""
    is_breach, value = key
    if is_breach != (trial.step in trial.breaches):
        return 0.0 if is_breach else math.inf
    steps, values = np.array([point for point in trial.curve if (point[0] in trial.breaches) == is_breach]).T
    if value < values.min():
        return math.inf
    if not (after := int((values <= value).argmax())):
        if len(values) < 2 or values[1] >= values[0]:
            return float(steps[0]) if value == values[0] else 0.0
        after = 1  # Before its first score, the line is extended.
    share = (values[after - 1] - value) / (values[after - 1] - values[after])
    return round(float(steps[after - 1] * (steps[after] / steps[after - 1]) ** share), 6)

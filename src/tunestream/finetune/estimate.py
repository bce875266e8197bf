"""`run --dry-run`: the time, memory and disk that a study should take."""

import math
from dataclasses import dataclass

import psutil
from rich.filesize import decimal

from tunestream.finetune.plan import STEPS, budget_in_runs
from tunestream.finetune.preparation import Prepared, longest_example
from tunestream.finetune.search import anytime, pause_cost
from tunestream.search.anytime import AnytimeScheduler
from tunestream.search.history import StepBudget, TrialHistory
from tunestream.search.policies import make_policy
from tunestream.train.memory import Footprint

_MOST_RUNS_REHEARSED = 20


@dataclass(frozen=True)
class Estimate:
    seconds: float
    tokens_per_second: float
    trials: int
    memory: int
    """Bytes on the device, for each worker."""
    disk: int

    def __str__(self) -> str:
        amount, unit = next(
            (self.seconds / size, unit) for size, unit in _UNITS if self.seconds >= 2 * size or size == 1
        )
        return (
            f"Time      about {amount:.{0 if amount >= 10 else 1}f} {unit}: "
            f"some {self.trials} trial{'s' * (self.trials > 1)}, "
            f"at {self.tokens_per_second:,.0f} tokens a second\n"
            f"Memory    about {decimal(self.memory)} for each worker\n"
            f"Disk      up to {decimal(self.disk)}"
        )


_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))


def estimate(prepared: Prepared, started_seconds: float) -> Estimate:
    context, cost = prepared.context, prepared.cost
    assert cost
    study, base, run_seconds = (
        context.study,
        context.base,
        prepared.plan.length.full * cost.throughput.training,
    )
    fixed = started_seconds + cost.pause + cost.after_search(prepared.plan.length.full)
    timed = study.budget.unit == "seconds"
    runs = (
        max(1.0, (study.budget.amount - fixed) / run_seconds)
        if timed
        else budget_in_runs(study, context.sizes, prepared.plan.length)
    )
    trials, pauses, spent = _rehearse(prepared, runs, charged=timed)
    # On a CPU, local workers share the cores that were just measured.
    parallel = study.workers if study.ray or base.device.type != "cpu" else 1
    footprint = Footprint.of(base, prepared.plan.highest_rank, prepared.plan.copies)
    process = psutil.Process().memory_info().rss if base.device.type == "cpu" else 0
    checkpoints = min(trials * footprint.checkpoint, study.checkpoint_limit or math.inf)
    return Estimate(
        seconds=fixed + (spent * run_seconds + pauses * cost.pause) / parallel,
        tokens_per_second=1 / cost.throughput.training,
        trials=trials,
        memory=max(process, footprint.peak(context.micro, longest_example(context))),
        disk=int(checkpoints) + (footprint.model if base.direct else footprint.trained),
    )


def _rehearse(prepared: Prepared, runs: float, *, charged: bool) -> tuple[int, int, float]:
    """Trials, segments and runs spent, from the policy itself on made-up curves."""
    study, cost, scale = prepared.context.study, pause_cost(prepared), max(1.0, runs / _MOST_RUNS_REHEARSED)
    policy = make_policy(study.policy, prepared.plan.space, steps=STEPS, seed=study.seed)
    scheduler = AnytimeScheduler(policy, rules) if (rules := anytime(prepared)) else policy
    total, spent, pauses = runs / scale * STEPS + cost * charged, 0, 0
    trials: list[TrialHistory] = []
    while segment := scheduler.decide(
        trials, StepBudget(total, total - spent - pauses * cost * charged, cost, charged)
    ):
        if segment.trial == len(trials):
            trials.append(TrialHistory(segment.trial, segment.params))
        distance = float(abs(prepared.plan.space.encode(segment.params) - 0.6).sum())
        trials[segment.trial].curve.append((segment.stop, distance + 1 / segment.stop))
        trials[segment.trial].state = "finished" if segment.stop >= STEPS else "paused"
        spent, pauses = spent + segment.stop - segment.start, pauses + 1
    return round(len(trials) * scale), round(pauses * scale), spent / STEPS * scale

"""`run --dry-run`: the time, memory and disk that a study should take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
from rich.filesize import decimal

from tunestream.config.models import candidate_name
from tunestream.config.study import Study
from tunestream.finetune.base_models import Candidate, charges, joint_space, runs_in_budget
from tunestream.finetune.cost import pause_cost
from tunestream.finetune.hardware import longest_example
from tunestream.finetune.plan import STEPS
from tunestream.finetune.search import branch_of, fidelity_of
from tunestream.search.history import Segment, StepBudget, TrialHistory, mark_running
from tunestream.search.policies import make_scheduler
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


def estimate(study: Study, candidates: Sequence[Candidate], started_seconds: float) -> Estimate:
    """Of several models, the largest is taken to win."""
    costs = {c.name: c.prepared.cost for c in candidates if c.prepared.cost}
    run_seconds = {
        c.name: c.prepared.plan.length.full * costs[c.name].throughput.training for c in candidates
    }
    largest = max(candidates, key=lambda candidate: candidate.parameters)
    context, plan, cost = largest.context, largest.prepared.plan, costs[largest.name]
    fixed = started_seconds + sum(each.pause for each in costs.values()) + cost.after_search(plan.length.full)
    timed, base = study.budget.unit == "seconds", context.base
    runs = (
        max(1.0, (study.budget.amount - fixed) / run_seconds[largest.name])
        if timed
        else runs_in_budget(candidates)
    )
    trials, segments, scale = _rehearse(study, candidates, runs, charged=timed)
    work = sum(
        (segment.stop - segment.start) / STEPS * run_seconds[name] + costs[name].pause
        for segment in segments
        for name in [candidate_name(segment.params)]
    )
    # On a CPU, local workers share the cores that were just measured.
    parallel = study.workers if study.ray or base.device.type != "cpu" else 1
    footprint = Footprint.of(base, plan.highest_rank, plan.copies)
    peak = footprint.shared_by(context.choices.trials_per_pass).peak(context.micro, longest_example(context))
    others = context.loaded.besides(context) if context.loaded else 0
    process = psutil.Process().memory_info().rss if base.device.type == "cpu" else 0
    checkpoints = min(trials * footprint.checkpoint, study.checkpoint_limit or math.inf)
    seconds = fixed + scale * work / parallel
    return Estimate(
        seconds=min(seconds, study.budget.amount) if timed else seconds,
        tokens_per_second=1 / cost.throughput.training,
        trials=trials,
        memory=max(process, others + peak),
        disk=int(checkpoints) + (footprint.model if base.direct else footprint.trained),
    )


def _rehearse(
    study: Study, candidates: Sequence[Candidate], runs: float, *, charged: bool
) -> tuple[int, list[Segment], float]:
    """From the scheduler itself on made-up curves: the trials, the segments, and how many each stands for."""
    first, space, scale = (
        candidates[0].prepared,
        joint_space(candidates),
        max(1.0, runs / _MOST_RUNS_REHEARSED),
    )
    cost, sizes = pause_cost(first.context, first.plan.length), {c.name: c.parameters for c in candidates}
    fidelity, branches = fidelity_of(candidates), [branch_of(study, c, runs) for c in candidates]
    scheduler = make_scheduler(study.policy, branches, fidelity, study.seed)
    # A time budget's `runs` are the largest model's.
    total = left = (runs / scale * STEPS + cost * charged) * (max(charges(candidates)) if charged else 1)
    trials: list[TrialHistory] = []
    segments = []
    while segment := scheduler.next(trials, StepBudget(total, left, cost, charged)):
        mark_running(trials, segment)
        distance = float(abs(space.encode(segment.params) - 0.6).sum())
        behind = sum(size > sizes[candidate_name(segment.params)] for size in sizes.values()) * space.width
        trial = trials[segment.trial]
        trial.curve.append((segment.stop, behind + distance + 1 / segment.stop))
        trial.state, trial.running_to = "finished" if segment.stop >= STEPS else "paused", None
        left -= (segment.stop - segment.start + cost * charged) * fidelity.cost(segment.params)
        segments.append(segment)
    return round(len(trials) * scale), segments, scale

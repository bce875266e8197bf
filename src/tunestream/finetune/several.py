"""Several base models as one objective, one space and one scheduler, which is what the driver takes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from tunestream import wording
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.finetune.candidate import Candidate
from tunestream.finetune.cost import pause_cost
from tunestream.finetune.objective import FineTuning
from tunestream.finetune.plan import STEPS, budget_in_runs
from tunestream.search.anytime import Anytime, AnytimeScheduler
from tunestream.search.history import Params, StepBudget, TrialHistory
from tunestream.search.model_selection import MODEL, Contestant, ModelSelection
from tunestream.search.policies import make_policy
from tunestream.search.policy import Policy
from tunestream.search.rate_probes import RateProbes
from tunestream.search.rungs import lowest_rung, milestones
from tunestream.search.space import Space
from tunestream.tuning.events import Observer, Progress
from tunestream.workers.trial import Trial

_LOSS_NOISE = 0.01


@dataclass
class FineTuningOfSeveral:
    objectives: dict[str, FineTuning]

    def __call__(self, trial: Trial) -> float:
        return self.objectives[trial.params[MODEL]](trial)

    def files(self) -> list[Path]:
        return list(dict.fromkeys(file for each in self.objectives.values() for file in each.files()))

    def relocate(self, mapping: dict[Path, Path]) -> None:
        for objective in self.objectives.values():
            objective.relocate(mapping)


def joint_space(candidates: Sequence[Candidate]) -> Space:
    """It holds every model's space, and has the first model's default."""
    first, *others = (candidate.prepared.plan.space.describe() for candidate in candidates)
    entries = {MODEL: {"choices": [candidate.name for candidate in candidates], "prior": candidates[0].name}}
    for name, entry in first.items():
        for other in others:
            entry = _holding(entry, other[name])
        entries[name] = entry
    return Space.parse(entries)


def _holding(entry: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    if "mixture" in entry:
        return entry
    if "choices" in entry and "choices" in other:
        choices = entry["choices"] + [choice for choice in other["choices"] if choice not in entry["choices"]]
        return entry | {"choices": choices, "ordered": None}
    ends = [end for each in (entry, other) for end in each.get("choices") or (each["low"], each["high"])]
    ranged = entry if "low" in entry else other
    return ranged | {"low": min(ends), "high": max(ends), "prior": entry["prior"]}


def charges(candidates: Sequence[Candidate]) -> list[float]:
    """What a run of each model takes from the budget, in runs.

    In a budget of runs, a model that is larger than the average pays in proportion. So the study takes no
    more compute than the average study of one of its models would.
    """
    unit, tokens = candidates[0].context.study.budget.unit, [c.prepared.plan.length.full for c in candidates]
    if unit == "tokens":
        return [count / min(tokens) for count in tokens]
    if unit == "runs":
        average = mean(candidate.parameters for candidate in candidates)
        return [max(1.0, round(candidate.parameters / average, 2)) for candidate in candidates]
    costs = [candidate.prepared.cost for candidate in candidates]
    seconds = [count * cost.throughput.training for count, cost in zip(tokens, costs, strict=True) if cost]
    return [each / min(seconds) for each in seconds]


def runs_in_budget(candidates: Sequence[Candidate]) -> float:
    """Of a budget in runs or tokens."""
    return max(budget_in_runs(c.context.study, c.context.sizes, c.prepared.plan.length) for c in candidates)


def least_runs(candidates: Sequence[Candidate]) -> float:
    """The default's run, and a short one of each other model."""
    first, *others = charges(candidates)
    return first + sum(others) * milestones(STEPS)[-2] / STEPS


def check_budget(candidates: Sequence[Candidate]) -> None:
    budget = candidates[0].context.study.budget
    if len(candidates) == 1 or budget.unit == "seconds":
        return
    if (runs := runs_in_budget(candidates)) + 1e-9 < least_runs(candidates):
        others = charges(candidates)[1:]
        enough = math.ceil(budget.amount / runs * (least_runs(candidates) + max(others)))
        raise InputError(
            f'budget: "{budget}" is too small to compare {wording.counted(len(candidates), "model")}. '
            f'Give "{replace(budget, amount=enough)}" or more.'
        )


def selection(
    study: Study,
    candidates: Sequence[Candidate],
    rules: Sequence[Anytime | None],
    first: Sequence[Params],
    joint: Policy,
    earlier_winner: Sequence[Params],
) -> ModelSelection:
    """`rules` are each model's own, and `first` is for all. `joint` has what `start_from` brought."""
    models, dearest = [], max(pause_cost(c.context, c.prepared.plan.length) for c in candidates)
    rungs = milestones(STEPS)
    stops = rungs[min(lowest_rung(rungs, StepBudget(0, 0, dearest)), len(rungs) - 2) :]
    for candidate, own, charge in zip(candidates, rules, charges(candidates), strict=True):
        space, context = candidate.prepared.plan.space, candidate.context
        given = [
            *context.study.try_first,
            *first,
            *filter(None, (_own(candidate, p) for p in joint.given.values())),
        ]
        earlier = [
            replace(trial, params=params)
            for trial in joint.earlier
            if (params := _own(candidate, trial.params))
        ]
        numbered: list[TrialHistory] = [replace(trial, number=index) for index, trial in enumerate(earlier)]
        policy = make_policy(study.policy, space, steps=STEPS, seed=study.seed, first=given, earlier=numbered)
        if own and own.rate:
            stops = (RateProbes(space, own.rate, STEPS, None).length, STEPS)
        scheduler = (
            AnytimeScheduler(policy, replace(own, forks=candidate is candidates[0])) if own else policy
        )
        models.append(
            Contestant(
                str(candidate.name),
                scheduler,
                space.complete({}),
                charge,
                pause_cost(context, candidate.prepared.plan.length),
                earlier_winner=next((_own(candidate, params) for params in earlier_winner), None),
                is_asked_for=len(context.study.try_first)
                > sum(MODEL not in each for each in study.try_first),
            )
        )
    context = candidates[0].context
    is_loss = context.metric.direction == "minimize"
    held = sum(candidate.context.choices.model_bytes for candidate in candidates)
    return ModelSelection(
        models,
        stops,
        noise=_LOSS_NOISE if is_loss else 0.5 / math.sqrt(len(context.held_out("validation"))),
        side_by_side=study.workers > 1 and bool(context.loaded and held <= context.loaded.capacity),
    )


def _own(candidate: Candidate, params: Params) -> Params | None:
    """A configuration of the joint space, if it lies in this model's."""
    space = candidate.prepared.plan.space
    with suppress(InputError):
        if params[MODEL] == candidate.name:
            searched = (name for name in space.names if name in params and space.dimensions[name].width)
            return space.complete(space.check({name: params[name] for name in searched}))
    return None


class ChargedProgress:
    """Passes progress on with the share of the budget that counts each model's charge."""

    def __init__(self, observer: Observer, charges: Mapping[str, float], total: float, extra: float) -> None:
        """In steps: `total` is the budget, and `extra` what was charged so far beyond the steps."""
        self._observer, self._charges, self._total, self._extra = observer, charges, total, extra

    def update(self, progress: Progress) -> None:
        if progress.last and progress.last_params:
            self._extra += progress.last.cost * (self._charges[progress.last_params[MODEL]] - 1)
        used, left = min(1.0, progress.used + self._extra / self._total), progress.seconds_left
        if left is not None and progress.used < 1:
            left *= (1 - used) / (1 - progress.used) * progress.used / (used or 1)
        self._observer.update(replace(progress, used=used, seconds_left=left))

    def close(self) -> None:
        self._observer.close()

"""A study's base models: their joint space, and what each takes from the budget. Most studies have one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.errors import InputError
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment, FineTuningFacts
from tunestream.finetune.plan import STEPS, budget_in_runs
from tunestream.finetune.preparation import Prepared
from tunestream.finetune.requirements import on_the_model
from tunestream.search.fidelity import Fidelity
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Description


@dataclass(frozen=True)
class Candidate:
    fixed: dict[str, str]
    """The parameters that name it, in a study of several."""
    prepared: Prepared
    folder: StudyFolder
    """Where its facts lie."""
    described: Description
    parameters: int
    has_new_head: bool

    @property
    def context(self) -> TrainingContext:
        return self.prepared.context

    @property
    def name(self) -> str | None:
        return candidate_name(self.fixed)

    @property
    def untrained(self) -> Assessment:
        """Scored once a study."""
        facts = FineTuningFacts(self.folder.database)
        if (found := facts.untrained) is None:
            facts.untrained = found = self.context.assess(None)
        return found

    @property
    def measures(self) -> dict[str, float]:
        """Its latency and its size, where they are required. It is timed once a study."""
        facts, require = FineTuningFacts(self.folder.database), self.context.study.require
        if "latency_ms" in require and facts.latency_ms is None:
            facts.latency_ms = self.context.latency_ms()
        found = {"latency_ms": facts.latency_ms or 0.0, "parameters": self.parameters}
        return {name: value for name, value in found.items() if name in require}

    @property
    def is_eligible(self) -> bool:
        return on_the_model(self.context.study).admits(self.measures)


def check_eligible(candidates: Sequence[Candidate]) -> None:
    if not any(candidate.is_eligible for candidate in candidates):
        rules = wording.listed(list(map(str, on_the_model(candidates[0].context.study).require)))
        found = "; ".join(
            f"{c.name or c.context.study.model} has {name} {value:,}"
            for c in candidates
            for name, value in c.measures.items()
        )
        raise InputError(f"require: no model keeps to {rules}: {found}.\nAdd a smaller model, or loosen it.")


def candidate_of(candidates: Sequence[Candidate], params: Mapping[str, Any]) -> Candidate:
    return next(candidate for candidate in candidates if candidate.name == candidate_name(params))


def joint_space(candidates: Sequence[Candidate]) -> Space:
    """It holds every model's space, and has the first model's default."""
    spaces = [Space.parse(c.fixed).describe() | c.prepared.plan.space.describe() for c in candidates]
    joint = dict(spaces[0])
    for space in spaces[1:]:
        joint |= {name: _holding(joint.get(name, entry), entry) for name, entry in space.items()}
    for name, entry in joint.items():
        owners = [c.fixed for c, space in zip(candidates, spaces, strict=True) if name in space]
        if len(owners) < len(candidates):
            when = {key: list(dict.fromkeys(fixed[key] for fixed in owners)) for key in owners[0]}
            entry["when"] = entry.get("when", {}) | when
    return Space.parse(joint)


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
    return first + sum(others) * Fidelity.of(STEPS).rungs[-2] / STEPS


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

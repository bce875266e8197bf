"""Hand built-in fine-tuning to the driver."""

from collections.abc import Callable
from typing import Any

from tunestream.config.units import Budget
from tunestream.finetune.cost import scoring_work
from tunestream.finetune.objective import STEPS, FineTuning
from tunestream.finetune.setup import Setup
from tunestream.report.observers import observers_for
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings


def search(setup: Setup, folder: StudyFolder, untrained: dict[str, Any], *, progress: bool) -> None:
    study, cost = setup.context.study, setup.cost
    settings = Settings(
        steps=STEPS,
        budget=study.budget if study.budget.unit == "seconds" else Budget(runs_in_budget(setup), "runs"),
        budget_label=str(study.budget),
        reserve_seconds=cost.after_search(setup.length) if cost else 0.0,
        seed=study.seed,
        direction=study.chosen_metric.goal,
        workers=study.workers,
        ray=study.ray,
        policy=study.policy,
        first=study.try_first,
        start_from=study.start_from,
        pause_cost=pause_cost(setup),
        step_seconds=setup.length / STEPS * cost.pace.training if cost else None,
        checkpoint_limit=study.checkpoint_limit,
        admits=_keeps_to(untrained["guard"] + study.guard.tolerance) if study.guard else None,
    )
    observers = observers_for(
        study.trackers, folder.path, terminal=progress, metric=study.chosen_metric.label
    )
    drive(FineTuning(setup.context, setup.length, untrained), setup.space, folder, settings, observers)


def runs_in_budget(setup: Setup) -> float:
    budget = setup.context.study.budget
    return budget.amount / (setup.length if budget.unit == "tokens" else 1)


def pause_cost(setup: Setup) -> float:
    """One evaluation, in steps."""
    context = setup.context
    tokens = sum(context.held_out(split).tokens for split in ("validation", "guard"))
    return tokens * scoring_work(context.study) / (setup.length / STEPS)


def _keeps_to(limit: float) -> Callable[[dict[str, Any]], bool]:
    return lambda records: records.get("guard") is not None and records["guard"] <= limit

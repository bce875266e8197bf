"""Hand built-in fine-tuning to the driver."""

from tunestream.config.units import Budget
from tunestream.finetune.cost import scoring_work
from tunestream.finetune.facts import Assessment
from tunestream.finetune.objective import STEPS, FineTuning
from tunestream.finetune.preparation import Prepared
from tunestream.report.observers import observers_for
from tunestream.search.ranking import Ranking
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings


def search(prepared: Prepared, folder: StudyFolder, untrained: Assessment, *, progress: bool) -> None:
    study, cost = prepared.context.study, prepared.cost
    metric = prepared.context.metric
    limits = {"guard": untrained["guard"] + study.guard.tolerance} if study.guard else {}
    settings = Settings(
        steps=STEPS,
        budget=study.budget if study.budget.unit == "seconds" else Budget(runs_in_budget(prepared), "runs"),
        budget_label=str(study.budget),
        reserve_seconds=cost.after_search(prepared.plan.length) if cost else 0.0,
        seed=study.seed,
        ranking=Ranking(str(metric.direction), limits),
        workers=study.workers,
        ray=study.ray,
        policy=study.policy,
        first=study.try_first,
        start_from=study.start_from,
        pause_cost=pause_cost(prepared),
        step_seconds=prepared.plan.length / STEPS * cost.throughput.training if cost else None,
        checkpoint_limit=study.checkpoint_limit,
    )
    observers = observers_for(study.trackers, folder.path, terminal=progress, metric=metric.label)
    drive(
        FineTuning(prepared.context, prepared.plan.length, untrained),
        prepared.plan.space,
        folder,
        settings,
        observers,
    )


def runs_in_budget(prepared: Prepared) -> float:
    budget = prepared.context.study.budget
    return budget.amount / (prepared.plan.length if budget.unit == "tokens" else 1)


def pause_cost(prepared: Prepared) -> float:
    """One evaluation, in steps."""
    context = prepared.context
    tokens = sum(context.held_out(split).tokens for split in ("validation", "guard"))
    return tokens * scoring_work(context) / (prepared.plan.length / STEPS)

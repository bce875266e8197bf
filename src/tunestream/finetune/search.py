"""Hand built-in fine-tuning to the driver."""

from tunestream.config.units import Budget
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.cost import scoring_work
from tunestream.finetune.facts import Assessment
from tunestream.finetune.objective import FineTuning
from tunestream.finetune.plan import STEPS, budget_in_runs
from tunestream.finetune.preparation import Prepared
from tunestream.finetune.source_screening import screening
from tunestream.report.observers import observers_for
from tunestream.search.anytime import Anytime
from tunestream.search.dimensions import Range
from tunestream.search.ranking import Ranking
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings


def search(prepared: Prepared, folder: StudyFolder, untrained: Assessment, *, progress: bool) -> None:
    context, cost, length = prepared.context, prepared.cost, prepared.plan.length
    study, sizes, ranking = context.study, context.sizes, ranking_for(context, untrained)
    timed = study.budget.unit == "seconds"
    if cost and timed:
        seconds = study.budget.amount - folder.seconds - cost.after_search(length.full)
        runs = seconds / (length.full * cost.throughput.training + cost.pause)
    else:
        runs = budget_in_runs(study, sizes, length)
    screened = screening(prepared, folder, runs)
    settings = Settings(
        steps=STEPS,
        budget=study.budget if timed else Budget(max(1, runs - screened["runs"]), "runs"),
        budget_label=str(study.budget),
        reserve_seconds=cost.after_search(length.full) if cost else 0.0,
        seed=study.seed,
        ranking=ranking,
        workers=study.workers,
        timeout=study.timeout,
        ray=study.ray,
        policy=study.policy,
        first=[*study.try_first, *([{"mixture": screened["mixture"]}] if screened["mixture"] else [])],
        start_from=study.start_from,
        pause_cost=pause_cost(prepared),
        step_seconds=length.full / STEPS * cost.throughput.training if cost else None,
        anytime=anytime(prepared, None if context.base.new_head else ranking.loss(untrained["value"])),
        epochs=length.full / sizes.epoch_tokens if sizes.known else None,
        checkpoint_limit=study.checkpoint_limit,
    )
    observers = observers_for(study.trackers, folder.path, terminal=progress, metric=context.metric.label)
    if study.workers > 1 or study.ray:
        context.unload()
    drive(FineTuning(context, length, ranking, untrained), prepared.plan.space, folder, settings, observers)


def ranking_for(context: TrainingContext, untrained: Assessment) -> Ranking:
    guard = context.study.guard
    limits = {"guard": untrained["guard"] + guard.tolerance} if guard else {}
    return Ranking(str(context.metric.direction), limits)


def anytime(prepared: Prepared, untrained: float | None = None) -> Anytime | None:
    study, length, space = prepared.context.study, prepared.plan.length, prepared.plan.space
    if not length.keeps_best and not length.is_searched:
        return None
    rate = space.dimensions["learning_rate"]
    only_the_rate = space.width == 1 and isinstance(rate, Range) and rate.log
    probes = only_the_rate and length.keeps_best and study.policy == "auto"
    return Anytime(
        longest=STEPS * length.longest // length.full,
        paused_may_win=length.keeps_best,
        rate="learning_rate" if probes and not study.try_first and not study.start_from else None,
        untrained=untrained,
    )


def pause_cost(prepared: Prepared) -> float:
    """One evaluation, in steps."""
    context = prepared.context
    tokens = sum(context.held_out(split).tokens for split in ("validation", "guard"))
    return tokens * scoring_work(context) / (prepared.plan.length.full / STEPS)

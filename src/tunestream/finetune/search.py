"""Hand built-in fine-tuning to the driver."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunestream.config.study import Study
from tunestream.config.units import Budget
from tunestream.finetune import several
from tunestream.finetune.candidate import Candidate
from tunestream.finetune.cost import pause_cost
from tunestream.finetune.objective import FineTuning
from tunestream.finetune.plan import STEPS
from tunestream.finetune.source_screening import screening
from tunestream.search.anytime import Anytime
from tunestream.search.dimensions import Range
from tunestream.search.history import Params
from tunestream.search.model_selection import MODEL
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.trial_result import GUARD_RISE
from tunestream.tuning.driver import drive
from tunestream.tuning.events import Watch
from tunestream.tuning.settings import Settings
from tunestream.workers.execution import Objective


def search(study: Study, candidates: Sequence[Candidate], folder: StudyFolder, watch: Watch) -> None:
    first, costs = candidates[0], [c.prepared.cost for c in candidates if c.prepared.cost]
    context, length, timed = first.context, first.prepared.plan.length, study.budget.unit == "seconds"
    reserve = max((cost.after_search(length.full) for cost in costs), default=0.0)
    if timed:
        run_seconds = sum(length.full * cost.throughput.training + cost.pause for cost in costs)
        runs = spare = (study.budget.amount - folder.seconds - reserve) / run_seconds
    else:
        runs = several.runs_in_budget(candidates)
        spare = runs - several.least_runs(candidates) + 1
    # Which sources are unlike the validation data is a fact of the data, so the smallest model may tell.
    screened = screening(min(candidates, key=lambda candidate: candidate.parameters).prepared, folder, spare)
    mixtures = [{"mixture": screened["mixture"]}] if screened["mixture"] else []
    settings = Settings(
        steps=STEPS,
        budget=study.budget if timed else Budget(max(1, runs - screened["runs"]), "runs"),
        budget_label=str(study.budget),
        reserve_seconds=reserve,
        seed=study.seed,
        ranking=ranking_for(first),
        workers=study.workers,
        timeout=study.timeout,
        ray=study.ray,
        policy=study.policy,
        first=[] if study.other_models else [*study.try_first, *mixtures],
        start_from=study.start_from,
        pause_cost=pause_cost(context, length),
        step_seconds=length.full / STEPS * costs[0].throughput.training if costs else None,
        anytime=anytime(study, candidates, mixtures),
        epochs=length.full / context.sizes.epoch_tokens if context.sizes.known else None,
        checkpoint_limit=study.checkpoint_limit,
    )
    observers = watch(context.metric.label)
    objectives = {
        str(c.name): FineTuning(c.context, c.prepared.plan.length, ranking_for(c), c.untrained)
        for c in candidates
    }
    objective: Objective = objectives[str(first.name)]
    if study.other_models:
        objective = several.FineTuningOfSeveral(objectives)
        if study.guard:  # Each model is held to its own start.
            ranking = replace(settings.ranking, limits={GUARD_RISE: study.guard.tolerance})
            settings = replace(settings, ranking=ranking)
        if len(observers) > len(study.trackers) and not timed:  # The terminal's observer comes last.
            charges = dict(zip(objectives, several.charges(candidates), strict=True))
            models = [params[MODEL] for params in folder.database.trials()]
            extra = sum(done.cost * (charges[models[done.trial]] - 1) for done in folder.database.segments())
            observers[-1] = several.ChargedProgress(
                observers[-1], charges, settings.budget.amount * STEPS, extra
            )
    if study.workers > 1 or study.ray or study.timeout:  # Other processes train, with their own copies.
        for candidate in candidates:
            candidate.context.unload()
    if drive(objective, space_of(candidates), folder, settings, observers):
        for candidate in candidates:  # The segment that hangs may still have its adapter on the model.
            candidate.context.unload()


def space_of(candidates: Sequence[Candidate]) -> Space:
    return several.joint_space(candidates) if len(candidates) > 1 else candidates[0].prepared.plan.space


def ranking_for(candidate: Candidate) -> Ranking:
    guard = candidate.context.study.guard
    limits = {"guard": candidate.untrained["guard"] + guard.tolerance} if guard else {}
    return Ranking(str(candidate.context.metric.direction), limits)


def anytime(
    study: Study, candidates: Sequence[Candidate], first: Sequence[Params] = (), *, scored: bool = True
) -> Anytime | None:
    """`first` is tried on each of several models. Unless `scored`, no base model's score is asked for."""
    rules = [_anytime(study, candidate, scored) for candidate in candidates]
    if len(candidates) == 1:
        return rules[0]
    return Anytime(
        longest=max(own.longest if own else STEPS for own in rules),
        paused_may_win=candidates[0].prepared.plan.length.keeps_best,
        scheduler=partial(several.selection, study, candidates, rules, first),
    )


def _anytime(study: Study, candidate: Candidate, scored: bool) -> Anytime | None:
    length, space = candidate.prepared.plan.length, candidate.prepared.plan.space
    if not length.keeps_best and not length.is_searched:
        return None
    rate = space.dimensions["learning_rate"]
    only_the_rate = space.width == 1 and isinstance(rate, Range) and rate.log
    probes = only_the_rate and length.keeps_best and study.policy == "auto"
    has_start = scored and not candidate.has_new_head
    return Anytime(
        longest=STEPS * length.longest // length.full,
        paused_may_win=length.keeps_best,
        rate="learning_rate" if probes and not study.try_first and not study.start_from else None,
        untrained=ranking_for(candidate).loss(candidate.untrained["value"]) if has_start else None,
    )

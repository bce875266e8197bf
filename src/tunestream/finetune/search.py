"""Hand built-in fine-tuning to the driver."""

from collections.abc import Sequence

from tunestream.config.defaults import OUTPUT_LAYER_RATE
from tunestream.config.hyperparameters import SWITCHES, TUNABLES
from tunestream.config.models import candidate_name
from tunestream.config.study import Study
from tunestream.config.units import Budget
from tunestream.finetune.base_models import Candidate, charges, joint_space, least_runs, runs_in_budget
from tunestream.finetune.cost import pause_cost
from tunestream.finetune.objective import FineTuning, FineTuningOfEach
from tunestream.finetune.placement import worker_gpus
from tunestream.finetune.plan import STEPS
from tunestream.finetune.requirements import on_metrics
from tunestream.finetune.source_screening import screening
from tunestream.search.dimensions import Range
from tunestream.search.fidelity import Fidelity
from tunestream.search.history import Params
from tunestream.search.ranking import Ranking, parse_requirements
from tunestream.search.sampler import Branch
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.events import Watch
from tunestream.tuning.settings import Settings

_PROBE = 15
"""The steps of a short run, where only the learning rate and switches are searched."""
_RUNS_FOR_PARALLEL_SEARCH = 5
"""Rate probes wait for each other. From this budget on, several workers are better off without them."""


def search(study: Study, candidates: Sequence[Candidate], folder: StudyFolder, watch: Watch) -> None:
    first, costs = candidates[0], [c.prepared.cost for c in candidates if c.prepared.cost]
    context, length, timed = first.context, first.prepared.plan.length, study.budget.unit == "seconds"
    reserve = max((cost.after_search(length.full) for cost in costs), default=0.0)
    if timed:
        run_seconds = sum(length.full * cost.throughput.training + cost.pause for cost in costs)
        runs = spare = (study.budget.amount - folder.seconds - reserve) / run_seconds
    else:
        runs = runs_in_budget(candidates)
        spare = runs - least_runs(candidates) + 1
    # Which sources are unlike the validation data is a fact of the data, so the smallest model may tell.
    screened = screening(min(candidates, key=lambda candidate: candidate.parameters).prepared, folder, spare)
    mixtures = [{"mixture": screened["mixture"]}] if screened["mixture"] else []
    settings = Settings(
        steps=STEPS,
        budget=study.budget if timed else Budget(max(1, runs - screened["runs"]), "runs"),
        budget_label=str(study.budget),
        reserve_seconds=reserve,
        seed=study.seed,
        ranking=Ranking(
            str(context.metric.direction),
            context.guard_limits(first.untrained),
            parse_requirements(study.require),
        ),
        workers=study.workers,
        trials_per_pass=min(c.context.choices.trials_per_pass for c in candidates),
        gpus_per_trial=worker_gpus(study),
        is_apart=study.gpus_per_trial > 1,
        timeout=study.timeout,
        ray=study.ray,
        policy=study.policy,
        start_from=study.start_from,
        pause_cost=max(pause_cost(c.context, c.prepared.plan.length) for c in candidates),
        step_seconds=length.full / STEPS * costs[0].throughput.training / charges(candidates)[0]
        if costs
        else None,
        fidelity=fidelity_of(candidates),
        branches=[branch_of(study, c, runs, mixtures, _untrained_loss(c)) for c in candidates],
        epochs=length.full / context.sizes.epoch_tokens if context.sizes.known else None,
        checkpoint_limit=study.checkpoint_limit,
    )
    objective = FineTuningOfEach(
        {
            c.name: FineTuning(c.context, c.prepared.plan.length, ranking_for(c), c.untrained, c.measures)
            for c in candidates
        }
    )
    if settings.runs_elsewhere:
        for candidate in candidates:
            candidate.context.unload()
    if drive(objective, joint_space(candidates), folder, settings, watch(context.metric.label)):
        for candidate in candidates:  # The segment that hangs may still have its adapter on the model.
            candidate.context.unload()


def ranking_for(candidate: Candidate) -> Ranking:
    guard = candidate.context.study.guard
    limits = {"guard": candidate.untrained["guard"] + guard.tolerance} if guard else {}
    return Ranking(str(candidate.context.metric.direction), limits, on_metrics(candidate.context.study))


def fidelity_of(candidates: Sequence[Candidate]) -> Fidelity:
    lengths = [candidate.prepared.plan.length for candidate in candidates]
    costs = dict(zip((candidate.name for candidate in candidates), charges(candidates), strict=True))
    return Fidelity(
        rungs=(_PROBE, STEPS) if all(map(_is_probed, candidates)) else Fidelity.of(STEPS).rungs,
        max_steps=max(STEPS * length.longest // length.full for length in lengths),
        keeps_best=lengths[0].keeps_best,
        stops_early=candidates[0].context.study.policy == "auto",
        cost=lambda params: costs[candidate_name(params)],
    )


def branch_of(
    study: Study,
    candidate: Candidate,
    runs: float,
    first: Sequence[Params] = (),
    untrained: float | None = None,
) -> Branch:
    """`first` is tried on each model that is tuned."""
    own = candidate.context.study.try_first
    probes = _is_probed(candidate) and (study.workers == 1 or runs < _RUNS_FOR_PARALLEL_SEARCH)
    space = candidate.prepared.plan.space
    cleaned: list[Params] = [{"drop_suspects": True}] * bool(candidate.context.choices.suspects)
    queued, finished = [*own, *cleaned, *first], list(cleaned)
    # Of the default's choices the output layer gains most, so it is next unless the user has other ideas.
    is_unasked = study.policy == "auto" and not study.search.keys() & TUNABLES and not study.start_from
    if is_unasked and "output_layer_rate" in space.searched:
        hopeful = {name: value for params in first for name, value in params.items()}
        queued.append(hopeful | {"output_layer_rate": OUTPUT_LAYER_RATE})
        finished += queued[-1:] * (probes and runs > 2)  # A probe shows that it learns fast, not how far.
    return Branch(
        Space(Space.parse(candidate.fixed).dimensions | space.dimensions),
        candidate.fixed,
        first=queued,
        finished=finished,
        rate="learning_rate" if probes else None,
        untrained=untrained,
        is_eligible=candidate.is_eligible,
        is_asked_for=len(own) > sum(not candidate_name(params) for params in study.try_first),
    )


def _is_probed(candidate: Candidate) -> bool:
    """Whether only the rate and the default's switches are searched."""
    plan, searched = candidate.prepared.plan, candidate.prepared.plan.space.searched
    rate = plan.space.dimensions["learning_rate"]
    switches = SWITCHES - candidate.context.study.search.keys()
    is_stepped = not rate.width or (isinstance(rate, Range) and rate.log)
    return (
        plan.length.keeps_best and is_stepped and bool(searched) and searched <= {"learning_rate", *switches}
    )


def _untrained_loss(candidate: Candidate) -> float | None:
    return None if candidate.has_new_head else ranking_for(candidate).loss(candidate.untrained["value"])

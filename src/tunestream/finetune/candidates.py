"""Before the first trial: a study's base models, made ready on one holdout and for one length of run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from tunestream import wording
from tunestream.config.models import candidate_name, each_candidate
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.finetune import description
from tunestream.finetune.base_models import Candidate
from tunestream.finetune.checks import check_task
from tunestream.finetune.context import Choices, TrainingContext
from tunestream.finetune.cost import CostModel, Throughput
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.hardware import on_a_worker, spare_memory, worker_memory
from tunestream.finetune.loaded_models import LoadedModels
from tunestream.finetune.model_folder import folder_of
from tunestream.finetune.plan import run_length
from tunestream.finetune.preparation import (
    Prepared,
    fit_to_time,
    open_context,
    prepare,
    read_data,
    with_suspects,
)
from tunestream.store.folder import StudyFolder
from tunestream.tasks import metric_of, task_of
from tunestream.train.common_holdout import plan_holding_out, text_columns, with_whole_texts
from tunestream.train.pretrained import parameter_count

logger = logging.getLogger("tunestream")

_Opened = tuple[dict[str, str], TrainingContext, StudyFolder]


@contextmanager
def prepared_candidates(
    study: Study, folder: StudyFolder, kind: type[TrainingContext], *, timed: bool
) -> Iterator[list[Candidate]]:
    """The first is the default's model. All that can be wrong with the data shows before any is loaded."""
    check_task(study := kind.completed(study, folder.facts.description))
    with ExitStack() as stack:
        opened: list[_Opened] = []
        hashing: list[Callable[[], None]] = []
        for fixed, own in _studies(study, folder):
            place = folder if (name := candidate_name(fixed)) is None else folder_of(folder, name)
            context = stack.enter_context(closing(open_context(own, place, kind)))
            if name is not None:
                logger.info("Reading the data for %s.", wording.printable(name))
            if opened and context.choices.splits is None:
                context.use_plan(plan_holding_out(context.corpus, opened[0][1].corpus.plan()["held_out"]))
            hashing.append(read_data(context, place))
            opened.append((fixed, context, place))
        if study.other_models:
            _score_the_same_rows([context for _, context, _ in opened], folder)
        # torch takes seconds to import, which a refusal should not have to wait for.
        from tunestream.train.device import tuned_cpu

        stack.enter_context(tuned_cpu())
        if len(opened) > 1:
            candidates = _prepare_several(opened, folder, timed=timed)
        else:
            prepared = prepare(opened[0][1], folder, timed=timed)
            candidates = [_candidate({}, with_suspects(prepared, folder), folder)]
        for store_hashes in hashing:
            store_hashes()
        yield candidates


def _candidate(fixed: dict[str, str], prepared: Prepared, folder: StudyFolder) -> Candidate:
    base = prepared.context.base
    described = description.describe(prepared)
    return Candidate(fixed, prepared, folder, described, base.model.num_parameters(), bool(base.new_head))


def _studies(study: Study, folder: StudyFolder) -> list[tuple[dict[str, str], Study]]:
    """A list may grow. Its order is that of the first command, since the first model has the default."""
    facts, studies = (
        FineTuningFacts(folder.database),
        {candidate_name(f): (f, s) for f, s in each_candidate(study)},
    )
    stored = facts.models or []
    if folder.facts.identity and not stored and len(studies) > 1:
        raise folder.changed(["It has one model and one method, and can't go on with several."])
    if lost := [name for name in stored if name not in studies]:
        raise folder.changed([f"The list of models has lost {wording.listed(lost)}."])
    ordered = [studies[name] for name in dict.fromkeys([*stored, *studies])]
    if not study.other_models:
        return ordered
    metric = _common_metric(study)
    if facts.text_columns is None:
        with closing(
            TrainingContext(study, Choices(task_of(study).max_length(study)), folder.path)
        ) as context:
            facts.text_columns = text_columns(context.corpus)
    return [
        (fixed, with_whole_texts(own, facts.text_columns or {}).model_copy(update={"metric": metric}))
        for fixed, own in ordered
    ]


def _common_metric(study: Study) -> Metric | None:
    """A mean over tokens means something else for each tokenizer."""
    metric = metric_of(study)
    if metric.is_custom or "bits_per_byte" not in task_of(study).metrics:
        return study.metric
    if metric.label == "token_accuracy":
        raise InputError(
            "metric: token_accuracy can't compare models, since each has its own tokens.\n"
            "Use bits_per_byte, or a metric of whole answers such as exact_match."
        )
    if metric.label not in ("loss", "perplexity"):
        return study.metric
    if study.metric:
        logger.warning("Each model has its own tokens, so bits per byte stand in for %s.", metric.label)
    return Metric(name="bits_per_byte")


def _score_the_same_rows(contexts: Sequence[TrainingContext], folder: StudyFolder) -> None:
    """A held-out row that one model can't read, as for its length, counts for none."""
    facts, splits = FineTuningFacts(folder.database), ("validation", "test")
    groups = [
        {e.group for split in splits for found in context.held_out(split).examples.values() for e in found}
        for context in contexts
    ]
    unshared = sorted(set.union(*groups) - set.intersection(*groups))
    if facts.unshared not in (None, unshared):
        raise folder.changed(["A new model can't read some of the held-out rows that were scored."])
    facts.unshared = unshared
    for context in contexts:
        context.choices.unscored = unshared
    if not contexts[0].held_out("validation"):
        raise InputError("No validation example fits every model. Raise train.max_length, or drop a model.")
    if unshared:
        prompts = wording.counted(len(unshared), "held-out prompt")
        logger.warning("Not every model can read %s, so no model is scored on those.", prompts)


def _prepare_several(opened: Sequence[_Opened], folder: StudyFolder, *, timed: bool) -> list[Candidate]:
    # Until each has shown what its training needs, the models that wait may take a quarter of the memory.
    room = worker_memory(opened[0][1]) * (opened[0][1].study.gpus_per_trial == 1)  # Ranks serve one model.
    loaded, spare = LoadedModels(room / 4), room
    new = [FineTuningFacts(place.database).plan is None for *_, place in opened]
    candidates = []
    for fixed, context, place in opened:
        context.loaded, context.choices.model_bytes = loaded, 4 * parameter_count(context.study)
        prepared = prepare(context, place, timed=False)
        if timed:
            with on_a_worker(context) as ask:
                throughput = ask(Throughput.measure, prepared.plan.space.default() or {})
            prepared = replace(prepared, cost=CostModel(context, throughput))
        prepared = with_suspects(prepared, place)
        place.facts.identity = place.facts.identity | {"space": prepared.plan.space.describe()}
        spare = min(spare, spare_memory(context, prepared.plan, room))
        candidates.append(_candidate(fixed, prepared, place))
    loaded.capacity = spare
    return _of_one_length(candidates, new, folder)


def _of_one_length(candidates: list[Candidate], new: list[bool], folder: StudyFolder) -> list[Candidate]:
    """A time budget shortens every run by the same share, and the holdout too, so that scores compare."""
    first, costs = candidates[0].prepared, [c.prepared.cost for c in candidates if c.prepared.cost]
    study, length = first.context.study, first.plan.length.full
    is_timed = study.budget.unit == "seconds"
    if is_timed:
        speeds = [cost.throughput for cost in costs]
        one_of_each = Throughput(sum(s.training for s in speeds), sum(s.scoring for s in speeds))
        together = CostModel(first.context, one_of_each)
        sample_tokens = together.sample_tokens_within(study.budget.amount)
        for candidate in candidates:
            candidate.context.choices.sample_tokens = sample_tokens
        if new[0]:
            length = fit_to_time(together, study.budget.amount - folder.seconds, first.plan)
    share, fitted = length / run_length(study, first.context.sizes).full, []
    for candidate, is_new in zip(candidates, new, strict=True):
        prepared, facts = candidate.prepared, FineTuningFacts(candidate.folder.database)
        context, plan = prepared.context, prepared.plan
        facts.held_out_share = context.choices.held_out_share = first.context.choices.held_out_share
        if is_new and share < 1:
            facts.plan = plan = prepared.replan(round(share * plan.length.full))
            context.choices.priors, identity = plan.priors, candidate.folder.facts.identity
            candidate.folder.facts.identity = identity | {"space": plan.space.describe()}
        prepared = replace(prepared, plan=plan)
        described = description.with_plan(candidate.described, prepared)
        fitted.append(replace(candidate, prepared=prepared, described=described))
    return fitted

"""Before the first trial: read the data, load and time the model, and store the plan."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tunestream import wording
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.finetune import hardware
from tunestream.finetune.checks import check_token_budget
from tunestream.finetune.context import Choices, TrainingContext
from tunestream.finetune.cost import CostModel, Throughput
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.identity import model_identity
from tunestream.finetune.plan import Plan, RunLength, budget_in_runs, final_length, plan, run_length
from tunestream.finetune.resume import agree_on_settings, widened, with_earlier_winner
from tunestream.finetune.suspects import find_suspects
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tasks import task_of
from tunestream.tasks.choice import check_model
from tunestream.train.pretrained import adapter_file, without_adapter
from tunestream.tuning.settings import check_first

logger = logging.getLogger("tunestream")

# Where a time budget shortens the run, one of fewer examples than this is not worth starting.
_LEAST_EXAMPLES = 8
_EPOCHS_FOR_SUSPECTS = 3
"""With less in the budget, checking every row would be a large part of the study."""


@dataclass(frozen=True)
class Prepared:
    context: TrainingContext
    plan: Plan
    cost: CostModel | None
    """Where time was measured: under a time budget, and in a dry run."""
    replan: Callable[[int], Plan]
    """For a shorter full run."""


def open_context(
    study: Study, folder: StudyFolder, kind: type[TrainingContext] = TrainingContext
) -> TrainingContext:
    facts, identity = FineTuningFacts(folder.database), kind.identity(study, folder.facts.identity)
    agree_on_settings(study, folder, identity)
    if study.train.method == "full" and study.train.lora_targets:
        fault = "train.lora_targets has no effect with method=full, which trains every weight."
        if not facts.plan:
            raise InputError(f"{fault} Remove it, or use method=lora.")
        logger.warning(fault)
    if study.train.lora_targets and adapter_file(study):
        raise InputError(
            "train.lora_targets: the model is an adapter, which keeps its own layers. Remove it."
        )
    check_model(study)
    facts.max_length = max_length = facts.max_length or task_of(study).max_length(study)
    choices = Choices(max_length, facts.splits, facts.dtype, task=facts.task)
    facts.began = choices.began = facts.began or choices.began
    return kind(study, choices, folder.path)


def read_data(context: TrainingContext, folder: StudyFolder) -> Callable[[], None]:
    """All that can be wrong with the data shows here, before any weights are loaded.

    The function that it returns waits for the hashes of the data, and stores them.
    """
    folder.agree(model_identity(context.study, getattr(context.encoder.tokenizer, "chat_template", None)))
    if adapter_file(context.study):
        folder.agree({"base_model": model_identity(without_adapter(context.study), None)["model"]})
    folder.agree({"content": {k: v for corpus in context.corpora for k, v in corpus.fingerprints().items()}})
    context.check_data()
    hashing = [corpus.start_hashing() for corpus in context.corpora]
    facts, study, sizes = FineTuningFacts(folder.database), context.study, context.sizes
    facts.splits = context.corpus.plan()
    for split in ("validation", "test", "guard"):
        context.held_out(split)
    for corpus in context.corpora:
        corpus.report()
    _check_left_out(context)
    if not (facts.plan or sizes.known) and study.is_counted_in_epochs:
        _refuse_epochs(context)
    length = stored.length if (stored := facts.plan) else run_length(study, sizes)
    for tokens in (length.schedule, final_length(study, sizes)):
        if tokens and tokens < 2 * sizes.example_tokens and tokens < sizes.epoch_tokens:
            raise InputError(
                f"A run of {tokens:,} tokens is too short for examples of about "
                f"{sizes.example_tokens:,.0f} tokens. Give a longer train.length or final_length."
            )
    check_token_budget(study, length.full)
    if study.budget.unit == "runs" and (runs := budget_in_runs(study, sizes, length)) < 1:
        raise InputError(
            f'budget: "{study.budget}" is too small for one run of {sizes.spelled(length.full)}, since 1x is '
            f'one epoch.\nGive "{math.ceil(study.budget.amount / runs)}x" or more, or lower search.length.'
        )
    _check_unchanged(study, length, folder)

    def store_hashes() -> None:
        for finish in hashing:
            finish()
        facts.splits = context.corpus.plan()

    return store_hashes


def _check_left_out(context: TrainingContext) -> None:
    for source in context.corpus.summaries() if context.study.train.leave_out else ():
        if source.role == "data" and (rows := set(context.study.train.leave_out.get(source.name, ()))):
            if source.exact and max(rows) > source.rows:
                raise InputError(
                    f"train.leave_out: {source.name} has {wording.counted(source.rows, 'row')}, so none is "
                    f"row {max(rows)}. They count from 1, without a header."
                )
            if all(row in rows for row, _ in context.corpus.training_rows(source.name)):
                raise InputError(
                    f"train.leave_out: no training row of {source.name} is left. List fewer, or remove it."
                )


def _refuse_epochs(context: TrainingContext) -> None:
    """Of data with no known end. A time budget sets a length of its own, unless one is given."""
    study, sizes = context.study, context.corpus.plan()["sizes"]
    if study.budget.unit != "seconds" or study.train.length or study.length_range or study.final_length:
        endless = wording.listed([name for name, size in sizes.items() if not size["known"]])
        raise InputError(
            f"No end was found in {endless}, so the data has no epoch.\n"
            'Give the lengths in tokens, as in "train.length=5M tokens", or save the rows to a file.'
        )


def _check_unchanged(study: Study, stored: RunLength, folder: StudyFolder) -> None:
    """A study keeps the length and the checkpoints that it began with, also where those were defaults."""
    kept = "best" if stored.keeps_best else "last"
    if study.train.keep not in (None, kept):
        raise folder.changed([f"train.keep changed from {kept} to {study.train.keep}."])
    if study.train.length and stored.is_searched:
        raise folder.changed([f"train.length was searched, and is now {study.train.length}."])


def prepare(context: TrainingContext, folder: StudyFolder, *, timed: bool) -> Prepared:
    """Loads the model. With `timed`, its throughput is measured."""
    study, choices, facts = context.study, context.choices, FineTuningFacts(folder.database)
    with hardware.on_a_worker(context) as ask:
        if study.train.dtype == "auto":
            facts.dtype = choices.dtype = ask(type(context).dtype)
        context.prepare_task()
        facts.task, facts.device = choices.task, ask(hardware.device_name)
        stored, scale = facts.plan, ask(hardware.model_scale)
        planned = study if stored else with_earlier_winner(study, scale)
        new_plan = partial(plan, planned, context.sizes, scale)
        chosen = widened(study, folder, facts, context.sizes, new_plan) if stored else new_plan()
        check_first(chosen.space, study.try_first)
        if study.budget.unit == "tokens" and not stored:
            check_token_budget(study, chosen.length.full)
        if not facts.micro_batch:
            facts.pace, facts.micro_batch = ask(hardware.batching, chosen)
        choices.micro_batch = facts.micro_batch or {}
        choices.trials_per_pass, choices.checkpoint_tokens = facts.pace
        choices.priors, choices.held_out_share = chosen.priors, facts.held_out_share
        cost = CostModel(context, ask(Throughput.measure, chosen.space.default() or {})) if timed else None
    if cost and study.budget.unit == "seconds":
        choices.sample_tokens = cost.sample_tokens_within(study.budget.amount)
    if cost and study.budget.unit == "seconds" and not stored:
        length = fit_to_time(cost, study.budget.amount - folder.seconds, chosen)
        if length != chosen.length.full:
            chosen = new_plan(length)
            choices.priors = chosen.priors
    facts.plan, facts.held_out_share = chosen, choices.held_out_share
    return Prepared(context, chosen, cost, lambda length: _with_filter(context, new_plan(length)))


def with_suspects(prepared: Prepared, folder: StudyFolder) -> Prepared:
    """If training rows look wrong, its space gains the choice of leaving them out."""
    context, facts = prepared.context, FineTuningFacts(folder.database)
    if facts.suspects is None and _can_search_the_data(context, prepared.plan, prepared.cost, folder.seconds):
        facts.suspects = [row.as_json() for row in find_suspects(context)]
    for suspect in facts.suspects or ():
        context.choices.suspects.setdefault(suspect["source"], []).append(suspect["row"])
    facts.plan = chosen = _with_filter(context, prepared.plan)
    return replace(prepared, plan=chosen)


def _can_search_the_data(
    context: TrainingContext, chosen: Plan, cost: CostModel | None, spent: float
) -> bool:
    study, sizes = context.study, context.sizes
    if study.budget.unit != "seconds":
        tokens = budget_in_runs(study, sizes, chosen.length) * chosen.length.full
    else:
        tokens = (study.budget.amount - spent - cost.verdict) / cost.throughput.training if cost else 0
    is_open = "drop_suspects" in chosen.space.dimensions and "drop_suspects" not in study.train.fixed
    return is_open and sizes.known and tokens >= _EPOCHS_FOR_SUSPECTS * sizes.epoch_tokens


def _with_filter(context: TrainingContext, chosen: Plan) -> Plan:
    entry = (
        {"drop_suspects": {"choices": [False, True], "prior": False, "ordered": True}}
        if context.choices.suspects
        else {}
    )
    return replace(chosen, space=Space.parse(chosen.space.describe() | entry))


def fit_to_time(cost: CostModel, seconds: float, chosen: Plan) -> int:
    context, budget = cost.context, cost.context.study.budget
    length = wanted = chosen.length.full
    before = len(context.held_out("validation")), len(context.held_out("test"))
    context.choices.held_out_share = cost.share_to_hold_out(seconds)
    if (after := (len(context.held_out("validation")), len(context.held_out("test")))) != before:
        logger.warning(
            "Scoring the whole holdout would use up %s, so only %d validation and %d test examples count.",
            budget, *after,
        )  # fmt: skip
    given = context.study.length_range
    if context.study.train.length is None and not (given and given.low):
        least = min(wanted, round(_LEAST_EXAMPLES * context.sizes.example_tokens))
        length = max(least, cost.length_within(seconds, wanted, _runs_worth_fitting(context.study, chosen)))
    cost.refuse_if_short(seconds, length)
    if length < wanted:
        logger.info("A full run is shortened to %s, to fit %s.", context.sizes.spelled(length), budget)
    return length


def _runs_worth_fitting(study: Study, chosen: Plan) -> float:
    """A rate is found by probes, and the best trial trains on. The output layer takes a run of its own."""
    if (
        not chosen.length.is_searched
        or chosen.searches_mixture
        or study.search.keys() - {"learning_rate", "length"}
    ):
        return 5
    searched = chosen.space.searched
    return 5 if "beta" in searched else 3 if "output_layer_rate" in searched else 1.5

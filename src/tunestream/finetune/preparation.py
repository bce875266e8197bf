"""Before the first trial: read the data, load and time the model, and store the plan."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import Any

from tunestream.config.study import Study
from tunestream.config.units import Length
from tunestream.data.examples import ExampleKind
from tunestream.errors import InputError
from tunestream.finetune.checks import check_token_budget
from tunestream.finetune.context import Choices, TrainingContext
from tunestream.finetune.cost import CostModel, Throughput
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.identity import model_identity, settings_identity
from tunestream.finetune.plan import Plan, final_length, plan, wanted_length
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tasks import task_of
from tunestream.train.pretrained import is_decoder
from tunestream.train.tokenizer import max_length_for
from tunestream.tuning.settings import check_first

logger = logging.getLogger("tunestream")

# Where a time budget shortens the run, one of fewer examples than this is not worth starting.
_LEAST_EXAMPLES = 8


@dataclass(frozen=True)
class Prepared:
    context: TrainingContext
    plan: Plan
    cost: CostModel | None
    """Where time was measured: under a time budget, and in a dry run."""


def open_context(study: Study, folder: StudyFolder) -> TrainingContext:
    folder.agree(settings_identity(study))
    if not is_decoder(study) and not task_of(study).classifies():
        raise InputError(
            f'model: "{study.model}" is an encoder and writes no text. Use --task classify, or a decoder.'
        )
    facts = FineTuningFacts(folder.database)
    facts.max_length = max_length = facts.max_length or max_length_for(study)
    return TrainingContext(study, Choices(max_length, facts.splits), folder.path)


def read_data(context: TrainingContext, folder: StudyFolder) -> None:
    """All that can be wrong with the data shows here, before any weights are loaded."""
    folder.agree(model_identity(context.study, context.encoder.tokenizer.chat_template))
    content = context.corpus.fingerprints()
    if guard := context.guard_corpus:
        guarded = {key: value for key, value in guard.fingerprints().items() if key.startswith("validation/")}
        content |= {key.replace("validation", "guard", 1): value for key, value in guarded.items()}
    folder.agree({"content": content})
    facts, study, sizes = FineTuningFacts(folder.database), context.study, context.sizes
    facts.splits = context.corpus.plan()
    for split in ("validation", "test", "guard"):
        context.held_out(split)
    for corpus in filter(None, (context.corpus, guard)):
        corpus.report()
    for length in (wanted_length(study, sizes), final_length(study, sizes)):
        if length and length < 2 * sizes.example_tokens and length < sizes.epoch_tokens:
            raise InputError(
                f"A run of {length:,} tokens is too short for examples of about "
                f"{sizes.example_tokens:,.0f} tokens. Give a longer train.length or final_length."
            )
    check_token_budget(study, facts.length or wanted_length(study, sizes))


def prepare(context: TrainingContext, folder: StudyFolder, *, timed: bool) -> Prepared:
    """Loads the model. With `timed`, its throughput is measured."""
    study, choices, facts = context.study, context.choices, FineTuningFacts(folder.database)
    stored = Plan(facts.length, Space.parse(facts.space)) if facts.length and facts.space else None
    chosen = stored or plan(study, context.sizes)
    check_first(chosen.space, study.try_first)
    facts.device = context.base.device.type
    facts.micro_batch = choices.micro_batch = facts.micro_batch or _micro_batch(context, chosen)
    choices.priors, choices.held_out_share = chosen.priors, facts.held_out_share
    cost = CostModel(context, Throughput.measure(context, chosen.space.default() or {})) if timed else None
    if cost and study.budget.unit == "seconds" and not stored:
        length = _fit_to_time(cost, study.budget.amount - folder.seconds, chosen.length)
        if length != chosen.length:
            chosen = plan(study, context.sizes, length)
            choices.priors = chosen.priors
    facts.length, facts.space = chosen.length, chosen.space.describe()
    facts.held_out_share = choices.held_out_share
    return Prepared(context, chosen, cost)


def _fit_to_time(cost: CostModel, seconds: float, wanted: int) -> int:
    context, budget, length = cost.context, cost.context.study.budget, wanted
    before = len(context.held_out("validation")), len(context.held_out("test"))
    context.choices.held_out_share = cost.share_to_hold_out(seconds)
    if (after := (len(context.held_out("validation")), len(context.held_out("test")))) != before:
        logger.warning(
            "Scoring the whole holdout would use up %s, so only %d validation and %d test examples count.",
            budget, *after,
        )  # fmt: skip
    if context.study.train.length is None:
        least = min(wanted, round(_LEAST_EXAMPLES * context.sizes.example_tokens))
        length = max(least, cost.length_within(seconds, wanted))
    cost.refuse_if_short(seconds, length)
    if length < wanted:
        logger.info("A run is shortened from one epoch to %s, to fit %s.", Length(length, "tokens"), budget)
    return length


def longest_example(context: TrainingContext) -> int:
    """Twice the longest that was seen, since most of the data wasn't; a longer one costs a retry."""
    seen = max(
        len(example) for found in context.held_out("validation").examples.values() for example in found
    )
    return min(
        2 * seen, context.choices.max_length * (2 if context.task.reads == ExampleKind.PREFERENCE else 1)
    )


def _micro_batch(context: TrainingContext, chosen: Plan) -> dict[str, Any]:
    from tunestream.train.device import device_count, free_memory
    from tunestream.train.memory import Footprint

    base, study = context.base, context.study
    footprint, on_cpu = Footprint.of(base, chosen.highest_rank), base.device.type == "cpu"
    free = free_memory(base.device)
    if study.workers > 1 or study.ray:  # Each worker loads a model of its own.
        sharing = 1 if study.ray else math.ceil(study.workers / (1 if on_cpu else device_count()))
        free = free // sharing - footprint.model
    return asdict(footprint.micro_batching(free, longest_example(context), on_cpu))

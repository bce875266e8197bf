"""Everything that is settled before the first trial: the splits, the length, the space, the micro-batches."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import Any

from tunestream.config.study import Study
from tunestream.config.units import Budget, Length
from tunestream.errors import InputError
from tunestream.finetune.checks import check_token_budget
from tunestream.finetune.context import Choices, TrainingContext
from tunestream.finetune.cost import CostModel, Throughput, final_tokens
from tunestream.finetune.identity import model_identity, settings_identity
from tunestream.finetune.space import Scale, space_for
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.train.pretrained import is_decoder, load_config
from tunestream.train.tokenizer import max_length_for

logger = logging.getLogger("tunestream")

# Where a time budget shortens the run, one of fewer examples than this is not worth starting.
_LEAST_EXAMPLES = 8


@dataclass(frozen=True)
class Setup:
    context: TrainingContext
    space: Space
    length: int
    """Tokens in one full run."""
    cost: CostModel | None
    """Where time was measured: under a time budget, and in a dry run."""


def open_context(study: Study, folder: StudyFolder) -> TrainingContext:
    folder.agree(settings_identity(study))
    is_decoder(study)
    choices = Choices(folder.remember("max_length", lambda: max_length_for(study)), folder.get("plan"))
    return TrainingContext(study, choices, folder.path)


def read_data(context: TrainingContext, folder: StudyFolder) -> None:
    """All that can be wrong with the data shows here, before any weights are loaded."""
    folder.agree(model_identity(context.study, context.encoder.tokenizer.chat_template))
    content = context.corpus.fingerprints()
    if guard := context.guard_corpus:
        guarded = {key: value for key, value in guard.fingerprints().items() if key.startswith("validation/")}
        content |= {key.replace("validation", "guard", 1): value for key, value in guarded.items()}
    folder.agree({"content": content})
    folder.remember("plan", context.corpus.plan)
    for split in ("validation", "test", "guard"):
        context.held_out(split)
    for corpus in filter(None, (context.corpus, guard)):
        corpus.report()
    for length in (_wanted_length(context), final_tokens(context)):
        if length and length < 2 * _example_tokens(context) and length < _epoch_tokens(context):
            raise InputError(
                f"A run of {length:,} tokens is too short for examples of about "
                f"{_example_tokens(context):,.0f} tokens. Give a longer train.length or final_length."
            )
    check_token_budget(context.study, folder.get("length") or _wanted_length(context))


def settle(context: TrainingContext, folder: StudyFolder, *, timed: bool) -> Setup:
    """Loads the model. With `timed`, its pace is measured."""
    study, choices, length = context.study, context.choices, _wanted_length(context)
    space = Space.parse(folder.get("space") or _space(context, length))
    try:
        for params in study.try_first:
            space.check(params)
    except InputError as error:
        raise InputError(f"try: {error}") from None
    choices.priors = _priors(space)
    device = context.network.device.type
    choices.micro_batch = folder.remember(f"micro_batch/{device}", lambda: _micro_batch(context, space))
    choices.held_out_share = folder.get("held_out_share", 1.0)
    cost = CostModel(context, Throughput.measure(context, space.default() or {})) if timed else None
    if cost and study.budget.unit == "seconds" and folder.get("length") is None:
        length = _fit_to_time(cost, study.budget, study.budget.amount - folder.seconds, length)
    length = folder.remember("length", lambda: length)
    folder.put("held_out_share", choices.held_out_share)
    space = Space.parse(folder.remember("space", lambda: _space(context, length)))
    choices.priors = _priors(space)
    return Setup(context, space, length, cost)


def _priors(space: Space) -> dict[str, Any]:
    return {name: dimension.prior for name, dimension in space.dimensions.items()}


def _fit_to_time(cost: CostModel, budget: Budget, seconds: float, wanted: int) -> int:
    context, length = cost.context, wanted
    before = len(context.held_out("validation")), len(context.held_out("test"))
    context.choices.held_out_share = cost.share_to_hold_out(seconds)
    if (after := (len(context.held_out("validation")), len(context.held_out("test")))) != before:
        logger.warning(
            "Scoring the whole holdout would use up %s, so only %d validation and %d test examples count.",
            budget, *after,
        )  # fmt: skip
    if context.study.train.length is None:
        least = min(wanted, round(_LEAST_EXAMPLES * _example_tokens(context)))
        length = max(least, cost.length_within(seconds, wanted))
    cost.refuse_if_short(seconds, length)
    if length < wanted:
        logger.info("A run is shortened from one epoch to %s, to fit %s.", Length(length, "tokens"), budget)
    return length


def _epoch_tokens(context: TrainingContext) -> int:
    return sum(context.corpus.epoch_tokens().values())


def _example_tokens(context: TrainingContext) -> float:
    return _epoch_tokens(context) / max(1, sum(context.corpus.epoch_examples().values()))


def _wanted_length(context: TrainingContext) -> int:
    return (context.study.train.length or Length(1, "epochs")).tokens(_epoch_tokens(context))


def _space(context: TrainingContext, length: int) -> dict[str, Any]:
    corpus, width = context.corpus, load_config(context.study).get_text_config().hidden_size
    scale = Scale(width, length / _example_tokens(context))
    return space_for(context.study, scale, corpus.default_shares(), corpus.epoch_tokens())


def highest_rank(space: Space) -> int:
    rank = space.dimensions.get("lora_rank")
    return int(rank.values[-1]) if rank and rank.values else 0


def longest_example(context: TrainingContext) -> int:
    """Twice the longest that was seen, since most of the data wasn't; a longer one costs a retry."""
    seen = max(
        len(example) for found in context.held_out("validation").examples.values() for example in found
    )
    return min(2 * seen, context.choices.max_length * (2 if context.study.task == "dpo" else 1))


def _micro_batch(context: TrainingContext, space: Space) -> dict[str, Any]:
    from tunestream.train.device import device_count, free_memory
    from tunestream.train.memory import Footprint

    network, study = context.network, context.study
    footprint, on_cpu = Footprint.of(network, highest_rank(space)), network.device.type == "cpu"
    free = free_memory(network.device)
    if study.workers > 1 or study.ray:  # Each worker loads a model of its own.
        sharing = 1 if study.ray else math.ceil(study.workers / (1 if on_cpu else device_count()))
        free = free // sharing - footprint.model
    return asdict(footprint.micro_batching(free, longest_example(context), on_cpu))

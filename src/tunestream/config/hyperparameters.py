"""Every tunable, declared once: its type and bounds, what it applies to, and its default search."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from tunestream.config import defaults
from tunestream.config.defaults import Scale as Scale
from tunestream.config.section import Real, Section, Whole


@dataclass(frozen=True)
class Tunable:
    """A field's place in the default space. A field without one is there only if a task adds it."""

    entry: Mapping[str, Any] | Callable[[Scale], Any] | None = None
    """As a space takes it. Without one, the tunable is fixed at the field's default."""
    searched: bool = False
    """Otherwise it stays at its prior, and its range only fills the gaps in a user's entry."""


class Hyperparameters(Section):
    """The values that one trial trains with.

    A field's default serves a stored study that began before the tunable existed, so it must never change.
    """

    learning_rate: Annotated[Real, Field(gt=0), Tunable(defaults.learning_rates, searched=True)] = 3e-4
    """The peak learning rate."""
    batch_size: Annotated[Whole, Field(ge=1), Tunable(defaults.batch_sizes)] = 8
    """Examples per update."""
    weight_decay: Annotated[Real, Field(ge=0), Tunable(defaults.weight_decays)] = 0.0
    """Weight decay, on weight matrices only."""
    warmup: Annotated[Real, Field(ge=0, le=1), Tunable({"low": 0.0, "high": 0.2})] = 0.05
    """The share of the run over which the learning rate rises."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], Tunable(defaults.schedule)] = "linear"
    """How the learning rate falls after the warm-up."""
    weight_averaging: Annotated[Real, Field(ge=0, le=1), Tunable(defaults.weight_averaging)] = 0.0
    """What is scored and saved is a moving average over about this share of the updates; 0 turns it off."""
    optimizer: Annotated[Literal["adamw", "muon", "sgd"], Tunable()] = "adamw"
    """AdamW, Muon with AdamW for what is no matrix, or SGD."""
    adam_beta1: Annotated[Real, Field(ge=0, lt=1), Tunable(defaults.adam_beta1)] = 0.9
    """The momentum, for every optimiser."""
    adam_beta2: Annotated[Real, Field(ge=0, lt=1), Tunable(defaults.adam_beta2)] = 0.999
    """The decay of AdamW's second moment."""
    max_grad_norm: Annotated[Real, Field(ge=0), Tunable()] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    lora_rank: Annotated[Whole, Field(ge=1), Tunable(defaults.lora_ranks)] = 16
    """The rank of each adapter."""
    lora_alpha: Annotated[Real, Field(gt=0), Tunable()] = 32.0
    """Adapters are scaled by lora_alpha / lora_rank."""
    lora_dropout: Annotated[Real, Field(ge=0, lt=1), Tunable()] = 0.0
    """Dropout on each adapter's input."""
    lora_variant: Annotated[Literal["plain", "rslora", "dora"], Tunable()] = "plain"
    """rslora scales by lora_alpha / sqrt(lora_rank), and dora also trains each output's magnitude."""
    output_layer_rate: Annotated[Real, Field(ge=0)] = 0.0
    """For sft and dpo, the output layer's adapter learns at this multiple of the rate. At 0 it has none."""
    head_init: Literal["random", "probe"] = "random"
    """How a new head starts: probe fits it to the frozen model's features."""
    mined_negatives: Annotated[Whole, Field(ge=0)] = 0
    """For embed and rerank, how many other rows' passages BM25 adds to each query's negatives."""
    augmentation: Literal["none", "crop", "crop_and_flip"] = "none"
    """For images: crop zooms, shifts and turns each a little at random, and crop_and_flip mirrors half."""
    beta: Annotated[Real, Field(gt=0)] = 0.1
    """For dpo, how firmly the model is held to the base model."""
    group_size: Annotated[Whole, Field(ge=2)] = 8
    """For grpo, how many answers to each prompt are sampled and compared."""
    temperature: Annotated[Real, Field(gt=0)] = 1.0
    """For grpo, that of the sampled answers. Held-out answers are greedy."""
    kl_weight: Annotated[Real, Field(ge=0)] = 0.0
    """For grpo, how firmly the model is held to the base model."""
    drop_suspects: Annotated[bool, Tunable()] = False
    """Whether the rows that look wrong are left out. The study tries that, unless it is set to false."""
    mixture: dict[str, Annotated[Real, Field(ge=0)]] | None = None
    """Each source's share of tokens, by name."""

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        return cls.model_construct(**{name: params[name] for name in TUNABLES if name in params})


TUNABLES = tuple(Hyperparameters.model_fields)
ADAPTER_TUNABLES = {name for name in TUNABLES if name.startswith(("lora_", "output_layer_"))}
SWITCHES = {"output_layer_rate", "drop_suspects", "mined_negatives", "augmentation", "kl_weight"}
"""A default space gives each at most two values, so one probe can try it."""


def is_searched_by_default(name: str) -> bool:
    """An entry that only a task adds is searched as the task gives it."""
    notes = Hyperparameters.model_fields[name].metadata
    return all(note.searched for note in notes if isinstance(note, Tunable))


def default_space(scale: Scale) -> dict[str, Any]:
    """The entries that all tasks share."""
    entries = {}
    for name, field in Hyperparameters.model_fields.items():
        for tunable in (note for note in field.metadata if isinstance(note, Tunable)):
            if name in ADAPTER_TUNABLES and scale.method == "full":
                continue
            if callable(tunable.entry):
                entries[name] = tunable.entry(scale)
            else:
                entries[name] = {"prior": field.default, **tunable.entry} if tunable.entry else field.default
    return entries

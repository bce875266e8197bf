"""Every tunable, declared once: its type and bounds, what it applies to, and its default search."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from tunestream.config.section import Real, Section, Whole

# Adam needs some hundred updates to get anywhere, so a short run takes smaller batches.
_ENOUGH_UPDATES = 100


@dataclass(frozen=True)
class Scale:
    """What the defaults follow. The stand-ins serve to check a study before its model and data are read."""

    method: str = "lora"
    width: int = 2048
    """The model's hidden size."""
    examples: float = math.inf
    """In one full run."""


def learning_rates(scale: Scale, factor: float = 1) -> dict[str, Any]:
    """Narrower models take higher rates, and LoRA ten times full fine-tuning's."""
    rate = 3e-4 * (2048 / scale.width) ** 0.25 * (0.1 if scale.method == "full" else 1) * factor
    rate = float(f"{rate:.1g}")
    return {"low": float(f"{rate / 10:g}"), "high": float(f"{rate * 10:g}"), "log": True, "prior": rate}


def batch_sizes(scale: Scale, usual: int = 8) -> dict[str, Any]:
    size = usual
    while size > 2 and size * _ENOUGH_UPDATES > scale.examples:
        size //= 2
    return {"choices": [size * 2**power // 4 for power in range(5) if size * 2**power >= 4], "prior": size}


def _weight_decays(scale: Scale) -> Any:
    return {"choices": [0.0, 0.01, 0.1], "prior": 0.01} if scale.method == "full" else 0.0


@dataclass(frozen=True)
class Tunable:
    """A field's place in the default space. A field without one is there only if a task adds it."""

    entry: Mapping[str, Any] | Callable[[Scale], Any] | None = None
    """As a space takes it. Without one, the tunable is fixed at the field's default."""
    adapters_only: bool = False


class Hyperparameters(Section):
    """The values that one trial trains with."""

    learning_rate: Annotated[Real, Field(gt=0), Tunable(learning_rates)] = 3e-4
    """AdamW's peak learning rate."""
    batch_size: Annotated[Whole, Field(ge=1), Tunable(batch_sizes)] = 8
    """Examples per update."""
    weight_decay: Annotated[Real, Field(ge=0), Tunable(_weight_decays)] = 0.0
    """AdamW's decay, on weight matrices only."""
    warmup: Annotated[Real, Field(ge=0, le=1), Tunable({"low": 0.0, "high": 0.2})] = 0.05
    """The share of the run over which the learning rate rises."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], Tunable()] = "linear"
    """How the learning rate falls after the warm-up."""
    max_grad_norm: Annotated[Real, Field(ge=0), Tunable()] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    lora_rank: Annotated[Whole, Field(ge=1), Tunable({"choices": [4, 8, 16, 32, 64]}, adapters_only=True)] = (
        16
    )
    """The rank of each adapter."""
    lora_alpha: Annotated[Real, Field(gt=0), Tunable(adapters_only=True)] = 32.0
    """Adapters are scaled by lora_alpha / lora_rank."""
    lora_dropout: Annotated[Real, Field(ge=0, lt=1), Tunable(adapters_only=True)] = 0.0
    """Dropout on each adapter's input."""
    beta: Annotated[Real, Field(gt=0)] = 0.1
    """For dpo, how firmly the model is held to the base model."""
    mixture: dict[str, Annotated[Real, Field(ge=0)]] | None = None
    """Each source's share of tokens, by name."""

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        return cls.model_construct(**{name: params[name] for name in TUNABLES if name in params})


TUNABLES = tuple(Hyperparameters.model_fields)


def default_space(scale: Scale) -> dict[str, Any]:
    """The entries that all tasks share."""
    entries = {}
    for name, field in Hyperparameters.model_fields.items():
        for tunable in (note for note in field.metadata if isinstance(note, Tunable)):
            if tunable.adapters_only and scale.method == "full":
                continue
            if callable(tunable.entry):
                entries[name] = tunable.entry(scale)
            else:
                entries[name] = {**tunable.entry, "prior": field.default} if tunable.entry else field.default
    return entries

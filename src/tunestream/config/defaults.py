"""The default recipe, as a function of what is known before training.

docs/benchmarks.md has the runs that it is fitted to. Those train adapters, so `full` keeps the usual recipe.
"""

import math
from dataclasses import dataclass, field
from typing import Any

# Adam needs some hundred updates to get anywhere, so a short run takes smaller batches.
_ENOUGH_UPDATES = 100
OUTPUT_LAYER_RATE = 0.5
"""Where that layer gains from an adapter, the best multiple lay between a quarter and three."""


@dataclass(frozen=True)
class Scale:
    """What the recipe depends on. The field defaults serve to check a study before anything is loaded."""

    method: str = "lora"
    width: int = 2048
    """The model's hidden size."""
    weight_rms: float = 0.02
    """The typical size of a weight in the adapted layers."""
    examples: float = math.inf
    """In one full run."""
    affordable_rank: float = math.inf
    """The highest at which adapters, with their optimiser's state, take a quarter of the free memory."""
    has_own_output_layer: bool = True
    """One that can take an adapter, is not tied to the embeddings, and is not ruled out by `lora_targets`."""
    batch_size: int | None = None
    schedule: str | None = None
    """`batch_size` and `schedule` are set where the user fixed them."""
    settled: dict[str, Any] = field(default_factory=dict)
    """The tunables of an adapter that is trained further."""


def learning_rates(scale: Scale, factor: float = 1) -> dict[str, Any]:
    """Higher for narrower models. An adapter's also grows with the batch and with the weights it adapts."""
    rate = 3e-4 * (2048 / scale.width) ** 0.25 * factor
    if scale.method == "full":
        rate *= 0.1
    else:
        batch = min(scale.batch_size or batch_sizes(scale)["prior"], 8)
        rate *= (batch / 8) ** 0.5 * weight_factor(scale)
    rate = float(f"{rate:.1g}")
    return {"low": float(f"{rate / 10:g}"), "high": float(f"{rate * 10:g}"), "log": True, "prior": rate}


def weight_factor(scale: Scale) -> float:
    return float(max(1, scale.weight_rms / 0.02) ** 0.75)


def batch_sizes(scale: Scale, usual: int = 8) -> dict[str, Any]:
    size = usual
    while size > 2 and size * _ENOUGH_UPDATES > scale.examples:
        size //= 2
    return {"choices": [size * 2**power // 4 for power in range(5) if size * 2**power >= 4], "prior": size}


def lora_ranks(scale: Scale) -> dict[str, Any]:
    """A higher rank costs little time, and is no worse on any job that was measured."""
    prior = max([16, *(rank for rank in (32, 64) if rank <= scale.affordable_rank)])
    return {"choices": [4, 8, 16, 32, 64], "prior": prior}


def weight_decays(scale: Scale) -> Any:
    return {"choices": [0.0, 0.01, 0.1], "prior": 0.01} if scale.method == "full" else 0.0


def schedule(scale: Scale) -> str:
    """With averaging, a constant rate does as well as a decay, and the run can end anywhere or go on."""
    return "linear" if scale.method == "full" else "constant"


def weight_averaging(scale: Scale) -> float:
    """A decay does the same job. With `full`, the average would be one more copy of the model."""
    return 0.25 if scale.method != "full" and scale.schedule in (None, "constant") else 0.0


def adam_beta1(scale: Scale) -> float:
    """Momentum that reaches back over a fiftieth of the run, between 0.5 and the usual 0.9."""
    updates = scale.examples / (scale.batch_size or batch_sizes(scale)["prior"])
    return 0.9 if scale.method == "full" else round(min(0.9, max(0.5, 1 - 50 / updates)), 1)


def adam_beta2(scale: Scale) -> float:
    return 0.999 if scale.method == "full" else 0.95

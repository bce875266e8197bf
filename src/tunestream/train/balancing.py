"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), by the model's own code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from tunestream.train.device import to_device
from tunestream.train.targets import find_experts


def balancing_weight(model: Any) -> float:
    """0 where transformers has no such loss for it, as for DeepSeek V3, which balances by a bias."""
    has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    return float(weight) if has_loss and weight and find_experts(model) else 0.0


@contextmanager
def balancing_losses(model: Any, weight: float) -> Iterator[list[Tensor]]:
    """It collects the weighted loss of each forward pass. Without a weight, there is none."""
    losses: list[Tensor] = []
    if not weight:
        yield losses
        return

    def ask(_: Any, arguments: Any, named: dict[str, Any]) -> Any:
        return arguments, named | {"output_router_logits": True}

    def collect(_: Any, __: Any, named: dict[str, Any], output: Any) -> None:
        logits, packing = output.router_logits, named.get("packing")
        # In a pack, a shared opening counts once for each of its sequences.
        counts = to_device(packing.tree.uses, model.device) if packing else named["attention_mask"]
        top_k = model.config.get_text_config().num_experts_per_tok
        loss_of = sys.modules[type(model).__module__].load_balancing_loss_func
        losses.append(weight * loss_of(logits, logits[0].shape[-1], top_k, counts))

    with (
        model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        model.base_model.register_forward_hook(collect, with_kwargs=True),
    ):
        yield losses

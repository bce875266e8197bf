"""The linear layers, convolutions and fused experts that adapters are attached to."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunestream.errors import InputError, suggest


def find_targets(
    model: Any, names: Sequence[str] | None, within: Any = None, convolutions: bool = False
) -> dict[str, Any]:
    """The linear layers `within` a part, by full name. As in peft, a name matches the end of a layer's."""
    inside = set((within or model.base_model).modules())
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) or (convolutions and _is_dense_convolution(layer))
        if layer in inside and _is_adaptable(model, name)
    }
    adaptable = [*linear, *find_experts(model)]
    for name in names or []:
        if not any(matches(full, [name]) for full in adaptable):
            known = dict.fromkeys(full.rpartition(".")[2] for full in adaptable)
            raise InputError(
                f'train.lora_targets: no adaptable layer is called "{name}". {suggest(name, known)}'
            )
    return {full: layer for full, layer in linear.items() if not names or matches(full, names)}


@dataclass(frozen=True)
class ExpertLayer:
    """One linear map of each of a block's experts, fused into one 3-D parameter."""

    experts: Any
    name: str

    @property
    def weight(self) -> nn.Parameter:
        weight: nn.Parameter = getattr(self.experts, self.name)
        return weight

    def rank_for(self, rank: int) -> int:
        """Each expert's share, so that a token passes through as much rank as in a dense layer."""
        keys = ("num_experts_per_tok", "top_k_experts", "moe_topk")
        active: int = next(filter(None, (getattr(self.experts.config, key, None) for key in keys)), 1)
        return max(1, rank // (active if isinstance(active, int) else max(active)))


def find_experts(model: Any, names: Sequence[str] | None = None) -> dict[str, ExpertLayer]:
    """Those with transformers' common interface, by the parameter's full name."""
    return {
        f"{path}.{name}": ExpertLayer(module, name)
        for path, module in model.named_modules()
        if hasattr(module, "has_gate") and hasattr(module, "_apply_gate")
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and (not names or matches(f"{path}.{name}", names))
    }


def peft_names(experts: Sequence[str]) -> dict[str, str]:
    """Where peft stores each one's adapter. It wraps the module once more for each of its parameters."""
    paths = [name.rpartition(".")[0] for name in experts]
    return {name: paths[i] + ".base_layer" * paths[i + 1 :].count(paths[i]) for i, name in enumerate(experts)}


def _is_dense_convolution(layer: nn.Module) -> bool:
    """Not the first, which reads three colours: adapting it would only lengthen the backward pass."""
    return type(layer) is nn.Conv2d and layer.groups == 1 and layer.in_channels > 3


def _is_adaptable(model: Any, name: str) -> bool:
    """Not a pooler or a router of experts, nor the output of a Mamba block, which peft refuses."""
    if name == "lm_head" and model.config.is_encoder_decoder:  # T5 has no trunk without it.
        return False
    parent, _, last = name.rpartition(".")
    in_mamba = last == "out_proj" and hasattr(model.get_submodule(parent), "conv1d")
    return not in_mamba and not {"pooler", "router"} & set(name.split("."))


def matches(full_name: str, names: Sequence[str]) -> bool:
    return any(full_name == name or full_name.endswith(f".{name}") for name in names)


def features(layer: Any) -> tuple[int, int]:
    """(inputs, outputs)"""
    if isinstance(layer, ExpertLayer):
        _, rows, columns = layer.weight.shape
        return (rows, columns) if layer.experts.is_transposed else (columns, rows)
    if isinstance(layer, nn.Conv2d):
        return layer.weight[0].numel(), layer.out_channels
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def is_quantised(layer: Any) -> bool:
    """By bitsandbytes, to 4 or to 8 bits."""
    return any(hasattr(getattr(layer, "weight", None), scales) for scales in ("quant_state", "SCB"))


def plain_weight(layer: Any) -> Tensor:
    """The layer's weight, unpacked if it is quantised."""
    weight: Tensor = layer.weight
    if is_quantised(layer):
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return weight


def untie(model: Any) -> None:
    """Before an adapter is merged into the output layer, which would change tied embeddings with it."""
    layer = getattr(layer := model.get_output_embeddings(), "base_layer", layer)
    layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def typical_weight(layers: Mapping[str, Any]) -> float:
    """The median, over the layers, of the root mean square of their weights."""
    weights = (plain_weight(layer) for layer in layers.values())
    return statistics.median(float(w.norm(dtype=torch.float32) / w.numel() ** 0.5) for w in weights)

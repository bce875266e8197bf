"""LoRA for fused experts. Each expert has factors of its own, which only its own tokens pass through."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import _grouped_linear

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.errors import InputError
from tunestream.train.adapters import Adapter
from tunestream.train.targets import ExpertLayer, features


class ExpertLora(Adapter):
    """The factors are laid out as peft's `target_parameters` has them: [E * R, I] and [O, R * E]."""

    def __init__(self, layer: ExpertLayer, hparams: Hyperparameters, generator: torch.Generator) -> None:
        super().__init__(layer, hparams, generator)
        (inputs, outputs), rank, experts = features(layer), hparams.lora_rank, len(layer.weight)
        down_REI = (torch.rand(rank, experts, inputs, generator=generator) * 2 - 1) * inputs**-0.5
        self.down = nn.Parameter(down_REI.transpose(0, 1).flatten(0, 1).to(layer.weight.device))
        self.up = nn.Parameter(torch.zeros(outputs, rank * experts, device=layer.weight.device))
        self.rank, self.alpha, self.dropout = rank, hparams.lora_alpha, hparams.lora_dropout
        self.is_stabilised = hparams.lora_variant == "rslora"
        self.scale = self.alpha / (rank**0.5 if self.is_stabilised else rank)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {"lora_A.weight": self.down, "lora_B.weight": self.up}

    def peft_options(self) -> dict[str, Any]:
        return {"r": self.rank, "lora_alpha": self.alpha, "use_rslora": self.is_stabilised}

    def _factors(self) -> tuple[Tensor, Tensor]:
        """[E, R, I], scaled, and [E, R, O]."""
        down_ERI, up_ORE = self.down.unflatten(0, (-1, self.rank)), self.up.unflatten(1, (self.rank, -1))
        return down_ERI * self.scale, up_ORE.permute(2, 1, 0)

    def forward(self, x: Tensor, ends_E: Tensor | None = None) -> Tensor:
        """What it adds, for rows that are sorted by expert."""
        assert ends_E is not None
        spare = 0, 0, 0, -self.rank % 8  # The grouped kernel needs rows of a multiple of 16 bytes.
        down_ERI, up_ERO = (F.pad(factor.to(self.layer.weight.dtype), spare) for factor in self._factors())
        low_SR = _grouped_linear(F.dropout(x, self.dropout, torch.is_grad_enabled()), down_ERI, ends_E)
        return _grouped_linear(low_SR, up_ERO.contiguous(), ends_E, is_transposed=True)

    def merged_weight(self) -> Tensor:
        down_ERI, up_ERO = (factor.detach().to(self.layer.weight.device) for factor in self._factors())
        left, right = (down_ERI, up_ERO) if self.layer.experts.is_transposed else (up_ERO, down_ERI)
        return torch.baddbmm(self.layer.weight.float(), left.mT, right)

    def attach(self) -> None:
        own = vars(self.layer.experts)
        own.setdefault("adapters", {})[self.layer.name] = self
        own["forward"] = partial(_adapted_experts, self.layer.experts)

    def detach(self) -> None:
        own = vars(self.layer.experts)
        own.get("adapters", {}).pop(self.layer.name, None)
        if not own.get("adapters"):
            own.pop("forward", None)


def _adapted_experts(experts: Any, x_TD: Tensor, chosen_TK: Tensor, shares_TK: Tensor) -> Tensor:
    """transformers' grouped forward pass, with each adapter's product beside its layer's."""
    expert_S, order_S = chosen_TK.flatten().sort()
    numbers_E = torch.arange(len(experts.down_proj), device=x_TD.device)
    ends_E = torch.searchsorted(expert_S, numbers_E, right=True, out_int32=True)

    def project(name: str, x_SI: Tensor) -> Tensor:
        bias_SO = getattr(experts, f"{name}_bias")[expert_S] if experts.has_bias else None
        output_SO = _grouped_linear(x_SI, getattr(experts, name), ends_E, bias_SO, experts.is_transposed)
        adapter = experts.adapters.get(name)
        return output_SO + adapter.forward(x_SI, ends_E) if adapter else output_SO

    x_SD = x_TD.index_select(0, order_S // chosen_TK.shape[1])
    if experts.has_gate:
        x_SD = project("down_proj", experts._apply_gate(project("gate_up_proj", x_SD)))
    else:
        x_SD = project("down_proj", experts.act_fn(project("up_proj", x_SD)))
    if getattr(experts, "has_post_expert_norm", False):
        x_SD = experts._apply_post_expert_norm(x_SD, expert_S)
    x_TKD = torch.empty_like(x_SD).index_copy(0, order_S, x_SD).unflatten(0, chosen_TK.shape)
    return torch.sum(x_TKD * shares_TK[..., None], dim=1).to(x_TD.dtype)


def expert_adapters(base: Any, hparams: Hyperparameters, seed: int) -> dict[str, Adapter]:
    """None under DoRA, which peft can't load for experts."""
    is_dora, generator = hparams.lora_variant == "dora", torch.Generator()
    if is_dora and base.experts and not base.targets:
        raise InputError("train.lora_targets names only experts, which take no DoRA. Add a linear layer.")
    return {
        name: ExpertLora(
            layer,
            hparams.model_copy(update={"lora_rank": layer.rank_for(hparams.lora_rank)}),
            generator.manual_seed(seed + 104729 * number),
        )
        for number, (name, layer) in enumerate(() if is_dora else base.experts.items(), 1)
    }

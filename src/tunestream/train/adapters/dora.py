"""DoRA (Liu et al., 2024): LoRA gives each output's direction, and its magnitude is trained apart."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters.plain import Lora


class Dora(Lora):
    def __init__(self, layer: Any, hparams: Hyperparameters, generator: torch.Generator) -> None:
        super().__init__(layer, hparams, generator)
        self._input_axis = 0 if isinstance(layer, Conv1D) else 1
        self.magnitude = nn.Parameter(self._norms())

    def _norms(self) -> Tensor:
        """Constants to the gradient, as in the paper."""
        norms_O: Tensor = super().merged_weight().flatten(1).norm(dim=self._input_axis)
        return norms_O.clamp(min=torch.finfo().tiny)

    def parameters(self) -> dict[str, nn.Parameter]:
        return super().parameters() | {"lora_magnitude_vector": self.magnitude}

    def peft_options(self) -> dict[str, Any]:
        return super().peft_options() | {"use_dora": True}

    def forward(self, x: Tensor) -> Tensor:
        output, gains_O = super().forward(x), self.magnitude / self._norms()
        shape = -1, *[1] * (self.layer.weight.dim() - 2)  # A convolution's outputs come before its pixels.
        bias_O = 0 if self.layer.bias is None else self.layer.bias.view(shape)
        return (output - bias_O) * gains_O.view(shape).to(output.dtype) + bias_O

    def factors(self, x_TI: Tensor) -> None:
        return None

    def merged_weight(self) -> Tensor:
        weight, gains_O = super().merged_weight(), self.magnitude.detach() / self._norms()
        return (weight.flatten(1) * gains_O.unsqueeze(self._input_axis)).view(weight.shape)


ADAPTER = Dora

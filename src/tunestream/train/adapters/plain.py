"""LoRA (Hu et al., 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters import Adapter
from tunestream.train.adapters.linear import AdaptedLinear
from tunestream.train.targets import features, plain_weight


class Lora(Adapter):
    """layer(x) + alpha / rank * up(down(dropout(x)))"""

    def __init__(self, layer: Any, hparams: Hyperparameters, generator: torch.Generator) -> None:
        super().__init__(layer, hparams, generator)
        (inputs, outputs), rank = features(layer), hparams.lora_rank
        # peft's initial values. A higher rank adds rows to those of a lower one, so trials start alike.
        down_RI = (torch.rand(rank, inputs, generator=generator) * 2 - 1) * inputs**-0.5
        self.down = nn.Parameter(down_RI.to(layer.weight.device))
        self.up = nn.Parameter(torch.zeros(outputs, rank, device=layer.weight.device))
        self.alpha, self.dropout = hparams.lora_alpha, hparams.lora_dropout
        self.scale = self.alpha / rank
        self.cast: tuple[Tensor, Tensor] | None = None
        """`down` and `up` in the model's number type, while a `Stack` has cast all layers' at once."""

    def parameters(self) -> dict[str, nn.Parameter]:
        return {"lora_A.weight": self.down, "lora_B.weight": self.up}

    def peft_options(self) -> dict[str, Any]:
        alpha = int(self.alpha) if self.alpha % 1 == 0 else self.alpha
        return {"r": len(self.down), "lora_alpha": alpha, "lora_dropout": self.dropout}

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if isinstance(layer, nn.Conv2d):
            return self._convolved(x)
        if (self.dropout and torch.is_grad_enabled()) or type(layer) not in (nn.Linear, Conv1D):
            return torch.add(type(layer).forward(layer, x), F.linear(*self._factors(x)))
        # Under CUDA's autocast a norm hands on float32, and `out=` products are not cast.
        x, weight_OI = x.to(layer.weight.dtype), layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        down_RI, up_OR = self._like(x)
        output: Tensor = AdaptedLinear.apply(x, weight_OI, layer.bias, down_RI, up_OR, self.scale)  # type: ignore[no-untyped-call]
        return output

    def _convolved(self, x_BIHW: Tensor) -> Tensor:
        """As in peft, `down` is a convolution like the layer's, and `up` one of a single pixel."""
        layer, dropped_BIHW = self.layer, F.dropout(x_BIHW, self.dropout, training=torch.is_grad_enabled())
        down_RI, up_OR = self._like(x_BIHW)
        down_RIKK, up_OR11 = down_RI.view(-1, *layer.weight.shape[1:]), (up_OR * self.scale)[..., None, None]
        output_BOHW: Tensor = nn.Conv2d.forward(layer, x_BIHW)
        return output_BOHW.add_(F.conv2d(layer._conv_forward(dropped_BIHW, down_RIKK, None), up_OR11))

    def _factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, (down_RI, up_OR) = F.dropout(x, self.dropout, training=torch.is_grad_enabled()), self._like(x)
        return F.linear(x, down_RI) * self.scale, up_OR

    def _like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        down_RI, up_OR = self.cast or (self.down, self.up)
        return down_RI.to(x.dtype), up_OR.to(x.dtype)

    def factors(self, x_TI: Tensor) -> tuple[Tensor, Tensor] | None:
        return self._factors(x_TI)

    def merged_weight(self) -> Tensor:
        weight = plain_weight(self.layer).float()
        update_OI = (self.up @ self.down * self.scale).detach().to(weight.device)
        return weight + (update_OI.T if isinstance(self.layer, Conv1D) else update_OI.view(weight.shape))


ADAPTER = Lora

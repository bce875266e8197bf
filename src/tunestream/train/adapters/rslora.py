"""Rank-stabilised LoRA (Kalajdzievski, 2023)."""

from typing import Any

import torch

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters.plain import Lora


class RankStabilisedLora(Lora):
    def __init__(self, layer: Any, hparams: Hyperparameters, generator: torch.Generator) -> None:
        super().__init__(layer, hparams, generator)
        self.scale = self.alpha / hparams.lora_rank**0.5

    def peft_options(self) -> dict[str, Any]:
        return super().peft_options() | {"use_rslora": True}


ADAPTER = RankStabilisedLora

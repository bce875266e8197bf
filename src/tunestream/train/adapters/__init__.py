"""Adapters: one file a variant. They lie beside the model, not in it, so it stays as it was loaded."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from tunestream.config.hyperparameters import Hyperparameters


class Adapter(ABC):
    """What is trained in place of one frozen linear layer."""

    def __init__(self, layer: Any, hparams: Hyperparameters, generator: torch.Generator) -> None:
        self.layer = layer

    @abstractmethod
    def parameters(self) -> dict[str, nn.Parameter]:
        """By the names that peft stores them under."""

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """The layer's output."""

    @abstractmethod
    def merged_weight(self) -> Tensor:
        """The weight with which the plain layer gives the same output. In float32, to keep the update."""

    @abstractmethod
    def peft_options(self) -> dict[str, Any]:
        """The arguments of `LoraConfig` with which peft computes the same."""

    def attach(self) -> None:
        self.layer.forward = self.forward

    def detach(self) -> None:
        vars(self.layer).pop("forward", None)


def adapter_class(variant: str) -> type[Adapter]:
    """The `ADAPTER` of the variant's file."""
    kind: type[Adapter] = import_module(f"{__name__}.{variant}").ADAPTER
    return kind

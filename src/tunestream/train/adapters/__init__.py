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

    def factors(self, x_TI: Tensor) -> tuple[Tensor, Tensor] | None:
        """`low_TR` and `up_OR`, if all that it does is to add `low_TR @ up_OR.T` to the layer's output."""
        return None

    def attach(self) -> None:
        vars(self.layer).update(forward=self.forward, adapter=self)

    def detach(self) -> None:
        for name in ("forward", "adapter"):
            vars(self.layer).pop(name, None)


def adapter_class(variant: str) -> type[Adapter]:
    """The `ADAPTER` of the variant's file."""
    kind: type[Adapter] = import_module(f"{__name__}.{variant}").ADAPTER
    return kind

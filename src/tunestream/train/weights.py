"""What one trial trains: attached to the shared base model, and detached again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters import Adapter, adapter_class
from tunestream.train.base_model import BaseModel


def _new_adapters(base: BaseModel, hparams: Hyperparameters, seed: int) -> dict[str, Adapter]:
    kind = adapter_class(hparams.lora_variant)
    return {
        name: kind(layer, hparams, torch.Generator().manual_seed(seed + 7919 * index))
        for index, (name, layer) in enumerate(base.targets.items())
    }


class Weights:
    """A context manager. After it, the trained values stay in `state_dict()`, for a checkpoint to read."""

    def __init__(self, base: BaseModel, hparams: Hyperparameters, seed: int) -> None:
        self.base, self.hparams = base, hparams
        self.adapters = base.given.copy(hparams) if base.given else _new_adapters(base, hparams, seed)
        self.parameters: dict[str, nn.Parameter] = {
            f"{layer}.{name}": weight
            for layer, adapter in self.adapters.items()
            for name, weight in adapter.parameters().items()
        } | base.direct
        self._values: dict[str, Tensor] = {}

    def groups(self) -> list[dict[str, Any]]:
        """Parameter groups, as a PyTorch optimiser takes them. Only matrices decay."""
        named = self.parameters.items()
        matrices = [(name, weight) for name, weight in named if weight.dim() > 1]
        vectors = [(name, weight) for name, weight in named if weight.dim() <= 1]
        groups = [(matrices, self.hparams.weight_decay), (vectors, 0.0)]
        return [{"params": params, "weight_decay": decay} for params, decay in groups if params]

    def __enter__(self) -> Self:
        self._values = {
            name: weight.detach().clone() if name in self.base.direct else weight.detach()
            for name, weight in self.parameters.items()
        }
        for weight in self.parameters.values():
            weight.requires_grad_()
        self._attach()
        return self

    def __exit__(self, *_: object) -> None:
        for weight in self.parameters.values():
            weight.requires_grad_(False).grad = None
        self._detach()

    def _attach(self) -> None:
        for name, weight in self.parameters.items():
            weight.data = self._values[name]
        for adapter in self.adapters.values():
            adapter.attach()

    def _detach(self) -> None:
        for adapter in self.adapters.values():
            adapter.detach()
        if self.base.given:
            self.base.given.attach()
        # No copy is made where they lie on the device: the base model is only ever read.
        for name, weight in self.base.direct.items():
            weight.data = self.base.pristine[name].to(weight.device)

    @contextmanager
    def detached(self) -> Iterator[None]:
        """The base model, for a while."""
        self._detach()
        try:
            yield
        finally:
            self._attach()

    @contextmanager
    def replaced_by(self, values: dict[str, Tensor]) -> Iterator[None]:
        """Other values, for a while."""
        own, self._values = self._values, values
        self._attach()
        try:
            yield
        finally:
            self._values = own
            self._attach()

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._values)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, values in self._values.items():
            values.copy_(state[name])

"""What one trial trains, laid over the shared base model and taken off again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from tunestream.train.base_model import BaseModel
from tunestream.train.lora import Adapter
from tunestream.train.recipe import Recipe


class Weights:
    """All trained tensors are views of two flat ones, so a step, a clip or a checkpoint is two calls."""

    def __init__(self, network: BaseModel, recipe: Recipe, seed: int) -> None:
        self.network, self.recipe = network, recipe
        self.adapters = {
            name: Adapter(
                layer,
                recipe.lora_rank,
                recipe.lora_alpha,
                recipe.lora_dropout,
                torch.Generator().manual_seed(seed + 7919 * index),
            )
            for index, (name, layer) in enumerate(network.targets.items())
        }
        self.flat: dict[str, nn.Parameter] = {}
        """"matrices", which weight decay applies to, and "vectors"; either may be absent."""

    def __enter__(self) -> Self:
        adapted = [weight for adapter in self.adapters.values() for weight in (adapter.down, adapter.up)]
        trained = [*adapted, *self.network.direct.values()]
        try:
            for kind, is_matrix in (("matrices", True), ("vectors", False)):
                if group := [weight for weight in trained if (weight.dim() > 1) == is_matrix]:
                    self.flat[kind] = _flatten(group)
        except BaseException:
            self.__exit__()
            raise
        for adapter in self.adapters.values():
            adapter.attach()
        return self

    def __exit__(self, *_: object) -> None:
        """The trained values stay in `flat`, where a checkpoint can still read them."""
        for weight in (*self.flat.values(), *self.network.direct.values()):
            weight.requires_grad_(False).grad = None
        self._detach()

    def _detach(self) -> None:
        for adapter in self.adapters.values():
            adapter.detach()
        # No copy is made on a CPU: the base model is only ever read.
        for name, weight in self.network.direct.items():
            weight.data = self.network.pristine[name].to(weight.device)

    @contextmanager
    def detached(self) -> Iterator[None]:
        """The base model, for a while."""
        trained = [(weight, weight.data) for weight in self.network.direct.values()]
        self._detach()
        try:
            yield
        finally:
            for weight, values in trained:
                weight.data = values
            for adapter in self.adapters.values():
                adapter.attach()

    def state_dict(self) -> dict[str, Tensor]:
        return {kind: flat.detach() for kind, flat in self.flat.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for kind, flat in self.flat.items():
            flat.data.copy_(state[kind])


def _flatten(weights: Sequence[nn.Parameter]) -> nn.Parameter:
    sizes = [weight.numel() for weight in weights]
    flat = nn.Parameter(torch.cat([weight.detach().flatten() for weight in weights]))
    flat.grad = torch.zeros_like(flat)
    for weight, values, grad in zip(weights, flat.data.split(sizes), flat.grad.split(sizes), strict=True):
        weight.data = values.view(weight.shape)
        weight.requires_grad_().grad = grad.view(weight.shape)
    return flat

"""What one trial trains: attached to the shared base model, and detached again."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters import Adapter, adapter_class
from tunestream.train.adapters.experts import expert_adapters
from tunestream.train.adapters.plain import Lora
from tunestream.train.adapters.stack import Stack
from tunestream.train.base_model import BaseModel

LOSS_SCALES = (1024, 32, 1, 1 / 32)
"""For float16, in the order in which an update tries them."""
OUTPUT_RANK = 16
"""The most for the output layer's adapter, which has that many weights for each word of the vocabulary."""


def _new_adapters(base: BaseModel, hparams: Hyperparameters, seed: int) -> dict[str, Adapter]:
    kind, thin = adapter_class(hparams.lora_variant), {"lora_rank": min(hparams.lora_rank, OUTPUT_RANK)}
    layers = base.targets | (base.output_layer if hparams.output_layer_rate else {})
    return {
        name: kind(
            layer,
            hparams if name in base.targets else hparams.model_copy(update=thin),
            torch.Generator().manual_seed(seed + 7919 * index),
        )
        for index, (name, layer) in enumerate(layers.items())
    } | expert_adapters(base, hparams, seed)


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
        self._stack: Stack | None = None

    def groups(self) -> list[dict[str, Any]]:
        """Parameter groups for `Optimizer`. Only matrices decay."""
        hparams, groups = self.hparams, defaultdict(list)
        output = tuple(f"{layer}.lora_" for layer in self.base.output_layer)
        for name, weight in self.parameters.items():
            rate = hparams.output_layer_rate if name.startswith(output) else 1.0
            groups[hparams.weight_decay if weight.dim() > 1 else 0.0, rate].append((name, weight))
        return [
            {"params": named, "weight_decay": decay, "rate": rate} for (decay, rate), named in groups.items()
        ]

    def __enter__(self) -> Self:
        self._values = {name: weight.detach() for name, weight in self.parameters.items()}
        for name, weight in self.base.direct.items():
            self._values[name] = self.base.pristine[name].to(weight.device, copy=True)
        for weight in self.parameters.values():
            weight.requires_grad_()
        self.attach()
        return self

    def __exit__(self, *_: object) -> None:
        self.attach()
        for weight in self.parameters.values():
            weight.requires_grad_(False).grad = None
        self._detach()
        self._stack = None

    def attach(self) -> None:
        """In place of another trial's, with which it takes turns."""
        if self.base.attached is not self:
            for adapter in self.base.attached.adapters.values() if self.base.attached else ():
                adapter.detach()
            for adapter in self.adapters.values():
                adapter.attach()
            for name, weight in self.base.direct.items():
                weight.requires_grad_().data = self._values[name]
            self.base.attached = self

    def _detach(self) -> None:
        for adapter in self.adapters.values():
            adapter.detach()
        if self.base.given:
            self.base.given.attach()
        # No copy is made where they lie on the device: the base model is only ever read.
        for name, weight in self.base.direct.items():
            weight.data = self.base.pristine[name].to(weight.device)
        self.base.attached = None

    @contextmanager
    def detached(self) -> Iterator[None]:
        """The base model, for a while."""
        self._detach()
        try:
            yield
        finally:
            self.attach()

    @contextmanager
    def replaced_by(self, values: dict[str, Tensor]) -> Iterator[None]:
        """Other values, for a while, for scoring."""
        own = self._values
        self._take(values)
        try:
            with self.cast():
                yield
        finally:
            self._take(own)

    def _take(self, values: dict[str, Tensor]) -> None:
        self._values = values
        for name, weight in self.parameters.items():
            weight.data = values[name]

    @property
    def low_rank(self) -> dict[str, Lora]:
        """The adapters that a `Stack` can hold."""
        return {n: a for n, a in self.adapters.items() if isinstance(a, Lora)}

    @contextmanager
    def cast(self) -> Iterator[None]:
        """For passes of a 16-bit model, between which its values don't change. Gradients come at the end."""
        if self.base.dtype == torch.float32 or not (adapters := self.low_rank):
            yield
            return
        stack = self._stack = self._stack or Stack([adapters], self.base.dtype)
        stack.load()
        for name, factors in stack.factors().items():
            adapters[name].cast = factors
        try:
            yield
        finally:
            for adapter in adapters.values():
                adapter.cast = None
        stack.hand_back()

    def unscale(self, scale: float) -> bool:
        """Divide the gradient by the loss's scale, and say whether it is finite."""
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        torch._foreach_div_(gradients, scale)
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._values)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, values in self._values.items():
            values.copy_(state[name])

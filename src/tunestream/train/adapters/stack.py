"""The low-rank factors of one or more trials, side by side in the model's number type.

Factors of one shape lie in one tensor, so a few operations cast all of them, and all of their gradients.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tunestream.train.adapters.plain import Lora

ALIGNMENT = 8
"""A GPU's fast products need rows of a multiple of 16 bytes. Zeros fill a lower rank up."""


class Stack:
    """`members` has each trial's adapters, for the same layers."""

    def __init__(self, members: Sequence[Mapping[str, Lora]], dtype: torch.dtype) -> None:
        self._by_shape: dict[tuple[int, int], list[tuple[str, str]]] = defaultdict(list)
        for name, adapter in members[0].items():
            rank = -(-max(len(member[name].down) for member in members) // ALIGNMENT) * ALIGNMENT
            self._by_shape[rank, adapter.down.shape[1]].append((name, "down"))
            self._by_shape[len(adapter.up), rank].append((name, "up"))
        self._values: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._places: list[list[tuple[nn.Parameter, Tensor, Tensor]]] = [[] for _ in members]
        """For each trial: a factor, and where its value and its gradient lie."""
        for shape, keys in self._by_shape.items():
            gradients = adapter.down.new_zeros(len(keys), len(members), *shape)
            values = torch.zeros_like(gradients, dtype=dtype)
            for number, member in enumerate(members):
                for index, (name, side) in enumerate(keys):
                    weight = getattr(member[name], side)
                    place = index, number, slice(len(weight)), slice(weight.shape[1])
                    self._places[number].append((weight, values[place], gradients[place]))
            self._values.append(values)
            self._gradients.append(gradients)

    def load(self) -> None:
        """Take the trials' values as they are now, and start a new gradient."""
        for places in self._places:
            torch._foreach_copy_([value for _, value, _ in places], [weight.data for weight, *_ in places])
        torch._foreach_zero_(self._gradients)

    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each layer, `down_KRI` and `up_KOR`, without K for one trial. Gradients add up in float32."""
        found: dict[tuple[str, str], Tensor] = {}
        for keys, values, total in zip(self._by_shape.values(), self._values, self._gradients, strict=True):

            def collect(leaf: Tensor, total: Tensor = total) -> None:
                assert leaf.grad is not None
                total.squeeze(1).add_(leaf.grad)
                leaf.grad = None

            leaf = values.detach().squeeze(1).requires_grad_()
            leaf.register_post_accumulate_grad_hook(collect)
            found |= zip(keys, leaf.unbind(), strict=True)
        return {name: (found[name, "down"], found[name, "up"]) for name, _ in found}

    def hand_back(self) -> None:
        """Give each factor its gradient, which holds until the next `load`."""
        for weight, _, gradient in (place for places in self._places for place in places):
            weight.grad = gradient.contiguous()

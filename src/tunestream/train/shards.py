"""A model too large for one device: FSDP2 keeps a part of each frozen layer on each rank.

One layer at a time is whole. The layers are gathered from here, and not by FSDP's own hooks, so that rank 0
can also run alone, as in generation, while the other ranks only hand over their parts.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tunestream.train.forward import layers_of

SHARDING = ContextVar("sharding", default=False)
"""Whether every rank is loading the same model just now, to shard it."""


class Shards:
    """Making one moves the model from the host to the devices. Every rank does so at once."""

    def __init__(self, model: Any, device: torch.device) -> None:
        from torch.distributed import group
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        assert group.WORLD
        # `init_device_mesh` may make a new group, which would not be bound to loopback.
        layers, mesh = layers_of(model), DeviceMesh.from_group(group.WORLD, device.type)
        inside = {*layers.parameters(), *layers.buffers()}
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor not in inside:
                tensor.data = tensor.data.to(device)
        # FSDP's hooks lie on these holders, which are never called.
        self._holders: list[Any] = [fully_shard(nn.Sequential(layer), mesh=mesh) for layer in layers]
        self._whole: int | None = None
        self.around: Callable[[int], AbstractContextManager[None]] = lambda _: nullcontext()
        """Held while a layer is gathered."""
        for number, layer in enumerate(layers):
            for part in layer.modules():
                part.register_forward_pre_hook(partial(self._use, number))
            layer.register_forward_hook(partial(self._use_again_in_backward, number))

    def gather(self, number: int) -> None:
        """Every rank must ask for the same layers in the same order."""
        if number != self._whole:
            if self._whole is not None:
                self._holders[self._whole].reshard()
            with self.around(number):
                self._holders[number].unshard()
            self._whole = number

    def _use(self, number: int, *_: Any) -> None:
        self.gather(number)

    def _use_again_in_backward(self, number: int, _: Any, __: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if states.requires_grad:
            states.register_hook(partial(self._use, number))

    @contextmanager
    def on_the_host(self) -> Iterator[None]:
        """Whole copies stand in for the layers' weights, for saving."""
        copies: dict[tuple[nn.Module, str], Tensor] = {}
        for number, holder in enumerate(self._holders):
            self.gather(number)
            for part in holder.modules():
                copies |= {(part, n): w.to("cpu", copy=True) for n, w in part.named_parameters(recurse=False)}
        own = {(part, name): getattr(part, name) for part, name in copies}
        try:
            for (part, name), values in copies.items():
                setattr(part, name, nn.Parameter(values, requires_grad=False))
            yield
        finally:
            for (part, name), weight in own.items():
                setattr(part, name, weight)

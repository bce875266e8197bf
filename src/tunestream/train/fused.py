"""Fused kernels for RMS norms and gated feed-forward blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunestream.train.native import kernels, library

Wrapper = Callable[..., Tensor]

# All the names that such a module's forward uses. Any other could be a clamp or dropout, which the
# comparison on a random input might miss.
_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_NORM = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}


@torch.no_grad()
def find_fused(model: nn.Module) -> dict[nn.Module, Wrapper]:
    """A wrapper of `forward` for each module whose output a kernel reproduces on a random input."""
    found: dict[nn.Module, Wrapper] = {}
    for module in () if torch.is_autocast_enabled("cpu") else model.modules():
        if match := _matching_kernel(module):
            kernel, width = match
            x = 3 * torch.randn(1, 2, width, generator=torch.Generator().manual_seed(0))
            expected = module(x)
            if (kernel(x) - expected).norm() < 1e-5 * expected.norm():
                found[module] = partial(_kernel_or_forward, kernel)
    return found


def _matching_kernel(module: Any) -> tuple[Wrapper, int] | None:
    """The kernel, and the width of its input."""
    code = getattr(type(module).forward, "__code__", None)
    names = set(code.co_names) if code and code.co_argcount == 2 else None
    if names == _GATED and type(module.down_proj) is nn.Linear and _is_supported(module.down_proj.weight):
        gate, up, down = module.gate_proj, module.up_proj, module.down_proj
        return lambda x: down(kernels.gated(gate(x), up(x))), gate.in_features
    if names == _NORM and module.weight.dim() == 1 and _is_supported(module.weight):
        return lambda x: kernels.rms_norm(x, module.weight, module.variance_epsilon), len(module.weight)
    return None


def _is_supported(weight: Tensor) -> bool:
    return library.serves(weight) and weight.shape[-1] % kernels.ROW_MULTIPLE == 0


def _kernel_or_forward(kernel: Wrapper, forward: Wrapper, *inputs: Any, **named: Any) -> Tensor:
    return kernel(*inputs) if inputs and library.serves(inputs[0]) else forward(*inputs, **named)

"""A frozen linear layer plus a low-rank product, as one operation."""

from typing import Any

import torch
from torch import Tensor

from tunestream.train.native import kernels, library


class AdaptedLinear(torch.autograd.Function):
    """Each low-rank product is added by the multiplication itself, with no tensor of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight_OI: Tensor,
        bias_O: Tensor | None,
        down_RI: Tensor,
        up_OR: Tensor,
        scale: float,
    ) -> Tensor:
        x_TI = x.reshape(-1, x.shape[-1])
        output = x.new_empty(*x.shape[:-1], len(weight_OI))
        low_TR = _product(x_TI, down_RI.T, scale=scale)
        _product(x_TI, weight_OI.T, (low_TR, up_OR.T), bias_O, out=output.view(len(x_TI), len(weight_OI)))
        ctx.save_for_backward(x_TI, low_TR, weight_OI, down_RI, up_OR)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_TI, low_TR, weight_OI, down_RI, up_OR = ctx.saved_tensors
        grad_TO = grad.reshape(-1, grad.shape[-1])
        grad_low_TR = _product(grad_TO, up_OR, scale=ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = _product(grad_TO, weight_OI, (grad_low_TR, down_RI)).view(*grad.shape[:-1], -1)
        return grad_x, None, None, _product(grad_low_TR.T, x_TI), _product(low_TR.T, grad_TO).T, None


def _product(
    left: Tensor,
    right: Tensor,
    thin: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    *,
    scale: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """scale * (left @ right + thin[0] @ thin[1]) + bias"""
    out = left.new_empty(left.shape[0], right.shape[1]) if out is None else out
    if library.multiplies(left):
        kernels.product(out, left, right, thin, bias, scale)
        return out
    torch.addmm(out if bias is None else bias, left, right, beta=int(bias is not None), alpha=scale, out=out)
    return out.addmm_(*thin, alpha=scale) if thin else out

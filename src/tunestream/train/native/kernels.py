"""The kernels as functions of tensors. Each caller first asks `library.serves`."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunestream.train.native import library

ROW_MULTIPLE = 16
"""`rms_norm` and `gated` need a row length that is a multiple of the SIMD width."""
_PANEL = 32
"""The kernels write this many columns at a time, at most."""
_ABSENT = (0, 0, 0, 0, 0)


def _call(name: str, operands: Iterable[tuple[int, ...]], *others: Any) -> None:
    """The operands make one C struct, each as an address, two sizes and two strides."""
    numbers = [number for operand in operands for number in operand]
    struct = (ctypes.c_long * len(numbers))(*numbers)
    if not getattr(library.load(), name)(struct, *others, ctypes.c_long(torch.get_num_threads())):
        raise MemoryError(f"the {name} kernel ran out of memory")


def _matrix(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return _ABSENT
    if tensor.dtype != torch.float32 or not tensor.is_cpu:  # A kernel would read past its end.
        raise TypeError(f"expected float32 on the CPU, but got {tensor.dtype} on {tensor.device}")
    return (tensor.data_ptr(), *tensor.shape, *tensor.stride())


def _heads(tensor_THD: Tensor) -> tuple[int, ...]:
    return (tensor_THD.data_ptr(), *tensor_THD.shape[1:], *tensor_THD.stride()[:2])


def product(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    scale: float,
) -> None:
    """out = scale * (left @ right + thin[0] @ thin[1]) + bias. `out` is contiguous."""
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape}")
    operands = (out, left, right, *(thin or (None, None)), None if bias is None else bias[None])
    _call("product", map(_matrix, operands), ctypes.c_float(scale))


def vocabulary_sums(
    hidden_TD: Tensor,
    shift_T: Tensor,
    weight_VD: Tensor,
    low_TR: Tensor | None = None,
    up_VR: Tensor | None = None,
    *,
    weighted: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Of exp(hidden @ weight.T + low @ up.T - shift): each row's sum, and if asked its product with `weight`.

    The gradient of `up` needs the terms themselves, so with both `up` and `weighted` they come too.
    """
    tokens, width = hidden_TD.shape
    keeps = weighted and up_VR is not None
    kept_VT = hidden_TD.new_empty(len(weight_VD), tokens + -tokens % _PANEL)[:, :tokens] if keeps else None
    # Few tokens give the threads too little parallel work, so the vocabulary is split as well.
    slices = max(1, min(4 * torch.get_num_threads(), 2**22 // hidden_TD.numel()))
    total_ST = hidden_TD.new_empty(slices, tokens)
    weighted_STD = hidden_TD.new_empty(slices, tokens, width * weighted)
    operands = (
        hidden_TD,
        shift_T[None],
        weight_VD,
        total_ST,
        weighted_STD.flatten(0, 1),
        low_TR,
        up_VR,
        kept_VT,
    )
    _call("vocabulary_sums", map(_matrix, operands))
    return total_ST.sum(0), weighted_STD.sum(0), kept_VT


def rms_norm(x: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    return _RmsNorm.apply(x.contiguous(), weight_D.contiguous(), epsilon)  # type: ignore[no-any-return, no-untyped-call]


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up"""
    return _Gated.apply(gate.contiguous(), up.contiguous())  # type: ignore[no-any-return, no-untyped-call]


def _by_rows(name: str, tensors: tuple[Tensor | None, ...], *others: Any) -> None:
    rows = [None if tensor is None else tensor.view(-1, tensor.shape[-1]) for tensor in tensors]
    if len({tensor.shape[1] for tensor in rows if tensor is not None}) > 1:
        raise ValueError(f"{name} was given rows of unlike widths")
    _call(name, map(_matrix, rows), *others)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
        _by_rows("rms_norm", (x, weight_D, None, out := torch.empty_like(x)), ctypes.c_float(epsilon))
        ctx.save_for_backward(x, weight_D)
        ctx.epsilon = epsilon
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight_D), grad = ctx.saved_tensors, grad.contiguous()
        _by_rows("rms_norm", (x, weight_D, grad, grad_x := torch.empty_like(x)), ctypes.c_float(ctx.epsilon))
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        normed = rms_norm(x, torch.ones_like(weight_D), ctx.epsilon)
        return grad_x, normed.mul_(grad).view(-1, len(weight_D)).sum(0), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        _by_rows("gated", (gate, up, None, out := torch.empty_like(gate), None))
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        _by_rows("gated", (gate, up, grad.contiguous(), *grads))
        return grads


@dataclass(frozen=True)
class Pieces:
    """Which tokens attend to which."""

    table_P4: Tensor
    """For each piece: its first token, its tokens, its first entry in `places_K`, and its entries."""
    places_K: Tensor
    """The tokens that each piece sees. Its own come last."""
    causal: bool


def attention(query_THD: Tensor, key_THD: Tensor, value_THD: Tensor, pieces: Pieces, scale: float) -> Tensor:
    inputs = (x if x.stride(2) == 1 else x.contiguous() for x in (query_THD, key_THD, value_THD))
    return _Attention.apply(*inputs, pieces, scale)  # type: ignore[no-any-return, no-untyped-call]


def _attend(tensors: tuple[Tensor, ...], pieces: Pieces, scale: float) -> None:
    _call(
        "attention",
        [*map(_heads, tensors), *[_ABSENT] * (8 - len(tensors))],
        ctypes.c_void_p(pieces.table_P4.data_ptr()),
        ctypes.c_long(len(pieces.table_P4)),
        ctypes.c_void_p(pieces.places_K.data_ptr()),
        ctypes.c_float(scale),
        ctypes.c_long(pieces.causal),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, scale: float) -> Tensor:
        output, normaliser = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1)
        _attend((query, key, value, normaliser, output), pieces, scale)
        ctx.save_for_backward(query, key, value, normaliser)
        ctx.pieces, ctx.scale = pieces, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, normaliser = ctx.saved_tensors
        places_K, groups = ctx.pieces.places_K, query.shape[1] // key.shape[1]
        grad_query = query.new_empty(query.shape)
        by_place = query.new_empty(2, len(places_K), *query.shape[1:])
        _attend(
            (query, key, value, normaliser, grad.contiguous(), grad_query, *by_place), ctx.pieces, ctx.scale
        )
        if groups > 1:
            by_place = by_place.unflatten(2, (-1, groups)).sum(3)
        if len(places_K) > len(key):  # Several pieces saw the same keys.
            by_place = key.new_zeros(2, *key.shape).index_add_(1, places_K, by_place)
        return grad_query, *by_place, None, None

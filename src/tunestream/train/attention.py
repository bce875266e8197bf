"""Attention over a `PrefixTree`, registered with transformers as an attention implementation."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunestream.train import varlen
from tunestream.train.device import to_device
from tunestream.train.native import kernels, library
from tunestream.train.prefix_tree import PrefixTree, Span

NAME = "tunestream_packed"


class Packing:
    """A prefix tree with its attention masks, which are made once for all layers."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree, self._device = tree, device
        self.windows: set[int | None] = set()
        self._masks: dict[tuple[Span, int | None, torch.dtype], Tensor] = {}

    @cached_property
    def pieces(self) -> kernels.Pieces:
        table_P4, places_K = map(torch.from_numpy, self.tree.keys_by_piece())
        return kernels.Pieces(table_P4, places_K, self.tree.causal)

    @cached_property
    def sequences(self) -> varlen.Sequences:
        return varlen.Sequences.of(self.tree, self._device)

    def is_narrowed_by(self, window: int | None) -> bool:
        return bool(window and self.tree.positions.max() >= window)

    def mask(self, span: Span, window: int | None, like: Tensor) -> Tensor:
        if (key := (span, window, like.dtype)) not in self._masks:
            visible = to_device(self.tree.visible(span, window), like.device)
            self._masks[key] = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        return self._masks[key]


def packed_attention(
    module: torch.nn.Module,
    query_BHTD: Tensor,
    key_BHTD: Tensor,
    value_BHTD: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing | None,
    kv: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """One call where a kernel takes the whole pack, and else one a span."""
    if attention_mask is not None or any(others.get(key) is not None for key in ("position_bias", "s_aux")):
        raise NotImplementedError("this attention has terms of its own")
    scaling = scaling or query_BHTD.shape[-1] ** -0.5
    if packing is None:
        return kv.attend(query_BHTD, key_BHTD, value_BHTD, scaling, sliding_window, softcap), None
    if kv:
        kv.store(packing.tree, key_BHTD, value_BHTD)
    packing.windows.add(sliding_window)
    if not (dropout or softcap or packing.is_narrowed_by(sliding_window)) and _fits_native_kernel(
        packing, query_BHTD, key_BHTD, value_BHTD
    ):
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query_BHTD, key_BHTD, value_BHTD))
        return kernels.attention(query, key, value, packing.pieces, scaling).unsqueeze(0), None
    if not (dropout or softcap) and varlen.serves(query_BHTD, value_BHTD):
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query_BHTD, key_BHTD, value_BHTD))
        window = sliding_window if packing.is_narrowed_by(sliding_window) else None
        return packing.sequences.attend(query, key, value, scaling, window).unsqueeze(0), None
    groups = query_BHTD.shape[1] // key_BHTD.shape[1]
    if groups > 1 and (softcap or query_BHTD.device.type != "cpu"):
        # Only the CPU's fused kernel takes grouped heads together with a mask.
        key_BHTD, value_BHTD = (x.repeat_interleave(groups, dim=1) for x in (key_BHTD, value_BHTD))
    spans = packing.tree.spans
    sizes = [span.size for span in spans]
    # Split as [B, T, H, D], so that gradients are joined in the order that the projections want.
    queries, keys, values = (x.transpose(1, 2).split(sizes, 1) for x in (query_BHTD, key_BHTD, value_BHTD))
    outputs = []
    for index, span in enumerate(spans):
        seen = (*span.ancestors, index)
        key, value = (_join([parts[i] for i in seen]).transpose(1, 2) for parts in (keys, values))
        length = key.shape[2]
        # An explicit mask stops the kernel from skipping future tokens. Where the shared prefix is short,
        # it is cheaper to repeat its queries and use plain causal attention.
        plain = (
            len(span.pieces) == 1 and length <= min(2 * span.size, sliding_window or length) and not softcap
        )
        query = _join([queries[i] for i in (seen if plain else [index])]).transpose(1, 2)
        mask = None if plain else packing.mask(span, sliding_window, query)
        if softcap and mask is not None:
            scores = query @ key.mT * (scaling / softcap)
            weights = (scores.tanh() * softcap + mask).softmax(-1, dtype=torch.float32).to(value.dtype)
            output = F.dropout(weights, dropout) @ value
        else:
            causal, grouped = plain and packing.tree.causal, key.shape[1] != query.shape[1]
            output = F.scaled_dot_product_attention(
                query, key, value, mask, dropout, causal, scale=scaling, enable_gqa=grouped
            )
        outputs.append(output.transpose(1, 2)[:, -span.size :])
    return _join(outputs), None


def _fits_native_kernel(packing: Packing, query_BHTD: Tensor, key_BHTD: Tensor, value_BHTD: Tensor) -> bool:
    """The native kernel doesn't check shapes, and these come from a model's own code."""
    tokens, heads, width = len(packing.tree.ids), key_BHTD.shape[1], query_BHTD.shape[3]
    return (
        all(map(library.serves, (query_BHTD, key_BHTD, value_BHTD)))
        and key_BHTD.shape == value_BHTD.shape == (1, heads, tokens, width)
        and query_BHTD.shape == (1, query_BHTD.shape[1] // heads * heads, tokens, width)
    )


def _join(parts_BTHD: list[Tensor]) -> Tensor:
    return torch.cat(parts_BTHD, dim=1) if len(parts_BTHD) > 1 else parts_BTHD[0]

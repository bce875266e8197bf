"""Attention over a whole pack in one call of PyTorch's variable-length FlashAttention, on CUDA."""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tunestream.train.device import to_device
from tunestream.train.prefix_tree import PrefixTree

# torch 2.10 has neither of these, and 2.11 only the first.
_TAKES_WINDOW, _TAKES_GROUPS = (
    name in inspect.signature(varlen_attn).parameters for name in ("window_size", "enable_gqa")
)


def serves(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        _TAKES_WINDOW
        and value.is_cuda
        and value.dtype != torch.float32
        and width == value.shape[-1] <= 256
        and width % 8 == 0
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


@dataclass(frozen=True)
class Sequences:
    """Each piece of a prefix tree is one sequence of queries, and its keys are those of its whole path.

    Where there are more keys than queries, the kernel aligns the causal mask and the window at their ends.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    places_K: Tensor | None
    """The tokens that are the keys, unless each piece has only its own."""
    causal: bool

    @classmethod
    def of(cls, tree: PrefixTree, device: torch.device) -> "Sequences":
        table_P4, places_K = tree.keys_by_piece()
        sizes = table_P4[:, 1], table_P4[:, 3]
        queries, keys = (to_device(np.r_[0, each.cumsum()].astype(np.int32), device) for each in sizes)
        places = to_device(places_K, device) if len(places_K) > len(tree.ids) else None
        return cls(queries, keys, int(sizes[0].max()), int(sizes[1].max()), places, tree.causal)

    def attend(
        self, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # Under autocast, rotary embeddings hand on float32.
        query_THD, key_THD = query_THD.to(value_THD.dtype), key_THD.to(value_THD.dtype)
        if self.places_K is not None:
            key_THD, value_THD = (x.index_select(0, self.places_K) for x in (key_THD, value_THD))
        groups = query_THD.shape[1] // key_THD.shape[1]
        if groups > 1 and not _TAKES_GROUPS:
            key_THD, value_THD = (x.repeat_interleave(groups, dim=1) for x in (key_THD, value_THD))
        # With no bound on either side, torch 2.14 takes cuDNN, which builds a plan for each new shape.
        reach = window - 1 if window else -1 if self.causal else self.most_keys
        output = varlen_attn(
            query_THD.contiguous(),
            key_THD.contiguous(),
            value_THD.contiguous(),
            self.query_offsets,
            self.key_offsets,
            self.most_queries,
            self.most_keys,
            scale=scale,
            window_size=(reach, 0 if self.causal else reach),
            **({"enable_gqa": True} if key_THD.shape[1] != query_THD.shape[1] else {}),  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

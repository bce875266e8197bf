"""Decoding with a model that packs: no padding and no finished answer passes through its linear layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunestream.train.microbatch import MicroBatching
from tunestream.train.prefix_tree import Ids, Places, PrefixTree

SPARE = 64
"""The tokens by which a cache grows. transformers' own is copied at every token."""


class KVCache:
    """A row for each sequence. `packed_attention` calls `store` and `attend`, once for each layer."""

    def __init__(self, model: Any, sequences: Sequence[Ids], micro: MicroBatching) -> None:
        """It reads the sequences, and leaves the last hidden state of each in `states_BD`."""
        self._model, self.lengths_B = model, np.array([len(ids) for ids in sequences])
        self.room, self._tensors, states = int(self.lengths_B.max()) + SPARE, list[Tensor](), []
        for self._part in micro.cut(sequences, packed=True):
            self._next, part = 0, [sequences[row] for row in self._part]
            states.append(model.forward.hidden(part, [np.array([len(ids) - 1]) for ids in part], kv=self))
        self.states_BD = torch.cat(states)

    def store(self, tree: PrefixTree, *sides_1HTD: Tensor) -> None:
        if not self._next:
            wanted = [np.arange(self.room).clip(max=length - 1) for length in self.lengths_B[self._part]]
            self._places_BL = self._model.tensor(tree.places(wanted)).view(-1, self.room)
        for side in sides_1HTD:
            if self._next == len(self._tensors):
                self._tensors.append(
                    side.new_empty(len(self.lengths_B), side.shape[1], self.room, side.shape[3])
                )
            rows = slice(self._part[0], self._part[-1] + 1)
            self._tensors[self._next][rows] = side[0, :, self._places_BL].transpose(0, 1)
            self._next += 1

    def step(self, rows_B: Places, tokens_B: Places) -> None:
        """Keep these rows, and add a token to each. Only a row that changes its place is copied."""
        moved, self.lengths_B = np.flatnonzero(rows_B != np.arange(len(rows_B))), self.lengths_B[rows_B]
        growth, (to, of) = (
            SPARE * int(self.lengths_B.max() == self.room),
            map(self._model.tensor, (moved, rows_B[moved])),
        )
        for number, tensor in enumerate(self._tensors):
            tensor[to] = tensor[of]
            kept = tensor[: len(rows_B)]
            self._tensors[number] = torch.nn.functional.pad(kept, (0, 0, 0, growth)) if growth else kept
        self._next, self._positions_B, self.room = 0, self._model.tensor(self.lengths_B), self.room + growth
        self._ages_B11L = self._model.tensor(
            self.lengths_B[:, None, None, None] - np.arange(self.lengths_B.max() + 1)
        )
        self.states_BD = self._model.forward.step(self._model.tensor(tokens_B), self._positions_B, kv=self)
        self.lengths_B = self.lengths_B + 1

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Each is [1, H, B, D], with one token for each row."""
        (keys, values), ages = self._tensors[self._next : self._next + 2], self._ages_B11L
        self._next, rows_B = self._next + 2, torch.arange(len(keys), device=keys.device)
        for stored, new in ((keys, key), (values, value)):
            stored[rows_B, :, self._positions_B] = new[0].transpose(0, 1)
        query_BHGD = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        scores = ((query_BHGD * scale) @ keys[:, :, : ages.shape[3]].mT).float()
        scores = (scores / cap).tanh() * cap if cap else scores
        weights = scores.masked_fill_((ages < 0) | (ages >= (window or self.room)), -torch.inf).softmax(-1)
        return torch.matmul(weights.to(values.dtype), values[:, :, : ages.shape[3]]).flatten(1, 2)[None]

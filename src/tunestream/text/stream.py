"""A stream of tokenised examples, or of packs of them, as the tensors that a model takes."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from torch import from_numpy

from tunestream.data.encoded import Encoded
from tunestream.data.mix import Mix, MixState
from tunestream.data.shuffle import Draw
from tunestream.data.stream import Item, Items, Stream
from tunestream.errors import InputError, whole_number
from tunestream.text.examples import IGNORE
from tunestream.text.packing import Packer
from tunestream.text.shard import TokenShard
from tunestream.text.tokenising import Encoder

_COLUMNS = ("input_ids", "labels", "position_ids")


class TokenStream(Stream):
    def __init__(self, sources: Any, tokenizer: Any, max_length: int, pack: bool, **order: Any) -> None:
        super().__init__(sources, **order)
        if isinstance(tokenizer, str) or not callable(tokenizer):
            raise InputError(f"tokenizer is {tokenizer!r}. Give one from AutoTokenizer.from_pretrained(...).")
        self._tokenizer = tokenizer
        self._settings |= {"max_length": whole_number("max_length", max_length, least=2), "pack": bool(pack)}

    def to_iterable_dataset(self) -> Any:
        """The same examples as a `datasets.IterableDataset`, such as for TRL's `SFTTrainer`.

        Its rows hold the lists `input_ids`, `labels` and `position_ids`, and packs also `seq_lengths`. Ranks
        are split only if `rank` was given, because trainers do that themselves.
        """
        pack = self._settings["pack"]
        return self._as_iterable_dataset(partial(_as_row, pack), [*_COLUMNS, *["seq_lengths"] * pack])

    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, max_length=self._settings["max_length"])

    def _unpack(self, source: str, shard: Encoded) -> list[Draw]:
        """Ids, labels and positions for a whole shard at once, so that an example costs three slices."""
        assert isinstance(shard, TokenShard)
        starts, lengths = shard.offsets[:-1], shard.costs
        positions_T = np.arange(len(shard.ids)) - np.repeat(starts, lengths)
        table_3T = np.array([shard.ids, np.where(shard.trained, shard.ids, IGNORE), positions_T], np.int64)
        return list(zip(lengths.tolist(), starts.tolist(), repeat(table_3T), repeat(source)))

    def _items_from(self, mix_at: Callable[[MixState | None], Mix], position: Any) -> Items:
        if not self._settings["pack"]:
            mix = mix_at(position)
            return (_as_item(_table(draw), source=draw[3]) for draw in mix), mix.state
        packer = Packer(mix_at(position and position["mark"]), self._settings["max_length"], position)
        return (_as_item(np.concatenate(list(map(_table, pack)), axis=1)) for pack in packer), packer.state


def _table(draw: Draw) -> Any:
    length, start, table_3T, _ = draw
    return table_3T[:, start : start + length]


def _as_item(table_3L: Any, **more: Any) -> Item:
    ids, labels, positions = from_numpy(table_3L[0]), from_numpy(table_3L[1]), from_numpy(table_3L[2])
    return {"input_ids": ids, "labels": labels, "position_ids": positions, **more}


def _as_row(is_pack: bool, item: Item) -> Item:
    row = {key: item[key].tolist() for key in _COLUMNS}
    if is_pack:
        starts = np.flatnonzero(item["position_ids"].numpy() == 0)
        row["seq_lengths"] = np.diff(starts, append=len(row["input_ids"])).tolist()
    return row

"""A stream of tokenised examples, or of packs of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tunestream.data.encoded import Encoded
from tunestream.data.mix import Mix, MixState
from tunestream.data.shuffle import Draw
from tunestream.data.stream import Item, Items, Stream, whole_number
from tunestream.errors import InputError
from tunestream.text.packing import Packer
from tunestream.text.tensors import examples_as_items, packs_as_items, unpack_shard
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
        return unpack_shard(source, shard)

    def _items_from(self, mix_at: Callable[[MixState | None], Mix], position: Any) -> Items:
        if not self._settings["pack"]:
            return examples_as_items(mix := mix_at(position)), mix.state
        packer = Packer(mix_at(position and position["mark"]), self._settings["max_length"], position)
        return packs_as_items(packer), packer.state


def _as_row(is_pack: bool, item: Item) -> Item:
    row = {key: item[key].tolist() for key in _COLUMNS}
    if is_pack:
        starts = np.flatnonzero(item["position_ids"].numpy() == 0)
        row["seq_lengths"] = np.diff(starts, append=len(row["input_ids"])).tolist()
    return row

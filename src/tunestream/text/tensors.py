"""Examples and packs as the tensors that a model takes."""

from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np
from torch import from_numpy

from tunestream.data.encoded import Encoded
from tunestream.data.shuffle import Draw
from tunestream.data.stream import Item
from tunestream.text.examples import IGNORE
from tunestream.text.shard import TokenShard


def unpack_shard(source: str, shard: Encoded) -> list[Draw]:
    """Ids, labels and positions for a whole shard at once, so that an example costs three slices."""
    assert isinstance(shard, TokenShard)
    starts, lengths = shard.offsets[:-1], shard.costs
    table_3T = np.empty((3, len(shard.ids)), np.int64)
    ids_T, labels_T, positions_T = table_3T
    ids_T[:] = shard.ids
    labels_T.fill(IGNORE)
    np.copyto(labels_T, ids_T, where=shard.trained)
    np.subtract(np.arange(len(ids_T)), np.repeat(starts, lengths), out=positions_T)
    return list(zip(lengths.tolist(), starts.tolist(), repeat(table_3T), repeat(source)))


def examples_as_items(draws: Iterable[Draw]) -> Iterator[Item]:
    for length, start, table_3T, source in draws:
        span = slice(start, start + length)
        yield {
            "input_ids": from_numpy(table_3T[0, span]),
            "labels": from_numpy(table_3T[1, span]),
            "position_ids": from_numpy(table_3T[2, span]),
            "source": source,
        }


def packs_as_items(packs: Iterable[list[Draw]]) -> Iterator[Item]:
    for pack in packs:
        pack_3L = np.concatenate(
            [table[:, start : start + length] for length, start, table, _ in pack], axis=1
        )
        yield {
            "input_ids": from_numpy(pack_3L[0]),
            "labels": from_numpy(pack_3L[1]),
            "position_ids": from_numpy(pack_3L[2]),
        }

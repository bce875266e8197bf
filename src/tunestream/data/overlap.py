"""Find one set's examples in another, such as those of a given test set in the training data."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tunestream.data.encoded import Encoded
from tunestream.data.examples import Example


class Overlap:
    """Examples match by their group or by their tokens, since two sources may be grouped differently."""

    def __init__(self, shards: Iterable[Encoded]) -> None:
        self._hashes: set[int] = set()
        for shard in shards:
            self._hashes.update(shard.groups.tolist(), _token_hashes(shard))

    def __contains__(self, example: Example) -> bool:
        ids = np.concatenate([side.ids for side in (example.tokens, example.rejected) if side])
        return example.group in self._hashes or xxh3_64_intdigest(ids.data) in self._hashes

    def mask(self, shard: Encoded) -> NDArray[np.bool_]:
        if not self._hashes:
            return np.zeros(len(shard), np.bool_)
        pairs = zip(shard.groups.tolist(), _token_hashes(shard), strict=True)
        return np.array([not self._hashes.isdisjoint(pair) for pair in pairs], np.bool_)


def _token_hashes(shard: Encoded) -> list[int]:
    return [xxh3_64_intdigest(shard.ids[a:b].data) for a, b in pairwise(shard.offsets.tolist())]

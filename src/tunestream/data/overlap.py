"""Find one set's examples in another, such as those of a given test set in the training data."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tunestream.data.encoded import Encoded
from tunestream.data.examples import Example


class Overlap:
    """Examples match by their group or by their content, since two sources may be grouped differently."""

    def __init__(self, shards: Iterable[Encoded]) -> None:
        self._hashes: set[int] = set()
        for shard in shards:
            self._hashes.update(shard.groups.tolist(), shard.digests())

    def __contains__(self, example: Example) -> bool:
        return bool(self._hashes) and not self._hashes.isdisjoint((example.group, example.digest))

    def mask(self, shard: Encoded) -> NDArray[np.bool_]:
        if not self._hashes:
            return np.zeros(len(shard), np.bool_)
        pairs = zip(shard.groups.tolist(), shard.digests(), strict=True)
        return np.array([not self._hashes.isdisjoint(pair) for pair in pairs], np.bool_)

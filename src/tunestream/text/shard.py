"""A shard of tokenised examples."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tunestream.data.encoded import Encoded
from tunestream.text.examples import Example, Tokens


class TokenShard(Encoded):
    @cached_property
    def ids(self) -> NDArray[np.int32]:
        """Every example's tokens, end to end. Of a preference pair, the chosen side comes first."""
        return np.asarray(self.columns["input_ids"].flatten())

    @cached_property
    def trained(self) -> NDArray[np.bool_]:
        return np.asarray(self.columns["trained"].flatten()).view(np.bool_)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Example i spans offsets[i]:offsets[i + 1]."""
        return np.concatenate([[0], np.cumsum(self.costs)])

    @cached_property
    def _middles(self) -> NDArray[np.int64]:
        chosen = self.columns.get("chosen_length")
        return self.offsets[1:] if chosen is None else self.offsets[:-1] + np.asarray(chosen)

    def example(self, index: int, source: str) -> Example:
        start, middle, stop = self.offsets[index], self._middles[index], self.offsets[index + 1]
        return Example(
            source,
            Tokens(self.ids[start:middle], self.trained[start:middle]),
            int(self.groups[index]),
            Tokens(self.ids[middle:stop], self.trained[middle:stop]) if middle < stop else None,
            None if self.labels is None else self.labels[index],
        )

    def digests(self) -> list[int]:
        return [xxh3_64_intdigest(self.ids[a:b].data) for a, b in pairwise(self.offsets.tolist())]

"""The order of one source's examples. The seed permutes the shards of each window, and the examples in each.

A shard is drawn from all over its window already, so there is no buffer, and a position is four integers.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunestream.data.encoded import Encoded
from tunestream.data.encoded_source import EncodedSource, ShardId
from tunestream.data.threads import Prefetcher

Draw = tuple[Any, ...]
"""An example not yet built: its cost, then whatever the consumer needs to build it."""
Unpack = Callable[[str, Encoded], list[Draw]]

MIN_SHARDS_PER_RANK = 8
"""With fewer, ranks would get unequal parts. So then each loads all shards, and they split the examples."""
_SHARDS_AHEAD = 2
_EMPTY_EPOCHS_PER_RANK = 16


class Rank(NamedTuple):
    """This reader's place among all the DataLoader workers of all ranks."""

    number: int = 0
    total: int = 1


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0
    """How many shards of this epoch are behind."""
    taken: int = 0
    """From this shard. Any excess is taken from the next ones."""
    offset: int = 0
    """Where ranks split the examples, how many the earlier shards had, modulo the ranks."""


class _Loaded(NamedTuple):
    shard: ShardId
    encoded: Encoded
    draws: list[Draw]
    is_shared: bool


class Shuffle:
    def __init__(
        self, source: EncodedSource, unpack: Unpack, seed: int, rank: Rank, epochs: int | None
    ) -> None:
        self.source = source
        self.taken = 0
        """The consumer adds one when it has used what `peek` gave."""
        self._unpack, self.seed, self.rank, self._epochs = unpack, seed % 2**64, rank, epochs
        self._epoch = self._step = self._offset = self._next_offset = self._empty_epochs = self._loads = 0
        self._output: list[Draw] | None = None
        self._first_steps, self._lock = [0], Lock()
        self.loader: Prefetcher[tuple[int, int], _Loaded | None] = Prefetcher(self._load)

    def position(self) -> Position:
        return Position(self._epoch, self._step, self.taken, self._offset)

    def start(self, position: Position) -> None:
        """Begin loading, and return at once."""
        self._epoch, self._step, self.taken, self._offset = position
        self._output = None
        self.loader.forget(lambda _: True)
        # What came before this position is unknown, so its epoch can't count as empty.
        self._empty_epochs = -1 if self._step else 0
        if self._epoch != self._epochs:
            self.loader.ask([(self._epoch, self._step)])

    def peek(self, before_epoch: float) -> Draw | None:
        """The next example, or None if it would be of epoch `before_epoch`."""
        while True:
            if self._output is None:
                if self._epoch >= before_epoch:
                    return None
                self._output = self._next_shard()
            elif self.taken < len(self._output):
                return self._output[self.taken]
            else:
                self._step, self.taken = self._step + 1, self.taken - len(self._output)
                self._offset, self._output = self._next_offset, None

    def _next_shard(self) -> list[Draw] | None:
        loaded = self.loader.take((self._epoch, self._step))
        if loaded is None:
            self._end_epoch()
            return None
        # A short trial should leave little unused, so look further ahead only as more is consumed.
        self._loads += 1
        self.loader.ask(
            (self._epoch, self._step + 1 + ahead) for ahead in range(min(self._loads, _SHARDS_AHEAD))
        )
        self.source.count_bad_rows(loaded.shard, loaded.encoded)
        if loaded.draws:
            self._empty_epochs = -1
        rank = self.rank if loaded.is_shared else Rank()
        self._next_offset = (self._offset + len(loaded.draws) * loaded.is_shared) % self.rank.total
        return loaded.draws[(rank.number - self._offset) % rank.total :: rank.total]

    def _end_epoch(self) -> None:
        self.loader.forget(lambda key: key[0] == self._epoch)
        self._epoch, self._step, self.taken = self._epoch + 1, 0, 0
        self._empty_epochs += 1
        # Ranks get other shards each epoch, so by now this one has very likely seen them all.
        if self._empty_epochs > _EMPTY_EPOCHS_PER_RANK * (self.rank.total - 1):
            raise self.source.bad_rows.empty()

    def _load(self, key: tuple[int, int]) -> _Loaded | None:
        epoch, step = key
        if (window := self._window_at(step)) is None:
            return None
        count = self.source.window(window).shards
        turn = self._turns(window)[step - self._first_steps[window]]
        shard = window, int(_shard_order(count, self.seed, epoch, window)[turn])
        encoded = self.source.load(shard)
        draws = self._unpack(self.source.name, encoded)
        order = _permutation(len(draws), self.seed, epoch, *shard, 1).tolist()
        return _Loaded(shard, encoded, [draws[index] for index in order], self._is_shared(count))

    def _window_at(self, step: int) -> int | None:
        firsts = self._first_steps
        with self._lock:
            while firsts[-1] <= step:
                if len(firsts) > 1 and self.source.window(len(firsts) - 2).last:
                    return None
                firsts.append(firsts[-1] + len(self._turns(len(firsts) - 1)))
        return bisect_right(firsts, step) - 1

    def _turns(self, window: int) -> range:
        """This rank's, in the order of a window's shards."""
        count, (number, total) = self.source.window(window).shards, self.rank
        return range(count) if self._is_shared(count) else range((number + window) % total, count, total)

    def _is_shared(self, shards: int) -> bool:
        return shards < MIN_SHARDS_PER_RANK * self.rank.total


def _permutation(length: int, *seeds: int) -> NDArray[np.intp]:
    # NumPy promises the same raw bits in every version, and makes no such promise of its shuffle.
    return np.argsort(np.random.PCG64(seeds).random_raw(length))


_shard_order = lru_cache(64)(_permutation)

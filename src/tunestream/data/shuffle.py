"""A shuffle buffer for one source, whose whole state is four integers.

Round r of an epoch loads chunk r: a few blocks from all over the source, with their examples shuffled.
Each chunk is emitted in slices over `BUFFERED_CHUNKS` rounds. A round's output is one slice of every buffered
chunk, shuffled again. The slices follow from the round's number, so a checkpoint stores no examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tunestream.data.encoded import Encoded
from tunestream.data.order import Shard, chunk_blocks
from tunestream.data.prefetch import Prefetcher
from tunestream.data.tokenised import Loaded, TokenisedSource

Draw = tuple[Any, ...]
"""An example not yet built: its length in tokens, then whatever the consumer needs to build it."""
Unpack = Callable[[str, list[Encoded]], list[Draw]]

BUFFERED_CHUNKS = 20
WARMUP_EXAMPLES = 48
"""While the buffer fills, at an epoch's start, each round emits this many examples of its own chunk.
So the first example waits for one chunk only, yet the first thousand come from 160 blocks."""
TRIAL_WARMUP_EXAMPLES = 8
"""About one from each block. A short run may end within the warm-up, and on a sorted file a classifier
learns nothing from many batches in a row out of the same eight blocks."""
_MAX_CHUNKS_AHEAD = 3
_CACHED_CHUNKS, _SLOW_SECONDS = 4, 0.05
_MIN_BLOCKS_PER_SHARD = 4


class Position(NamedTuple):
    epoch: int = 0
    round: int = 0
    taken: int = 0
    """From this round's output."""
    offset: int = 0
    """Where shards split the examples round-robin, how many the earlier rounds emitted, modulo the shards."""


class _Chunk(NamedTuple):
    blocks: list[Loaded]
    draws: list[Draw]


class ShuffleBuffer:
    def __init__(
        self,
        source: TokenisedSource,
        unpack: Unpack,
        seed: int,
        shard: Shard,
        epochs: int | None,
        warmup: int | None = None,
    ) -> None:
        self.source, self._warmup = source, warmup or WARMUP_EXAMPLES
        self.taken = 0
        """The consumer adds one when it has used what `peek` gave."""
        self._unpack, self._seed, self._epochs = unpack, seed % 2**64, epochs
        # Shards split the blocks, before tokenising. With few blocks some shards would get none,
        # so then each loads them all, and they split the examples round-robin.
        few = _MIN_BLOCKS_PER_SHARD * shard.count
        round_robin = shard.count > 1 and source.shard_reader.available(few) < few
        self._blocks_shard, self._examples_shard = (Shard(), shard) if round_robin else (shard, Shard())
        self._epoch = self._round = self._offset = 0
        self._chunks: dict[int, list[Draw]] = {}
        self._output: list[Draw] | None = None
        self._emitted, self._last_round = 0, False
        self._rounds_emitted = self._empty_epochs = 0
        self._cached_chunks, self._tokenised = 0, source.blocks_tokenised
        self.loader: Prefetcher[tuple[int, int], _Chunk | None] = Prefetcher(self._load_chunk)

    def position(self) -> Position:
        return Position(self._epoch, self._round, self.taken, self._offset)

    def start(self, position: Position) -> None:
        """Begin loading, and return at once."""
        self._epoch, self._round, self.taken, self._offset = position
        self._chunks, self._output = {}, None
        self.loader.forget(lambda _: True)
        # What came before this position is unknown, so its epoch can't count as empty.
        self._empty_epochs = -1 if self._round else 0
        if self._epoch != self._epochs:
            self.loader.ask((self._epoch, chunk) for chunk in _buffered_chunks(self._round))

    def peek(self, before_epoch: float) -> Draw | None:
        """The next example, or None if it would be of epoch `before_epoch`."""
        while True:
            if self._output is None:
                if self._epoch >= before_epoch:
                    return None
                self._output = self._emit()
            if self.taken < len(self._output):
                return self._output[self.taken]
            self._end_round()

    def _emit(self) -> list[Draw]:
        buffered = _buffered_chunks(self._round)
        self._last_round = False
        for number in buffered:
            if number not in self._chunks:
                self._take_chunk(number)
        self._chunks = {number: self._chunks[number] for number in buffered}
        self._prefetch()
        output: list[Draw] = []
        for number, draws in self._chunks.items():
            start = _emitted_before(self._round, number, len(draws), self._warmup)
            stop = (
                None
                if self._last_round
                else _emitted_before(self._round + 1, number, len(draws), self._warmup)
            )
            output += draws[start:stop]
        self._emitted = len(output)
        if output:
            self._empty_epochs = -1
        shard = self._examples_shard
        order = self._permutation(len(output), self._epoch, self._round, 0)
        return [output[index] for index in order[(shard.index - self._offset) % shard.count :: shard.count]]

    def _take_chunk(self, number: int) -> None:
        waited = self.loader.waited
        chunk = self.loader.take((self._epoch, number))
        tokenised, self._tokenised = self._tokenised, self.source.blocks_tokenised
        if tokenised != self._tokenised or self.loader.waited - waited > _SLOW_SECONDS:
            self._cached_chunks = 0
        self._cached_chunks += 1
        if chunk is None:
            self._last_round = True
        else:
            self.source.count_bad_rows(chunk.blocks)
        self._chunks[number] = chunk.draws if chunk else []

    def _prefetch(self) -> None:
        # A short trial should leave little unused, so prefetch further only as more is consumed.
        self._rounds_emitted += 1
        depth = min(_MAX_CHUNKS_AHEAD, 1 + self._rounds_emitted // 8)
        # Switching threads costs several times as much as loading a cached chunk, so don't prefetch those.
        if (
            self._cached_chunks > _CACHED_CHUNKS
            and self.source.reader.block_count
            and not self.source.is_remote
        ):
            depth = 0
        if not self._last_round:
            self.loader.ask((self._epoch, self._round + 1 + ahead) for ahead in range(depth))
            return
        self.loader.forget(lambda key: key[0] == self._epoch)
        if self._epoch + 1 != self._epochs:
            self.loader.ask((self._epoch + 1, ahead) for ahead in range(depth))

    def _end_round(self) -> None:
        self._offset = (self._offset + self._emitted) % self._examples_shard.count
        self._round, self.taken, self._output = self._round + 1, 0, None
        if self._last_round:
            self._epoch, self._round, self._chunks = self._epoch + 1, 0, {}
            self._empty_epochs += 1
            # Shards swap blocks each epoch, so by now this one has seen them all.
            if self._empty_epochs >= self._blocks_shard.count:
                raise self.source.bad_rows.empty()

    def _load_chunk(self, key: tuple[int, int]) -> _Chunk | None:
        epoch, number = key
        numbers = chunk_blocks(self.source.shard_reader, self._seed, epoch, number, self._blocks_shard)
        if not numbers:
            return None
        blocks = self.source.load(numbers)
        draws = self._unpack(self.source.name, [block.encoded for block in blocks])
        return _Chunk(blocks, [draws[index] for index in self._permutation(len(draws), epoch, number, 1)])

    def _permutation(self, length: int, *purpose: int) -> list[int]:
        # NumPy promises the same raw bits in every version, and makes no such promise of its shuffle.
        bits = np.random.PCG64([self._seed, self._blocks_shard.index, *purpose]).random_raw(length)
        order: list[int] = np.argsort(bits).tolist()
        return order


def _buffered_chunks(round_: int) -> range:
    return range(0 if round_ < 2 * BUFFERED_CHUNKS else round_ - BUFFERED_CHUNKS + 1, round_ + 1)


def _emitted_before(round_: int, chunk: int, size: int, warmup: int) -> int:
    if round_ <= chunk:
        return 0
    warmup = min(size, warmup) if chunk < BUFFERED_CHUNKS else 0
    rounds = min(BUFFERED_CHUNKS, max(0, round_ - max(chunk, BUFFERED_CHUNKS)))
    return warmup + (size - warmup) * rounds // BUFFERED_CHUNKS

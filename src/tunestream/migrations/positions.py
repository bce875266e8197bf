"""A position of release 0.1.0, as the same epoch and the same count of examples in today's order.

That release loaded a chunk of 8 blocks in each round, and gave it out in slices over 20 rounds.
"""

import logging
import math
import random
from collections.abc import Container, Sequence
from functools import cache
from itertools import count, pairwise
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from tunestream.data.encoded_source import EncodedSource
from tunestream.data.mix import MixState
from tunestream.data.shuffle import Position, Rank, Shuffle
from tunestream.migrations.blocks import block_edges, span_of

logger = logging.getLogger("tunestream")

STREAM_WARMUP, TRIAL_WARMUP = 48, 8
"""The examples that each of an epoch's first 20 rounds gave."""
_CHUNK_BLOCKS, _ROUNDS = 8, 20
_COUNTED_BLOCKS = 2048
"""A source with more is not tokenised to count its examples: its count comes from its tokens."""
_warned: WeakSet[EncodedSource] = WeakSet()


def converted(
    state: MixState, shuffles: Sequence[Shuffle], warmup: int, held: Container[int] = ()
) -> MixState:
    """`held` has the groups that are not trained on."""
    if shuffles[0].source not in _warned:
        _warned.add(shuffles[0].source)
        logger.warning(
            "This position was saved by release 0.1.0, which read the data in another order. It goes on in "
            "the same epoch after as many examples, so in that epoch some come twice and others not at all."
        )
    new = state[:1]
    for number, shuffle in enumerate(shuffles):
        tokens, *old = state[1 + 5 * number : 6 + 5 * number]
        new += [tokens, *_position(shuffle, tokens, warmup, held, *old)]
    return new


def _position(shuffle: Shuffle, tokens: int, warmup: int, held: Container[int], *old: int) -> Position:
    epoch, round_, taken, offset = old
    if not round_:
        return Position(epoch, 0, taken, offset)
    source, rank, span = shuffle.source, shuffle.rank, span_of(shuffle.source.reader)
    most = None
    if span is not None:
        span_blocks = math.ceil(span / (_CHUNK_BLOCKS * rank.total)) * _CHUNK_BLOCKS * rank.total
        most = (
            min(math.ceil(round_ * _CHUNK_BLOCKS * rank.total / span_blocks) * span_blocks, _COUNTED_BLOCKS)
            + 1
        )
    is_small = span is not None or source.window(0).size <= _COUNTED_BLOCKS << 15
    edges = block_edges(source.reader, most) if is_small else ()
    if not 0 < len(edges) <= _COUNTED_BLOCKS:
        return _estimated(shuffle, epoch, tokens, round_ * warmup + taken if round_ <= _ROUNDS else None)
    assert isinstance(edges, np.ndarray)
    sizes = _examples_by_block(source, edges, held, is_cut=len(edges) == most)
    is_shared = len(sizes) < 4 * rank.total  # Then the ranks took turns at the examples.
    reader, total = Rank() if is_shared else rank, 0
    for chunk in range(round_):
        size = int(
            sizes[_chunk_blocks(len(sizes), span or len(sizes), shuffle.seed, epoch, chunk, reader)].sum()
        )
        early = min(size, warmup) if chunk < _ROUNDS else 0
        total += early + (size - early) * min(_ROUNDS, max(0, round_ - max(chunk, _ROUNDS))) // _ROUNDS
    if is_shared:
        offset = (offset - total) % rank.total
        total = len(range((rank.number - offset) % rank.total, total, rank.total))
    return Position(epoch, 0, total + taken, offset)


def _estimated(shuffle: Shuffle, epoch: int, tokens: int, examples: int | None) -> Position:
    if examples is not None:
        return Position(epoch, 0, examples)
    first, window = shuffle.source.load((0, 0)), shuffle.source.window(0)
    shards = tokens / max(int(first.costs.sum()), 1)
    shards %= window.shards / shuffle.rank.total if window.last else math.inf
    return Position(epoch, int(shards), int(shards % 1 * len(first)))


def _examples_by_block(
    source: EncodedSource, edges: NDArray[np.int64], held: Container[int], is_cut: bool
) -> NDArray[np.int64]:
    sizes = np.zeros(len(edges), np.int64)
    for number in count():
        window = source.window(number)
        for shard in range(window.shards):
            encoded = source.load((number, shard))
            kept = np.array([group not in held for group in encoded.groups.tolist()], np.bool_)
            np.add.at(sizes, np.searchsorted(edges, encoded.places[encoded.rows[kept]], "right") - 1, 1)
        if window.last or (is_cut and sizes[-1]):
            break
    return sizes[:-1] if is_cut else sizes


def _chunk_blocks(blocks: int, span: int, seed: int, epoch: int, chunk: int, rank: Rank) -> list[int]:
    chunks_in_span = math.ceil(span / (_CHUNK_BLOCKS * rank.total))
    span_blocks = chunks_in_span * _CHUNK_BLOCKS * rank.total
    span, chunk = divmod(chunk, chunks_in_span)
    start = span * span_blocks
    mine = range(start + (rank.number + epoch) % rank.total, min(blocks, start + span_blocks), rank.total)
    rng, stride = random.Random(f"{seed} {epoch} {span} {rank.number}"), 1
    if len(mine) > _CHUNK_BLOCKS:
        strides = [_any_stride(len(mine), rng) for _ in range(min(len(mine), 64))]
        stride = min(strides, key=lambda stride: _unevenness(len(mine), stride))
    first = int(rng.random() * len(mine))
    indices = range(len(mine))[chunk * _CHUNK_BLOCKS : (chunk + 1) * _CHUNK_BLOCKS]
    return [mine[(first + index * stride) % len(mine)] for index in indices]


def _any_stride(blocks: int, rng: random.Random) -> int:
    while math.gcd(stride := int(rng.random() * blocks), blocks) != 1:
        pass
    return stride


@cache
def _unevenness(blocks: int, stride: int) -> int:
    total = 0
    for steps, weight in ((8, 1), (160, 80)):
        indices = sorted(step * stride % blocks for step in range(min(steps, blocks)))
        total += weight * max(after - before for before, after in pairwise([*indices, blocks]))
    return total

"""Which blocks are read when. Any run of consecutive reads is spread evenly over the source."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from tunestream.data.shard_reader import ShardReader

CHUNK_BLOCKS = 8
"""The blocks in a chunk, which is tokenised in one call and enters the shuffle buffer as a whole."""
_STRIDES_TRIED = 64


@dataclass(frozen=True)
class Shard:
    """This reader's place among all the DataLoader workers of all ranks."""

    index: int = 0
    count: int = 1


def chunk_blocks(shard_reader: ShardReader, seed: int, epoch: int, chunk: int, shard: Shard) -> list[int]:
    """The blocks of chunk number `chunk` in an epoch; none where the epoch has ended."""
    # A source that can't seek is shuffled one span after another; any other is a single span.
    chunks_in_span = math.ceil(shard_reader.span / (CHUNK_BLOCKS * shard.count))
    span_blocks = chunks_in_span * CHUNK_BLOCKS * shard.count
    span, chunk = divmod(chunk, chunks_in_span)
    start = span * span_blocks
    mine = range(
        start + (shard.index + epoch) % shard.count, shard_reader.available(start + span_blocks), shard.count
    )
    first, stride = _start_and_stride(len(mine), f"{seed} {epoch} {span} {shard.index}")
    indices = range(len(mine))[chunk * CHUNK_BLOCKS : (chunk + 1) * CHUNK_BLOCKS]
    return [mine[(first + index * stride) % len(mine)] for index in indices]


def stratified_sample(count: int, wanted: int) -> list[int]:
    """`wanted` of `count` blocks, or all of them. No seed: samples are the same in every study."""
    if count <= wanted:
        return list(range(count))
    # One from each stratum, at a random offset, since a file may repeat with the strata's own period.
    rng = random.Random(0)
    edges = [stratum * count // wanted for stratum in range(wanted + 1)]
    return [edges[i] + int(rng.random() * (edges[i + 1] - edges[i])) for i in range(wanted)]


@lru_cache(maxsize=64)
def _start_and_stride(count: int, seed: str) -> tuple[int, int]:
    """A start and a stride that visit each of `count` places once, in constant memory.

    A random permutation leaves gaps: 160 random blocks of a file sorted into 77 labels miss about 11.
    A good stride leaves gaps of nearly equal size, so this takes the best of a few dozen.
    """
    rng = random.Random(seed)
    if count <= CHUNK_BLOCKS:
        return int(rng.random() * count), 1
    strides = [_any_stride(count, rng) for _ in range(min(count, _STRIDES_TRIED))]
    return int(rng.random() * count), min(strides, key=lambda stride: _unevenness(count, stride))


def _any_stride(count: int, rng: random.Random) -> int:
    while math.gcd(stride := int(rng.random() * count), count) != 1:
        pass
    return stride


def _unevenness(count: int, stride: int) -> int:
    """A weighted sum of the widest gaps after one chunk and, weighing most, after the buffer's warm-up."""
    total = 0
    for steps, weight in ((8, 1), (160, 80)):
        indices = sorted(step * stride % count for step in range(min(steps, count)))
        total += weight * max(after - before for before, after in pairwise([*indices, count]))
    return total

"""Which blocks are read when. Any stretch of the order is spread evenly over the source."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from tunestream.data.shard_reader import ShardReader

DECK_BLOCKS = 8
"""Blocks that are tokenised in one call, and shuffled into one deck."""
_STRIDES_TRIED = 64


@dataclass(frozen=True)
class Shard:
    """This reader's place among all the DataLoader workers of all ranks."""

    index: int = 0
    count: int = 1


def deck_blocks(tape: ShardReader, seed: int, epoch: int, deck: int, shard: Shard) -> list[int]:
    """The blocks of an epoch's `deck`th deck; none where the epoch has ended."""
    # A source that can't seek is shuffled one span after another; any other is a single span.
    decks_in_span = math.ceil(tape.span / (DECK_BLOCKS * shard.count))
    span_blocks = decks_in_span * DECK_BLOCKS * shard.count
    span, deck = divmod(deck, decks_in_span)
    start = span * span_blocks
    mine = range(start + (shard.index + epoch) % shard.count, tape.reach(start + span_blocks), shard.count)
    first, stride = _walk(len(mine), f"{seed} {epoch} {span} {shard.index}")
    places = range(len(mine))[deck * DECK_BLOCKS : (deck + 1) * DECK_BLOCKS]
    return [mine[(first + place * stride) % len(mine)] for place in places]


def spread(count: int, wanted: int) -> list[int]:
    """`wanted` of `count` blocks, or all of them. No seed: samples are the same in every study."""
    if count <= wanted:
        return list(range(count))
    # One from each stretch, at an uneven place, since a file may repeat with the stretches' own period.
    rng = random.Random(0)
    edges = [stretch * count // wanted for stretch in range(wanted + 1)]
    return [edges[i] + int(rng.random() * (edges[i + 1] - edges[i])) for i in range(wanted)]


@lru_cache(maxsize=64)
def _walk(count: int, seed: str) -> tuple[int, int]:
    """A start and a stride that visit each of `count` places once, in constant memory.

    A random permutation leaves gaps: 160 random blocks of a file sorted into 77 labels miss about 11.
    A good stride leaves gaps of nearly equal size, so this takes the best of a few dozen.
    """
    rng = random.Random(seed)
    if count <= DECK_BLOCKS:
        return int(rng.random() * count), 1
    strides = [_any_stride(count, rng) for _ in range(min(count, _STRIDES_TRIED))]
    return int(rng.random() * count), min(strides, key=lambda stride: _unevenness(count, stride))


def _any_stride(count: int, rng: random.Random) -> int:
    while math.gcd(stride := int(rng.random() * count), count) != 1:
        pass
    return stride


def _unevenness(count: int, stride: int) -> int:
    """The widest gaps after one deck and after an opening, the latter weighing most."""
    total = 0
    for steps, weight in ((8, 1), (160, 80)):
        places = sorted(step * stride % count for step in range(min(steps, count)))
        total += weight * max(after - before for before, after in pairwise([*places, count]))
    return total

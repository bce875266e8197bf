"""A source's size in rows, examples and cost, counted or estimated from a sample of its shards."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tunestream.data.encoded import LINKS, Encoded
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.examples import Example


class Extent(NamedTuple):
    """A source whose `Reader.bulk` is up to `whole` is read whole, and of any other about `sample`."""

    whole: int
    sample: int


class Overlap:
    """Finds a set's examples in another: by group or by content, since sources may be grouped differently."""

    def __init__(self, shards: Iterable[Encoded]) -> None:
        self._hashes = {each for shard in shards for each in (*shard.groups.tolist(), *shard.digests())}

    def __contains__(self, example: Example) -> bool:
        return bool(self._hashes) and not self._hashes.isdisjoint((example.group, example.digest))

    def indices(self, shard: Encoded) -> list[int]:
        pairs = zip(shard.groups.tolist(), shard.digests(), strict=True) if self._hashes else ()
        return [index for index, pair in enumerate(pairs) if not self._hashes.isdisjoint(pair)]


@dataclass(frozen=True)
class Survey:
    name: str
    shards: list[Encoded]
    whole: bool
    """Whether they are all its shards, and so its counts are exact."""
    sized: bool
    """If not, the source's size is unknown, and the counts cover only the part that was read."""
    everywhere: bool
    """If not, the sample is of the start of a stream."""
    scale: float

    def sampled(self, groups: Container[int] | None = None) -> list[Any]:
        """Its examples in file order: all, or those of `groups`."""
        return [example for _, example in self.numbered(groups)]

    def numbered(self, groups: Container[int] | None = None) -> Iterator[tuple[int, Any]]:
        """As `sampled`, each after its row's number among these rows, from 1."""
        places = np.concatenate([shard.places for shard in self.shards])
        numbers = np.argsort(np.argsort(places, kind="stable")) + 1
        found, first = [], 0
        for at, shard in enumerate(self.shards):
            pairs = enumerate(zip(numbers[first + shard.rows].tolist(), shard.groups.tolist(), strict=True))
            found += [(row, at, index) for index, (row, group) in pairs if groups is None or group in groups]
            first += len(shard.places)
        return ((row, self.shards[at].example(index, self.name)) for row, at, index in sorted(found))

    def matching(self, overlap: Overlap) -> list[Any]:
        return [shard.example(index, self.name) for shard in self.shards for index in overlap.indices(shard)]

    def groups(self) -> Counter[int]:
        return Counter(group for shard in self.shards for group in shard.groups.tolist())

    def links(self) -> Iterator[tuple[int, int]]:
        """Each link, after the group of its example."""
        for shard in (shard for shard in self.shards if LINKS in shard.columns):
            for group, links in zip(shard.groups.tolist(), shard.columns[LINKS].to_pylist(), strict=True):
                yield from ((group, link) for link in links)

    def labelled(self) -> Iterator[tuple[int, str]]:
        """Each example's group and label, if it has one."""
        for shard in self.shards:
            yield from zip(shard.groups.tolist(), shard.labels or (), strict=False)

    @property
    def rows(self) -> int:
        return round(self.scale * sum(len(shard.places) for shard in self.shards))

    @property
    def examples(self) -> int:
        return round(self.scale * sum(map(len, self.shards)))

    @property
    def cost(self) -> int:
        return round(self.scale * sum(int(shard.costs.sum()) for shard in self.shards))


def survey(source: EncodedSource, extent: Extent, size: int | None = None) -> Survey:
    """`size` is that of all its records in bytes, where they were counted."""
    size = size or source.reader.origin.size
    windows = [source.window(0)]
    bulk = partial(source.reader.bulk, windows)
    while not windows[-1].last and bulk() <= extent.whole:
        windows.append(source.window(len(windows)))
    known = [(at, number) for at, window in enumerate(windows) for number in range(window.shards)]
    everywhere = windows[-1].last
    whole = everywhere and bulk() <= extent.whole
    wanted = len(known) if whole else max(1, round(len(known) * extent.sample / bulk()))
    # No seed: the sample is the same in every study.
    chosen = [known[step * len(known) // wanted] for step in range(wanted)]
    shards = source.load_many(chosen)
    for shard, encoded in zip(chosen, shards, strict=True):
        source.bad_rows.record(shard, encoded)
    source.count_bad_rows(chosen[0], shards[0])
    if not any(map(len, shards)):
        # A narrow filter may keep nothing of a sample, so double the sample until it has an example.
        if whole:
            raise source.bad_rows.empty()
        return survey(source, Extent(2 * extent.whole, 2 * extent.sample), size)
    unread = max(1, size / sum(window.size for window in windows)) if size and not everywhere else 1
    return Survey(
        source.name, shards, whole, everywhere or bool(size), everywhere, unread * len(known) / wanted
    )


def shares_of(weights: Sequence[float | None], sizes: Sequence[int | None]) -> list[float]:
    """By weight, where a missing one is 1. With none above zero, by size: a source of unknown size
    gets an equal share, and the others divide the rest."""
    if any(weights):
        amounts = [1.0 if weight is None else weight for weight in weights]
    else:
        known = [size for weight, size in zip(weights, sizes, strict=True) if weight is None and size]
        mean = sum(known) / len(known) if known else 1.0
        amounts = [0.0 if weight == 0 else size or mean for weight, size in zip(weights, sizes, strict=True)]
    return [amount / sum(amounts) for amount in amounts]

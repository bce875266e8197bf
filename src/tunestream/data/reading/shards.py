"""Several files as one part."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import ceil

from tunestream.data.reading.files import File
from tunestream.data.reading.limits import DEAR_DOWNLOAD_BYTES, HELD_BYTES, HELD_DOWNLOAD_BYTES
from tunestream.data.reading.pieces import Indexed, Part, Piece, Pieces, Sequential, hold, in_memory, join

log = logging.getLogger("tunestream")

_OPENED_AT_ONCE = 32
_KEPT_OPEN = 256
# Reading a whole file for one block is bearable up to this size.
_SMALL_FILE_BYTES = 1 << 20


def join_files(files: Sequence[File], open_file: Callable[[File], Part]) -> Part:
    """With random access if the files allow it, or are small enough to hold."""
    files = _without_empty_shards(files)
    limit = HELD_DOWNLOAD_BYTES if files[0].remote else HELD_BYTES
    if len(files) == 1:
        return _hold(open_file(files[0]), files, limit)
    if len(files) <= _OPENED_AT_ONCE:
        with ThreadPoolExecutor(8 if files[0].remote else 1) as pool:
            part = _chain(list(pool.map(open_file, files)))
    else:
        part = _by_estimate(files, open_file)
    return _hold(replace(part, format=f"{part.format}, {len(files)} files"), files, limit)


def _hold(part: Part, files: Sequence[File], limit: int) -> Part:
    sizes = [file.size for file in files]
    if None in sizes:
        return hold(part, limit)
    stored = sum(filter(None, sizes))
    if isinstance(part, Indexed) and part.dear and stored > DEAR_DOWNLOAD_BYTES:
        return Sequential(part.format, part.size, part.pieces)
    return hold(part) if stored <= limit else part


def _without_empty_shards(files: Sequence[File]) -> Sequence[File]:
    """Spark and its kin write an empty file for a partition with no rows."""
    filled = [file for file in files if file.size != 0]
    if filled and len(filled) < len(files):
        first = next(file for file in files if file.size == 0)
        log.warning("Left out %d empty file(s), such as %s.", len(files) - len(filled), first.name)
    return filled or files[:1]


def _chain(parts: Sequence[Part]) -> Part:
    format = " and ".join(dict.fromkeys(part.format for part in parts))
    sizes = [part.size for part in parts if part.size is not None]
    indexed = [part for part in parts if isinstance(part, Indexed)]
    if len(indexed) < len(parts):

        def replay() -> Pieces:
            for part in parts:
                yield from part.pieces()

        return Sequential(format, sum(sizes) if len(sizes) == len(parts) else None, replay)
    starts = [0, *accumulate(part.count for part in indexed)]

    def piece(index: int) -> Piece:
        number = bisect_right(starts, index) - 1
        return indexed[number].piece(index - starts[number])

    return Indexed(format, sum(sizes), starts[-1], piece, dear=any(part.dear for part in indexed))


def _by_estimate(files: Sequence[File], open_file: Callable[[File], Part]) -> Part:
    """Opens the largest file only, and gives the others room for blocks in proportion to their sizes."""
    largest = max(files, key=lambda file: file.size or 0)
    small = (largest.size or 0) <= _SMALL_FILE_BYTES
    probe = hold(open_file(largest)) if small else open_file(largest)
    shares = [(file.size or 0) / (largest.size or 1) for file in files]
    size = probe.size and round(probe.size * sum(shares))
    if isinstance(probe, Sequential) or (probe.held and not small):

        def replay() -> Pieces:
            for file in files:
                yield from open_file(file).pieces()

        return Sequential(probe.format, size, replay)
    starts = [0, *accumulate(max(ceil(probe.count * share), 1) for share in shares)]

    @lru_cache(_KEPT_OPEN if not probe.held else max(HELD_BYTES // max(probe.size, 1), 1))
    def opened(number: int) -> Indexed:
        part = open_file(files[number])
        return part if isinstance(part, Indexed) else in_memory(part.format, list(part.pieces()))

    def piece(index: int) -> Piece:
        number = bisect_right(starts, index) - 1
        part, slot, slots = opened(number), index - starts[number], starts[number + 1] - starts[number]
        inner = range(slot * part.count // slots, (slot + 1) * part.count // slots)
        return join([part.piece(at) for at in inner])

    return Indexed(probe.format, size or 0, starts[-1], piece, dear=probe.dear)

"""Cheap evidence of which data a source is, by which a resumed study refuses other data.

Small data is hashed whole and large data in places. The token cache doesn't rely on this.
"""

from collections.abc import Callable, Sequence
from contextlib import closing

import xxhash

from tunestream.data.reading.files import File
from tunestream.data.reading.limits import BLOCK_BYTES, HELD_BYTES, HELD_DOWNLOAD_BYTES
from tunestream.data.reading.pieces import Indexed, Part, digest_of

Opened = tuple[Part, Callable[[], str | None]]
"""A source's blocks, and how to get its fingerprint."""

_PLACES = 64


def of_files(files: Sequence[File]) -> str:
    remote = files[0].remote
    sizes = [file.size for file in files]
    state = xxhash.xxh3_128(repr(sizes).encode())
    if None not in sizes and sum(filter(None, sizes)) <= (HELD_DOWNLOAD_BYTES if remote else HELD_BYTES):
        for file in files:
            with closing(file.chunks()) as chunks:
                for chunk in chunks:
                    state.update(chunk)
        return state.hexdigest()
    places = _PLACES // 16 if remote else _PLACES
    state.update(repr([file.version for file in files]).encode())
    for file in (files[at] for at in _spread(len(files), places)):
        if file.seekable and file.size:
            for start in _spread(max(file.size - BLOCK_BYTES, 0) + 1, max(places // len(files), 2)):
                state.update(file.read(start, start + BLOCK_BYTES))
        else:
            state.update(file.head(BLOCK_BYTES))
    return state.hexdigest()


def of_blocks(part: Indexed) -> str | None:
    indices = _spread(part.count, part.count if part.size <= HELD_BYTES else _PLACES)
    return digest_of(str(part.size), *(part.piece(index).digest for index in indices))


def _spread(count: int, most: int) -> Sequence[int]:
    """Up to `most` indices, evenly from the first to the last."""
    return range(count) if count <= most else [at * (count - 1) // (most - 1) for at in range(most)]

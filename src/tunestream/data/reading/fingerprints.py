"""Cheap evidence of which data a source is, by which a resumed study refuses other data.

Small data is hashed whole and large data in places. The token cache doesn't rely on this.
Studies store fingerprints and later releases must accept them, so they depend on no version of Python
or of a library, on no path, and on no constant that may be tuned.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import xxhash

from tunestream.data.reading.files import File
from tunestream.data.reading.pieces import Part, digest_of

Opened = tuple[Part, Callable[[], str | None]]
"""A source's blocks, and how to get its fingerprint."""

_PLACES, _PLACE_BYTES, _BATCH_ROWS = 64, 16 << 10, 256
_WHOLE_BYTES, _WHOLE_DOWNLOAD_BYTES = 64 << 20, 8 << 20


def of_files(files: Sequence[File]) -> str:
    remote = files[0].remote
    sizes = [file.size for file in files]
    state = xxhash.xxh3_128(repr(sizes).encode())
    if None not in sizes and sum(filter(None, sizes)) <= (_WHOLE_DOWNLOAD_BYTES if remote else _WHOLE_BYTES):
        for file in files:
            with closing(file.chunks()) as chunks:
                for chunk in chunks:
                    state.update(chunk)
        return state.hexdigest()
    places = _PLACES // 16 if remote else _PLACES
    state.update(repr([file.version for file in files]).encode())
    for file in (files[at] for at in _spread(len(files), places)):
        if file.seekable and file.size:
            for start in _spread(max(file.size - _PLACE_BYTES, 0) + 1, max(places // len(files), 2)):
                state.update(file.read(start, start + _PLACE_BYTES))
        else:
            state.update(file.head(_PLACE_BYTES))
    return state.hexdigest()


def of_rows(length: int, take: Callable[[int, int], Mapping[str, list[Any]]]) -> str | None:
    """`take(start, stop)` gives the columns of those rows."""
    batches = _spread(-(-length // _BATCH_ROWS), _PLACES)
    columns = (take(batch * _BATCH_ROWS, (batch + 1) * _BATCH_ROWS) for batch in batches)
    return digest_of(str(length), *(digest_of(json.dumps(dict(each), default=str)) for each in columns))


def _spread(count: int, most: int) -> Sequence[int]:
    """Up to `most` indices, evenly from the first to the last."""
    return range(count) if count <= most else [at * (count - 1) // (most - 1) for at in range(most)]

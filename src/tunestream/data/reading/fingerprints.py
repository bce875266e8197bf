"""Hashes of a source's content, by which a resumed study refuses other data.

Studies store them and later releases must accept them, so they depend on no version of Python or of a
library, on no path, and on no constant that may be tuned.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from tunestream.data.reading.files import File

_PLACES, _PLACE_BYTES, _BATCH_ROWS = 64, 16 << 10, 256
_WHOLE_BYTES, _WHOLE_DOWNLOAD_BYTES, _UNVERSIONED_DOWNLOAD_BYTES = 64 << 20, 8 << 20, 256 << 20


def of_files(files: Sequence[File]) -> str:
    """A quick hash: small data is hashed whole, and large data in places."""
    remote, sizes = files[0].remote, [file.size for file in files]
    if fits(files) if remote else _size(files) <= _WHOLE_BYTES:
        return _of_bytes(files)
    state, places = xxhash.xxh3_128(repr(sizes).encode()), _PLACES // 16 if remote else _PLACES
    state.update(repr([file.version for file in files]).encode())
    for file in (files[at] for at in _spread(len(files), places)):
        if file.seekable and file.size:
            for start in _spread(max(file.size - _PLACE_BYTES, 0) + 1, max(places // len(files), 2)):
                state.update(file.read(start, start + _PLACE_BYTES))
        else:
            state.update(file.read(0, _PLACE_BYTES))
    return state.hexdigest()


def of_content(files: Sequence[File]) -> str:
    """A hash of every byte. Remote files are known by their ETags instead, and huge ones by their dates."""
    if all(file.version for file in files):
        return of_files(files)
    if files[0].remote and _size(files) > _UNVERSIONED_DOWNLOAD_BYTES:
        return digest_of(of_files(files), repr([file.stamp() for file in files]))
    return _of_bytes(files)


def fits(files: Sequence[File]) -> bool:
    """Whether remote files are small enough for even the quick hash to cover them whole."""
    return all(file.size is not None for file in files) and _size(files) <= _WHOLE_DOWNLOAD_BYTES


def _size(files: Sequence[File]) -> int:
    return sum(file.size or 0 for file in files)


def _of_bytes(files: Sequence[File]) -> str:
    state = xxhash.xxh3_128(repr([file.size for file in files]).encode())
    for file in files:
        for chunk in file.chunks():
            state.update(chunk)
    return state.hexdigest()


def of_output(rows: Sequence[Any]) -> str:
    """Of what a source's functions returned."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return sorted(([str(key), plain(item)] for key, item in value.items()), key=lambda pair: pair[0])
        if isinstance(value, list | tuple) or hasattr(value, "tolist"):
            return plain(value.tolist()) if hasattr(value, "tolist") else list(map(plain, value))
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        return value if isinstance(value, str) else re.sub(r" at 0x\w+", "", str(value))

    return digest_of(json.dumps([plain(row) if isinstance(row, Mapping) else None for row in rows]))[:16]


def of_rows(dataset: Any, most: int = _PLACES) -> str:
    """Of up to `most` batches from all over a `Dataset`, as JSON."""
    stored = dataset.with_format("arrow")
    starts = (batch * _BATCH_ROWS for batch in _spread(-(-len(dataset) // _BATCH_ROWS), most))
    batches = (json.dumps(stored[start : start + _BATCH_ROWS].to_pydict(), default=str) for start in starts)
    return digest_of(str(len(dataset)), *map(digest_of, batches))


def digest_of(*items: str) -> str:
    state = xxhash.xxh3_128()
    for item in items:
        data = item.encode(errors="surrogatepass")
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.hexdigest()


def _spread(count: int, most: int) -> Sequence[int]:
    """Up to `most` indices, evenly from the first to the last."""
    return range(count) if count <= most else [at * (count - 1) // (most - 1) for at in range(most)]

"""Hashes of a source's content, by which a resumed study refuses other data.

Studies store them and later releases must accept them, so they depend on no version of Python or of a
library, on no path, and on no constant that may be tuned.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xxhash

from tunestream.data.reading.files import File

_PLACES, _PLACE_BYTES, _BATCH_ROWS = 64, 16 << 10, 256
_WHOLE_BYTES, _WHOLE_DOWNLOAD_BYTES, _SECOND_DOWNLOAD_BYTES = 64 << 20, 8 << 20, 256 << 20


def of_files(files: Sequence[File], whole_bytes: float = _WHOLE_BYTES) -> str:
    """Small data is hashed whole, and large data in places."""
    remote = files[0].remote
    sizes = [file.size for file in files]
    state = xxhash.xxh3_128(repr(sizes).encode())
    if fits(files) if remote else sum(filter(None, sizes)) <= whole_bytes:
        for file in files:
            for chunk in file.chunks():
                state.update(chunk)
        return state.hexdigest()
    places = _PLACES // 16 if remote else _PLACES
    state.update(repr([file.version for file in files]).encode())
    for file in (files[at] for at in _spread(len(files), places)):
        if file.seekable and file.size:
            for start in _spread(max(file.size - _PLACE_BYTES, 0) + 1, max(places // len(files), 2)):
                state.update(file.read(start, start + _PLACE_BYTES))
        else:
            state.update(file.read(0, _PLACE_BYTES))
    return state.hexdigest()


def of_content(files: Sequence[File]) -> str:
    """Every byte of local files. A large remote source has its sizes, its ETags and a few samples."""
    return of_files(files, float("inf"))


def fits(files: Sequence[File]) -> bool:
    """Whether remote files are small enough to be hashed whole."""
    sizes = [file.size for file in files]
    return None not in sizes and sum(filter(None, sizes)) <= _WHOLE_DOWNLOAD_BYTES


def of_download(files: Sequence[File]) -> str | None:
    """Of large remote files that have no ETags: their bytes, and past a limit their dates."""
    if not files[0].remote or fits(files) or all(file.version for file in files):
        return None
    state, size = xxhash.xxh3_128(), 0
    for chunk in (chunk for file in files for chunk in file.chunks()):
        state.update(chunk[: _SECOND_DOWNLOAD_BYTES - size])
        if (size := size + len(chunk)) > _SECOND_DOWNLOAD_BYTES:
            state.update(repr([file.stamp() for file in files]).encode())
            break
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


def of_rows(length: int, take: Callable[[int, int], Mapping[str, list[Any]]], most: int = _PLACES) -> str:
    """`take(start, stop)` gives the columns of those rows. Up to `most` batches of them are hashed."""
    batches = _spread(-(-length // _BATCH_ROWS), most)
    columns = (take(batch * _BATCH_ROWS, (batch + 1) * _BATCH_ROWS) for batch in batches)
    return digest_of(str(length), *(digest_of(json.dumps(dict(each), default=str)) for each in columns))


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

"""Where the blocks of release 0.1.0 began, as places among today's records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, islice
from math import ceil
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tunestream.data.reading.json_files import JSON_LINES
from tunestream.data.reading.json_rows import DECODER
from tunestream.data.reading.prose import TEXT
from tunestream.data.reading.records import Part, rows_of
from tunestream.data.reading.tables import ARROW, PARQUET
from tunestream.data.reading.text import UTF8, WINDOWS, chunks_of, reading
from tunestream.data.rows import FILE_STRIDE
from tunestream.data.shards.reader import Mode, Reader

_BLOCK_BYTES, _BLOCK_ROWS, _HEAD_BYTES = 16 << 10, 64, 256 << 10
_HELD_BYTES, _HELD_DOWNLOAD_BYTES, _DEAR_DOWNLOAD_BYTES = 64 << 20, 8 << 20, 128 << 20
_OPENED_AT_ONCE, _FILE_SPAN = 32, 1024


def span_of(reader: Reader) -> int | None:
    """How many blocks were shuffled together, or None for all."""
    origin = reader.origin
    if origin.size is None or origin.format.endswith("read by datasets"):
        return 1
    stored = sum(file.size or 0 for file in origin.files)
    if origin.remote and origin.format.startswith(PARQUET):
        return _FILE_SPAN if stored > _DEAR_DOWNLOAD_BYTES else None
    is_held = origin.size <= _HELD_BYTES and stored <= (
        _HELD_DOWNLOAD_BYTES if origin.remote else _HELD_BYTES
    )
    return None if is_held or _could_seek(origin.part(0)) else _FILE_SPAN


def block_edges(reader: Reader, most: int | None) -> NDArray[np.int64]:
    """The first place of each block, or of the first `most`."""
    origin, in_bytes = reader.origin, reader.mode == Mode.RANGES
    if origin.format.endswith("read by datasets"):
        return np.fromiter(islice(_filled(_row_sizes(origin.in_order())), most), np.int64)
    sizes = [file.size or 0 for file in origin.files]

    def edges(number: int) -> Iterable[int]:
        found: Iterable[int] = _edges(origin.part(number), in_bytes)
        if origin.count > _OPENED_AT_ONCE and most is None:
            # Each of many files had slots for blocks, in proportion to the largest file's.
            own, slots = [*found, FILE_STRIDE - 1], max(ceil(largest * sizes[number] / max(sizes)), 1)
            found = (own[slot * (len(own) - 1) // slots] for slot in range(slots))
        return (number * FILE_STRIDE + edge for edge in found)

    is_many = origin.count > _OPENED_AT_ONCE and most is None
    largest = len(list(_edges(origin.part(sizes.index(max(sizes))), in_bytes))) if is_many else 0
    return np.fromiter(islice(chain.from_iterable(map(edges, range(origin.count))), most), np.int64)


def _could_seek(part: Part) -> bool:
    if part.format.startswith((JSON_LINES, "CSV", "TSV", TEXT)):
        return bool(part.file and part.file.seekable) and part.encoding in (UTF8, WINDOWS)
    return not part.format.startswith("JSON")


def _edges(part: Part, in_bytes: bool) -> Iterator[int]:
    if part.format.startswith(TEXT):
        yield from (place for table in part.tables() for place in table["place"].to_pylist())
    elif part.format.startswith((PARQUET, ARROW, "Dataset")):
        yield from _by_rows(part)
    elif part.file and part.format.startswith((JSON_LINES, "CSV", "TSV")):
        yield from _by_bytes(part, in_bytes)
    elif part.file and part.format.startswith(("JSON array", "JSON objects")):
        yield from _filled(_element_sizes(part))
    else:
        yield from _filled(_row_sizes(part.tables()))


def _by_bytes(part: Part, in_bytes: bool) -> Iterator[int]:
    """A block had the records that started in one of a file's windows, which were all of one size."""
    assert part.file
    file = part.file
    chunks = file.chunks if part.encoding in (UTF8, WINDOWS) else partial(chunks_of, file, part.encoding)
    head = next(chunks())[:_HEAD_BYTES]
    newline = b"\n" if b"\n" in head else b"\r"
    start, record_bytes = 0, len(head) / (head.count(newline) + 1)
    if not part.format.startswith(JSON_LINES):
        with closing(part.tables()) as tables:
            lines = next(tables)["place"].to_pylist()[:200]
        stored = head.splitlines(keepends=True)
        start = sum(map(len, stored[: lines[0] - 1]))
        record_bytes = len(head) / len(stored) * (lines[-1] - lines[0] + 1) / len(lines)
    step = min(1 << max(int(_BLOCK_ROWS * record_bytes).bit_length() - 1, 8), _BLOCK_BYTES)
    if in_bytes:
        yield from range(0, file.size or 0, step)
        return
    offset, line, previous, is_seekable = 0, 1, None, _could_seek(part)
    # A file that could not seek had no empty blocks.
    for chunk in chunks():
        # The first line that starts at `low` or later follows the first line end at `low - 1` or later.
        ends = offset + np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord(newline))
        first = start + max(ceil((offset + 1 - start) / step), 1) * step
        lows = np.arange(
            first, min(offset + len(chunk) + 1, (is_seekable and file.size) or FILE_STRIDE), step
        )
        for edge in [0] * (not offset) + (line + np.searchsorted(ends, lows - 1) + 1).tolist():
            if previous is not None and (is_seekable or edge != previous):
                yield previous
            previous = edge
        offset, line = offset + len(chunk), line + len(ends)
    if previous is not None and (is_seekable or previous < line + (not chunk.endswith(newline))):
        yield previous


def _by_rows(part: Part) -> Iterator[int]:
    """A block had a fixed number of rows, of one row group."""
    if part.file:
        with part.file.open() as stream:
            metadata = pq.read_metadata(stream)
        lengths = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    else:
        lengths = [sum(map(len, part.tables()))]
    with closing(part.tables()) as tables:
        sample = [
            row for table in islice(tables, 1) for _, row in rows_of(table[: min(lengths[0], _BLOCK_ROWS)])
        ]
    row_bytes = 16 + _text_size(sample, 8) // max(len(sample), 1)
    step, first = min(1 << max((_BLOCK_BYTES // row_bytes).bit_length() - 1, 0), _BLOCK_ROWS), 1
    for length in lengths:
        yield from range(first, first + length, step)
        first += length


def _filled(sizes: Iterable[tuple[int, int]]) -> Iterator[int]:
    """A block ended once it was full. `sizes` has each row's place and bytes."""
    rows = size = 0
    for place, more in sizes:
        if not rows:
            yield place
        rows, size = rows + 1, size + more
        if size >= _BLOCK_BYTES or rows == _BLOCK_ROWS:
            rows = size = 0


def _row_sizes(tables: Iterable[Any]) -> Iterator[tuple[int, int]]:
    return ((place, 16 + _text_size(row, 8)) for table in tables for place, row in rows_of(table))


def _element_sizes(part: Part) -> Iterator[tuple[int, int]]:
    """Of a JSON array as it is stored, each with the space before it and the comma after."""
    assert part.file
    with reading(part.file, part.encoding) as stream:
        text = stream.read(_HELD_BYTES)
    key = re.search(r'under "(?:.*\.)?(.*?)"', part.format)
    opening = re.search(
        rf'"{re.escape(key[1])}"\s*:\s*\[' if key else r"\[" if "array" in part.format else "", text
    )
    start, gap, comma = opening.end() if opening else 0, re.compile(r"\s*"), re.compile(r"(?:\s*,)?")
    for number in range(1, len(text)):
        try:
            stop = DECODER.raw_decode(text, gap.match(text, start).end())[1]  # type: ignore[union-attr]
        except ValueError:
            return
        stop = comma.match(text, stop).end()  # type: ignore[union-attr]
        yield number, len(text[start:stop].encode())
        start = stop


def _text_size(value: Any, depth: int) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if depth and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return sum(_text_size(item, depth - 1) for item in items)
    return 4

"""A few rows from the middle of a large Parquet row group.

pyarrow can only decode a group from its start, and by default writes a million rows to one. So this
finds the pages that hold the rows, and hands pyarrow a small file made of those pages alone.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tunestream.data.reading import thrift
from tunestream.data.reading.files import File, ForkSafeLock
from tunestream.data.reading.thrift import I32, I64, LIST, STRUCT

_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "BROTLI": 4, "ZSTD": 6}
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_DICTIONARY_ENCODINGS = (2, 8)

Span = tuple[int, int]


@dataclass(frozen=True)
class Run:
    """Adjacent pages that start and end with whole rows. Most are a single page."""

    span: Span
    first_row: int
    rows: int
    values: int
    dictionary: Span | None

    @property
    def spans(self) -> tuple[Span, ...]:
        return (self.dictionary, self.span) if self.dictionary else (self.span,)


def span_of(chunk: Any) -> Span:
    """Where a column chunk is stored."""
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return start, start + chunk.total_compressed_size


class Pages:
    """The pages of one leaf column in one row group, walked only as far as they are asked for."""

    def __init__(self, file: File, chunk: Any, repetition: int) -> None:
        self.file, self.codec, self.type = file, chunk.compression, chunk.physical_type
        self._repetition, self._lock = repetition, ForkSafeLock()
        self._position, self._end = span_of(chunk)
        self._dictionary: Span | None = None
        self._runs: list[Run] = []
        self._rows = 0

    def covering(self, start: int, stop: int) -> list[Run]:
        with self._lock:
            # A run is whole only once the next has begun.
            while self._position < self._end and not (self._runs and self._runs[-1].first_row >= stop):
                self._walk_one()
            if self._rows < stop:
                raise ValueError("a column has lost rows")
            first_row = attrgetter("first_row")
            first = bisect_right(self._runs, start, key=first_row) - 1
            return self._runs[first : bisect_left(self._runs, stop, key=first_row)]

    def _walk_one(self) -> None:
        header, body = self._header(self._position)
        span = self._position, body + max(header[3], 0)
        if header[1] == _DICTIONARY_PAGE:
            self._dictionary = span
        elif header[1] in (_DATA_PAGE, _DATA_PAGE_V2):
            count, starts_row = self._rows_in(header, body, self._repetition)
            values, encoding = (
                (header[5][1], header[5][2]) if header[1] == _DATA_PAGE else (header[8][1], header[8][4])
            )
            dictionary = self._dictionary if encoding in _DICTIONARY_ENCODINGS else None
            run = Run(span, self._rows, count, values, dictionary)
            self._runs.append(run if starts_row else _merged(self._runs.pop(), run))
            self._rows += count
        self._position = span[1]

    def _header(self, position: int) -> tuple[dict[int, Any], int]:
        for length in (512, 32 << 10, 16 << 20):  # Its statistics can hold whole values.
            decoder = thrift.Decoder(self.file.read(position, position + length))
            try:
                return decoder.struct(), position + decoder.position
            except IndexError:
                continue
        raise ValueError("a page has no header")

    def _rows_in(self, header: dict[int, Any], body: int, repetition: int) -> tuple[int, bool]:
        """How many rows start in a page, and whether one does with its first value."""
        if header[1] == _DATA_PAGE_V2:
            return header[8][3], True
        if not repetition:
            return header[5][1], True
        data = self.file.read(body, body + header[3])
        if self.codec != "UNCOMPRESSED":
            data = pa.decompress(data, header[2], self.codec.lower(), asbytes=True)
        levels = data[4 : 4 + int.from_bytes(data[:4], "little")]
        return _zeros_among(levels, header[5][1], repetition.bit_length())

    def decode(self, run: Run, stored: list[bytes], schema: bytes, leaf: int, leaves: int) -> Any:
        """The run's values. `stored` has the bytes of its spans, and `schema` starts the file's footer."""
        size = sum(map(len, stored))
        column: dict[int, tuple[int, int | bytes]] = {
            1: (I32, _TYPES.index(self.type)),
            2: (LIST, thrift.sequence(I32, [])),
            3: (LIST, thrift.sequence(thrift.BINARY, [])),
            4: (I32, CODECS[self.codec]),
            5: (I64, run.values),
            6: (I64, size),
            7: (I64, size),
            9: (I64, 4 + size - len(stored[-1])),
            **({11: (I64, 4)} if run.dictionary else {}),
        }
        # A group must list every leaf, but only this one is read.
        chunks = [thrift.struct({2: (I64, 0), 3: (STRUCT, thrift.struct(column))})] * leaves
        group = thrift.struct(
            {1: (LIST, thrift.sequence(STRUCT, chunks)), 2: (I64, size), 3: (I64, run.rows)}
        )
        footer = schema + thrift.struct({3: (I64, run.rows), 4: (LIST, thrift.sequence(STRUCT, [group]))}, 2)
        small = b"".join([b"PAR1", *stored, footer, len(footer).to_bytes(4, "little"), b"PAR1"])
        reader = pq.ParquetFile(
            pa.BufferReader(small), pre_buffer=False, page_checksum_verification=True
        ).reader
        return reader.read_row_group(0, column_indices=[leaf], use_threads=False).column(0)


def _merged(first: Run, second: Run) -> Run:
    span, dictionary = (first.span[0], second.span[1]), first.dictionary or second.dictionary
    return Run(span, first.first_row, first.rows + second.rows, first.values + second.values, dictionary)


def _zeros_among(levels: bytes, count: int, width: int) -> tuple[int, bool]:
    """Repetition level 0 starts a row. The levels are stored in runs, each repeated or bit-packed."""
    decoder, zeros, first = thrift.Decoder(levels), 0, None
    while count > 0:
        header = decoder.varint()
        stored = (header >> 1) * width if header & 1 else 1
        data, decoder.position = (
            levels[decoder.position : decoder.position + stored],
            decoder.position + stored,
        )
        length = min(8 * (header >> 1) if header & 1 else header >> 1, count)
        if not header & 1:
            zeros += 0 if data[0] else length
        elif width == 1:
            zeros += length - (int.from_bytes(data, "little") & (1 << length) - 1).bit_count()
        else:
            bits = np.unpackbits(np.frombuffer(data, np.uint8), count=length * width, bitorder="little")
            zeros += length - int(bits.reshape(length, width).any(axis=1).sum())
        first = data[0] & (1 << width) - 1 if first is None else first
        count -= length
    return zeros, not first

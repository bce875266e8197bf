"""Typed tables: Parquet and Arrow files, and whatever else `datasets` gives as Arrow."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from tunestream.data.reading.faults import damaged, decoding
from tunestream.data.reading.files import File
from tunestream.data.reading.loaders import BATCH_ROWS, Tables, load_file
from tunestream.data.reading.records import CLASS_NAME, Kind, Part, by_line, generated, typed_records
from tunestream.data.scalars import as_json

PARQUET, ARROW = "Parquet", "Arrow"
_SCAN = pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True, pre_buffer=False)


def open_parquet(file: File) -> Part:
    with decoding(file.name), file.open() as stream:
        parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=64 << 10)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        lengths = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        # By decoded rows, since a dictionary hides their size.
        first = next(parquet.iter_batches(BATCH_ROWS // 4, use_threads=False), None)
        size = metadata.num_rows * (16 + first.nbytes // len(first)) if first else 0
    try:
        features = datasets.Features.from_arrow_schema(schema)
    except ValueError:
        return Part(PARQUET, size, partial(_with_foreign_types, file), by_line(file.name))

    def load() -> datasets.IterableDataset:
        return load_file(
            "parquet", file, features=features, batch_size=BATCH_ROWS, fragment_scan_options=_SCAN
        )

    def tables() -> Tables:
        count = 0
        for table in tables_from(load, file.name):
            count += len(table)
            yield table
        if count != metadata.num_rows:
            raise damaged(file.name, "a row group has lost rows")

    def row_groups() -> list[Callable[[], Tables]]:
        groups = load().reshard()
        return [
            partial(tables_from, partial(groups.shard, len(lengths), group), file.name, first)
            for group, first in enumerate(accumulate(lengths[:-1], initial=1))
        ]

    return Part(PARQUET, size, tables, by_line(file.name), row_groups)


def open_arrow(file: File) -> Part:
    tables = partial(tables_from, partial(load_file, "arrow", file), file.name)
    return Part(ARROW, file.size, tables, by_line(file.name))


def tables_from(load: Callable[[], datasets.IterableDataset], name: str, first: int = 1) -> Tables:
    with decoding(name):
        dataset = load()
        with closing(dataset.with_format("arrow").iter(BATCH_ROWS)) as tables:
            for table in tables:
                table.validate(full=True)  # Or a damaged offset would be followed.
                yield as_records(table, dataset.features, np.arange(len(table)) + first)
                first += len(table)


def as_records(table: pa.Table, features: Any, places: Any) -> pa.Table:
    for column, feature in (features or {}).items():
        if isinstance(feature, datasets.ClassLabel) and column in table.column_names:
            names = dict(enumerate(map(str, feature.names)))
            labels = pa.array(map(names.get, table[column].to_pylist()), pa.string())
            table = table.append_column(column + CLASS_NAME, labels)
    return typed_records(table, places)


def _with_foreign_types(file: File) -> Tables:
    """`datasets` has no type for a map, among others. The rows of such a file are read as their JSON."""

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        with decoding(file.name), file.open() as stream:
            batches = pq.ParquetFile(stream, page_checksum_verification=True).iter_batches(BATCH_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((number, Kind.JSON, as_json(row).encode()) for number, row in enumerate(rows, 1))

    return generated(records)

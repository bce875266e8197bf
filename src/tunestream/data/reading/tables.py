"""Typed tables: Parquet and Arrow files, and whatever else `datasets` gives. All of its calls stream."""

import logging
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.io.generator import GeneratorDatasetInputStream

from tunestream.data.reading.faults import damaged, decoding
from tunestream.data.reading.files import File
from tunestream.data.reading.records import (
    BATCH_ROWS,
    CLASS_NAME,
    Kind,
    Part,
    Tables,
    by_line,
    generated,
    records_of,
)
from tunestream.data.scalars import as_json

PARQUET, ARROW = "Parquet", "Arrow"
_SCAN = pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True, pre_buffer=False)
_PROTOCOL = "tunestream"
_NO_CACHE = "memory://tunestream"
"""As `cache_dir`. With a local one, even a streaming builder leaves a lock file there."""

# A builder logs an error and then raises it. Our message for it names the file, without its credentials.
for _name in ("csv", "json", "parquet", "arrow"):
    logging.getLogger(f"datasets.packaged_modules.{_name}.{_name}").addFilter(
        lambda record: "://" not in record.getMessage()
    )


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """`datasets` reads our files through this. So it sees no credentials to log or store, takes no name for
    a glob and no suffix for the format, and its reads are retried."""

    protocol, cachable = _PROTOCOL, False

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": None}

    def open(self, path: str, *_: Any, **__: Any) -> Any:
        return _served[self._strip_protocol(path)].open()


_served: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
fsspec.register_implementation(_PROTOCOL, _FileSystem, clobber=True)


def load_builder(path: str, **options: Any) -> datasets.DatasetBuilder:
    # Or even a local file would be announced to a download counter.
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets.load_dataset_builder(path, **options)


def _load(kind: str, file: File, **options: Any) -> datasets.IterableDataset:
    """The address is given as resolved, and the configuration as named, or both would be worked out anew."""
    _served[key := f"{uuid.uuid4().hex}.txt"] = file
    files = DataFilesDict(train=DataFilesList([f"{_PROTOCOL}://{key}"], [()]))
    builder = load_builder(kind, data_files=files, cache_dir=_NO_CACHE, config_id=_PROTOCOL, **options)
    return builder.as_streaming_dataset("train")


def from_generator(
    rows: Callable[..., Iterator[Any]], features: datasets.Features | None = None, **lists: list[Any]
) -> datasets.IterableDataset:
    """`IterableDataset.from_generator`, without its hash of the function and all that it refers to."""
    made = GeneratorDatasetInputStream(
        rows, features, cache_dir=_NO_CACHE, streaming=True, gen_kwargs=lists, fingerprint=_PROTOCOL
    )
    return made.read()


def open_parquet(file: File) -> Part:
    """The file must be seekable."""
    with decoding(file.name), file.open() as stream:
        parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=64 << 10)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        lengths = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        # By decoded rows, since a dictionary hides their size.
        first = next(parquet.iter_batches(BATCH_ROWS // 4, use_threads=False), None)
        size = metadata.num_rows * (16 + first.nbytes // len(first)) if first else 0
    try:
        features = datasets.Features.from_arrow_schema(schema)
    except ValueError:  # `datasets` has no type for a map, among others.
        return Part(PARQUET, size, partial(generated, partial(_as_json, file)), by_line(file.name), file=file)
    load = partial(
        _load, "parquet", file, features=features, batch_size=BATCH_ROWS, fragment_scan_options=_SCAN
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

    return Part(PARQUET, size, tables, by_line(file.name), row_groups, file)


def _as_json(file: File) -> Iterator[tuple[int, Kind, bytes]]:
    with decoding(file.name), file.open() as stream:
        batches = pq.ParquetFile(stream, page_checksum_verification=True).iter_batches(BATCH_ROWS)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((number, Kind.JSON, as_json(row).encode()) for number, row in enumerate(rows, 1))


def open_arrow(file: File) -> Part:
    """The file must be seekable."""
    tables = partial(tables_from, partial(_load, "arrow", file), file.name)
    return Part(ARROW, file.size, tables, by_line(file.name))


def tables_from(load: Callable[[], datasets.IterableDataset], name: str, first: int = 1) -> Tables:
    with decoding(name):
        dataset = load()
        with closing(dataset.with_format("arrow").iter(BATCH_ROWS)) as tables:
            for table in tables:
                table.validate(full=True)  # Or a damaged offset would be followed.
                yield as_records(table, dataset.features, np.arange(len(table)) + first)
                first += len(table)


def class_names(feature: Any) -> dict[int, str]:
    """By number, if the feature is a class or a list of classes."""
    inner = getattr(feature, "feature", feature)
    return dict(enumerate(map(str, inner.names))) if isinstance(inner, datasets.ClassLabel) else {}


def as_records(table: pa.Table, features: Any, places: Any) -> pa.Table:
    for column, feature in (features or {}).items():
        if (names := class_names(feature)) and column in table.column_names:
            kind = pa.string() if isinstance(feature, datasets.ClassLabel) else pa.list_(pa.string())
            cells = table[column].to_pylist()
            labels = [
                list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell) for cell in cells
            ]
            table = table.append_column(column + CLASS_NAME, pa.array(labels, kind))
    return records_of(places, Kind.TYPED, [None] * len(table)).append_column("row", table.to_struct_array())

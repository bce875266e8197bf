"""The calls of `datasets` that open and parse files. All of them stream."""

import logging
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import datasets
import pyarrow as pa
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.io.generator import GeneratorDatasetInputStream

from tunestream.data.reading.files import PROTOCOL, File

Tables = Generator[pa.Table, None, None]
BATCH_ROWS = 1024
NO_CACHE = "memory://tunestream"
"""As `cache_dir`. With a local one, even a streaming builder leaves a lock file there."""

# A builder logs an error and then raises it. Our message for it names the file, without its credentials.
for _name in ("csv", "json", "parquet", "arrow"):
    logging.getLogger(f"datasets.packaged_modules.{_name}.{_name}").addFilter(
        lambda record: "://" not in record.getMessage()
    )


def load_builder(path: str, **options: Any) -> datasets.DatasetBuilder:
    # Or even a local file would be announced to a download counter.
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets.load_dataset_builder(path, **options)


def load_file(kind: str, file: File, **options: Any) -> datasets.IterableDataset:
    """The address is given as resolved, and the configuration as named, or both would be worked out anew."""
    files = DataFilesDict(train=DataFilesList([file.url], [()]))
    builder = load_builder(kind, data_files=files, cache_dir=NO_CACHE, config_id=PROTOCOL, **options)
    return builder.as_streaming_dataset("train")


def from_generator(
    rows: Callable[..., Iterator[Any]], features: datasets.Features | None = None, **lists: list[Any]
) -> datasets.IterableDataset:
    """`IterableDataset.from_generator`, without its hash of the function and all that it refers to."""
    made = GeneratorDatasetInputStream(
        rows, features, cache_dir=NO_CACHE, streaming=True, gen_kwargs=lists, fingerprint=PROTOCOL
    )
    return made.read()


def tables_of(dataset: datasets.IterableDataset, rows: int = BATCH_ROWS) -> Tables:
    yield from dataset.with_format("arrow").iter(rows)

"""The calls of `datasets` that open and parse files. All of them stream."""

import logging
import os
import uuid
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import datasets
import fsspec
import pyarrow as pa
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.io.generator import GeneratorDatasetInputStream

from tunestream.data.reading.files import File

Tables = Generator[pa.Table, None, None]
BATCH_ROWS = 1024
PROTOCOL = "tunestream"
NO_CACHE = "memory://tunestream"
"""As `cache_dir`. With a local one, even a streaming builder leaves a lock file there."""

# A builder logs an error and then raises it. Our message for it names the file, without its credentials.
for _name in ("csv", "json", "parquet", "arrow"):
    logging.getLogger(f"datasets.packaged_modules.{_name}.{_name}").addFilter(
        lambda record: "://" not in record.getMessage()
    )


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """`datasets` reads our files through this. So it sees no credentials to log or store, takes no name for
    a glob and no suffix for the format, and its reads are retried."""

    protocol, cachable = PROTOCOL, False

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": None}

    def open(self, path: str, *_: Any, **__: Any) -> Any:
        return _served[self._strip_protocol(path)].open()


_served: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
fsspec.register_implementation(PROTOCOL, _FileSystem, clobber=True)


def load_builder(path: str, **options: Any) -> datasets.DatasetBuilder:
    # Or even a local file would be announced to a download counter.
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets.load_dataset_builder(path, **options)


def load_file(kind: str, file: File, **options: Any) -> datasets.IterableDataset:
    """The address is given as resolved, and the configuration as named, or both would be worked out anew."""
    _served[key := f"{uuid.uuid4().hex}.txt"] = file
    files = DataFilesDict(train=DataFilesList([f"{PROTOCOL}://{key}"], [()]))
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

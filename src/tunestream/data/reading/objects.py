"""Python objects as sources: `datasets` objects and generators."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import cloudpickle
import datasets
import numpy as np
import pyarrow as pa

from tunestream.config.functions import load_function
from tunestream.config.source import Source
from tunestream.data.reading.files import ForkSafeLock, remove_with
from tunestream.data.reading.fingerprints import digest_of, of_rows
from tunestream.data.reading.json_rows import as_row
from tunestream.data.reading.loaders import BATCH_ROWS, Tables
from tunestream.data.reading.origin import Origin
from tunestream.data.reading.records import Kind, Part, by_line, digest_of_table, generated, records_of
from tunestream.data.reading.splits import choose_split
from tunestream.data.reading.tables import as_records
from tunestream.data.scalars import ClassIndex
from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact

_BATCH_ROWS = 64
_HASHED_BATCHES, _HASHED_ROWS = 4096, 1 << 20
"""Of a `Dataset`, hashed as JSON. A longer one is also hashed whole, as Arrow, which is quicker."""


def open_generator(source: Source) -> Origin:
    assert source.generator is not None
    return _iterated("generator", source.name, load_function(source.generator))


def open_object(value: Any, name: str, split: str | None) -> Origin:
    if hasattr(value, "__next__"):
        return _iterated("generator", name, _Recording.of(value).replay)
    if isinstance(value, Mapping):
        value = value[choose_split([str(key) for key in value], name, split)]
    if isinstance(value, datasets.IterableDataset):
        return _iterated("IterableDataset", name, partial(_streamed_rows, value))
    if not isinstance(value, datasets.Dataset):
        raise InputError(f"{name} is a {type(value).__name__}. Give a Dataset or an IterableDataset.")

    def tables() -> Tables:
        for start in range(0, len(value), BATCH_ROWS):
            yield records_at(value, np.arange(start, min(start + BATCH_ROWS, len(value))))

    size = value.data.nbytes * len(value) // max(len(value.data), 1)
    part, stored = Part("Dataset", size, tables, by_line(name)), value.with_format("arrow")
    if (
        value.format["type"] == "custom"
    ):  # After `with_transform`, what is stored doesn't say what the rows are.
        return Origin.of(part, dataset=value)
    hashed = partial(of_rows, len(value), lambda start, stop: stored[start:stop].to_pydict())

    def remainder() -> str | None:
        # `take` copies, so that the bytes don't depend on how the table is sliced.
        copies = (table.take(np.arange(len(table))) for table in stored.iter(16 * BATCH_ROWS))
        return digest_of(*map(digest_of_table, copies)) if len(value) > _HASHED_ROWS else None

    digest = partial(hashed, _HASHED_BATCHES)
    return Origin.of(part, dataset=value, fingerprint=hashed, digest=digest, remainder=remainder)


def records_at(dataset: datasets.Dataset, indices: Any) -> pa.Table:
    if dataset.format["type"] != "custom":
        return as_records(dataset.with_format("arrow")[indices], dataset.features, indices + 1)
    return records_of(indices + 1, Kind.PICKLE, list(map(_pickled, _rows_in(dataset[indices.tolist()]))))


def _rows_in(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def _streamed_rows(dataset: datasets.IterableDataset) -> Iterator[dict[str, Any]]:
    features = (dataset.features or {}).items()
    classes = {
        key: dict(enumerate(each.names)) for key, each in features if isinstance(each, datasets.ClassLabel)
    }
    # In batches for speed, and because iterating by row inside a DataLoader worker gives only its shard.
    with closing(dataset.with_format(None).iter(_BATCH_ROWS)) as batches:
        for batch in batches:
            for key in classes.keys() & batch.keys():
                names = classes[key]
                batch[key] = [ClassIndex(at, str(names[at])) if at in names else None for at in batch[key]]
            yield from _rows_in(batch)


def _iterated(format: str, name: str, start: Callable[[], Iterable[Any]]) -> Origin:
    def records() -> Iterator[tuple[int, Kind, bytes]]:
        rows = None
        try:
            rows = iter(start())
            yield from ((number, Kind.PICKLE, _pickled(row)) for number, row in enumerate(rows, 1))
        except TunestreamError:
            raise
        except Exception as error:
            raise InputError(
                f"{name}: reading the {format} raised {type(error).__name__}: {redact(str(error))}"
            ) from (None if "://" in str(error) else error)
        finally:
            getattr(rows, "close", lambda: None)()

    return Origin.of(Part(format, None, partial(generated, records, _BATCH_ROWS), by_line(name)))


def _pickled(value: Any) -> bytes:
    pickled: bytes = cloudpickle.dumps(as_row(value))
    return pickled


class _Recording:
    """What a running generator has yielded, on disk: it can't start again, but every epoch and trial must."""

    def __init__(self, rows: Callable[[], Iterator[Any] | None]) -> None:
        self.rows, self.lock, self.owner = rows, ForkSafeLock(), os.getpid()
        handle, self.path = tempfile.mkstemp(prefix="tunestream-")
        os.close(handle)
        remove_with(self, self.path)

    @classmethod
    def of(cls, rows: Iterator[Any]) -> "_Running":
        try:
            if rows not in _recordings:
                _recordings[rows] = cls(weakref.ref(rows))
            return _Running(rows, _recordings[rows])
        except TypeError:  # Built-in iterators take no weak references.
            return _Running(rows, cls(lambda: rows))

    def batch_at(self, offset: int) -> tuple[list[Any], int]:
        with self.lock, open(self.path, "r+b") as file:
            if offset == os.path.getsize(self.path):
                if os.getpid() != self.owner:
                    raise InputError(
                        "A running generator can't be shared with worker processes. "
                        "Give the function that makes it: my_rows, and not my_rows()."
                    )
                file.seek(offset)
                rows = self.rows() or iter(())
                batch = [cloudpickle.dumps(row) for _, row in zip(range(_BATCH_ROWS), rows, strict=False)]
                file.write(pickle.dumps(batch))
            file.seek(offset)
            return pickle.load(file), file.tell()


_recordings: "weakref.WeakKeyDictionary[Any, _Recording]" = weakref.WeakKeyDictionary()


class _Running:
    """Keeps a generator alive beside its recording."""

    def __init__(self, rows: Iterator[Any], recording: _Recording) -> None:
        self.rows, self.recording = rows, recording

    def replay(self) -> Iterator[Any]:
        batch, offset = self.recording.batch_at(0)
        while batch:
            yield from map(pickle.loads, batch)
            batch, offset = self.recording.batch_at(offset)

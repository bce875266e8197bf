"""Python objects as sources: `datasets` objects, data frames and generators."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import cloudpickle
import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from tunestream.config.functions import load_function
from tunestream.config.source import Source
from tunestream.data.reading.fingerprints import of_rows
from tunestream.data.reading.folders import choose_split
from tunestream.data.reading.json_rows import as_row
from tunestream.data.reading.origin import Origin
from tunestream.data.reading.records import BATCH_ROWS, Kind, Part, Tables, by_line, generated, records_of
from tunestream.data.reading.tables import as_records, class_names
from tunestream.data.scalars import named
from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact

_BATCH_ROWS = 64


def open_object(source: Source, split: str | None) -> Origin:
    value, name = source.dataset, source.name
    if source.generator is not None:
        return _iterated("generator", name, load_function(source.generator))
    if hasattr(value, "__next__"):
        return _iterated("generator", name, partial(_recording_of(value).replay, value))
    if isinstance(value, pd.DataFrame):
        try:
            value = datasets.Dataset.from_pandas(value.rename(columns=str), preserve_index=False)
        except (pa.ArrowException, ValueError) as error:
            raise InputError(f"{name}: {error}. Give each column one name and one type.") from None
    if isinstance(value, Mapping):
        value = value[choose_split([str(key) for key in value], name, split)]
    if isinstance(value, datasets.IterableDataset):
        return _iterated("IterableDataset", name, partial(_streamed_rows, value))
    if not isinstance(value, datasets.Dataset):
        raise InputError(
            f"{name} is a {type(value).__name__}. Give a Dataset, an IterableDataset or a DataFrame."
        )

    def tables() -> Tables:
        for start in range(0, len(value), BATCH_ROWS):
            yield records_at(value, np.arange(start, min(start + BATCH_ROWS, len(value))))

    size = value.data.nbytes * len(value) // max(len(value.data), 1)
    part = Part("Dataset", size, tables, by_line(name))
    if value.format["type"] == "custom":  # After `with_transform`, what is stored is not what is read.
        return Origin.of(part, dataset=value)
    quick, whole = partial(of_rows, value), partial(of_rows, value, len(value))
    return Origin.of(part, dataset=value, fingerprint=quick, digest=whole)


def records_at(dataset: datasets.Dataset, indices: Any) -> pa.Table:
    if dataset.format["type"] != "custom":
        return as_records(dataset.with_format("arrow")[indices], dataset.features, indices + 1)
    return records_of(indices + 1, Kind.PICKLE, list(map(_pickled, rows_in(dataset[indices.tolist()]))))


def rows_in(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def _streamed_rows(dataset: datasets.IterableDataset) -> Iterator[dict[str, Any]]:
    features = (dataset.features or {}).items()
    classes = {key: names for key, feature in features if (names := class_names(feature))}
    # In batches for speed, and because iterating by row inside a DataLoader worker gives only its shard.
    with closing(dataset.with_format(None).iter(_BATCH_ROWS)) as batches:
        for batch in batches:
            for key in classes.keys() & batch.keys():
                name = classes[key].get
                batch[key] = [
                    named(c, [*map(name, c)] if isinstance(c, list) else name(c)) for c in batch[key]
                ]
            yield from rows_in(batch)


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

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock, self._owner = threading.Lock(), os.getpid()
        weakref.finalize(self, self._file.close)

    def replay(self, rows: Iterator[Any]) -> Iterator[Any]:
        if os.getpid() != self._owner:
            raise InputError(
                "A running generator can't be shared with worker processes. "
                "Give the function that makes it: my_rows, and not my_rows()."
            )
        offset = 0
        while True:
            with self._lock:
                if offset == self._file.seek(0, os.SEEK_END):
                    pickle.dump([cloudpickle.dumps(row) for row in islice(rows, _BATCH_ROWS)], self._file)
                self._file.seek(offset)
                batch, offset = pickle.load(self._file), self._file.tell()
            if not batch:
                return
            yield from map(pickle.loads, batch)


_recordings: weakref.WeakKeyDictionary[Any, _Recording] = weakref.WeakKeyDictionary()


def _recording_of(rows: Iterator[Any]) -> _Recording:
    try:
        return _recordings.setdefault(rows, _Recording())
    except TypeError:  # Built-in iterators take no weak references.
        return _Recording()

"""Python objects as sources: `datasets` objects and generators."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from tunestream.config.functions import load_function
from tunestream.config.source import Source, redact
from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading.files import ForkSafeLock, remove_with
from tunestream.data.reading.fingerprints import Opened, of_rows
from tunestream.data.reading.json_rows import as_row
from tunestream.data.reading.pieces import Indexed, Piece, Pieces, Sequential
from tunestream.data.reading.records import copied, pieces_of
from tunestream.data.reading.splits import choose_split
from tunestream.errors import InputError, TunestreamError

_BATCH_ROWS = 64


def open_generator(source: Source) -> Opened:
    assert source.generator is not None
    return _iterated("generator", source.name, load_function(source.generator))


def open_object(value: Any, name: str, split: str | None) -> Opened:
    if hasattr(value, "__next__"):
        return _iterated("generator", name, _Recording.of(value).replay)
    import datasets

    if isinstance(value, Mapping):
        value = value[choose_split([str(key) for key in value], name, split)]
    if not isinstance(value, datasets.Dataset | datasets.IterableDataset):
        raise InputError(f"{name} is a {type(value).__name__}. Give a Dataset or an IterableDataset.")
    features = value.features or {}
    classes = {key: each.names for key, each in features.items() if isinstance(each, datasets.ClassLabel)}
    if isinstance(value, datasets.IterableDataset):
        return _iterated("IterableDataset", name, lambda: _streamed_rows(value, classes))
    part, stored = _open_dataset(value, name, classes), value.with_format("arrow")
    if value.format["type"] == "custom":
        return part, lambda: None
    return part, lambda: of_rows(len(value), lambda start, stop: stored[start:stop].to_pydict())


def _open_dataset(dataset: Any, name: str, classes: dict[str, list[str]]) -> Indexed:
    from tunestream.data.reading.arrow import open_table, row_locator, rows_of

    tables = dataset.with_format("arrow")
    part = open_table("Dataset", name, len(dataset), lambda start, stop: tables[start:stop], classes)
    if dataset.format["type"] != "custom":
        return part

    def piece(index: int) -> Piece:
        """After `with_transform`, the stored bytes don't say what the rows are."""
        start, stop = (at * len(dataset) // part.count for at in (index, index + 1))
        size = (stop - start) * part.size // len(dataset)
        return Piece(None, size, lambda: rows_of(dict(dataset[start:stop]), {}), row_locator(name, start))

    return Indexed(part.format, part.size, part.count, piece)


def _streamed_rows(dataset: Any, classes: dict[str, list[str]]) -> Iterator[Row]:
    from tunestream.data.reading.arrow import rows_of

    # In batches for speed, and because iterating by row inside a DataLoader worker gives only its shard.
    with closing(dataset.with_format(None).iter(_BATCH_ROWS)) as batches:
        for batch in batches:
            yield from rows_of(dict(batch), classes)


def _iterated(format: str, name: str, start: Callable[[], Iterable[Any]]) -> Opened:
    def replay() -> Pieces:
        rows = None
        try:
            rows = iter(start())
            numbered = enumerate(rows, 1)
            yield from pieces_of(((f"{name}:{number}", _row(row)) for number, row in numbered), None)
        except TunestreamError:
            raise
        except Exception as error:
            raise InputError(
                f"{name}: reading the {format} raised {type(error).__name__}: {redact(str(error))}"
            ) from (None if "://" in str(error) else error)
        finally:
            getattr(rows, "close", lambda: None)()

    return Sequential(format, None, replay), lambda: None


def _row(value: Any) -> Row:
    row: Row = value if isinstance(value, BadRow) else copied(as_row(value))
    return row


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
                batch = [copied(row) for _, row in zip(range(_BATCH_ROWS), rows, strict=False)]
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
            yield from batch
            batch, offset = self.recording.batch_at(offset)

"""The one cached map from rows to examples. `text/` has the encoder for text, and a task may have its own."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tunestream.config.source import Source
from tunestream.data.cache.folder import key_of
from tunestream.data.encoded import LINKS, Encoded
from tunestream.data.groups import group_of
from tunestream.data.rows import BadRow, Row

if TYPE_CHECKING:  # It imports `datasets`, which a refusal should not have to wait for.
    from tunestream.data.shards import Reader


class SourceEncoder(Protocol):
    """An encoder that has seen a source's first rows. It must be safe to use from several threads."""

    @property
    def shape(self) -> str:
        """What the rows are read as, in words."""

    @property
    def identity(self) -> str:
        """A hash of all that decides which examples a row gives."""

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> Encoded:
        """With `only`, it may leave out the examples of other groups."""

    def labels(self, rows: Sequence[Row]) -> Iterator[str]: ...


class Encoder(ABC):
    reader_class: ClassVar["type[Reader] | None"] = None
    """In place of `Reader`."""
    shard_class: ClassVar[type[Encoded]] = Encoded
    version: ClassVar[int] = 0
    """Raise it when the same settings come to give other examples. It renews the cache."""
    has_labels = False
    unit = "prompt"
    """What messages call that by which examples are grouped."""
    today: datetime
    """For examples that hold the date. A study sets it to the day that it began, before any use."""
    passage_bytes = 16384
    """The size of the rows into which a file of running text is cut."""

    @cached_property
    @abstractmethod
    def identity(self) -> str:
        """A hash of all that decides the examples, apart from the source and `version`."""

    @abstractmethod
    def for_source(self, source: Source, sample: Sequence[Row]) -> SourceEncoder:
        """It raises InputError where the first rows don't fit."""

    def about(self) -> dict[str, Any]:
        """For the listing of the cache."""
        return {}

    def summary(self, kinds: Set[str]) -> dict[str, Any]:
        """What a study stores of the kinds of remark in its sample."""
        return {}

    def describe_remark(self, kind: str, count: int, where: str) -> str:
        return f"{count:,} rows: {kind} (first at {where})."

    def describe_details(self, places: Mapping[str, int], locate: Callable[[int], str]) -> Iterator[str]:
        """Warnings for the remarks that have a colon and are not counted, given where each was first made."""
        return (f"{kind} (first at {locate(place)})." for kind, place in places.items())


class Encoding(NamedTuple):
    """One example, as a `RowEncoder` gives it."""

    values: Mapping[str, Any]
    """Anything that Arrow can store: numbers, text, bytes, and lists of them."""
    key: str
    """Examples with the same key share a split."""
    cost: int = 1
    label: str | None = None
    links: Sequence[str] = ()
    """Where a holdout is chosen, examples that have one of these in common stay together too."""
    remark: str | None = None


class RowEncoder(Encoder):
    """Makes examples of each row. A row on which `encode_row` raises a KeyError or a ValueError is bad."""

    shape = "rows"

    def __init__(self, *settings: object) -> None:
        """`settings` have all that the examples depend on besides the rows and this class's code."""
        self._settings = settings

    @abstractmethod
    def encode_row(self, row: Mapping[str, Any]) -> Encoding | list[Encoding]: ...

    @cached_property
    def identity(self) -> str:
        return key_of(inspect.getsource(type(self)), ascii(self._settings))

    def for_source(self, source: Source, sample: Sequence[Row]) -> SourceEncoder:
        return RowsOfSource(self, source, self.shape, lambda row: row)


class RowsOfSource:
    def __init__(
        self, encoder: RowEncoder, source: Source, shape: str, prepare: Callable[[Any], Mapping[str, Any]]
    ) -> None:
        """`prepare` gives what `encode_row` takes, and `shape` says all that it depends on."""
        self._encoder, self._group, self._prepare = encoder, source.group, prepare
        self.shape, self.identity = shape, key_of(encoder.identity, shape, source.group)

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> Encoded:
        found = {index: self._attempt(row) for index, row in enumerate(rows) if row is not None}
        good = [(index, each) for index, made in found.items() if isinstance(made, list) for each in made]
        table = pa.Table.from_pylist([dict(each.values) for _, each in good])
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        if any(links := [[group_of(link) for link in each.links] for _, each in good]):
            columns[LINKS] = pa.array(links, pa.list_(pa.uint64()))
        return Encoded(
            columns=columns,
            costs=np.array([each.cost for _, each in good], np.int64),
            groups=np.array([group_of(each.key) for _, each in good], np.uint64),
            rows=np.array([index for index, _ in good], np.int32),
            places=np.arange(len(rows)),
            labels=[str(each.label) for _, each in good] if self._encoder.has_labels else None,
            skipped=[(index, each.reason) for index, each in found.items() if isinstance(each, BadRow)],
            remarks=[(index, each.remark) for index, each in good if each.remark],
        )

    def labels(self, rows: Sequence[Row]) -> Iterator[str]:
        return iter(self.encode(rows).labels or ())

    def _attempt(self, row: Mapping[str, Any] | BadRow) -> list[Encoding] | BadRow:
        if isinstance(row, BadRow):
            return row
        try:
            made = self._encoder.encode_row(self._prepare(row))
            encodings = made if isinstance(made, list) else [made]
            if self._group is None:
                return encodings
            key = self._group.format_map(row) if "{" in self._group else str(row[self._group])
            return [each._replace(key=key, links=()) for each in encodings]
        except KeyError as error:
            return BadRow(f"it has no column {error}")
        except (TypeError, ValueError) as error:
            return BadRow(str(error))

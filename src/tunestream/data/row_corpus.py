"""The data of `tune()`: plain rows to train on, and the held-out ones as `datasets.Dataset`s."""

import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import datasets
import pyarrow as pa

from tunestream.config.source import RowSource, Source, parse_sources
from tunestream.data.corpus import Corpus
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.plain.encoder import PlainEncoder
from tunestream.data.plain.items import Collator, by_shard, check_classes, common_columns
from tunestream.data.plain.reader import ColumnReader
from tunestream.data.plain.shard import IMAGE, RowOfShard
from tunestream.data.shuffle import Draw, Shuffle
from tunestream.data.sources import ROLES
from tunestream.data.stream import Item
from tunestream.data.training import ExampleStream
from tunestream.errors import InputError, whole_number

logger = logging.getLogger("tunestream")


class HeldOut(NamedTuple):
    rows: datasets.Dataset
    """In the torch format, so that a slice of it is like a batch. It is not augmented."""
    sources: list[str]
    """Each row's source."""
    groups: list[int]
    """Each row's group: a hash of its source's `group`, or else of the row."""


class TrainingRows(ExampleStream[Any]):
    """Endless. Rows and batches share one position, which `state_dict` gives as plain data."""

    def __init__(self, shuffles: list[Shuffle], shares: list[float], others: Sequence[EncodedSource]) -> None:
        super().__init__(shuffles, shares)
        self._collator = Collator(shuffles, others)

    def __next__(self) -> Item:
        return self._collator.row(next(self._started()))

    def batches(self, size: int) -> Iterator[Item]:
        """Dicts of tensors. Each is drawn when it is asked for, from the position of that moment."""
        size = whole_number("batches", size, least=1)
        return (self._collator.batch(self._started(), size) for _ in count())

    def _started(self) -> Iterator[Draw]:
        if self._mix is None:
            self._start(None)
        return self._draws


class RowCorpus(Corpus[RowOfShard]):
    """Each role is one source or a list, in any form that `stream()` takes.

    Without a `plan` it surveys the sources and chooses the holdout. A study stores `plan()`, which is JSON,
    and gives it back on resume. A pickled corpus carries its plan, and opens its sources when first used.
    """

    _MOST_HELD_OUT: ClassVar[Mapping[str, int]] = {"validation": 2000, "test": 5000}

    def __init__(
        self,
        data: Any,
        validation: Any = None,
        test: Any = None,
        plan: Mapping[str, Any] | None = None,
        folder: Path | None = None,
    ) -> None:
        sources = parse_sources(data, RowSource)
        given = [[] if each is None else parse_sources(each, RowSource) for each in (validation, test)]
        self._roles = [sources, *([_inheriting(each, sources) for each in role] for role in given)]
        super().__init__(*self._roles, encoder=PlainEncoder(), seed=0, plan=plan, folder=folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCorpus, (*self._roles, self.plan(), self._folder)

    def rows(self, shares: Mapping[str, float] | None = None, seed: int = 0) -> TrainingRows:
        """The training stream, without the held-out rows. `shares` are of rows, by the sources' names."""
        self._seed = seed
        return cast(TrainingRows, self.training(self.default_shares() if shares is None else shares))

    def held_out_rows(self, split: str) -> HeldOut:
        """Of "validation" or "test": by source, in file order. Tiny data may have no test rows."""
        found = [row for rows in self.held_out(split).values() for row in rows]
        if not found:
            return HeldOut(datasets.Dataset.from_dict({}), [], [])
        rows = _as_dataset(found, self._in_use())
        return HeldOut(rows, [row.source for row in found], [row.group for row in found])

    def fold(self, number: int, folds: int) -> "RowCorpus":
        """A new corpus, whose validation split is fold `number`, from 0, of the groups outside the test."""
        if self._sources.in_use("validation"):
            raise InputError("Folds take the place of `validation`. Leave out one of the two.")
        held, given = self._plan["held_out"], self._left_out("data")
        rows = (row for sample in self._sources.surveyed("data") for row in sample.sampled())
        groups = sorted({row.group for row in rows if row not in given}.difference(held.get("test", ())))
        if len(groups) < folds:
            raise InputError(
                f"The data has {len(groups)} different rows or groups, too few for {folds} folds."
            )
        plan = self.plan() | {"held_out": held | {"validation": groups[number::folds]}}
        return RowCorpus(self._roles[0], None, self._roles[2], plan, self._folder)

    def _stream(self, shuffles: list[Shuffle], shares: list[float]) -> TrainingRows:
        return TrainingRows(shuffles, shares, self._in_use())

    def _in_use(self) -> list[EncodedSource]:
        return [self._sources.open(key) for key in self._sources.in_use(*ROLES)]


def _inheriting(given: Source, data: Sequence[Source]) -> Source:
    """A held-out source gets the transform, group and features that all training sources agree on."""
    data, shared = [source for source in data if source.weight != 0] or data, {}
    for key in {"transform", "batched", "group"} - given.model_fields_set:
        if all(getattr(source, key) == getattr(data[0], key) for source in data):
            shared[key] = getattr(data[0], key)
        elif key == "transform":
            shared[key] = ""
            logger.warning(
                f"The sources differ in their transform, so {given.name} is scored as it is stored. "
                'Give it a `transform`, or "" for none.'
            )
    if not shared.get("transform"):
        shared.pop("batched", None)
    features = data[0].load.get("features")
    if features and all(source.load.get("features") == features for source in data):
        shared["load"] = {"features": features} | given.load
    return given.model_copy(update=shared)


def _as_dataset(rows: Sequence[RowOfShard], sources: Sequence[EncodedSource]) -> datasets.Dataset:
    check_classes(sources)
    floats, columns, features = common_columns(sources), {}, {}
    parts, order = by_shard([row.shard for row in rows], [row.index for row in rows])
    tables = [pa.table(dict(shard.columns)).take(indices) for shard, indices in parts]
    table = pa.concat_tables(tables, promote_options="permissive").take(order)
    for key, column in zip(table.column_names, table.columns, strict=True):
        name = key[1:]
        declared = cast(ColumnReader, sources[0].reader).features.get(name)
        if key[0] == IMAGE:
            features[name] = datasets.Image()
            column = pa.array(
                [data and {"bytes": data} for data in column.to_pylist()], features[name].pa_type
            )
        elif pa.types.is_decimal(column.type) or (floats.get(name) and pa.types.is_integer(column.type)):
            column = column.cast(pa.float64(), safe=False)
        elif isinstance(declared, datasets.ClassLabel) and not sources[0].source.transform:
            features[name] = declared
        columns[name] = column
    table = pa.table({name: columns[name] for name in floats if name in columns} | columns)
    info = datasets.DatasetInfo(
        features=datasets.Features(datasets.Features.from_arrow_schema(table.schema) | features)
    )
    dataset = datasets.Dataset(table, info=info, fingerprint=uuid.uuid4().hex)
    # The torch format fails on dates.
    tensors = [field.name for field in table.schema if not pa.types.is_temporal(field.type)]
    return dataset.with_format("torch", tensors, output_all_columns=True)

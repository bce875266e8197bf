"""Rows drawn from a mix, as dicts or as batches of tensors, each augmented as it is drawn."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from numbers import Number
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel
from numpy.typing import NDArray
from PIL.Image import Image
from xxhash import xxh3_64_intdigest

from tunestream.config.functions import load_function
from tunestream.config.source import RowSource
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.plain.images import pixels_of
from tunestream.data.plain.reader import ColumnReader
from tunestream.data.plain.shard import RowShard, as_batched
from tunestream.data.reading.steps import called
from tunestream.data.shuffle import Draw, Shuffle
from tunestream.data.stream import Item
from tunestream.errors import InputError


class Collator:
    """A draw is a cost, a shard, an index in it, and the source's name."""

    def __init__(self, shuffles: Sequence[Shuffle], others: Sequence[EncodedSource] = ()) -> None:
        """Batches get the types and the order of columns that fit the `others` too."""
        self._shuffles = {shuffle.source.name: shuffle for shuffle in shuffles}
        self._sources = [*others, *(shuffle.source for shuffle in shuffles)]
        given = {name: cast(RowSource, each.source.source).augment for name, each in self._shuffles.items()}
        self._augments = {name: load_function(function) for name, function in given.items() if function}
        self._take_rng = {name for name, function in self._augments.items() if _takes_rng(function)}
        check_classes(self._sources)

    def row(self, draw: Draw) -> Item:
        if draw[3] not in self._augments:
            return cast(Item, draw[1].row(draw[2]))
        with _generators_restored():
            return self._augmented(draw)

    def batch(self, draws: Iterator[Draw], size: int) -> Item:
        """Empty once the draws have ended."""
        if self._augments:
            with _generators_restored():
                rows = list(map(self._augmented, islice(draws, size)))
            batch = {name: _stacked(name, [row[name] for row in rows]) for name in _names_in(rows)}
        else:
            taken = list(islice(draws, size))
            batch = _gathered([draw[1] for draw in taken], [draw[2] for draw in taken])
        batch = {name: batch[name] for name in self._columns if name in batch} | batch
        for name, cells in batch.items():
            if self._columns.get(name) and isinstance(cells, torch.Tensor) and cells.dtype == torch.int64:
                batch[name] = cells.float()
        return batch

    @cached_property
    def _columns(self) -> dict[str, bool]:
        return common_columns(self._sources)

    def _augmented(self, draw: Draw) -> Item:
        """The draw must be its source's latest, which tells the epoch."""
        _, shard, index, name = draw
        if name not in self._augments:
            return cast(Item, shard.row(index))
        shuffle, place = self._shuffles[name], int(shard.places[shard.rows[index]])
        seed = xxh3_64_intdigest(ascii((shuffle.seed, shuffle.position().epoch, name, place)).encode())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed >> 32)  # It has NumPy's algorithm, so it gets other bits.
        more = {"rng": np.random.default_rng(seed)} if name in self._take_rng else {}
        where = partial(shuffle.source.reader.locate, place)
        return dict(called("augment", self._augments[name], shard.row(index), where, **more))


def _takes_rng(function: Callable[..., Any]) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "rng" in inspect.signature(function).parameters
    return False


@contextmanager
def _generators_restored() -> Iterator[None]:
    """So that the seeds of rows don't decide the user's dropout."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def check_classes(sources: Iterable[EncodedSource]) -> None:
    firsts: dict[str, tuple[str, list[str]]] = {}
    for source in sources:
        for name, feature in cast(ColumnReader, source.reader).features.items():
            if isinstance(feature, ClassLabel):
                first, classes = firsts.setdefault(name, (source.name, feature.names))
                if classes != feature.names:
                    features = {name: sorted({*classes, *feature.names})}
                    raise InputError(
                        f"{first} and {source.name} have different classes, so one number would mean two.\n"
                        f"Give each source load: {{'features': {features}}}"
                    )


def common_columns(sources: Iterable[EncodedSource]) -> dict[str, bool]:
    """Whether each holds floats in any source, in the first source's order. None may be text in only some.

    That also goes for what one transform is given, since it would look up 12 where it knows "12".
    """
    floats: dict[str, bool] = {}
    kinds: dict[tuple[object, str], dict[bool, str]] = {}
    for source in sources:
        reader = cast(ColumnReader, source.reader)
        given = {key[1:]: column for key, column in reader.columns.items()}
        floats |= {name: floats.get(name) or pa.types.is_floating(given[name].type) for name in given}
        for stage, columns in ((None, given), (id(reader.steps.transform), reader.untransformed)):
            for name, column in columns.items():
                is_text = isinstance(column, pa.StringArray | pa.LargeStringArray)
                if is_text or isinstance(column, pa.lib.IntegerArray | pa.lib.FloatingPointArray):
                    found = kinds.setdefault((stage, name), {})
                    found[is_text] = source.name
                    if len(found) > 1:
                        raise InputError(
                            f'"{name}" holds numbers in {found[False]}, and text in {found[True]}.\n'
                            f'Give both the same type, as in load: {{"features": {{"{name}": "string"}}}}'
                        )
    return floats


def by_shard(
    shards: Sequence[RowShard], indices: Sequence[int]
) -> tuple[list[tuple[RowShard, NDArray[np.intp]]], NDArray[np.intp]]:
    """Each shard once, with its indices; and the order that puts their rows back as they were given."""
    positions: dict[int, list[int]] = {}
    for position, shard in enumerate(shards):
        positions.setdefault(id(shard), []).append(position)
    all_indices = np.array(indices)
    parts = [(shards[found[0]], all_indices[found]) for found in positions.values()]
    return parts, np.argsort([position for found in positions.values() for position in found])


def _gathered(shards: list[RowShard], indices: list[int]) -> Item:
    parts, order = by_shard(shards, indices)
    batch = {}
    for name in _names_in([shard.cells for shard, _ in parts]):
        try:
            arrays = [shard.arrays[name][own] for shard, own in parts]
            array = arrays[0] if len(parts) == 1 else np.concatenate(arrays)[order]
            batch[name] = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
        except (KeyError, ValueError):  # They are no numbers, or differ in shape.
            batch[name] = _stacked(
                name, [shard.cells[name](index) for shard, index in zip(shards, indices, strict=True)]
            )
    return batch


def _names_in(rows: Sequence[Item]) -> Iterable[str]:
    for row in rows[1:]:
        if differing := row.keys() ^ rows[0].keys():
            raise InputError(
                f'Only some rows have the column "{min(differing)}", so they make no batch.\n'
                "Give all rows the same columns, with a transform."
            )
    return rows[0] if rows else ()


def _stacked(name: str, cells: list[Any]) -> Any:
    """A tensor of numbers or images, a list of tensors where lengths differ, or else the cells."""
    if isinstance(cells[0], str):
        return cells
    if all(isinstance(cell, Image) for cell in cells):
        if len(shapes := sorted({(*cell.size, cell.mode) for cell in cells})) > 1:
            raise InputError(
                f'The images in "{name}" differ, such as {shapes[0]} and {shapes[-1]}.\n'
                f'To batch them, have a transform give row["{name}"].convert("RGB").resize((224, 224)).'
            )
        return torch.from_numpy(np.stack(list(map(pixels_of, cells))))
    if any(isinstance(cell, Number) for cell in cells):
        cells = [np.nan if cell is None else cell for cell in cells]
    try:
        arrays = [np.asarray(cell) for cell in cells]
    except ValueError:  # A list of lists of several lengths.
        return cells
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return cells
    if len({array.shape for array in arrays}) > 1:
        return [torch.tensor(as_batched(array)) for array in arrays]
    return torch.from_numpy(as_batched(np.stack(arrays)))

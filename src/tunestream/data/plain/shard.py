"""A shard of plain rows in Arrow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tunestream.data.encoded import Encoded
from tunestream.data.plain.images import bare_pixels, decoded

PLAIN, IMAGE, ARRAY = "-ia"
"""The first letter of a stored column's name says what its cells are given as."""
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


class RowShard(Encoded):
    @cached_property
    def cells(self) -> dict[str, Callable[[int], Any]]:
        """For each column, the function that gives a row's cell. The caller may change what it gets."""
        return {key[1:]: _reader_of(key[0], column) for key, column in self.columns.items()}

    @cached_property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The columns that are numbers or images of one shape, in the types that a batch has."""
        found = {}
        for key, column in self.columns.items():
            if key[0] == IMAGE:
                images: list[Any] = [data and bare_pixels(data) for data in column.to_pylist()]
                if all(image is not None and image.shape == images[0].shape for image in images):
                    found[key[1:]] = np.stack(images)
            elif (array := _regular(column)) is not None:
                found[key[1:]] = as_batched(array)
        return found

    def row(self, index: int) -> dict[str, Any]:
        return {name: cell(index) for name, cell in self.cells.items()}

    def example(self, index: int, source: str) -> "RowOfShard":
        return RowOfShard(self, index, source)

    @cached_property
    def _digests(self) -> list[int]:
        return digests_of(self.columns)

    def digests(self) -> list[int]:
        return self._digests


@dataclass(frozen=True)
class RowOfShard:
    shard: RowShard
    index: int
    source: str
    label = None

    @property
    def group(self) -> int:
        return int(self.shard.groups[self.index])

    @property
    def digest(self) -> int:
        return self.shard.digests()[self.index]

    def __len__(self) -> int:
        return 1


def digests_of(columns: Mapping[str, pa.Array]) -> list[int]:
    """A hash of each row. Studies store them, so they depend on no column order, and 1 is as 1.0."""
    numbers, others = [], []
    for key, column in sorted(columns.items(), key=lambda item: item[0][1:]):
        if (array := _regular(column)) is not None:
            numbers.append(array.reshape(len(array), -1).astype(np.float64))
        else:
            others.append(
                [cell if key[0] == IMAGE and cell else ascii(cell).encode() for cell in column.to_pylist()]
            )
    if numbers:
        others.append([row.tobytes() for row in np.hstack(numbers)])
    return [xxh3_64_intdigest(b"".join(cells)) for cells in zip(*others, strict=True)]


def as_batched(array: NDArray[Any]) -> NDArray[Any]:
    """In the types of the torch format of `datasets`."""
    return array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64), copy=False)


def _regular(column: pa.Array) -> NDArray[Any] | None:
    """A column of numbers, or of lists of them that have one shape. A missing number is NaN."""
    shape = [len(column)]
    while isinstance(column, _LISTS):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        shape, column = [*shape, lengths[0]], column.flatten()
    if pa.types.is_decimal(column.type) or (pa.types.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    if not isinstance(column, pa.lib.IntegerArray | pa.lib.FloatingPointArray | pa.BooleanArray):
        return None
    array: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return array.reshape(shape)


def _reader_of(kind: str, column: pa.Array) -> Callable[[int], Any]:
    def image(index: int) -> Any:
        return (data := column[index].as_py()) and decoded(data)

    def array(index: int) -> Any:
        found = _regular(column[index : index + 1])
        return column[index].as_py() if found is None else found[0].copy()

    if kind != PLAIN:
        return image if kind == IMAGE else array
    if pa.types.is_nested(column.type):
        return lambda index: column[index].as_py()
    cells = cache(column.to_pylist)
    return lambda index: cells()[index]

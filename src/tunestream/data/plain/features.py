"""The types of a source's columns: those that `load.features` names, and the numbers among a table's text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Image, Value
from datasets.features.features import get_nested_type

from tunestream.errors import InputError

Column: TypeAlias = pa.Array | list[Any]
Faults = dict[int, str]
"""Why rows are bad, by their index."""

_MISSING = pa.array(["", "NA", "NaN", "nan", "NULL", "null"])
_SPELLINGS = {
    "filled": "",
    "number": r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$",
    "whole": r"^[-+]?\d+$",
    "bool": r"(?i)^(true|false)$",
    "code": r"^(0\d+|\d{19,})$",
}
_REFUSALS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def parse_features(given: Any, source: str) -> dict[str, Any]:
    def parsed(feature: Any) -> Any:
        if isinstance(feature, list | tuple):
            return ClassLabel(names=list(map(str, feature)))
        feature = Image() if feature == "image" else Value(feature) if isinstance(feature, str) else feature
        pa.field("", get_nested_type(feature))
        return feature

    try:
        return {name: parsed(feature) for name, feature in given.items()}
    except (*_REFUSALS, AttributeError):
        raise InputError(
            f"{source}: load.features is {given!r}. Give a type or a list of classes for each column, as in "
            '{"zip": "string", "age": "float32", "photo": "image", "label": ["cat", "dog"]}.'
        ) from None


def numeric_types(tables: Iterable[Mapping[str, Column]], decimal: str) -> dict[str, str]:
    """A column is numeric if most of its cells are numbers, and none is a code such as 007."""
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for columns in tables:
        for name, column in columns.items():
            values, counts = pc.value_counts(_as_text(column)).flatten()
            values = _as_numerals(values, decimal)
            tallies[name]["missing"] += values.null_count
            for kind, pattern in _SPELLINGS.items():
                tallies[name][kind] += (
                    pc.sum(counts.filter(pc.match_substring_regex(values, pattern))).as_py() or 0
                )
    types = {}
    for name, tally in tallies.items():
        if 2 * tally["number"] > tally["filled"] and not tally["code"]:
            types[name] = "int64" if tally["whole"] == tally["number"] and not tally["missing"] else "float64"
        elif tally["bool"] == tally["filled"] > 0:
            types[name] = "bool"
    return types


def typed(name: str, column: Column, feature: Any, decimal: str, faults: Faults) -> pa.Array:
    """A cell that doesn't fit becomes null, and its row is added to `faults`."""
    kind = get_nested_type(feature)

    def convert(cells: Column) -> pa.Array:
        if pa.types.is_nested(kind):
            return pa.array(cells).cast(kind)
        is_typed = isinstance(cells, pa.Array) and pa.types.is_primitive(cells.type)
        if is_typed and not (isinstance(feature, ClassLabel) and feature.names[0].isdigit()):
            return pa.array(cells).cast(kind)
        texts = _as_text(cells)
        if isinstance(feature, ClassLabel):
            return pa.array(
                [feature.names.index(cell.strip()) for cell in texts.fill_null("").to_pylist()], kind
            )
        return (_as_numerals(texts, decimal) if pa.types.is_primitive(kind) else texts).cast(kind)

    try:
        return convert(column)
    except _REFUSALS:
        wanted = f"one of the classes {feature.names!r:.80}" if isinstance(feature, ClassLabel) else kind
    cells = []
    for index in range(len(column)):
        try:
            cells.append(convert(column[index : index + 1]))
        except _REFUSALS:
            cells.append(pa.nulls(1, kind))
            faults.setdefault(
                index,
                f'its "{name}" is {as_list(column[index : index + 1])[0]!r:.40}, and not {wanted}. '
                f'To read the column as text, give load: {{"features": {{"{name}": "string"}}}}',
            )
    return pa.concat_arrays(cells)


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def _as_text(column: Column) -> pa.Array:
    if isinstance(column, list):
        return pa.array([None if cell is None else str(cell) for cell in column], pa.string())
    return column.cast(pa.string())


def _as_numerals(cells: pa.Array, decimal: str) -> pa.Array:
    cells = pc.utf8_ltrim(pc.replace_substring(pc.utf8_trim_whitespace(cells), decimal, "."), "+")
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)

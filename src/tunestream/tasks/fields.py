"""Tasks whose rows have a few fields, each named by a template or found by its usual names."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tunestream.config.defaults import Scale
from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.encoder import RowEncoder, RowsOfSource
from tunestream.data.examples import RowExample
from tunestream.data.groups import Grouping
from tunestream.data.labels import as_number
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.tasks.task import Task
from tunestream.text import remarks
from tunestream.text.shapes import advice
from tunestream.text.shapes.cells import as_text, is_blank, is_empty
from tunestream.text.shapes.fields import Column, Field, Record, Template, column_of, columns_of, records_in
from tunestream.text.shapes.items import Unusable
from tunestream.train.prefix_tree import Ids


class Role(NamedTuple):
    keys: tuple[str, ...]
    """The keys of a source that may give its template."""
    names: tuple[str, ...] = ()
    is_required: bool = True


TEXT, TEXT_PAIR = Role(("text", "prompt"), usual.LABELLED_TEXT), Role(("text_pair",), ("text_pair",), False)
SCORE = Role(("label",), ("label", "score", "rating", "similarity", "relevance", "target", "labels", "value"))


class FieldEncoder(RowEncoder):
    """`encode_row` gets the row with a cell for each role that the source has."""

    roles: ClassVar[Mapping[str, Role]]
    pairs: ClassVar[Sequence[tuple[str, str]]] = ()
    """Names that stand for the first two roles where a source has both."""
    unit, describe_remark = "text", staticmethod(remarks.describe_remark)

    def __init__(
        self, tokenizer: Any, max_length: int, shape: Callable[[Source, Sequence[Row]], str]
    ) -> None:
        """`shape` is the task's, so that every source is refused for what the first would be."""
        if not tokenizer.is_fast:
            raise InputError("model: this task needs its tokenizer as a tokenizer.json. Save it with one.")
        self._serialised = tokenizer.backend_tokenizer.to_str()
        super().__init__(self._serialised, max_length)
        self.tokenizer, self.max_length, self._shape = tokenizer, max_length, shape

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer, self.max_length, self._shape)

    @cached_property
    def backend(self) -> Any:
        """A copy, since transformers changes its own at each call, which threads can't share."""
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self._serialised)
        backend.no_padding()
        backend.enable_truncation(self.max_length, direction=self.tokenizer.truncation_side)
        return backend

    def ids(self, texts: Sequence[str | tuple[str, str]]) -> list[Ids]:
        return [np.array(each.ids, np.int32) for each in self.backend.encode_batch_fast(list(texts))]

    def remark(self, sequences: Sequence[Ids]) -> str | None:
        return remarks.CUT if max(map(len, sequences)) >= self.max_length else None

    def about(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.name_or_path, "max_length": self.max_length}

    def for_source(self, source: Source, sample: Sequence[Row]) -> RowsOfSource:
        fields, shape = self.fields(source, sample), self._shape(source, sample)
        return RowsOfSource(self, source, shape, lambda row: {**row, **_cells(fields, row)})

    @classmethod
    def shape_of(cls, source: Source, sample: Sequence[Row]) -> str:
        fields = cls.fields(source, sample)
        return ", ".join(f"{role.replace('_', ' ')} {fields[role]}" for role in cls.roles if role in fields)

    @classmethod
    def fields(cls, source: Source, sample: Sequence[Row]) -> dict[str, Field]:
        """A template wins. What the templates leave open is looked up among the other columns."""
        columns, found = columns_of(rows := records_in(sample)), dict[str, Field]()
        for name, role in cls.roles.items():
            if key := next((key for key in role.keys if getattr(source, key) is not None), None):
                found[name] = Template(getattr(source, key), columns)
                advice.check_paths(source, key, found[name].paths, rows)

        def free(names: Sequence[str]) -> str | None:
            return columns.find(names, [column_of(p, columns) for each in found.values() for p in each.paths])

        first_two = list(cls.roles)[:2]
        for names in cls.pairs:
            if found.keys().isdisjoint(first_two) and all(pair := [free([name]) for name in names]):
                found |= {role: Column(str(name)) for role, name in zip(first_two, pair, strict=True)}
        for name, role in cls.roles.items():
            if name not in found and (column := free(role.names)):
                found[name] = Column(column)
        if missing := [name for name, role in cls.roles.items() if role.is_required and name not in found]:
            guesses = {cls.roles[name].keys[0]: "{COLUMN}" for name in missing}
            message = f"no {' or '.join(missing)} column among {advice.listed(columns.names)}."
            fix = f"Name the columns, as in: {advice.as_flags(guesses)}"
            raise advice.UnknownShape(source, f"{message}\n{fix}", guesses)
        return found


def _cells(fields: Mapping[str, Field], row: Record) -> dict[str, Any]:
    cells = dict[str, Any].fromkeys(fields)
    for role, field in fields.items():
        with suppress(Unusable):  # It lacks the column.
            cells[role] = field(row)
    return cells


def _plain(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, bool) else cell).strip().replace(",", ".")


def text_in(cell: Any, role: str = "text") -> str:
    if isinstance(cell, bytes) or is_blank(text := as_text(cell)):
        raise ValueError(f"its {role} is {'no text' if isinstance(cell, bytes) else 'empty'}")
    text.encode()  # Half a surrogate pair raises a ValueError.
    return text


def number_in(cell: Any) -> float:
    """A decimal comma is read, unless it may as well mark thousands."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text := str(cell).strip()):
        raise ValueError(f"its label {text} may have a decimal comma or mark thousands. Use a point, or none")
    if (number := as_number(_plain(cell))) is None or not np.isfinite(number):
        raise ValueError(f"its label {cell!r:.40} is no number")
    return number


class FieldTask(Task[RowExample]):
    rows: ClassVar[type[FieldEncoder]]

    @classmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> FieldEncoder:
        return cls.rows(processor, max_length, cls.shape)

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        return cls.rows.shape_of(source, rows)

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """On a narrow encoder, a high rank is a quarter of the work, and gained nothing."""
        return super().default_space(
            replace(scale, affordable_rank=min(scale.affordable_rank, scale.width / 24))
        )

    @classmethod
    def first_cells(cls, source: Source, rows: Sequence[Row], role: str = "label") -> list[Any]:
        """Of the rows that have a label."""
        fields = cls.rows.fields(source, rows)
        cells = (_cells(fields, row) for row in records_in(rows))
        return [each[role] for each in cells if not is_empty(each["label"])]

    @classmethod
    def first_numbers(cls, source: Source, rows: Sequence[Row]) -> set[float]:
        """The labels, which must be numbers. Named classes are none."""
        cells = cls.first_cells(source, rows)
        numbers = [number for cell in cells if (number := as_number(_plain(cell))) is not None]
        if 2 * len(numbers) < len(cells):
            message = f"its labels, such as {str(cells[0])[:40]!r}, are not numbers."
            raise advice.UnknownShape(source, f"{message} Name a column of numbers with --label.")
        return set(numbers)

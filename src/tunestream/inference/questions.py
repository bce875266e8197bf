"""Rows with no answer or label, read as a study read its own.

No encoder takes such a row, so each gets the task's stand-in for its target, which no prediction reads.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import product
from typing import Any, Self

from tunestream import wording
from tunestream.config.source import Source
from tunestream.data.columns import ColumnNames
from tunestream.data.examples import Example
from tunestream.data.first_rows import first_rows
from tunestream.data.reading.steps import Steps
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.records import SourceUse
from tunestream.text import remarks
from tunestream.text.shapes.fields import Record, Template, column_of, records_in

logger = logging.getLogger("tunestream")

_TARGETS = ("completion", "chosen", "rejected", "label")
_FAULTS = {
    remarks.DROPPED: "it is longer than the model has room for",
    remarks.MEDIA: "it has images, audio or video, which the model can't see",
    remarks.UNLABELLED: "it is a labelling tool's record. Give its text in a column of its own",
}


def _inputs(shape: str) -> str:
    return re.split(rf", (?:{'|'.join(_TARGETS)}|rated in|negatives|reference) ", shape)[0]


def _columns(templates: Iterable[str]) -> set[str]:
    paths = (path for text in templates for path in Template(text, ColumnNames([])).paths or [text])
    return {re.split(r"[.\[]", path)[0] for path in paths}


def input_columns(shape: str) -> list[str]:
    return sorted(_columns(re.findall(r'"(.+?)"(?=$|,| with| paired)', _inputs(shape))))


class Questions:
    """New rows, read as the study's source `use` was. The keys that `given` has come first."""

    def __init__(self, study: StoredStudy, use: SourceUse, given: Source, named: bool) -> None:
        """With `named`, templates point at the stand-ins. Otherwise those take the study's own columns."""
        self._stored = stored = next(each for each in study.sources(use.role) if each["name"] == use.name)
        has_template, stand_ins = given.prompt or given.text, study.task.stand_ins
        inherited = ["system", "text_pair", *(() if has_template else ("prompt", "text"))]
        inherited += ["transform"] * ("conversation" not in stored) + [*_TARGETS] * (not stand_ins)
        self.keys = {key: stored[key] for key in inherited if key in stored}
        self.keys |= given.model_dump(include={*inherited, "prompt", "text", "filter"}, exclude_none=True)
        targets = dict(re.findall(rf', ({"|".join(_TARGETS)}) "(.+?)"(?=$|,| \()', use.shape))
        self._hidden = _columns(targets.values()) - _columns(map(str, self.keys.values()))
        """A row's own answer must not become material for its prompt."""
        stand_ins = {} if use.is_plain_text else stand_ins
        pointing = {key: f"({key})" for key in stand_ins if named and key in _TARGETS}
        self._stand_ins = {(targets | pointing).get(key, key): value for key, value in stand_ins.items()}
        self._source = given.model_copy(update=self.keys | pointing)
        self.steps, self.columns, self.shortened = Steps(self._source), input_columns(use.shape), 0
        is_plain = len(self.columns) == 1 and not (has_template or self.steps.any)
        self._bare = is_plain and not use.shape.startswith("messages") and self.columns[0]
        """The column for a row that is only a text."""

    def fitted(self, encoder: Any, sample: Sequence[Row]) -> Self:
        if not records_in(rows := [self._prepared(row, 0)[0] for row in sample]):
            first = next(row.reason for row in rows if isinstance(row, BadRow))
            raise InputError(f"{self._source.name}: none of its first rows can be read. The first: {first}.")
        self._encoder = encoder.for_source(self._source, rows)
        self.shape = _inputs(self._encoder.shape)
        return self

    def examples(self, rows: Sequence[Row]) -> list[list[Example] | str]:
        """For each row its examples, or why it has none."""
        prepared, borrowed = zip(*(self._prepared(row, 0) for row in rows), strict=True)
        found, shortened = self._encoded(prepared)
        self.shortened += shortened
        if any(borrowed):
            others, _ = self._encoded([self._prepared(row, 1)[0] for row in rows])
            for index, pair in enumerate(zip(found, others, strict=True)):
                one, other = (side if isinstance(side, str) else [e.digest for e in side] for side in pair)
                if borrowed[index] and one != other:
                    found[index] = f"it lacks {wording.listed(borrowed[index])}, which the transform reads"
        return found

    def _encoded(self, rows: Sequence[Row]) -> tuple[list[list[Example] | str], int]:
        encoded, examples = self._encoder.encode(rows), dict[int, list[Example]]()
        for index, row in enumerate(encoded.rows.tolist()):
            examples.setdefault(row, []).append(encoded.example(index, self._source.name))
        faults = {row: _FAULTS[kind] for row, kind in encoded.remarks if kind in _FAULTS}
        faults |= dict(encoded.skipped)
        found = [faults.get(row) or examples.get(row, "it is empty") for row in range(len(rows))]
        return found, len({row for row, kind in encoded.remarks if kind == remarks.CUT})

    def _prepared(self, row: Any, donor: int) -> tuple[Row, list[str]]:
        """And the columns that it borrowed: a transform may well read the answer's.

        They come from the training rows. Where another `donor` changes the example, they were no answer.
        """
        if isinstance(row, BadRow):
            return row, []
        if [*row] == ["text"] and self._bare:
            row = {self._bare: row["text"]}
        borrowed: dict[str, Any] = {}
        while self.steps.any:
            try:
                row = self.steps.apply(deepcopy({**row, **borrowed}), lambda _: "", 0)
                break
            except InputError as error:
                name = str(error.__cause__.args[0]) if isinstance(error.__cause__, KeyError) else None
                if name is None or name in row or name in borrowed:
                    return BadRow(str(error).splitlines()[0].removeprefix(": ")), []
                values = {repr(each[name]): each[name] for each in self._training_rows if name in each}
                borrowed[name] = [*values.values(), "0", "1"][donor]
        if not isinstance(row, Mapping):
            return BadRow("the filter leaves it out"), []
        hidden = {column_of(path, ColumnNames(row)) for path in self._hidden}
        return {name: cell for name, cell in row.items() if name not in hidden} | self._stand_ins, [*borrowed]

    @cached_property
    def _training_rows(self) -> list[Record]:
        origin = {key: self._stored[key] for key in ("path", "load") if key in self._stored}
        with suppress(InputError):  # They may be gone.
            return first_rows(Source.parse(origin))[0]
        return []


def questions_for(study: StoredStudy, encoder: Any, given: Source, sample: Sequence[Row]) -> Questions:
    """As the first training source whose columns the rows have, or else the first that reads them."""
    uses, errors, found = [use for use in study.described.sources if use.role == "data"], [], []
    for use, named in product(uses, (True, False)):
        try:
            found.append((use.name, Questions(study, use, given, named).fitted(encoder, sample)))
        except InputError as error:
            errors.append(re.sub(r', "\(\w+\)"', "", str(error).splitlines()[0]))  # Less the stand-ins.
    own = f"{study.name} read {' and '.join(dict.fromkeys(_inputs(use.shape) for use in uses))}"
    if not found:
        fix = f'Give the rows its columns, or name theirs, as in --{study.task.input_key} "{{COLUMN}}"'
        raise InputError(f"{errors[0]}\n{own}. {fix}")
    alike = [(name, each) for name, each in found if input_columns(each.shape) == each.columns]
    name, questions = (alike or found)[0]
    if not alike and not (given.prompt or given.text):
        logger.warning(wording.printable(f"{given.name} is read as {questions.shape}, and {own}."))
    if any(other.keys != questions.keys for _, other in alike):
        logger.warning(f"{given.name} fits several sources of {study.name}, and is read as {name} was.")
    return questions

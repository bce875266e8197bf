"""Exports of Label Studio, Argilla and Prodigy, as rows of texts and the labels that were accepted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.scalars import as_json
from tunestream.text import remarks
from tunestream.text.shapes.cells import is_empty, structure
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.text.shapes.fields import Record, Template, column_of, columns_of
from tunestream.text.shapes.items import NotToLearn

Answers = list[tuple[str, Any]]
"""Each annotator's answer to each question."""

_VERDICTS = {"accept", "reject", "ignore"}


class Labelling:
    def __init__(self, source: Source, records: Sequence[Record]) -> None:
        columns = columns_of(records)
        templates = filter(None, (getattr(source, key) for key in (*TEMPLATE_KEYS, "system", "group")))
        paths = (path for text in templates for path in Template(text, columns).paths or [text])
        self._named = {name for path in paths if (name := column_of(path, columns))}
        verdicts = {str(row["answer"]) for row in records if row.get("answer") is not None}
        is_judged = columns.find(("label", "accept", *usual.COMPLETION), but=["answer"])
        self._has_verdicts = bool(is_judged and set() < verdicts <= _VERDICTS and "answer" not in self._named)
        exports = [found for row in records if (found := _export(row))]
        self._questions = sorted({question for _, answers in exports for question, _ in answers})
        self._is_export = bool(exports)
        self.identity = [self._has_verdicts, self._is_export, self._questions]

    def sample(self, records: Sequence[Record]) -> Iterator[Record]:
        for row in records:
            with suppress(NotToLearn):
                yield self.flattened(row)

    def flattened(self, row: Record) -> Record:
        """A lone question's answer is the "label". Several go by their own names."""
        if self._has_verdicts:
            return self._accepted(row)
        if not (found := self._is_export and _export(row)):
            return row
        fields, answers = found
        agreed = {name: _majority([value for key, value in answers if key == name]) for name in dict(answers)}
        if all(value is None for value in agreed.values()):
            raise NotToLearn(remarks.UNLABELLED)
        if len(self._questions) == 1:
            agreed = {"label": agreed.get(self._questions[0])}
        return {**{name: value for name, value in row.items() if name in self._named}, **fields, **agreed}

    def _accepted(self, row: Record) -> Record:
        """Prodigy's `answer` is the annotator's verdict, and `accept` lists the options that were ticked."""
        if row.get("answer") != "accept":
            raise NotToLearn(remarks.UNLABELLED)
        own = {"answer", "accept", "options", "config", "meta"} - self._named
        kept = {k: v for k, v in row.items() if k in self._named or not (k in own or str(k).startswith("_"))}
        return kept | {"label": _single(row["accept"])} if "accept" in row else kept


def _export(row: Record) -> tuple[Record, Answers] | None:
    match row:
        case {"data": Mapping() as fields, "annotations": list(annotations)}:
            return fields, list(_label_studio(annotations))
        case {"fields": Mapping() as fields, "responses": Mapping() as responses}:  # Argilla 2.
            return fields, [(key, value) for key, each in responses.items() for value in _submitted(each)]
        case {"annotation": label, "inputs": Mapping() as fields, "status": status}:  # Argilla 1.
            return fields, [("label", label)] if status == "Validated" else []
    if "status" in row and (asked := [name for name in map(str, row) if name.endswith(".responses")]):
        # Argilla 2 in a table, where a question's columns start with its name.
        fields = {key: value for key, value in row.items() if "." not in str(key) and key != "status"}
        return fields, [
            (name.removesuffix(".responses"), value)
            for name in asked
            for value, status in zip(_listed(row[name]), _listed(row.get(f"{name}.status")), strict=False)
            if status == "submitted"
        ]
    return None


def _label_studio(annotations: list[Any]) -> Iterator[tuple[str, Any]]:
    for annotation in annotations:
        if isinstance(annotation, Mapping) and not annotation.get("was_cancelled"):
            for result in _listed(annotation.get("result")):
                match result:
                    case {"from_name": str(name), "type": str(kind), "value": Mapping() as value}:
                        yield name, value.get("text" if kind == "textarea" else kind)


def _submitted(responses: Any) -> list[Any]:
    given = (each for each in _listed(responses) if isinstance(each, Mapping))
    return [each.get("value") for each in given if each.get("status") in (None, "submitted")]


def _listed(cell: Any) -> list[Any]:
    return value if isinstance(value := structure(cell, of_texts=True), list) else []


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _majority(values: list[Any]) -> Any:
    """None in a tie."""
    given = [_single(value) for value in values if not is_empty(value)]
    first, second, *_ = [*Counter(map(as_json, given)).most_common(2), ("", 0), ("", 0)]
    return next(value for value in given if as_json(value) == first[0]) if first[1] > second[1] else None

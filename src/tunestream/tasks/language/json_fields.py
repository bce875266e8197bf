"""The metric `json_fields`, for extraction: the share of a JSON object's fields that are right."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import orjson

from tunestream import wording
from tunestream.config.scoring import Metric


def _fields(text: str | None) -> dict[str, Any] | None:
    """A nested field goes by its dotted path, and a list is one value."""
    try:
        value = orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None
    return wording.flat(value) if isinstance(value, dict) else None


def _marks(answer: str | None, reference: str) -> dict[str, bool]:
    """Whether each field is right. One that is left out counts as null, and one that is made up as wrong."""
    said, true = _fields(answer), _fields(reference)
    if said is None or true is None or not (said or true):
        return dict.fromkeys(true or ["(the whole answer)"], answer == reference or said == true == {})
    pairs = {name: (said.get(name), value) for name, value in true.items()}
    marks = {name: a == b and isinstance(a, bool) == isinstance(b, bool) for name, (a, b) in pairs.items()}
    return {name: False for name, value in said.items() if value is not None} | marks


def json_fields(answer: str | None, references: Sequence[str]) -> list[float]:
    marks = _marks(answer, references[0])
    return [sum(marks.values()), len(marks)] if marks else [1, 1]


def field_shares(metric: Metric, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The fields that no reference has share one name."""
    pairs = [(metric.extract(each["answer"]), metric.expected(each["reference"])) for each in predictions]
    known, marks = {name for _, true in pairs for name in _marks(None, true)}, dict[str, list[bool]]()
    for name, is_right in (mark for pair in pairs for mark in _marks(*pair).items()):
        marks.setdefault(name if name in known else "(made up)", []).append(is_right)
    return dict(sorted(((name, fmean(each)) for name, each in marks.items()), key=lambda pair: pair[1]))

"""Columns that say whether a row's answer is one to learn."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames, plain_name
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.cells import as_mark, is_empty
from tunestream.text.shapes.fields import Record
from tunestream.text.shapes.items import NotToLearn

_BAD = r"negative|neg|(thumbs?)?down(voted?)?|disliked?|reject(ed)?|(un|not)helpful|incorrect|👎\ufe0f?"
_GOOD = r"positive|pos|(thumbs?)?up(voted?)?|liked|accept|helpful|correct|👍\ufe0f?"
_MARKS = {"bit": r"[01](\.0)?|yes|no", "boolean": "true|false", "quality": "good|bad", "verdict": "(?s).*"}
_OTHERS = {"opinion": f"{_BAD}|{_GOOD}", "number": "[0-9.]+", "text": "(?s).*"}
_NAMES = (*usual.RATING, "user_feedback", "user_rating", "vote", "thumb", "helpful", "is_helpful", "approved")


class Ratings(NamedTuple):
    columns: list[str]
    doubtful: list[str]
    """A "label" that may as well be a class."""

    def check(self, row: Record) -> None:
        for name in (name for name in self.doubtful if as_mark(row[name]) is False):
            raise InputError(
                f'The column "{name}" may rate the answers, or may only sort the rows.\n'
                'To leave out the answers that it rates as bad, rename it to "rating". To train on every '
                'row, give it another name, such as "topic". `transform` can do either.'
            )
        if any(as_mark(row[name]) is False or re.fullmatch(_BAD, _word(row[name])) for name in self.columns):
            raise NotToLearn(remarks.RATED_BAD)


def kinds_of_values(records: Sequence[Record], columns: ColumnNames) -> dict[str, list[str]]:
    """What the columns that may be ratings hold."""
    cells = {
        name: [row[name] for row in records if not is_empty(row.get(name))] for name in columns.each(_NAMES)
    }
    return {name: sorted(set(map(_kind, filled))) for name, filled in cells.items()}


def _word(cell: Any) -> str:
    return plain_name(str(cell)[:32])


def _kind(cell: Any) -> str:
    kinds = _OTHERS if as_mark(cell) is None else _MARKS
    return next(kind for kind, words in kinds.items() if re.fullmatch(words, _word(cell)))


def ratings_among(columns: ColumnNames, answer: list[str], kinds: Mapping[str, list[str]]) -> Ratings:
    ratings, as_in_kto = Ratings([], []), not answer or ColumnNames(answer).find(["completion"])
    takes_booleans = as_in_kto or ColumnNames(answer).find(("response", "output"))
    for name in (name for name in columns.each(_NAMES) if name not in answer):
        seen = set() if name in columns.each(usual.WEIGHT) else set(kinds.get(name, ()))  # Only 0 counts.
        if plain_name(name) != "label":
            # Other numbers make it a scale, with no plain line between good and bad.
            if "number" not in seen and seen - {"bit", "boolean"} != {"text"}:
                ratings.columns.append(name)
        elif seen <= {"verdict"} or (seen == {"boolean"} and takes_booleans):
            ratings.columns.append(name)
        elif seen.isdisjoint(_OTHERS) and (as_in_kto or seen != {"bit"}):
            ratings.doubtful.append(name)
    return ratings

"""Columns that say whether a row's answer is one to learn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames, plain_name
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.cells import as_mark, is_empty
from tunestream.text.shapes.fields import Column, Record
from tunestream.text.shapes.items import NotToLearn

_BAD = re.compile(
    r"negative|neg|(?:thumbs?)?down(?:voted?)?|disliked?|reject(?:ed)?|(?:un|not)helpful|incorrect|👎\ufe0f?"
)
_GOOD = re.compile(r"positive|pos|(?:thumbs?)?up(?:voted?)?|liked|accept|helpful|correct|👍\ufe0f?")
_MARKS = {
    "bit": ("0", "0.0", "1", "1.0", "yes", "no"),
    "boolean": ("true", "false"),
    "quality": ("good", "bad"),
}
_NAMES = (*usual.RATING, "user_feedback", "user_rating", "vote", "thumb", "helpful", "is_helpful", "approved")
_NUMBER = re.compile(r"[0-9.]+")


@dataclass(frozen=True)
class Ratings:
    columns: tuple[Column, ...] = ()
    doubtful: Column | None = None
    """A "label" that may as well be a class."""

    @property
    def paths(self) -> list[str]:
        return [column.name for column in (*self.columns, self.doubtful) if column]

    def check(self, row: Record) -> None:
        if self.doubtful and as_mark(self.doubtful(row)) is False:
            raise InputError(
                f"The column {self.doubtful} may rate the answers, or may only sort the rows.\n"
                'To leave out the answers that it rates as bad, rename it to "rating". To train on every '
                'row, give it another name, such as "topic". `transform` can do either.'
            )
        cells = [column(row) for column in self.columns]
        if any(as_mark(cell) is False or _BAD.fullmatch(_word(cell)) for cell in cells):
            raise NotToLearn(remarks.RATED_BAD)


def kinds_of_values(records: Sequence[Record], columns: ColumnNames) -> dict[str, list[str]]:
    """What the columns that may be ratings hold."""
    return {
        name: sorted({_kind(row[name]) for row in records if not is_empty(row.get(name))})
        for name in columns.each(_NAMES)
    }


def _word(cell: Any) -> str:
    return plain_name(str(cell)[:32])


def _kind(cell: Any) -> str:
    word = _word(cell)
    if as_mark(cell) is not None:
        return next((kind for kind, words in _MARKS.items() if word in words), "verdict")
    if _BAD.fullmatch(word) or _GOOD.fullmatch(word):
        return "opinion"
    return "number" if _NUMBER.fullmatch(word) else "text"


def ratings_among(columns: ColumnNames, answer: list[str], kinds: Mapping[str, list[str]]) -> Ratings | None:
    found, doubtful = [], None
    for name in (name for name in columns.each(_NAMES) if name not in answer):
        seen = set() if name in columns.each(usual.WEIGHT) else set(kinds.get(name, ()))  # Only 0 counts.
        if plain_name(name) != "label":
            # Other numbers make it a scale, with no plain line between good and bad.
            is_other = "number" in seen or seen - {"bit", "boolean"} == {"text"}
            found += [] if is_other else [name]
        elif seen.isdisjoint(("number", "opinion", "text")):
            as_in_kto = not answer or ColumnNames(answer).find(["completion"])
            if seen <= {"verdict"} or (
                seen == {"boolean"} and (as_in_kto or ColumnNames(answer).find(("response", "output")))
            ):
                found.append(name)
            elif as_in_kto or seen != {"bit"}:
                doubtful = Column(name)
    return Ratings(tuple(map(Column, found)), doubtful) if found or doubtful else None

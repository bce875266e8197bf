"""A line of JSON as a row, with its text and its numbers as they were typed."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunestream.data.reading.limits import NESTING, ROW_TOO_DEEP
from tunestream.data.rows import BadRow, Row
from tunestream.data.scalars import Spelled

# NaN is how pandas writes a missing value. Not strict: a raw tab inside a string has one meaning.
DECODER = json.JSONDecoder(
    parse_float=Spelled, parse_constant=lambda name: None if name == "NaN" else Spelled(name), strict=False
)
STRING = r'"(?:[^"\\]++|\\.)*+"'
REMARKS = ("//", "#", "```")
# Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\x1a\x1e\xa0"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_GAP = re.compile(r"[\s\ufeff]+")
_TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*+[\]}}])")


def rows_in_line(line: str) -> list[Row]:
    line = line.strip(_PADDING)
    if not line or line.startswith(REMARKS):
        return []
    row = parse_row(line.removesuffix(","))
    if isinstance(row, BadRow) and len(objects := _run_together(line)) > 1:
        return list(map(parse_row, objects))
    return [row]


def without_trailing_commas(text: str) -> str:
    return _TRAILING_COMMA.sub(r"\1", text)


def _parse_value(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        if text[error.pos : error.pos + 1] not in ("]", "}", ","):
            raise
        return DECODER.decode(without_trailing_commas(text))


def parse_row(text: str) -> Row:
    try:
        value = _parse_value(text)
        if text.count("{") + text.count("[") > NESTING and _too_deep(value):
            return BadRow(ROW_TOO_DEEP)
        if "\\u" in text and _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        return BadRow(ROW_TOO_DEEP)
    except UnicodeEncodeError:
        return BadRow("it holds half of a surrogate pair, as text cut inside an emoji does")
    except json.JSONDecodeError as error:
        return BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})")
    except ValueError:
        return BadRow("it holds a number with thousands of digits")
    if type(value) is str and value.startswith('{"') and type(row := parse_row(value)) is dict:
        return row  # It went through json.dumps twice.
    return value if type(value) is dict else as_row(value)


def _run_together(text: str) -> list[str]:
    """The objects of a line where files were joined with no line break between them, or else nothing."""
    objects, start = [], 0
    with suppress(ValueError, RecursionError):
        while text.startswith("{", start):
            stop = DECODER.raw_decode(text, start)[1]
            objects.append(text[start:stop])
            start = gap.end() if (gap := _GAP.match(text, stop)) else stop
    return objects if start == len(text) else []


def as_row(value: Any) -> Row:
    """A bare string is a text, and a bare list of objects is a chat."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list | tuple) and value:
        if all(isinstance(item, Mapping) for item in value):
            return {"messages": list(value)}
        return {f"column{number}": item for number, item in enumerate(value, 1)}
    return BadRow(f"it is {value!r:.40}, and not an object with named fields")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING):
        inner = (item for outer in level for item in (outer.values() if type(outer) is dict else outer))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return False
    return True

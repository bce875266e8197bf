"""A line of JSON as a row, with its text and its numbers as they were typed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tunestream.data.reading.limits import NESTING, ROW_TOO_DEEP
from tunestream.data.rows import BadRow, Row
from tunestream.data.scalars import Spelled

# NaN is how pandas writes a missing value. Not strict: a raw tab inside a string has one meaning.
DECODER = json.JSONDecoder(
    parse_float=Spelled, parse_constant=lambda name: None if name == "NaN" else Spelled(name), strict=False
)
# Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
PADDING = " \t\r\n\ufeff\x1a\x1e\xa0"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_row(text: str) -> Row:
    try:
        value = DECODER.decode(text.removesuffix(","))
        if text.count("{") + text.count("[") > NESTING and _too_deep(value):
            return BadRow(ROW_TOO_DEEP)
        if "\\u" in text and _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        return BadRow(ROW_TOO_DEEP)
    except UnicodeEncodeError:
        return BadRow("it holds half of a surrogate pair, as text cut inside an emoji does")
    except json.JSONDecodeError as error:
        return BadRow(invalid(error))
    except ValueError:
        return BadRow("it holds a number with thousands of digits")
    if type(value) is str and value.startswith('{"') and type(parse_row(value)) is dict:
        return BadRow("it is a row inside a string, as if it went through json.dumps twice")
    return value if type(value) is dict else as_row(value)


def invalid(error: json.JSONDecodeError) -> str:
    cause, text, at = error.msg.removesuffix(" at"), error.doc, error.pos
    if text.startswith(("//", "/*", "#", "```"), at):
        cause = "a comment or code fence"
    elif text.startswith(("]", "}"), at) and text[:at].rstrip().endswith(","):
        cause = "a comma before the closing bracket"
    elif cause == "Extra data" and text.startswith("{", at):
        cause = "a second row on the line"
    return f"it is not valid JSON ({cause} at character {error.colno})"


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


def _too_deep(value: Any, levels: int = NESTING) -> bool:
    if type(value) not in (dict, list):
        return False
    items = value.values() if type(value) is dict else value
    return not levels or any(_too_deep(item, levels - 1) for item in items)

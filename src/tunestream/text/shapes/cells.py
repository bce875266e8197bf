"""One cell of a row: as the text that was typed, or as the structure that is stored in it."""

import ast
import json
import math
import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from tunestream.data.scalars import Spelled, as_json
from tunestream.text.shapes.items import Unusable

# Python's parser takes some hundred bytes for each byte that it reads.
_LONGEST_PYTHON_LITERAL = 1 << 20
_MARKS = {
    **dict.fromkeys(("rejected", "dislike"), False),
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "up", "thumbs_up", "desirable"), True),
    **dict.fromkeys(("chosen", "accepted", "like"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "down", "thumbs_down", "undesirable"), False),
}
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.]+)(\s+(?=['"\d]))?""")
"""With the gap before the next. NumPy prints no comma there, and Python would join the two texts."""
_OPENS_OBJECTS = re.compile(r"\s*(\[\s*)?\{\s*[\"']")


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (type(value) is float and math.isnan(value)):  # pandas stores a gap as NaN.
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise Unusable("a cell holds bytes that are not text") from None
    if isinstance(value, bool | Mapping | list | tuple):
        return as_json(value)
    return as_text(value.tolist()) if hasattr(value, "tolist") else str(value)


def structure(value: Any, *, of_texts: bool = False) -> Any:
    """The list or object in a cell, which may hold it as JSON or as pandas writes it. Else the cell.

    Only with `of_texts` may pandas' list hold other things than objects.
    """
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, parse_float=Spelled, strict=False)
    except (ValueError, RecursionError):
        pass
    if len(value) > _LONGEST_PYTHON_LITERAL or not (of_texts or opens_objects(value)):
        return value
    try:
        return ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def opens_objects(text: str) -> bool:
    """Whether the text starts as an object or a list of objects does."""
    return _OPENS_OBJECTS.match(text) is not None


def common_length(first: Any, second: Any) -> int:
    """How many characters, or items, both start with."""
    return len(commonprefix([first, second]))  # noqa: RUF071  These are not paths.


def is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_empty, value.values() if isinstance(value, Mapping) else value))
    return not value if isinstance(value, bytes) else as_text(value).strip() in ("", "[]", "{}")


def as_mark(value: Any) -> bool | None:
    """A rating or a mask, such as true, 0 or "thumbs_down". None for any other value."""
    return _MARKS.get(as_text(value).strip().lower()) if not isinstance(value, bytes) else None


def is_copy(cell: str, prompt: str, answer: str) -> bool:
    """Whether it is the prompt or the answer once more, or both in some format, as Alpaca's "text" is."""
    prompt, answer = prompt.strip(), answer.strip()
    return cell.strip() in (prompt, answer) or (prompt.partition("\n")[0] in cell and answer[:80] in cell)


def is_blank(text: str) -> bool:
    return not text or text.isspace()

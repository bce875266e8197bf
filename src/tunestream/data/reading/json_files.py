"""Which kind of JSON a file holds, and the rows of one that is not JSON Lines.

The `json` builder would read such a file whole and retype its text. So the standard `json` reads one
of up to 32 MB, and ijson streams a larger one.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

import ijson

from tunestream.data.reading import faults
from tunestream.data.reading.files import Chunks, DerivedFile, File
from tunestream.data.reading.json_lines import open_json_lines
from tunestream.data.reading.json_rows import DECODER, REMARKS, parse_row, without_trailing_commas
from tunestream.data.reading.limits import ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LONG
from tunestream.data.reading.options import Options
from tunestream.data.reading.records import Kind, Part, generated
from tunestream.data.reading.text import as_utf8, reading
from tunestream.data.rows import BadRow
from tunestream.data.shapes.cells import as_json
from tunestream.errors import InputError, suggest

log = logging.getLogger("tunestream")

_WHOLE_BYTES = ROW_BYTES
_GAP = re.compile(r"(?:[\s,\ufeff\x1a\0]|(?://|#|```)[^\r\n]*+)*+")
_BUFFER_BYTES = 1 << 20
"""The parser starts a long string over with each buffer."""
_INSIDE_A_ROW = {"history", "segments", "conversation", "choices", "options", "answers"}
_WRAPPING_DEPTH = 4
_EVENTS_SEARCHED = 200_000


def is_json(head: str, named_so: bool) -> bool:
    """A name that says JSON needs little evidence. Any other may be a text that starts with a bracket."""
    start = _skip(head)
    if named_so:
        return head.startswith(("{", "["), start) or _share_of_rows(head, '{["') > 0.3
    opens_rows = re.match(r'(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head[start:])
    return bool(opens_rows and "#" not in head[:start]) or _share_of_rows(head, "{") > 0.5


def open_json(file: File, head: str, encoding: str, options: Options) -> Part:
    if _is_json_lines(head):
        return open_json_lines(file, encoding)
    with reading(file, encoding) as stream:
        text = stream.read(_WHOLE_BYTES + 1)
    if _is_json_lines(text):  # Its first row is longer than the head.
        return open_json_lines(file, encoding)
    read = _whole if len(text) <= _WHOLE_BYTES else partial(_streamed, as_utf8(file, encoding))
    format, rows = read(text, file.name, options)

    def locate(number: int) -> str:
        return f"{file.name}, row {number}"

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        for number, row in enumerate(rows(), 1):
            try:
                data = as_json(row).encode(errors="backslashreplace")
            except RecursionError:
                yield number, Kind.BAD, ROW_TOO_DEEP.encode()
                continue
            if len(data) > ROW_BYTES:
                raise InputError(f"{locate(number)}: {ROW_TOO_LONG}. Split it.")
            yield number, Kind.JSON, data

    return Part(format, file.size, partial(generated, records), locate)


def _skip(text: str, start: int = 0) -> int:
    return found.end() if (found := _GAP.match(text, start)) else start


def _lines(head: str) -> list[str]:
    lines = (found[0].rstrip() for found in islice(re.finditer(r"[^\r\n]+", head), 100))
    return [line for line in lines if line and not line.startswith(REMARKS)]


def _share_of_rows(head: str, openers: str) -> float:
    lines = _lines(head)
    return sum(line.lstrip()[:1] in openers and _is_row(line) for line in lines) / max(len(lines), 1)


def _is_row(line: str) -> bool:
    return not isinstance(parse_row(line.removesuffix(",")), BadRow)


def _is_json_lines(head: str) -> bool:
    start = _skip(head)
    first_keys = re.split(r"[\[}]", head[start + 1 : start + 4096])[0]
    if re.match(r"\[\s*\{", head[start : start + 99]) and not re.search(
        r'(?i)"(role|from|speaker)"\s*:', first_keys
    ):
        return False  # An array of rows, even if more follow it.
    lines = _lines(head)
    if not head.startswith(("{", "["), start) or (len(lines) > 1 and _is_row(lines[0])):
        return True
    # The first row may be the bad one, but a document's first line leaves a bracket open for the next.
    if len(lines) < 2 or lines[0].endswith(("{", "[", ",")):
        return False
    return 2 * sum(line[0] == "{" for line in lines[1:]) >= len(lines) - 1


def _whole(text: str, name: str, options: Options) -> tuple[str, Callable[[], Iterable[Any]]]:
    values = _values_in(text, name)
    if all(isinstance(value, list) for value in values):
        return "JSON array", lambda: (row for value in values for row in value)
    if any(not isinstance(value, dict) for value in values):
        raise faults.damaged(name, "more follows the end of its JSON")
    if len(values) == 1:
        if not options.field and (table := _table_rows(values[0])):
            return "JSON table", lambda: table
        arrays = dict(_arrays_in(values[0]))
        sizes = {path: len(json.dumps(array)) for path, array in arrays.items()}
        if path := _array_of_rows(arrays, sizes, name, options):
            return f'JSON array under "{path}"', lambda: arrays[path]
    return "JSON objects", lambda: values


def _values_in(text: str, name: str) -> list[Any]:
    values, start = [], _skip(text)
    while start < len(text):
        try:
            value, stop = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if (
                text.startswith(("]", "}", ","), error.pos)
                and (clean := without_trailing_commas(text)) != text
            ):
                return _values_in(clean, name)
            if error.msg.startswith("Unterminated") or not re.search(r"[\]}]", text[error.pos :]):
                raise faults.cut_short(name, "its JSON never closes") from None
            raise InputError(
                f"{name}:{error.lineno}: it is not valid JSON ({error.msg.removesuffix(' at')} at character "
                f"{error.colno}). Mend it there."
            ) from None
        except (RecursionError, ValueError) as error:
            cause = ROW_TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits"
            raise InputError(f"{name}: {cause}. Take that row out.") from None
        values.append(value)
        start = _skip(text, stop)
    return values


def _streamed(file: File, text: str, name: str, options: Options) -> tuple[str, Callable[[], Iterable[Any]]]:
    format, prefix = "JSON array", "item"
    if text.startswith("{", _skip(text)):
        format, prefix = "JSON objects", ""
        path = options.field or _wrapped_array(file, options)
        if path:
            format, prefix = f'JSON array under "{path}"', f"{path}.item"

    def rows() -> Iterator[Any]:
        found = unread = 0

        def chunks() -> Chunks:
            nonlocal unread
            for chunk in file.chunks():
                # In a wrapper, other arrays may lie between the rows and the file's ends.
                if (unread := unread + len(chunk)) > ROW_BYTES + 2 * _BUFFER_BYTES and "." not in prefix:
                    raise InputError(f"{name}, row {found + 1}: {ROW_TOO_LONG}. Split it.")
                yield chunk

        for row in _parsed(DerivedFile(file, chunks, None), partial(ijson.items, prefix=prefix)):
            found, unread = found + 1, 0
            yield _respelled(row)
        if not found and options.field:
            raise InputError(f'{name} has no array "{options.field}". Check load.field.')

    return format, rows


def _parsed(file: File, parse: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    try:
        with file.open() as stream:
            yield from parse(stream, multiple_values=True, buf_size=_BUFFER_BYTES)
    except ijson.JSONError as error:
        if "premature EOF" in str(error):
            raise faults.cut_short(file.name, "its JSON never closes") from None
        raise InputError(
            f"{file.name} is not strict JSON, which a file over {_WHOLE_BYTES >> 20} MB must be: "
            f"{' '.join(str(error).split()[:30])}\nMend it there, or save the rows as JSON Lines."
        ) from None


def _wrapped_array(file: File, options: Options) -> str | None:
    """By the events of the whole file, unless it is soon clear: `train` may follow a large `test`."""
    sizes: dict[str, int] = {}
    inside = None
    for number, (prefix, event, _) in enumerate(_parsed(file, ijson.parse)):
        if inside is None and event == "start_array":
            inside = prefix
        elif inside is not None:
            sizes[inside] = sizes.get(inside, 0) + 1
            inside = None if (prefix, event) == (inside, "end_array") else inside
        if number and (prefix, event) == ("", "start_map"):
            return None  # Objects follow each other.
        if number > _EVENTS_SEARCHED and inside in (options.split or "train", "data", "rows"):
            break
    if not sizes:
        raise InputError(
            f"{file.name} is one JSON object of over {_WHOLE_BYTES >> 20} MB, with no array of rows. Save it "
            'as JSON Lines: in pandas, to_json(orient="records", lines=True).'
        )
    arrays = {
        path: list(islice(_parsed(file, partial(ijson.items, prefix=f"{path}.item")), 1)) for path in sizes
    }
    return _array_of_rows(arrays, sizes, file.name, options)


def _respelled(value: Any) -> Any:
    """ijson keeps a number's digits, but not the form of its exponent."""
    if type(value) is dict:
        return {key: item if type(item) is str else _respelled(item) for key, item in value.items()}
    if type(value) is Decimal:
        return DECODER.decode(repr(float(value)) if "E" in str(value) else str(value))
    return list(map(_respelled, value)) if type(value) is list else value


def _arrays_in(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Those that only objects enclose, by their dotted paths."""
    for key, item in value.items():
        if isinstance(item, list):
            yield prefix + key, item
        elif isinstance(item, dict) and prefix.count(".") + 2 < _WRAPPING_DEPTH:
            yield from _arrays_in(item, f"{prefix}{key}.")


def _array_of_rows(
    arrays: Mapping[str, list[Any]], sizes: Mapping[str, int], name: str, options: Options
) -> str | None:
    if options.field:
        if options.field not in arrays:
            raise InputError(f'{name} has no array "{options.field}". {suggest(options.field, arrays)}')
        return options.field
    if (options.split or "train") in arrays:
        return options.split or "train"
    firsts = {path: array[0] for path, array in arrays.items() if array}
    if ".jsonl" in name and arrays.keys() & _INSIDE_A_ROW:
        return None  # JSON Lines with one row.
    for path in arrays:
        first = firsts.get(path)
        is_chat = isinstance(first, dict) and {"role", "from", "speaker"} & set(map(str.lower, first))
        if path.lower() in options.wanted or (is_chat and options.knows(path.partition(".")[0])):
            return None  # The object is itself a row.
    tables = [path for path, first in firsts.items() if isinstance(first, dict | list)]
    if not tables:
        return next((path for path in arrays if path in ("data", "texts", "rows")), None)
    chosen = max(tables, key=sizes.__getitem__)
    if rivals := [path for path in tables if path != chosen and 10 * sizes[path] > sizes[chosen]]:
        log.warning(
            '%s: reading "%s", and not "%s". To choose, use load: {field: NAME}', name, chosen, rivals[0]
        )
    return chosen


def _table_rows(value: dict[str, Any]) -> list[Any] | None:
    """The rows of one object that holds a table by column or by key, as pandas writes it."""
    cells = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        if all(isinstance(row, list) and len(row) == len(value["columns"]) for row in value["data"]):
            return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    elif cells and all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        if all(key.isdigit() for key in cells[0]):
            return [{name: column[key] for name, column in value.items()} for key in cells[0]]
        if len(cells) > 1 and not any(key.lower() in ("role", "from") for key in cells[0]):
            return cells
    elif cells and all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):
        flat = all(not isinstance(item, dict | list) for cell in cells for item in cell)
        if flat and list(value) not in (["data"], ["texts"], ["rows"]):
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
    return None

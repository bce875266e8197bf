"""JSON Lines, and the rows of a JSON document.

The `json` builder would read a document whole and retype its text. So a line stays text until its shard is
encoded, the standard `json` reads a document of up to 32 MB, and ijson streams a larger one.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

import ijson
import numpy as np
import pyarrow as pa

from tunestream.data.reading import faults
from tunestream.data.reading.files import File
from tunestream.data.reading.json_rows import DECODER, PADDING, invalid, parse_row
from tunestream.data.reading.limits import ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LONG, SAMPLE_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.records import BATCH_ROWS, Kind, Part, Tables, by_line, generated, records_of
from tunestream.data.reading.text import chunks_of, lines_of, reading
from tunestream.data.rows import BadRow
from tunestream.data.scalars import as_json
from tunestream.errors import InputError, suggest

JSON_LINES = "JSON Lines"
_WHOLE_BYTES = ROW_BYTES
_GAP = re.compile(rf"[{PADDING},]*+")
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_ROLE = {"role", "from", "speaker"}
_WRAPPERS = ("data", "rows", "texts")
_WRAPPING_DEPTH = 4


def open_json(file: File, head: str, encoding: str, options: Options, says_lines: bool) -> Part:
    """Either kind is often saved under the other's suffix, so that decides only for a file of one line."""
    text, field, says_lines = head, options.field, says_lines and not options.field
    if len(head) >= SAMPLE_BYTES and not _is_json_lines(head, says_lines):
        with reading(file, encoding) as stream:
            text = stream.read(_WHOLE_BYTES + 1)
    if _is_json_lines(text, says_lines):
        return Part(JSON_LINES, file.size, partial(_lines, file, encoding), by_line(file.name))
    is_whole = len(text) <= _WHOLE_BYTES
    format, held = _whole(text, file.name, options) if is_whole else ("JSON array", [])
    prefix = "item"
    if not is_whole and text.startswith("{", _skip(text)):
        if not field and not re.search(r"\}[ \r]*\n\s*\{", text):  # No second object follows the first.
            raise InputError(
                f"{file.name}: {ROW_TOO_LONG}. If this JSON object holds an array of rows, name that, as in "
                "load: {field: data}. Otherwise save it as JSON Lines."
            )
        format, prefix = (f'JSON array under "{field}"', f"{field}.item") if field else ("JSON objects", "")

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        rows, dump = (held, as_json) if is_whole else (_streamed(file, encoding, prefix), _streamed_json)
        for number, row in enumerate(rows, 1):
            try:
                yield number, Kind.JSON, dump(row).encode(errors="backslashreplace")
            except RecursionError:
                yield number, Kind.BAD, ROW_TOO_DEEP.encode()

    return Part(format, file.size, partial(generated, records), lambda n: f"{file.name}, row {n}")


def _lines(file: File, encoding: str) -> Tables:
    with closing(lines_of(file, encoding, None)) as lines:
        first = 1
        while batch := list(islice(lines, BATCH_ROWS)):
            check_end(file.name, batch[-1] or "")
            yield line_records(np.arange(first, first := first + len(batch)), batch)


def line_records(places: Any, lines: list[str | None]) -> pa.Table:
    """None stands for a line that is too long."""
    kinds = [Kind.BAD if line is None else Kind.JSON for line in lines] if None in lines else Kind.JSON
    return records_of(places, kinds, [ROW_TOO_LONG if line is None else line for line in lines])


def check_end(name: str, line: str) -> None:
    """A file is cut short if its last line has no end, and leaves a string or a bracket open."""
    if not line.endswith("\n") and line.lstrip().startswith(("{", "[", '"')):
        bare = re.sub(r'"(?:[^"\\]++|\\.)*+"', "", line)
        if '"' in bare or bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]"):
            raise faults.damaged(name, "it ends in the middle of a row")


def _skip(text: str, start: int = 0) -> int:
    return found.end() if (found := _GAP.match(text, start)) else start


def _is_json_lines(text: str, says_lines: bool) -> bool:
    start = text[(at := _skip(text)) : at + 4096]
    first_keys = re.findall(r'"(\w+)"\s*:', re.split(r"[\[}]", start[1:])[0].lower())
    if re.match(r"\[\s*\{", start) and not _ROLE.intersection(first_keys):
        return False  # An array of rows and no chat, even if more follow it.
    lines = [found[0].rstrip() for found in islice(re.finditer(r"[^\r\n]+", text), 100) if found[0].strip()]
    if len(lines) < 2:
        return says_lines and start.startswith(("{", '"'))
    first = parse_row(lines[0].lstrip(PADDING))
    if not isinstance(first, BadRow) or start.startswith('"{'):
        return True
    # The first row may be the bad one, but a document's first line leaves a bracket open for the next.
    return (
        not lines[0].endswith(("{", "[", ","))
        and 2 * sum(line[0] == "{" for line in lines[1:]) >= len(lines) - 1
    )


def _whole(text: str, name: str, options: Options) -> tuple[str, Iterable[Any]]:
    """The format's name, and the rows."""
    values = _values_in(text, name)
    if all(isinstance(value, list) for value in values):
        return "JSON array", [row for value in values for row in value]
    if any(not isinstance(value, dict) for value in values):
        raise InputError(f"{name} holds JSON that is neither rows nor an array of them. Check the file.")
    if len(values) == 1:
        if not options.field and (table := _table_rows(values[0])):
            return "JSON table", table
        arrays = dict(_arrays_in(values[0]))
        if path := _array_of_rows(arrays, values[0], name, options):
            return f'JSON array under "{path}"', arrays[path]
    return "JSON objects", values


def _values_in(text: str, name: str) -> list[Any]:
    values, start = [], _skip(text)
    while start < len(text):
        try:
            value, stop = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_open = error.pos > start and not re.search(r"[\]}]", text[error.pos :])
            if is_open or error.msg.startswith("Unterminated"):
                raise faults.damaged(name, "its JSON never closes") from None
            raise InputError(
                f"{name}:{error.lineno}: {invalid(error)}: {text[error.pos : error.pos + 60]!r}\n"
                "Mend it there. If the file has another format, name that, as in load: {format: csv}"
            ) from None
        except (RecursionError, ValueError) as error:
            cause = ROW_TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits"
            raise InputError(f"{name}: {cause}. Take that row out.") from None
        values.append(value)
        start = _skip(text, stop)
    return values


def _streamed(file: File, encoding: str, prefix: str) -> Iterator[Any]:
    """The values at ijson's `prefix`."""
    found, count, unused = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(found, prefix, multiple_values=True)
    with faults.decoding(file.name):
        for chunk in chunks_of(file, encoding):
            parser.send(chunk)
            count, unused = count + len(found), 0 if found else unused + len(chunk)
            if unused > ROW_BYTES and "." not in prefix:  # A wrapper may have long arrays beside the rows.
                raise InputError(f"{file.name}, row {count + 1}: {ROW_TOO_LONG}. Split it.")
            yield from found
            found.clear()
        parser.close()
    if not count:
        raise InputError(f"{file.name} has no rows at {prefix.removesuffix('.item')!r}. Check load.field.")


def _streamed_json(row: Any) -> str:
    try:
        return _ENCODER.encode(row)
    except TypeError:  # It holds a Decimal.
        return as_json(_respelled(row))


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
    arrays: Mapping[str, list[Any]], outer: Mapping[str, Any], name: str, options: Options
) -> str | None:
    """None if the object `outer`, which holds the arrays, is itself a row."""
    if options.field and options.field not in arrays:
        raise InputError(f'{name} has no array "{options.field}". {suggest(options.field, arrays)}')
    if (named := options.field or options.split or "train") in arrays:
        return named
    firsts = {path: array[0] for path, array in arrays.items() if array and type(array[0]) in (dict, list)}
    keys = {
        path: set(map(str.lower, first)) if type(first) is dict else set() for path, first in firsts.items()
    }
    is_chat = any(keys[path] & _ROLE and options.knows(path.partition(".")[0]) for path in keys)
    if is_chat or options.wanted.intersection(map(str.lower, arrays)):
        return None
    if not keys:
        return next((path for path in arrays if path in _WRAPPERS), None)
    known = {path: sum(map(options.knows, keys[path])) for path in keys}
    own = sum(options.knows(key) for key in outer if key not in keys)
    likely = [path for path in known if known[path]] or list(known)
    if own > max(known.values()) and not (own == 1 and likely[0] in _WRAPPERS):
        return None
    if len(likely) == 1 and (not own or likely[0] in _WRAPPERS):
        return likely[0]
    choices = '" or "'.join(likely)
    raise InputError(
        f'{name}: the rows may be those under "{choices}", or the object may itself be one row. Name the '
        f"array, as in load: {{field: {likely[0]}}}, or save the one row as a line of a .jsonl file."
    )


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

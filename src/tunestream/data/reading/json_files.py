"""Which kind of JSON a file holds, and where its rows are."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunestream.data.blocks import BadRow
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.files import File
from tunestream.data.reading.json_arrays import Elements
from tunestream.data.reading.json_lines import REMARKS, JsonLines
from tunestream.data.reading.json_rows import as_row, parse_row, parse_value
from tunestream.data.reading.json_structure import Scanner
from tunestream.data.reading.limits import ROW_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.pieces import Part, Sequential, digest_of, in_memory
from tunestream.data.reading.ranges import open_ranges, window_for
from tunestream.data.reading.records import pieces_of
from tunestream.errors import InputError, suggest

log = logging.getLogger("tunestream")

_LEAD = re.compile(rb"(?:\s|\xef\xbb\xbf|(?://|#|```)[^\r\n]*+)*+")
_KEY = re.compile(rb'"((?:[^"\\]|\\.)*)"\s*:\s*$')
_WRAPPING_DEPTH = 4


def is_json(head: bytes, named_so: bool) -> bool:
    """A name that says JSON needs little evidence. Any other may be a text that starts with a bracket."""
    start = _first_value(head)
    if named_so:
        return head[start : start + 1] in (b"{", b"[") or _share_of_rows(head, b'{["') > 0.3
    opens_rows = re.match(rb'(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head[start:])
    return bool(opens_rows and b"#" not in head[:start]) or _share_of_rows(head, b"{") > 0.5


def open_json(file: File, head: bytes, encoding: str, options: Options) -> Part:
    start = _first_value(head)
    if head[start : start + 1] == b"{":
        head = _with_first_value(file, head, start)
    if _is_json_lines(head, start):
        newline = b"\r" if b"\n" not in head and b"\r" in head else b"\n"
        step = window_for(len(head) / (head.count(newline) + 1))
        return open_ranges(file, JsonLines(encoding, newline), "JSON Lines", 0, step)
    if head[start : start + 1] == b"[":
        return Sequential("JSON array", file.size, Elements(file, encoding, start + 1, 1).pieces)
    arrays, end = _arrays_in(head, start)
    if end is None or _first_value(head, end) == len(head):
        if end is not None and not options.field and (table := _as_table(file, head[start:end], encoding)):
            return table
        if array := _array_of_rows(arrays, head, file.name, options):
            elements = Elements(file, encoding, array.start, array.depth)
            return Sequential(f'JSON array under "{array.path}"', file.size, elements.pieces)
    return Sequential("JSON objects", file.size, Elements(file, encoding, start, 0).pieces)


def _first_value(head: bytes, start: int = 0) -> int:
    found = _LEAD.match(head, start)
    return found.end() if found else start


def _lines(head: bytes) -> list[bytes]:
    lines = (line.rstrip() for line in head.removeprefix(b"\xef\xbb\xbf").splitlines()[:100])
    return [line for line in lines if line and not line[:3].decode("latin-1").startswith(REMARKS)]


def _share_of_rows(head: bytes, openers: bytes) -> float:
    lines = _lines(head)
    return sum(line.lstrip()[:1] in openers and _is_row(line) for line in lines) / max(len(lines), 1)


def _is_row(line: bytes) -> bool:
    return not isinstance(parse_row(line.decode("latin-1").removesuffix(",")), BadRow)


def _starts_with_message(elements: bytes) -> bool:
    first_keys = re.split(rb"[\[}]", elements[:4096])[0]
    return bool(re.search(rb'"(role|from|speaker)"\s*:', first_keys, re.IGNORECASE))


def _is_json_lines(head: bytes, start: int) -> bool:
    lines = _lines(head)
    if re.match(rb"\[\s*\{", head[start : start + 99]) and not _starts_with_message(
        head[start + 1 : start + 4096]
    ):
        return False  # An array of rows, even if more follow it.
    if head[start : start + 1] not in (b"{", b"[") or (len(lines) > 1 and _is_row(lines[0])):
        return True
    # The first row may be the bad one, but a document's first line leaves a bracket open for the next.
    if len(lines) < 2 or lines[0].endswith((b"{", b"[", b",")):
        return False
    return 2 * sum(line[:1] == b"{" for line in lines[1:]) >= len(lines) - 1


def _with_first_value(file: File, head: bytes, start: int) -> bytes:
    """A longer head if need be: only what follows the first object tells a row from a wrapper."""
    while len(head) <= ROW_BYTES:
        scanner = Scanner()
        steps = range(start, len(head), 1 << 20)
        closes = (at for at in steps if (scanner.scan(head[at : at + (1 << 20)])[2] == 0).any())
        if next(closes, None) is not None or _is_json_lines(head, start):
            return file.head(len(head) + 4096)
        if len(longer := file.head(min(4 * len(head), ROW_BYTES + 1))) == len(head):
            break
        head = longer
    return head


@dataclass(frozen=True)
class _Array:
    path: str
    start: int
    depth: int
    length: int


def _arrays_in(head: bytes, start: int) -> tuple[list[_Array], int | None]:
    """The arrays that only objects enclose, and where the outer object ends if it does so in `head`."""
    arrays, scanner = [], Scanner()
    opened: list[tuple[str, int, bool]] = []  # Key, offset, and whether it is an array.

    def close(stop: int) -> None:
        key, offset, is_array = opened.pop()
        if is_array:
            path = ".".join([*(outer for outer, _, _ in opened[1:]), key])
            arrays.append(_Array(path, offset + 1, len(opened) + 1, stop - offset))

    for base in range(start, len(head), 1 << 20):
        offsets, marks, depths = scanner.scan(head[base : base + (1 << 20)])
        shallow = (depths <= _WRAPPING_DEPTH) & (marks != ord(","))
        for at, mark, depth in zip(
            *(a[shallow].tolist() for a in (offsets + base, marks, depths)), strict=True
        ):
            if mark in b"[{" and depth == len(opened) + 1 and not (opened and opened[-1][2]):
                key = _KEY.search(head[max(at - 200, 0) : at].rpartition(b",")[2])
                opened.append((key[1].decode(errors="replace") if key else "", at, mark == ord("[")))
            elif mark in b"]}" and depth == len(opened) - 1:
                close(at)
                if not opened:
                    return arrays, at + 1
    while opened:
        close(len(head))
    return arrays, None


def _array_of_rows(arrays: list[_Array], head: bytes, name: str, options: Options) -> _Array | None:
    by_path = {array.path: array for array in arrays}
    if options.field:
        if options.field not in by_path:
            raise InputError(f'{name} has no array "{options.field}". {suggest(options.field, by_path)}')
        return by_path[options.field]
    if (options.split or "train") in by_path:
        return by_path[options.split or "train"]
    starts = {array: head[array.start : array.start + 4096].lstrip() for array in arrays}
    for array in arrays:
        is_chat = _starts_with_message(starts[array])
        is_column = options.knows(array.path.partition(".")[0])
        if array.path.lower() in options.wanted or (is_chat and is_column):
            return None  # The object is itself a row.
    if len(arrays) == 1 and starts[arrays[0]].startswith(b"]") and arrays[0].path in ("data", "rows"):
        return arrays[0]
    tables = [array for array in arrays if starts[array].startswith((b"{", b"["))]
    if not tables:
        texts = [array for array in arrays if array.path in ("data", "texts", "rows")]
        return texts[0] if texts else None
    chosen = max(tables, key=lambda array: array.length)
    if rivals := [array.path for array in tables if array != chosen and 10 * array.length > chosen.length]:
        log.warning(
            '%s: reading "%s", and not "%s". To choose, use load: {field: NAME}', name, chosen.path, rivals[0]
        )
    return chosen


def _as_table(file: File, data: bytes, encoding: str) -> Part | None:
    """The rows of one object that holds a table by column or by key, as pandas writes it."""
    rows = None
    with suppress(ValueError, RecursionError):
        rows = _table_rows(parse_value(decode(data, encoding)))
    if not rows or any(isinstance(parse_row(json.dumps(row)), BadRow) for row in rows):
        return None
    pieces = pieces_of(
        ((f"{file.name}, row {number}", as_row(row)) for number, row in enumerate(rows, 1)),
        digest_of("JSON table", encoding, data),
    )
    return in_memory("JSON table", list(pieces))


def _table_rows(value: dict[str, Any]) -> list[Any] | None:
    cells = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        if all(isinstance(row, list) for row in value["data"]):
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

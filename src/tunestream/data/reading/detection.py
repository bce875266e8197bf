"""Which reader a file goes to: by the signature of a binary format, by `load.format`, or by its suffix."""

import re
from bisect import bisect_left
from collections import deque
from dataclasses import replace

from tunestream.data.reading import faults
from tunestream.data.reading.conll import looks_like_conll, open_conll
from tunestream.data.reading.csv_files import open_table, sample_table
from tunestream.data.reading.files import File, compression_of, copy_of, decompressed, zip_members
from tunestream.data.reading.folders import BINARY_SUFFIXES, TEXT_FORMATS, files_to_read, suffix_of
from tunestream.data.reading.json_files import open_json
from tunestream.data.reading.limits import SAMPLE_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.origin import Origin, of_files
from tunestream.data.reading.prose import open_prose
from tunestream.data.reading.records import Part, Tables, shifted
from tunestream.data.reading.sheets import check_size, open_workbook
from tunestream.data.reading.tables import open_arrow, open_parquet
from tunestream.data.reading.text import encoding_of, name_of, reading
from tunestream.errors import InputError

_WORKBOOKS = ({"xl/workbook.xml"}, {"xl/workbook.bin"}, {"content.xml", "mimetype"})
_INDEXED = re.compile(
    rb"(?s)(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<arrow>ARROW1\0|\xff{4})|PAR1(\x15|.*\0|.{,3}$)"
)
"""The signatures of formats whose readers seek. A text, too, may start with PAR1."""
_LAYERS = 4
_LONGEST_HEADER = 4 << 20
_JSON_ROWS = re.compile(r'\s*(?:(?:```|//).*\s+)*+(?:\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
# These would pass for running text, or for a table of one column.
_NO_DATA = {
    r"version https://git-lfs": "a Git LFS pointer. Fetch the file with: git lfs pull",
    r"(?i)\s*(<[?!][x-].*>\s*)?<(!doctype html|html|error)\b": 'a saved web page. Use the "raw" link',
    r"\{\\rtf": "an RTF document. Save it as plain text",
}


def open_file(file: File, options: Options, layers: int = _LAYERS) -> Part:
    head = file.read(0, 512)
    if layers < 0:
        raise InputError(f"{file.name} is packed more than {_LAYERS} times over. Unpack it first.")
    if compression := compression_of(head):
        return _noting(open_file(decompressed(file, compression), options, layers - 1), compression)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return open_workbook(file, options)
    if found := _INDEXED.match(head):
        file = file if file.seekable else copy_of(file)
        if found["zip"]:
            return _open_zip(file, options, layers - 1)
        return open_arrow(file) if found["arrow"] else open_parquet(file)
    if (encoding := encoding_of(file, options.encoding)) is None:
        raise InputError(
            f"{file.name} is binary or damaged, and in no known format: it starts with {head[:16]!r}. Use "
            "JSON Lines, JSON, CSV, TSV, xlsx, Parquet, Arrow or text. If it is text, give its load.encoding."
        )
    part = _open_text(file, encoding, options)
    return replace(part, format=f"{part.format}, {name_of(encoding)}", file=file, encoding=encoding)


def _noting(part: Part, note: str) -> Part:
    return replace(part, format=f"{part.format}, {note}")


def _open_zip(file: File, options: Options, layers: int) -> Part:
    members = zip_members(file)
    if any(members.keys() >= parts for parts in _WORKBOOKS):
        check_size(members, file.name)
        return open_workbook(file, options)
    if "[Content_Types].xml" in members:
        raise InputError(f"{file.name} is an Office document, but no spreadsheet. Save it as plain text.")
    paths = files_to_read(members, file.name, options.split)
    if not paths:
        raise faults.empty(file.name)
    archive = of_files([members[path] for path in paths], lambda member: open_file(member, options, layers))
    return _noting(archive.part(0) if archive.count == 1 else _end_to_end(archive), "zip")


def _end_to_end(archive: Origin) -> Part:
    """An archive's members as one part, in which each one's lines go on from those of the one before."""
    ends: dict[int, int] = {}

    def tables() -> Tables:
        end = 0
        for number in range(archive.count):
            for table in shifted(archive.part(number).tables(), end):
                end = table["place"][-1].as_py() if len(table) else end
                yield table
            ends[number] = end

    def locate(place: int) -> str:
        if len(ends) < archive.count:
            deque(tables(), 0)
        number = bisect_left(list(ends.values()), place)
        return archive.part(number).locate(place - ends.get(number - 1, 0))

    return Part(archive.format, archive.size, tables, locate)


def _open_text(file: File, encoding: str, options: Options) -> Part:
    with reading(file, encoding) as text:
        head = text.read(SAMPLE_BYTES)
        if head.count("\n") + head.count("\r") < 4:  # A very wide table.
            head += text.read(_LONGEST_HEADER)
    if not head.strip() and len(head) < SAMPLE_BYTES:
        raise faults.empty(file.name)
    for start, what in () if options.format else _NO_DATA.items():
        if re.match(start, head[:1000]):
            raise InputError(f"{file.name} is {what}.")
    suffix = suffix_of(file.name)
    format = options.format or TEXT_FORMATS.get(suffix)
    if format == "conll" or (not options.format and format in (None, "tsv") and looks_like_conll(head)):
        return open_conll(file, head, encoding)
    is_table = options.sep or options.names or options.format in ("csv", "tsv")
    if not is_table and (format in ("json", "jsonl") or (not options.format and _JSON_ROWS.match(head))):
        return open_json(file, head, encoding, options, says_lines=format != "json")
    if is_table or format != "text":
        sample = sample_table(head, "\t" if format == "tsv" else ",", options)
        # Excel saves a table as .txt, a web shop as .xls, and a pipe or a URL may have no suffix.
        if is_table or sample.is_evident() or (format and (sample.header_line or sample.regularity >= 0.8)):
            return open_table(file, head, encoding, sample)
        if format or suffix in BINARY_SUFFIXES:
            raise InputError(
                f"{file.name} is not what its name says: it starts with {head.strip()[:60]!r}. Check the "
                "file. For running text, give load: {format: text}, and for a table, its load.sep."
            )
    return open_prose(file, encoding, options.passage_bytes)

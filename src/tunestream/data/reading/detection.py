"""What a file holds, by its content. The name only settles what the content leaves open."""

import logging
import re
from bisect import bisect_left
from collections import deque
from dataclasses import replace
from pathlib import PurePosixPath

from tunestream.data.reading import faults
from tunestream.data.reading.csv_files import open_table, sample_table
from tunestream.data.reading.files import File, with_seeking
from tunestream.data.reading.json_files import is_json, open_json
from tunestream.data.reading.limits import SAMPLE_BYTES
from tunestream.data.reading.loaders import Tables
from tunestream.data.reading.options import Options
from tunestream.data.reading.origin import Origin, of_files
from tunestream.data.reading.prose import open_prose
from tunestream.data.reading.records import Part, shifted
from tunestream.data.reading.sheets import check_size, open_workbook
from tunestream.data.reading.splits import files_of_split
from tunestream.data.reading.tables import open_arrow, open_parquet
from tunestream.data.reading.text import encoding_of, name_of, reading
from tunestream.data.reading.unpacking import compression_of, decompressed, zip_members
from tunestream.errors import InputError

log = logging.getLogger("tunestream")

_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TABLE = (".csv", ".tsv", ".tab", ".psv")
_BINARY = (".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm", ".xls", ".ods", ".zip")
_TEXT = (".txt", ".text", ".md", ".rst")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
DATA_SUFFIXES = (*_JSON, *_TABLE, *_BINARY, *_TEXT, *_COMPRESSED)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog)(\.\w+)?|(config|dataset_infos?|dataset_dict)\.json|~\$.*",
    re.IGNORECASE,
)
_LAYERS = 4
_WEB_PAGE = re.compile(
    r"\s*(?:<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(?:!doctype\s+html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_PAGE_PART = re.compile(r"\s*<(?:div|script|meta|link|title|style|h1)[\s>]", re.IGNORECASE)
_SERVER_ERROR = re.compile(
    r"""\{\s*"(?:error|detail)"\s*:\s*"[^"]{,300}"\s*\}"""
    r"|(?:40\d:? |entry |repository )?(?:not found|forbidden|unauthorized|invalid username or password)\.?",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_FOREIGN = {
    rb"%PDF-": "a PDF document. Extract its text first",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV or JSON Lines",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image. Point to a file of text or rows",
    rb"Rar!\x1a|7z\xbc\xaf|(?s:.{257})ustar[\0 ][0 ]": "an archive other than zip. Unpack it first",
    rb"\{\\rtf": "an RTF document. Save it as plain text",
    rb"\x80[\x04\x05]\x95": "a Python pickle, which could run code. Save the rows as JSON Lines or Parquet",
    rb"<\?xml[^>]*>\s*<Error>": "a server's error message in place of the data. Download it again",
}


def suffix_of(name: str) -> str:
    """The suffix that names the format: .jsonl for rows.JSONL.gz."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def data_files_among(paths: list[str], name: str) -> list[str]:
    """Of a folder's or archive's files, those that hold data."""
    named = [path for path in paths if not _NOT_DATA.fullmatch(PurePosixPath(path).name)]
    data = [path for path in named if path.lower().endswith(DATA_SUFFIXES)]
    texts = [path for path in data if suffix_of(path) in _TEXT]
    if not 0 < len(texts) < len(data):
        return data or named
    # Rows and running text can't be one source. Notes beside rows are the usual case.
    log.warning(
        "%s: left out %d text file(s), such as %s. To train on them, give them as a source.",
        name,
        len(texts),
        texts[0],
    )
    return [path for path in data if suffix_of(path) not in _TEXT]


def open_file(file: File, options: Options, layers: int = _LAYERS) -> Part:
    head = file.read(0, 512)
    compression = compression_of(head)
    if (compression or head.startswith(b"PK\3\4")) and not layers:
        raise InputError(f"{file.name} is packed more than {_LAYERS} times over. Unpack it first.")
    if compression:
        return _noting(open_file(decompressed(file, compression), options, layers - 1), compression)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _open_zip(with_seeking(file), options, layers - 1)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return open_workbook(file, options)
    if head.startswith(b"PAR1") and (len(head) < 8 or b"\0" in head or head[4] == 0x15):
        return replace(open_parquet(file := with_seeking(file)), file=file)
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return open_arrow(with_seeking(file) if head.startswith(b"A") else file, head)
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{file.name} is {what}.")
    if (encoding := encoding_of(file, options.encoding)) is None:
        raise _binary(file.name)
    part = replace(_open_text(file, encoding, options), file=file, encoding=encoding)
    return _noting(part, name_of(encoding))


def _noting(part: Part, note: str) -> Part:
    return replace(part, format=f"{part.format}, {note}")


def _open_zip(file: File, options: Options, layers: int) -> Part:
    members = zip_members(file)
    if members.keys() & {"xl/workbook.xml", "xl/workbook.bin"} or members.keys() >= {
        "content.xml",
        "mimetype",
    }:
        check_size(members, file.name)
        return open_workbook(file, options)
    if "[Content_Types].xml" in members:
        raise InputError(f"{file.name} is an Office document, but no spreadsheet. Save it as plain text.")
    paths = files_of_split(data_files_among(list(members), file.name), file.name, options.split)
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
    suffix = suffix_of(file.name)
    _refuse_impostors(file.name, head, suffix)
    if not options.separator and is_json(head, named_so=suffix in _JSON):
        return open_json(file, head, encoding, options)
    sample = sample_table(head, suffix, options)
    is_table = options.separator or options.names or (sample.is_evident() and suffix != ".md")
    if is_table or (suffix in _TABLE and (sample.header_line or sample.regularity >= 0.8)):
        return open_table(file, head, encoding, sample)
    if suffix in _BINARY or (suffix in _JSON and len(head) < 200):
        raise InputError(
            f"{file.name} is not what its name says: it starts with {head[:60].strip()!r}. Check the file."
        )
    if suffix in (*_JSON, *_TABLE):
        log.warning("%s holds no rows, whatever its name says, so it is read as running text.", file.name)
    return open_prose(file, encoding, options.passage_bytes)


def _refuse_impostors(name: str, head: str, suffix: str) -> None:
    if not head.strip() and len(head) < SAMPLE_BYTES:
        raise faults.empty(name)
    if re.match(r"version https://(git-lfs|hawser)\.github\.com/spec/", head):
        raise InputError(f"{name} is a Git LFS pointer, and not the data. Fetch the file with: git lfs pull")
    if _SERVER_ERROR.fullmatch(head[:1000].strip()):
        raise InputError(
            f"{name} is a server's error message, and not the data: {head.strip()}\n"
            "Check the address, sign in if need be, and download it again."
        )
    if _WEB_PAGE.match(head) or (suffix in (*_JSON, *_TABLE, *_BINARY) and _PAGE_PART.match(head)):
        raise InputError(
            f"{name} is a saved web page (HTML), and not the data. "
            'Use the "raw" or "download" link, and sign in first if the site asks for it.'
        )
    if len(_CONTROL.findall(head[:4096])) > 4 + len(head[:4096]) // 25:
        raise _binary(name)


def _binary(name: str) -> InputError:
    if (suffix := suffix_of(name)) in _BINARY:
        return faults.damaged(name, f"it doesn't start as a {suffix} file does")
    return InputError(
        f"{name} is binary or damaged, and in no known format. Use JSON Lines, JSON, CSV, TSV, xlsx, "
        "Parquet, Arrow or text. If it is text, name its encoding in the source's load.encoding."
    )

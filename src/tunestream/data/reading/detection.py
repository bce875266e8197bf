"""What a file holds, by its content. The name only settles what the content leaves open."""

import codecs
import logging
import re
from dataclasses import replace
from pathlib import PurePosixPath

from tunestream.data.reading import faults
from tunestream.data.reading.csv_files import sample_table
from tunestream.data.reading.encodings import UTF8, WINDOWS, detect_encoding, is_binary, transcoded
from tunestream.data.reading.files import File, with_seeking
from tunestream.data.reading.json_files import is_json, open_json
from tunestream.data.reading.limits import SAMPLE_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.pieces import Part
from tunestream.data.reading.prose import open_prose
from tunestream.data.reading.shards import join_files
from tunestream.data.reading.sheets import check_size, open_workbook
from tunestream.data.reading.splits import files_of_split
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
    rb"\s*(?:<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(?:!doctype\s+html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_PAGE_PART = re.compile(rb"\s*<(?:div|script|meta|link|title|style|h1)[\s>]", re.IGNORECASE)
_SERVER_ERROR = re.compile(
    rb"""\{\s*"(?:error|detail)"\s*:\s*"[^"]{,300}"\s*\}"""
    rb"|(?:40\d:? |entry |repository )?(?:not found|forbidden|unauthorized|invalid username or password)\.?",
    re.IGNORECASE,
)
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
    head = file.head(SAMPLE_BYTES)
    compression = compression_of(head)
    if (compression or head.startswith(b"PK\3\4")) and not layers:
        raise InputError(f"{file.name} is packed more than {_LAYERS} times over. Unpack it first.")
    if compression:
        return _noting(open_file(decompressed(file, compression), options, layers - 1), compression)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _open_zip(with_seeking(file), options, layers - 1)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return open_workbook(file, options)
    if head.startswith(b"PAR1") and (len(head) < 8 or is_binary(head) or head[4] == 0x15):
        from tunestream.data.reading.parquet import open_parquet

        return open_parquet(with_seeking(file))
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        from tunestream.data.reading.arrow import open_arrow

        return open_arrow(file, head)
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{file.name} is {what}.")
    return _open_encoded(file, head, options)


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
    files = [members[path] for path in paths]
    return _noting(join_files(files, lambda member: open_file(member, options, layers)), "zip")


def _open_encoded(file: File, head: bytes, options: Options) -> Part:
    stated = {"utf-8": UTF8, "utf-8-sig": UTF8}.get(options.encoding or "", options.encoding)
    encoding = stated or detect_encoding(head, file.name)
    if encoding in (UTF8, WINDOWS):
        part = _open_text(file, head, encoding, options)
    else:
        file = transcoded(file, encoding, head)
        part = _open_text(file, file.head(SAMPLE_BYTES), UTF8, options)
    return part if encoding == UTF8 else _noting(part, encoding)


def _open_text(file: File, head: bytes, encoding: str, options: Options) -> Part:
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    suffix = suffix_of(file.name)
    _refuse_impostors(file.name, head[start:], suffix)
    if not options.separator and is_json(head, named_so=suffix in _JSON):
        return open_json(file, head, encoding, options)
    sample = sample_table(head, start, encoding, suffix, options)
    if options.separator or options.names or (sample.is_evident() and suffix != ".md"):
        return sample.open(file)
    if suffix in _TABLE and (sample.header_line or sample.regularity >= 0.8):
        return sample.open(file)
    if suffix in _BINARY or (suffix in _JSON and len(head) < 200):
        begins = head[start:][:60].decode(errors="replace").strip()
        raise InputError(f"{file.name} is not what its name says: it starts with {begins!r}. Check the file.")
    if suffix in (*_JSON, *_TABLE):
        log.warning("%s holds no rows, whatever its name says, so it is read as running text.", file.name)
    return open_prose(file, head, start, encoding, options.passage_bytes)


def _refuse_impostors(name: str, head: bytes, suffix: str) -> None:
    if not head.strip() and len(head) < SAMPLE_BYTES - len(codecs.BOM_UTF8):
        raise faults.empty(name)
    if re.match(rb"version https://(git-lfs|hawser)\.github\.com/spec/", head):
        raise InputError(f"{name} is a Git LFS pointer, and not the data. Fetch the file with: git lfs pull")
    if _SERVER_ERROR.fullmatch(head[:1000].strip()):
        raise InputError(
            f"{name} is a server's error message, and not the data: {head.strip().decode(errors='replace')}\n"
            "Check the address, sign in if need be, and download it again."
        )
    if _WEB_PAGE.match(head) or (suffix in (*_JSON, *_TABLE, *_BINARY) and _PAGE_PART.match(head)):
        raise InputError(
            f"{name} is a saved web page (HTML), and not the data. "
            'Use the "raw" or "download" link, and sign in first if the site asks for it.'
        )
    if is_binary(head):
        if suffix in _BINARY:
            raise faults.damaged(name, f"it doesn't start as a {suffix} file does")
        raise InputError(
            f"{name} is binary or damaged, and in no known format. "
            "Use JSON Lines, JSON, CSV, TSV, xlsx, Parquet, Arrow or text."
        )

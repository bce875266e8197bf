"""Compressed files and zip archives, known by their first bytes and not by their names."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa
from fsspec.compression import compr

from tunestream.data.reading import faults
from tunestream.data.reading.files import CHUNK_BYTES, Chunks, DerivedFile, File
from tunestream.errors import InputError

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
# Enough output that a decompressor's read-ahead hardly distorts the ratio.
_MEASURED_BYTES = 4 << 20


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def decompressed(file: File, compression: str) -> File:
    consumed = 0

    def counted() -> Chunks:
        nonlocal consumed
        for chunk in file.chunks():
            for start in range(0, len(chunk), step := CHUNK_BYTES // 16):
                consumed += min(step, len(chunk) - start)
                yield chunk[start : start + step]

    probe = DerivedFile(file, partial(_inflate, DerivedFile(file, counted, None), compression), None)
    made = len(probe.read(0, _MEASURED_BYTES))
    size = made if made < _MEASURED_BYTES else file.size and made * file.size // consumed
    return DerivedFile(file, partial(_inflate, file, compression), size)


def _inflate(file: File, compression: str) -> Chunks:
    with _unpacking(file.name, compression), file.open() as stored:
        # The zstd reader of fsspec takes a cut-off frame for the end of the data.
        is_zstd = compression == "zstd"
        stream = (
            pa.CompressedInputStream(stored, "zstd") if is_zstd else compr[compression](stored, mode="rb")
        )
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


@contextmanager
def _unpacking(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, NotImplementedError) as error:
        raise InputError(f"Cannot unpack {name}: {error}. Unpack it first.") from None
    except (EOFError, OSError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, EOFError) or re.search("Truncated|not a zip file", str(error)):
            raise faults.cut_short(name, f"its {kind} data has no end") from None
        raise faults.damaged(name, f"its {kind} data can't be unpacked ({error})") from None


def zip_members(file: File) -> dict[str, File]:
    """The files in a seekable archive by their paths, without those that operating systems leave there."""
    with _unpacking(file.name, "zip"), file.open() as stream, zipfile.ZipFile(stream) as archive:
        return {
            entry.filename: DerivedFile(
                file, partial(_member_chunks, file, entry), entry.file_size, f"{file.name}/{entry.filename}"
            )
            for entry in sorted(archive.infolist(), key=lambda entry: entry.filename)
            if not entry.filename.endswith("/")
            and not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(entry.filename).parts)
        }


def _member_chunks(file: File, entry: zipfile.ZipInfo) -> Chunks:
    with (
        _unpacking(file.name, "zip"),
        file.open() as stream,
        zipfile.ZipFile(stream) as archive,
        archive.open(entry) as member,
    ):
        while chunk := member.read(CHUNK_BYTES):
            yield chunk

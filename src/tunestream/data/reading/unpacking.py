"""Compressed files and zip archives, known by their first bytes and not by their names."""

import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import pyarrow as pa
from fsspec.compression import compr

from tunestream.data.reading.faults import decoding
from tunestream.data.reading.files import CHUNK_BYTES, Chunks, DerivedFile, File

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
    """Its size is estimated from how well its start is compressed."""

    def unpack(stored: IO[bytes]) -> Any:
        if compression == "zstd":  # The reader of fsspec takes a cut-off frame for the end of the data.
            return pa.CompressedInputStream(stored, "zstd")
        return compr[compression](stored, mode="rb")

    with decoding(file.name), file.open() as stored, unpack(stored) as stream:
        made = len(stream.read(_MEASURED_BYTES))
        size = made if made < _MEASURED_BYTES else file.size and made * file.size // stored.tell()
    return DerivedFile(file, partial(_unpacked, file, unpack), size)


def zip_members(file: File) -> dict[str, File]:
    """The files in a seekable archive, by their paths."""

    def member(entry: ZipInfo) -> File:
        chunks = partial(_unpacked, file, lambda stored: ZipFile(stored).open(entry))  # noqa: SIM115
        return DerivedFile(file, chunks, entry.file_size, f"{file.name}/{entry.filename}")

    with decoding(file.name), file.open() as stream, ZipFile(stream) as archive:
        entries = sorted(archive.infolist(), key=lambda entry: entry.filename)
    return {entry.filename: member(entry) for entry in entries if not entry.filename.endswith("/")}


def _unpacked(file: File, unpack: Callable[[IO[bytes]], Any]) -> Chunks:
    with decoding(file.name), file.open() as stored, unpack(stored) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk

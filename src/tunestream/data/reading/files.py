"""Stored bytes: on disk, compressed, or in a zip archive."""

import copy
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import pyarrow as pa
from fsspec.compression import compr

from tunestream.data.reading.faults import decoding
from tunestream.errors import InputError

CHUNK_BYTES = 256 << 10
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_MEASURED_BYTES = 4 << 20
"""Enough output that a decompressor's read-ahead hardly distorts its ratio."""


class File:
    name: str
    """For messages, so without credentials."""
    address = ""
    """The full path or URL, if it has one."""
    size: int | None
    """Exact if the file is seekable, and otherwise at best an estimate."""
    seekable = True
    remote = False
    version = ""
    """A server's own mark of the content, such as an ETag."""

    def stamp(self) -> list[Any]:
        """What an edit would change, as it is just now. A copy may share its first two items only."""
        return []

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Each read opens the file anew, which leaves nothing to share, fork or close."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> bytes:
        """The range may reach past the end. Unless it starts at 0, the file must be seekable."""
        with self.open() as stream:
            if self.seekable:  # Room is taken for all that is asked.
                stop = max(min(stop, self.size or 0), stream.seek(start))
            return stream.read(stop - start)

    def chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")


class LocalFile(File):
    def __init__(self, path: str, name: str | None = None) -> None:
        self.address, self.name = os.path.abspath(path), name or path
        self.size = self.stamp()[0]

    def stamp(self) -> list[Any]:
        status = self._call(os.stat)
        # A program can set the modification time back after an edit, but not the change time.
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def open(self) -> Any:
        return self._call(partial(open, mode="rb"))

    def _call(self, function: Callable[[str], Any]) -> Any:
        try:
            return function(self.address)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None


class TemporaryCopy(LocalFile):
    """`write` fills the path that it is given. The copy lasts as long as this object."""

    def __init__(self, name: str, write: Callable[[str], object]) -> None:
        handle, path = tempfile.mkstemp(prefix="tunestream-")
        os.close(handle)
        weakref.finalize(self, _remove, path, os.getpid())
        write(path)
        super().__init__(path, name)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked process leaves it to its parent.
        with suppress(OSError):
            os.unlink(path)


def copy_of(file: File) -> File:
    def write(path: str) -> None:
        with open(path, "wb") as target:
            target.writelines(file.chunks())

    return TemporaryCopy(file.name, write)


class _Unpacked(File):
    seekable = False

    def __init__(self, packed: File, unpack: Callable[[Any], Any], name: str, size: int | None) -> None:
        self._packed, self._unpack = packed, unpack
        self.name, self.size, self.remote = name, size, packed.remote

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with decoding(self.name), self._packed.open() as stored, self._unpack(stored) as stream:
            yield stream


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
    return _Unpacked(file, unpack, file.name, size)


def zip_members(file: File) -> dict[str, File]:
    """The files in a seekable archive, by their paths."""

    def member(entry: ZipInfo) -> File:
        def unpack(stored: IO[bytes]) -> IO[bytes]:
            reopened = copy.copy(archive)  # A new ZipFile would read the whole directory for each member.
            reopened.fp = stored
            return reopened.open(entry)

        unpacked = _Unpacked(file, unpack, f"{file.name}/{entry.filename}", entry.file_size)
        unpacked.version = f"CRC {entry.CRC}"
        return unpacked

    with decoding(file.name), file.open() as stream:
        archive = ZipFile(stream)
    entries = sorted(archive.infolist(), key=lambda entry: entry.filename)
    return {entry.filename: member(entry) for entry in entries if not entry.filename.endswith("/")}

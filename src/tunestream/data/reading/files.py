"""Stored bytes, wherever they are."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import IO, Any

from tunestream.errors import InputError

Chunks = Generator[bytes, None, None]
CHUNK_BYTES = 256 << 10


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

    def open(self) -> IO[bytes]:
        raise NotImplementedError

    def read(self, start: int, stop: int) -> bytes:
        """The range may reach past the end. Unless it starts at 0, the file must be seekable."""
        with self.open() as stream:
            if start:
                stream.seek(start)
            return stream.read(stop - start)

    def chunks(self) -> Chunks:
        with self.open() as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk


class LocalFile(File):
    """Opened anew for each read: that takes microseconds, and leaves nothing to share, fork or close."""

    size: int

    def __init__(self, path: str, name: str | None = None) -> None:
        self.address, self.name = os.path.abspath(path), name or path
        self.size = self.stamp()[0]

    def stamp(self) -> list[Any]:
        try:
            status = os.stat(self.address)
        except OSError as error:
            raise self._unreadable(error) from None
        # A program can set the modification time back after an edit, but not the change time.
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def open(self) -> IO[bytes]:
        try:
            return open(self.address, "rb")
        except OSError as error:
            raise self._unreadable(error) from None

    def read(self, start: int, stop: int) -> bytes:
        return super().read(start, max(min(stop, self.size), start))  # Room is taken for all that is asked.

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Cannot read {self.name}: {error.strerror}. Check the path and its permissions.")


class DerivedFile(File):
    """Bytes that are made on the way, such as by a decompressor."""

    seekable = False

    def __init__(self, origin: File, chunks: Callable[[], Chunks], size: int | None, name: str = "") -> None:
        self.name, self.remote, self.size, self._chunks = name or origin.name, origin.remote, size, chunks

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_ChunkStream(self._chunks()))


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._rest, self._position = chunks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._chunks.close()
        super().close()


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
        with open(path, "wb") as copy:
            copy.writelines(file.chunks())

    return TemporaryCopy(file.name, write)


def with_seeking(file: File) -> File:
    """For formats that keep their index at the end."""
    return file if file.seekable else copy_of(file)

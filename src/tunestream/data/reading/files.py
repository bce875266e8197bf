"""Stored bytes, wherever they are: read by range where that is possible, and otherwise in order."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

from tunestream.data.reading import faults
from tunestream.errors import InputError

Chunks = Generator[bytes, None, None]
CHUNK_BYTES = 256 << 10


class File:
    name: str
    """For messages, so without credentials."""
    remote = False

    @property
    def size(self) -> int | None:
        """Exact if the file is seekable, and otherwise at best an estimate."""
        raise NotImplementedError

    @property
    def seekable(self) -> bool:
        return True

    @property
    def version(self) -> str:
        """A server's own mark of the content, where it gives one."""
        return ""

    def read(self, start: int, stop: int) -> bytes:
        """The bytes in that range, which may reach past the end. Only for a seekable file."""
        raise NotImplementedError

    def chunks(self) -> Chunks:
        start, step = 0, CHUNK_BYTES
        while chunk := self.read(start, start + step):
            yield chunk
            start += len(chunk)
            if self.remote:  # A request costs a round trip, so a long read asks for more and more.
                step = min(2 * step, 16 * CHUNK_BYTES)

    def head(self, count: int) -> bytes:
        if self.seekable:
            return self.read(0, count)
        with io.BufferedReader(ChunkStream(self.chunks())) as stream:
            return stream.read(count)


class LocalFile(File):
    """Opened anew for each read: that takes microseconds, and leaves nothing to share, fork or close."""

    def __init__(self, path: str, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or path
        try:
            self._size = os.path.getsize(path)
        except OSError as error:
            raise self._unreadable(error) from None

    @property
    def size(self) -> int:
        return self._size

    def read(self, start: int, stop: int) -> bytes:
        count = min(stop, self._size) - start
        if count <= 0:
            return b""
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(start)
                data = file.read(count)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(data) < count:
            raise faults.changed(self.name)
        return data

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Cannot read {self.name}: {error.strerror}. Check the path and its permissions.")


class StreamedFile(File):
    """Bytes that are made on the way, such as by a decompressor."""

    def __init__(self, origin: File, chunks: Callable[[], Chunks], size: int | None, name: str = "") -> None:
        self.name, self.remote = name or origin.name, origin.remote
        self._chunks, self._size = chunks, size

    @property
    def size(self) -> int | None:
        return self._size

    @property
    def seekable(self) -> bool:
        return False

    def chunks(self) -> Chunks:
        return self._chunks()


def spool(chunks: Chunks, name: str) -> LocalFile:
    """A temporary copy, which lasts as long as the object."""
    handle, path = tempfile.mkstemp(prefix="tunestream-")
    try:
        with open(handle, "wb") as copy, closing(chunks):
            copy.writelines(chunks)
    except BaseException:
        os.unlink(path)
        raise
    file = LocalFile(path, name)
    remove_with(file, path)
    return file


def remove_with(holder: object, path: str) -> None:
    """Delete a temporary file when `holder` is gone, unless that is in a forked process."""
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            with suppress(OSError):
                os.unlink(path)

    weakref.finalize(holder, remove)


def with_seeking(file: File) -> File:
    """For formats that keep their index at the end."""
    return file if file.seekable else spool(file.chunks(), file.name)


class ChunkStream(io.RawIOBase):
    """Chunks as a file object, for libraries that want one."""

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


class RangeStream(io.RawIOBase):
    """A seekable file as a file object."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size or 0)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class ForkSafeLock:
    """A lock that a forked DataLoader worker gets afresh, whichever thread held it at the fork."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()

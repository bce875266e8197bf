"""Stored bytes, wherever they are, and the fsspec address under which `datasets` reads them."""

import io
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import fsspec

from tunestream.errors import InputError

Chunks = Generator[bytes, None, None]
CHUNK_BYTES = 256 << 10
PROTOCOL = "tunestream"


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

    @cached_property
    def url(self) -> str:
        """`datasets` gets this and not the path. So it sees no credentials to log or store, takes no name
        for a glob and no suffix for the format, and its reads are retried."""
        _served[key := f"{uuid.uuid4().hex}.txt"] = self
        return f"{PROTOCOL}://{key}"


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = PROTOCOL
    cachable = False

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": None}

    def open(self, path: str, *_: Any, **__: Any) -> Any:
        return _served[self._strip_protocol(path)].open()


_served: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
fsspec.register_implementation(PROTOCOL, _FileSystem, clobber=True)


class LocalFile(File):
    """Opened anew for each read: that takes microseconds, and leaves nothing to share, fork or close."""

    def __init__(self, path: str, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or path
        self._size: int = self.stamp()[0]

    @property
    def size(self) -> int:
        return self._size

    def stamp(self) -> list[Any]:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from None
        # A program can set the modification time back after an edit, but not the change time.
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def open(self) -> IO[bytes]:
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise self._unreadable(error) from None

    def read(self, start: int, stop: int) -> bytes:
        return super().read(start, max(min(stop, self._size), start))  # Room is taken for all that is asked.

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Cannot read {self.name}: {error.strerror}. Check the path and its permissions.")


class DerivedFile(File):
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

    def open(self) -> IO[bytes]:
        return io.BufferedReader(ChunkStream(self._chunks()))


class ChunkStream(io.RawIOBase):
    """Chunks as a file object."""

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


def spool(file: File) -> LocalFile:
    """A temporary copy, which lasts as long as the object."""
    handle, path = tempfile.mkstemp(prefix="tunestream-")
    try:
        with open(handle, "wb") as copy, file.open() as stream:
            shutil.copyfileobj(stream, copy)
    except BaseException:
        os.unlink(path)
        raise
    remove_with(spooled := LocalFile(path, file.name), path)
    return spooled


def with_seeking(file: File) -> File:
    """For formats that keep their index at the end."""
    return file if file.seekable else spool(file)


def remove_with(holder: object, path: str) -> None:
    """Delete a temporary file when `holder` is gone, unless that is in a forked process."""
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            with suppress(OSError):
                os.unlink(path)

    weakref.finalize(holder, remove)


class ForkSafeLock:
    """A lock that a forked DataLoader worker gets afresh, whichever thread held it at the fork."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()

"""One source's files in the cache. `datasets` writes and memory-maps them. Each is named by all that
decides its content and renamed into place, so any number of processes read and fill an entry at once."""

import io
import json
import logging
import mmap
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from datasets.arrow_writer import ArrowWriter
from datasets.table import MemoryMappedTable
from filelock import FileLock

from tunestream.data.cache.folder import ABOUT, TALLY, TALLY_UNIT, cache_root, key_of, make_room, size_limit
from tunestream.errors import TunestreamError

logger = logging.getLogger("tunestream")

_CHECKSUM_BYTES = 16
_warned: dict[Path, str] = {}

Tables = Callable[[], Iterable[pa.Table]]


class CacheEntry:
    """Without a key it is temporary: only its owner can read it, and closing removes it."""

    def __init__(self, key: str | None, source: str) -> None:
        self.is_temporary = key is None
        self.about: dict[str, Any] = {"source": source}
        self._root, self._limit = cache_root(), size_limit()
        self._folder = self._root / f"tokens-{key or uuid.uuid4().hex}"
        self._room = 0
        self._writable = True
        self._lock = threading.Lock()

    def get(self, name: str) -> MemoryMappedTable | None:
        """None where the file is missing, damaged or another's."""
        self._touch()
        path = self._folder / f"{name}.arrow"
        try:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                with memoryview(mapped)[:-_CHECKSUM_BYTES] as body:
                    is_sound = _checksum(body, name) == mapped[-_CHECKSUM_BYTES:]
                return MemoryMappedTable.from_file(str(path)) if is_sound else None
        except (OSError, ValueError):  # An empty file can't be mapped.
            return None

    def put(self, name: str, tables: Tables, size: int) -> list[MemoryMappedTable] | None:
        """A file for each schema among the tables, named by `name` and a number. None if there is no room."""
        if self._writable and not self._reserve(size):
            self._stop_writing("this source alone fills its size limit")
        if not self._writable:
            return None
        try:
            self._create()
            written = _write(self._folder, name, tables())
            with open(self._folder / TALLY, "ab") as tally:
                tally.write(bytes(sum(-(-path.stat().st_size // TALLY_UNIT) for path in written)))
            return [MemoryMappedTable.from_file(str(path)) for path in written]
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # Cleared just now: the next file starts it anew.
                self._stop_writing(error.strerror or str(error))
            return None

    def get_note(self, name: str) -> Any:
        self._touch()
        with suppress(OSError, ValueError, TypeError):
            checksum, note = json.loads((self._folder / f"{name}.json").read_bytes())
            return note if checksum == key_of(name, note) else None
        return None

    def put_note(self, name: str, note: Any) -> None:
        with suppress(OSError):
            self._create()
            self._write_json(f"{name}.json", [key_of(name, note), note])

    def describe(self, **about: Any) -> None:
        """For `tunestream cache`."""
        self.about |= about
        with suppress(OSError):
            self._write_json(ABOUT, self.about)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """So that a slow first pass is made once, where several processes start at the same time."""
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                self._create()
                stack.enter_context(FileLock(self._folder / "lock"))
            yield

    def close(self) -> None:
        if self.is_temporary:
            self._writable = False
            shutil.rmtree(self._folder, ignore_errors=True)

    def _create(self) -> None:
        if not self._folder.is_dir():
            self._folder.mkdir(0o700 if self.is_temporary else 0o777, parents=True, exist_ok=True)
            self._write_json(ABOUT, self.about)

    def _write_json(self, name: str, value: Any) -> None:
        with _replacing(self._folder / name) as part:
            part.write_text(json.dumps(value))

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if size > self._limit:
                return False
            if size > self._room:
                free = make_room(self._root, self._limit, size, keep=self._folder)
                # Others are writing too, so look again after a small part of the limit.
                self._room = min(free, size + self._limit // 200)
            self._room -= size
            return self._room >= 0

    def _touch(self) -> None:
        with suppress(OSError):
            os.utime(self._folder / ABOUT)

    def _stop_writing(self, cause: str) -> None:
        self._writable = False
        if self._root not in _warned and _warned.setdefault(self._root, cause) is cause:
            logger.warning(
                f"The cache in {self._root} takes no more: {cause}. The run goes on, and reads again what "
                "isn't cached. TUNESTREAM_CACHE names the folder, and TUNESTREAM_CACHE_LIMIT its size."
            )


def put_outside(tables: Tables) -> list[MemoryMappedTable]:
    """In files that have lost their names, so that they are gone however the process ends."""
    try:
        with tempfile.TemporaryDirectory(prefix="tunestream-", ignore_cleanup_errors=True) as folder:
            return [MemoryMappedTable.from_file(str(path)) for path in _write(Path(folder), "rows", tables())]
    except OSError as error:
        raise TunestreamError(
            f"There is no room for the data's rows in the cache or in {tempfile.gettempdir()}: "
            f"{error.strerror}. Free some disk space or memory, or name another folder in TUNESTREAM_CACHE."
        ) from None


def _write(folder: Path, name: str, tables: Iterable[pa.Table]) -> list[Path]:
    writers: dict[pa.Schema, tuple[Path, io.BufferedRandom, ArrowWriter]] = {}
    with ExitStack() as stack:
        for table in tables:
            if (schema := table.schema.remove_metadata()) not in writers:
                path = folder / f"{name}-{len(writers)}.arrow"
                stream = stack.enter_context(open(stack.enter_context(_replacing(path)), "w+b"))
                writers[schema] = path, stream, ArrowWriter(stream=stream)
            writers[schema][2].write_table(table.replace_schema_metadata())
        for path, stream, writer in writers.values():
            writer.finalize(close_stream=False)
            stream.flush()
            # Arrow has no checksum, so one follows the stream's end mark, where other readers don't look.
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                stream.write(_checksum(mapped, path.stem))
    return [path for path, _, _ in writers.values()]


def _checksum(body: Any, name: str) -> bytes:
    return xxhash.xxh3_128_digest(body, seed=xxhash.xxh3_64_intdigest(name.encode()))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    part = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}.part")
    try:
        yield part
        os.replace(part, path)
    finally:
        with suppress(OSError):
            part.unlink()

"""One source's tokens on disk. Files are named by their content's origin and renamed into place,
so any number of processes read and fill an entry at once, with no lock."""

import json
import logging
import mmap
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from tunestream.data.cache.arrow import from_arrow, to_arrow
from tunestream.data.cache.folder import (
    ABOUT,
    TALLY,
    TALLY_UNIT,
    cache_root,
    make_room,
    read_about,
    size_limit,
)
from tunestream.data.encoded import Encoded

logger = logging.getLogger("tunestream")

_SECONDS_BETWEEN_TOUCHES = 10
_warned: dict[Path, str] = {}


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def warn_once(root: Path, cause: str) -> None:
    if root not in _warned and _warned.setdefault(root, cause) is cause:
        logger.warning(
            f"The token cache in {root} takes no more: {cause}. The run goes on, and tokenises again "
            "what isn't cached. TUNESTREAM_CACHE names the folder, and TUNESTREAM_CACHE_LIMIT its size."
        )


class CacheEntry:
    def __init__(self, key: str) -> None:
        self._root, self._limit = cache_root(), size_limit()
        self._folder = self._root / f"tokens-{key}"
        self._about: dict[str, Any] = {}
        self._room = 0
        self._writable = True
        self._touched = -float("inf")
        self._lock = threading.Lock()

    def read_metadata(self) -> dict[str, Any]:
        """What `write_metadata` stored; empty if nothing, or if it is damaged."""
        about = read_about(self._folder)
        self._about = about if about.pop("checksum", None) == key_of(about) else {}
        return self._about

    def write_metadata(self, about: dict[str, Any]) -> None:
        self._about = about
        try:
            self._create()
        except OSError as error:
            self._stop_writing(error.strerror or str(error))

    def get(self, key: str) -> Encoded | None:
        self._touch()
        try:
            with (
                open(f"{self._folder}/{key}.arrow", "rb", buffering=0) as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
                memoryview(mapped) as stored,
            ):
                return from_arrow(stored, key)
        except (OSError, ValueError):  # An empty file can't be mapped.
            return None

    def put(self, blocks: dict[str, Encoded]) -> None:
        if not self._writable:
            return
        files = {self._folder / f"{key}.arrow": to_arrow(encoded, key) for key, encoded in blocks.items()}
        units = sum(-(-len(content) // TALLY_UNIT) for path, content in files.items() if not path.exists())
        if not self._reserve(units * TALLY_UNIT):
            return self._stop_writing("this source alone fills its size limit")
        try:
            if not self._folder.is_dir():  # Cleared or dropped while in use.
                self._create()
            with open(self._folder / TALLY, "ab") as tally:
                tally.write(bytes(units))
            for path, content in files.items():
                _write_atomically(path, content)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # Cleared just now: the next blocks start it anew.
                self._stop_writing(error.strerror or str(error))

    def close(self) -> None:
        """Nothing is held open."""

    def _create(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        about = self._about | {"checksum": key_of(self._about)}
        _write_atomically(self._folder / ABOUT, json.dumps(about).encode())

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if size > self._room:
                free = make_room(self._root, self._limit, size, keep=self._folder)
                # Others are writing too, so look again after a small part of the limit.
                self._room = min(free, size + self._limit // 200)
            self._room -= size
            return self._room >= 0

    def _touch(self) -> None:
        if time.monotonic() - self._touched > _SECONDS_BETWEEN_TOUCHES:
            self._touched = time.monotonic()
            with suppress(OSError):
                os.utime(self._folder / ABOUT)

    def _stop_writing(self, cause: str) -> None:
        self._writable = False
        warn_once(self._root, cause)


def _write_atomically(path: Path, content: bytes) -> None:
    temporary = f"{path}.{os.getpid()}-{threading.get_ident()}.part"
    try:
        with open(temporary, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise

"""Tokens of a source whose identity can't be known, kept for this run alone."""

import os
import tempfile
import threading
from typing import IO

from tunestream.data.cache.arrow import from_arrow, to_arrow
from tunestream.data.cache.entry import warn_once
from tunestream.data.cache.folder import cache_root, size_limit
from tunestream.data.encoded import Encoded


class TemporaryCache:
    """One file with no name, so that it is gone however the process ends."""

    def __init__(self) -> None:
        self._root, self._limit = cache_root(), size_limit()
        self._file: IO[bytes] | None = None
        self._places: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> Encoded | None:
        with self._lock:
            if self._file is None or key not in self._places:
                return None
            start, size = self._places[key]
            self._file.seek(start)
            return from_arrow(memoryview(self._file.read(size)), key)

    def put(self, blocks: dict[str, Encoded]) -> None:
        with self._lock:
            try:
                self._file = self._file or self._open()
                for key, encoded in blocks.items():
                    start = self._file.seek(0, os.SEEK_END)
                    if start > self._limit:
                        return warn_once(self._root, "this source alone fills its size limit")
                    self._places[key] = start, self._file.write(to_arrow(encoded, key))
            except OSError as error:
                warn_once(self._root, error.strerror or str(error))

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
                self._file, self._places = None, {}

    def _open(self) -> IO[bytes]:
        # The system's temporary folder is second choice: it is often memory.
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=self._root, buffering=0)
        except OSError:
            return tempfile.TemporaryFile(buffering=0)

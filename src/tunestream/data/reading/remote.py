"""Files behind URLs, through fsspec: by ranges where the server has them, and otherwise as one download."""

import io
import os
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.spec import AbstractBufferedFile

from tunestream.data.reading import faults
from tunestream.data.reading.files import File, TemporaryCopy
from tunestream.data.reading.limits import SAMPLE_BYTES
from tunestream.data.reading.retries import retried
from tunestream.errors import InputError, import_extra
from tunestream.urls import redact

_SILENCE_SECONDS = 60
_HELD_BYTES, _HEAD_BYTES = 8 << 20, 512 << 10
"""A file up to the first size is fetched whole and kept in memory. Of a larger one, its head is."""
_FIRST_BLOCK_BYTES, _BLOCK_BYTES = 64 << 10, 4 << 20


def list_remote(url: str, load: Mapping[str, Any]) -> tuple[dict[str, File], bool]:
    """Each file by its path within the folder, and whether `url` is a folder."""
    if _is_http(url):
        if "*" in url.partition("?")[0]:
            raise InputError(f"{redact(url)}: a web server has no list of files to match. Name each one.")
        return {url: RemoteFile(url, load)}, False

    def listing() -> tuple[str, bool, dict[str, Any]]:
        system, path = _resolve(url, load)
        system.invalidate_cache()  # Or a size from an earlier look would hide an edit.
        if "*" in path or (re.search(r"[?\[]", path) and not system.exists(path)):
            return path, False, system.glob(path, detail=True)
        is_folder = (info := system.info(path))["type"] != "file"
        return path, is_folder, system.find(path, detail=True) if is_folder else {path: info}

    base, is_folder, entries = retried(redact(url), listing)
    scheme, hops = url.partition("://")[0], "".join(url.partition("::")[1:])
    host = re.match(r"\w+://[^/]*", url) if base.startswith("/") and scheme != "memory" else None
    root, folder = host[0] if host else f"{scheme}://", base if is_folder else ""
    return {
        path.removeprefix(folder).lstrip("/"): RemoteFile(f"{root}{path}{hops}", load, info)
        for path, info in sorted(entries.items())
        if info["type"] == "file" and not path.endswith("/")
    }, is_folder


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _resolve(url: str, load: Mapping[str, Any]) -> Any:
    """The file system, and the path in it."""
    protocol = url.rpartition("::")[2].partition("://")[0]
    given = dict(load.get("storage_options") or {})
    options = dict(given.get(protocol, given))
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        options["client_kwargs"] = {"trust_env": True, "timeout": timeout, **options.get("client_kwargs", {})}
        # Offsets must count stored bytes, and a signed URL must be sent as it is spelled.
        options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        options.setdefault("encoded", unquote(url) != url and " " not in url)
    elif protocol == "hf":
        from datasets import config

        options = {"endpoint": config.HF_ENDPOINT, "token": load.get("token"), **options}
    elif protocol == "s3":
        import_extra("s3fs", "s3", f"Reading {redact(url)}")
    return fsspec.core.url_to_fs(url, **({protocol: options} if "::" in url else options))


class RemoteFile(File):
    """Without the `info` of a listing, making one asks the server for it."""

    remote = True

    def __init__(self, url: str, load: Mapping[str, Any], info: Mapping[str, Any] | None = None) -> None:
        self.name = re.sub(r"@[0-9a-f]{40}(?=/)", "", redact(url))  # Without a Hub commit's hash.
        self.address = url
        self._system_of = lru_cache(1)(lambda process: _resolve(url, load))  # A fork needs new connections.
        info = info or retried(self.name, self._info)
        # A web server that answers HEAD with a length of 0 may still send a body.
        self.size = (info.get("size") or None) if _is_http(url) else info.get("size")
        self.version = _version(info)

    def stamp(self) -> list[Any]:
        now = retried(self.name, self._info)
        return [now.get("size"), _version(now) or str(now.get("Last-Modified", now.get("mtime", "")))]

    @cached_property
    def seekable(self) -> bool:  # type: ignore[override]
        if self.size is None or self.size <= SAMPLE_BYTES or not _is_http(self.address):
            return self.size is not None

        def answers_a_range() -> bool:
            try:
                return len(self._request(1, 2)) == 1
            except ValueError as error:
                if "range requests" not in str(error):
                    raise
                return False

        return retried(self.name, answers_a_range)

    def open(self) -> Any:
        return io.BufferedReader(_Ranges(self)) if self.seekable else self._download.open()

    def read(self, start: int, stop: int) -> bytes:
        if not self.seekable:
            return self._download.read(start, stop)
        stop = min(stop, size := self.size or 0)
        head_size = size if size <= _HELD_BYTES else min(size, _HEAD_BYTES)
        held = _head(self, head_size)[start:stop] if start < head_size else b""
        return held + self.fetch(start + len(held), stop)

    def fetch(self, start: int, stop: int) -> bytes:
        return retried(self.name, lambda: self._request(start, stop)) if start < stop else b""

    def _request(self, start: int, stop: int) -> bytes:
        system, path = self._system_of(os.getpid())
        # Not `cat_file`, which takes the whole body from a server that ignores Range. A size spares a HEAD.
        known = {"size": self.size} if _is_http(self.address) or "s3" in system.protocol else {}
        with system.open(path, "rb", cache_type="none", **known) as file:
            file.seek(start)
            data = bytes(file.read(stop - start))
        if len(data) == stop - start:
            return data
        if self.stamp()[0] != self.size:
            raise faults.changed(self.name)
        raise ConnectionError(f"the server sent {len(data)} bytes of {stop - start}")

    def _info(self) -> Any:
        system, path = self._system_of(os.getpid())
        if not _is_http(self.address) and not path.startswith("datasets/"):  # The Hub's paths name a commit.
            system.invalidate_cache(path)
        return system.info(path)

    @cached_property
    def _download(self) -> File:
        def write(copy: str) -> None:
            system, path = self._system_of(os.getpid())
            system.get_file(path, copy)
            if (size := os.path.getsize(copy)) < (self.size or 0):
                raise ConnectionError(f"the server sent {size} bytes of {self.size}")

        return retried(self.name, lambda: TemporaryCopy(self.name, write))


@lru_cache(32)
def _head(file: RemoteFile, size: int) -> bytes:
    """Finding the encoding, the format and the hash would each fetch it again."""
    return file.fetch(0, size)


class _Ranges(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, file: RemoteFile) -> None:
        super().__init__(None, file.name, block_size=_FIRST_BLOCK_BYTES, size=file.size)
        self._file = file

    def _fetch_range(self, start: int, stop: int) -> bytes:
        """A request costs a round trip, so a long read asks for more and more."""
        self.cache.blocksize = min(2 * self.cache.blocksize, _BLOCK_BYTES)
        return self._file.read(start, stop)


def _version(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in ("ETag", "etag", "blob_id", "md5Hash") if info.get(key)), "")

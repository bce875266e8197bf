"""Files behind URLs, through fsspec."""

import io
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import xxhash

from tunestream.data.reading import faults
from tunestream.data.reading.files import CHUNK_BYTES, Chunks, ChunkStream, File, ForkSafeLock
from tunestream.data.reading.limits import HELD_DOWNLOAD_BYTES, SAMPLE_BYTES
from tunestream.data.reading.retries import Retries, retried
from tunestream.errors import InputError, import_extra
from tunestream.urls import redact

_SILENCE_SECONDS = 60
# What a request is taken to cost, in bytes that could have come in its time.
_REQUEST_COST = 128 << 10


class Address:
    """A URL and the options for its file system."""

    def __init__(self, url: str, load: Mapping[str, Any]) -> None:
        self.url, self.load = url, load
        self.name = re.sub(r"@[0-9a-f]{40}(?=/)", "", redact(url))  # Without a Hub commit's hash.
        self.is_http = url.startswith(("http://", "https://"))
        self._resolved: dict[int, tuple[Any, str]] = {}

    def resolve(self) -> tuple[Any, str]:
        """The file system and the path in it. A forked process needs connections of its own."""
        if (process := os.getpid()) not in self._resolved:
            if "s3://" in self.url:
                import_extra("s3fs", "s3", f"Reading {self.name}")
            self._resolved[process] = fsspec.core.url_to_fs(self.url, **self._options())
        return self._resolved[process]

    def _options(self) -> dict[str, Any]:
        protocol = self.url.rpartition("::")[2].partition("://")[0]
        given = dict(self.load.get("storage_options") or {})
        options = dict(given.get(protocol, given))
        if protocol in ("http", "https"):
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            options["client_kwargs"] = {
                "trust_env": True,
                "timeout": timeout,
                **options.get("client_kwargs", {}),
            }
            # Offsets must count stored bytes, and a signed URL must be sent as it is spelled.
            options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
            options.setdefault("encoded", unquote(self.url) != self.url and " " not in self.url)
        elif protocol == "hf":
            from datasets import config

            options = {"endpoint": config.HF_ENDPOINT, "token": self.load.get("token"), **options}
        return {protocol: options} if "::" in self.url else options


def list_remote(url: str, load: Mapping[str, Any]) -> tuple[dict[str, tuple[str, File]], bool]:
    """Each file's address and file, by its path within the folder, and whether `url` is a folder."""
    address = Address(url, load)
    if address.is_http:
        if "*" in url.partition("?")[0]:
            raise InputError(f"{address.name}: a web server has no list of files to match. Name each one.")
        return {url: (url, RemoteFile(address))}, False

    def listing() -> tuple[str | None, dict[str, Any]]:
        system, path = address.resolve()
        system.invalidate_cache()  # Or a size from an earlier look would hide an edit.
        try:
            info = system.info(path) if "*" not in path else None
        except FileNotFoundError:
            if not re.search(r"[?\[]", path):
                raise
            info = None
        if info is None:
            return None, system.glob(path, detail=True)
        return (None, {path: info}) if info["type"] == "file" else (path, system.find(path, detail=True))

    folder, entries = retried(address.name, listing)
    scheme, hops = url.partition("://")[0], "".join(url.partition("::")[1:])
    credentials = re.match(r"\w+://[^/]*", url) if address.resolve()[1].startswith("/") else None
    found: dict[str, tuple[str, File]] = {}
    for path, info in sorted(entries.items()):
        if info["type"] == "file" and not path.endswith("/"):
            root = credentials[0] if credentials and scheme != "memory" else f"{scheme}://"
            each = f"{root}{path}{hops}"
            inner = path.removeprefix(folder or "").lstrip("/")
            found[inner] = each, RemoteFile(Address(each, load), info)
    return found, folder is not None


class RemoteFile(File):
    remote = True

    def __init__(self, address: Address, info: Mapping[str, Any] | None = None) -> None:
        self.address, self.name = address, address.name
        self._listed = info
        self._lock, self._spent = ForkSafeLock(), 0
        self._start = b""
        """The file's first bytes, or all of them."""

    @cached_property
    def _info(self) -> Mapping[str, Any]:
        return self._listed or retried(self.name, self._stat)

    def _stat(self) -> Mapping[str, Any]:
        system, path = self.address.resolve()
        if not self.address.is_http and not path.startswith("datasets/"):  # The Hub's paths name a commit.
            system.invalidate_cache(path)
        info: Mapping[str, Any] = system.info(path)
        return info

    @property
    def size(self) -> int | None:
        # A server that answers HEAD with no length, or with 0, may still send a body.
        return self._info.get("size") or (None if self.address.is_http else self._info.get("size"))

    @property
    def version(self) -> str:
        return _version(self._info)

    def stamp(self) -> list[Any]:
        now = retried(self.name, self._stat)
        return [now.get("size"), _version(now) or str(now.get("Last-Modified", now.get("mtime", "")))]

    @cached_property
    def seekable(self) -> bool:
        if self.size is None or not self.address.is_http:
            return self.size is not None
        if self.size <= SAMPLE_BYTES:  # The first read fetches all of it, and needs no range.
            return True

        def probe() -> bool:
            try:
                return len(self._request(1, 2)) == 1
            except ValueError as error:
                if "range requests" not in str(error):
                    raise
                return False

        return retried(self.name, probe)

    def read(self, start: int, stop: int) -> bytes:
        if not self.seekable:
            return super().read(start, stop)
        size = self.size or 0
        stop = min(stop, size)
        if start >= stop:
            return b""
        if stop > len(self._start):
            self._spent += stop - start + _REQUEST_COST
            # Once the pieces have cost as much as the whole would, a small file is fetched whole.
            whole = size <= min(max(self._spent, SAMPLE_BYTES), HELD_DOWNLOAD_BYTES)
            if not whole and stop > SAMPLE_BYTES:
                at_hand = self._start[start:stop]
                return (
                    at_hand + self._fetch(start + len(at_hand), stop)
                    if start + len(at_hand) < stop
                    else at_hand
                )
            with self._lock:
                if stop > len(self._start):
                    self._start += self._fetch(len(self._start), size if whole else SAMPLE_BYTES)
        return self._start[start:stop]

    def _fetch(self, start: int, stop: int) -> bytes:
        retries = Retries(self.name)
        while True:
            try:
                data = self._request(start, stop)
                if retries.failures or len(data) != stop - start:
                    self._check_unchanged()
                if len(data) != stop - start:
                    raise ConnectionError(f"the server sent {len(data)} bytes of {stop - start}")
                return data
            except Exception as error:
                retries.after(error)

    def _request(self, start: int, stop: int) -> bytes:
        system, path = self.address.resolve()
        if self.address.is_http:
            # `cat_file` would take the whole body from a server that ignores Range.
            from fsspec.implementations.http import HTTPFile

            session = fsspec.asyn.sync(system.loop, system.set_session)
            file = HTTPFile(
                system, path, session, size=self.size, cache_type="none", loop=system.loop, **system.kwargs
            )
        else:
            file = system.open(path, "rb", cache_type="none", **self._known_size(system))
        with file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def _known_size(self, system: Any) -> dict[str, Any]:
        """Spares S3 a HEAD request for each read."""
        return {"size": self.size} if "s3" in system.protocol else {}

    def _check_unchanged(self) -> None:
        now = self._stat()
        if (now.get("size"), _version(now)) != (self._info.get("size"), self.version):
            raise faults.changed(self.name)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self) if self.seekable else ChunkStream(self._streamed()))

    def _streamed(self) -> Chunks:
        """After a dropped connection, starts again and skips what was given, which must be the same."""
        retries, given, given_hash = Retries(self.name), 0, xxhash.xxh3_64()
        while True:
            try:
                system, path = self.address.resolve()
                with system.open(path, "rb", block_size=0, size=self.size or 1) as file:
                    skipped, skipped_hash = 0, xxhash.xxh3_64()
                    while skipped < given and (chunk := file.read(min(CHUNK_BYTES, given - skipped))):
                        skipped += len(chunk)
                        skipped_hash.update(chunk)
                    if skipped_hash.digest() != given_hash.digest():
                        raise faults.changed(self.name)
                    while chunk := file.read(CHUNK_BYTES):
                        given, retries.failures = given + len(chunk), 0
                        given_hash.update(chunk)
                        yield chunk
                if given >= (self.size or 0):
                    return
                raise ConnectionError(f"the server sent {given} bytes of {self.size}")
            except Exception as error:
                retries.after(error)


class _Ranges(io.RawIOBase):
    """A request costs a round trip, so a long read in order asks for more and more."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0
        self._start, self._held = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size or 0)[whence]) < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        at = self._position - self._start
        if not 0 <= at < len(self._held):
            ahead = min(2 * at, 16 * CHUNK_BYTES) if at == len(self._held) else 0
            self._start, at = self._position, 0
            self._held = self._file.read(self._start, self._start + max(len(buffer), ahead))
        data = self._held[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _version(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in ("ETag", "etag", "blob_id", "md5Hash") if info.get(key)), "")

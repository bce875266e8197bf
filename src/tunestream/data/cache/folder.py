"""The cache's folder: where it is, what it holds, and which entries go when it is full."""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tunestream.config.units import parse_bytes
from tunestream.errors import InputError
from tunestream.urls import redact

ABOUT = "about.json"
"""Says what an entry holds. Its time stamp is the entry's last use."""
TALLY = "tally"
"""Grows by a byte for each KiB stored: appending needs no lock, and a size needs no walk over the files."""
TALLY_UNIT = 1024

_ENTRY_NAME = re.compile(r"tokens-[0-9a-f]{32}")


@dataclass(frozen=True)
class Listing:
    folder: Path
    size: int
    last_used: float

    def about(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            about = dict(json.loads((self.folder / ABOUT).read_bytes()))
            return about | {"source": redact(str(about.get("source", "?")))}
        return {}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def cache_root() -> Path:
    if named := os.environ.get("TUNESTREAM_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tunestream"


def size_limit() -> int:
    try:
        return parse_bytes(os.environ.get("TUNESTREAM_CACHE_LIMIT") or "20GB")
    except InputError as error:
        raise InputError(f"TUNESTREAM_CACHE_LIMIT: {error}") from None


def list_entries(root: Path) -> list[Listing]:
    """Most recently used first. Whatever else lies in the folder is not ours, and is never touched."""
    try:
        folders = [path for path in root.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
    except OSError:
        return []
    return sorted(map(_listing, folders), key=lambda entry: entry.last_used, reverse=True)


def make_room(root: Path, limit: int, wanted: int, keep: Path) -> int:
    """Drop the least recently used entries until `wanted` bytes fit, and return the bytes now free."""
    entries = list_entries(root)
    free = limit - sum(entry.size for entry in entries)
    for entry in reversed(entries):
        if free < wanted and entry.folder != keep:
            entry.remove()
            free += entry.size
    return free


def _listing(folder: Path) -> Listing:
    size, last_used = 0, 0.0
    with suppress(OSError):
        last_used = (folder / ABOUT if (folder / ABOUT).exists() else folder).stat().st_mtime
        size = (folder / TALLY).stat().st_size * TALLY_UNIT
    return Listing(folder, size, last_used)


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())

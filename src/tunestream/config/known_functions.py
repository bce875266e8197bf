"""Remembers which functions this user has run, outside any study's folder, so that `eval` can trust them."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunestream.config.functions import anchor


def remember_functions(study: Mapping[str, Any]) -> None:
    for record in _records(study).values():
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def unknown_functions(study: Mapping[str, Any]) -> list[str]:
    return [reference for reference, record in _records(study).items() if not record.exists()]


def _records(study: Mapping[str, Any]) -> dict[str, Path]:
    """For each function, a marker file named by a hash of its name and of its file's path and content."""
    metric = study.get("metric") or {}
    sources = [source for role in ("data", "validation", "test") for source in study.get(role, ())]
    named = [source.get(key) for source in sources for key in ("filter", "transform", "generator")]
    named += [reward["name"] for reward in study.get("reward", ())]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tunestream-functions").expanduser()
    records = {}
    for reference in (*named, metric.get("name") if isinstance(metric, Mapping) else metric):
        if ":" in str(reference) and (origin := _origin(str(reference))):
            records[str(reference)] = folder / hashlib.sha256(repr((reference, origin)).encode()).hexdigest()
    return records


def _origin(reference: str) -> tuple[str, bytes] | None:
    """The path and content of the file that `load_function` would import, found without importing it."""
    place = anchor(reference, Path.cwd()).rpartition(":")[0]
    if place.endswith(".py"):
        return (place, Path(place).read_bytes()) if os.path.isfile(place) else None
    with suppress(ValueError):  # As of __main__.
        if not (spec := find_spec(place.partition(".")[0])):
            return None
        place = spec.origin or str(list(spec.submodule_search_locations or ()))
    return place, Path(place).read_bytes() if os.path.isfile(place) else b""

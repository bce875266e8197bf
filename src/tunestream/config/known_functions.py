"""The functions that this user's own studies have run. The record lies outside of every study's folder."""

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
    """A record goes by the function's name, and by the place and content of the file that would be run."""
    metric = study.get("metric") or {}
    sources = [source for role in ("data", "validation", "test") for source in study.get(role, ())]
    named = [source.get(key) for source in sources for key in ("filter", "transform", "generator")]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tunestream-functions").expanduser()
    records = {}
    for reference in (*named, metric.get("name") if isinstance(metric, Mapping) else metric):
        if ":" in str(reference) and (origin := _origin(str(reference))):
            records[str(reference)] = folder / hashlib.sha256(repr((reference, origin)).encode()).hexdigest()
    return records


def _origin(reference: str) -> tuple[str, bytes] | None:
    """Found as `load_function` finds it, but nothing is imported. None where there is nothing to import."""
    place = anchor(reference, Path.cwd()).rpartition(":")[0]
    if place.endswith(".py"):
        return (place, Path(place).read_bytes()) if os.path.isfile(place) else None
    with suppress(ValueError):  # As of __main__.
        if not (spec := find_spec(place.partition(".")[0])):
            return None
        place = spec.origin or str(list(spec.submodule_search_locations or ()))
    return place, Path(place).read_bytes() if os.path.isfile(place) else b""

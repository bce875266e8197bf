"""The local files that a study names, and the same study with them somewhere else."""

import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunestream.config.functions import package_of
from tunestream.config.study import Study

_PLACES = ("model", "other_models", "chat_template", "path", "filter", "transform", "generator", "name")


def local_files(study: Study) -> list[Path]:
    found: list[Path] = []

    def note(place: str) -> str:
        found.extend(_roots(place))
        return place

    _with_places(study, note)
    return list(dict.fromkeys(found))


def relocated(study: Study, mapping: Mapping[Path, Path]) -> Study:
    def move(place: str) -> str:
        root = next(iter(_roots(place)), None)
        return str(mapping[root]) + place.removeprefix(str(root)) if root in mapping and root else place

    moved: Study = _with_places(study, move)
    return moved


def _roots(place: str) -> list[Path]:
    """A file or folder itself, a function's file or package, or the folder that a glob starts from."""
    file = place.rpartition(":")[0]
    if os.path.exists(place):
        return [Path(place)]
    if os.path.isfile(file):
        return [package_of(Path(file)) or Path(file)]
    return [folder for folder in Path(place).parents if not glob.has_magic(str(folder))][:1]


def _with_places(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _with_places(item, change, name) for name, item in value})
    if isinstance(value, list):
        return [_with_places(item, change, key) for item in value]
    return change(value) if key in _PLACES and isinstance(value, str) and os.path.isabs(value) else value

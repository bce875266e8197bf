"""From a study file, a dict and overrides to a typed study, and back to a file."""

import glob
import io
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tunestream.config.functions import anchor
from tunestream.config.overrides import apply_overrides
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.config.trainers import trainer_of
from tunestream.credentials import drop_from
from tunestream.errors import InputError
from tunestream.urls import redact

StudyLike = str | os.PathLike[str] | Mapping[str, Any]


def load_study(study: StudyLike | None = None, overrides: Mapping[str, Any] | None = None) -> Study:
    """Paths in a file are relative to it; those in a dict or an override, to the working folder."""
    return Study.parse(study_values(study, overrides))


def study_values(study: StudyLike | None, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    if isinstance(study, str | os.PathLike):
        values = _anchored(_read(Path(study)), Path(study).parent.resolve())
    elif study is None or isinstance(study, Mapping):
        values = dict(study or {})
    else:
        raise InputError(f"A study is a file's path or a dict, not a {type(study).__name__}.")
    return _anchored(apply_overrides(values, overrides or {}), Path.cwd())


def read_yaml(file: Path, what: str, hint: str = "", *, yaml: YAML | None = None) -> Any:
    try:
        return (yaml or YAML(typ="safe", pure=True)).load(file.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read the {what} {file}: {error.strerror}.\nCheck its path. {hint}".rstrip()
        ) from None
    except (YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        problem = str(problem).partition(" with value")[0]  # That of a repeated key may be a token.
        raise InputError(
            f"{file}{f':{mark.line + 1}' if mark else ''}: this is not valid YAML: {problem}.\n"
            f'Check the indentation, and quote templates, as in "{{question}}". {hint}'.rstrip()
        ) from None


def _read(file: Path) -> dict[str, Any]:
    values = read_yaml(file, "study file", "Data files go after --data, and settings are written key=value.")
    if not isinstance(values, dict):
        raise InputError(f"{file} holds no study. It needs keys such as `model:` and `data:`.")
    if trainer := trainer_of(values):
        raise InputError(
            f"{file} is a configuration of {trainer}, not a study file. Tune it with sweep, or convert it:\n"
            f"  tunestream init --from {shlex.quote(str(file))}"
        )
    if "command" in values:
        raise InputError(f"{file} describes a sweep. Run: tunestream sweep {shlex.quote(str(file))}")
    return values


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The same study with absolute paths. What is malformed passes through, for `Study` to refuse."""
    values = dict(values)
    for key in values.keys() & {"data", "validation", "test"}:
        values[key] = _anchor_sources(values[key], folder)
    if isinstance(guard := values.get("guard"), Mapping) and "data" in guard:
        values["guard"] = {**guard, "data": _anchor_sources(guard["data"], folder)}
    for key in ("model", "chat_template", "out", "start_from"):
        if isinstance(values.get(key), str | os.PathLike) and values[key] and "://" not in str(values[key]):
            path = _absolute(values[key], folder)
            if key in ("out", "start_from") or os.path.exists(path):
                values[key] = path
    if isinstance(models := values.get("model"), list | tuple):
        values["model"] = [_anchored({"model": model}, folder)["model"] for model in models]
    return values | {
        key: _anchor_functions(values[key], folder) for key in values.keys() & {"metric", "reward"}
    }


def _anchor_functions(value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_anchor_functions(each, folder) for each in value]
    if isinstance(value, Mapping) and "name" in value:
        return {**value, "name": _anchor_functions(value["name"], folder)}
    return anchor(value, folder) if isinstance(value, str) else value


def _anchor_sources(value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_anchor_sources(source, folder) for source in value]
    if isinstance(value, str | os.PathLike):
        return _anchor_path(os.fspath(value), folder)
    if type(value) is not dict:
        return value
    functions = {
        key: anchor(value[key], folder)
        for key in ("filter", "transform", "generator")
        if isinstance(value.get(key), str)
    }
    value = value | functions
    if "/" not in str(value.get("path")) and isinstance(load := value.get("load"), dict):
        # Beside a builder's name, such as "json", these are local paths. Beside a Hub id they are not.
        places = {key: _anchor_files(load[key], folder) for key in load.keys() & {"data_files", "data_dir"}}
        value["load"] = load | places
    return value | ({"path": _anchor_sources(value["path"], folder)} if "path" in value else {})


def _anchor_files(files: Any, folder: Path) -> Any:
    if isinstance(files, dict):
        return {split: _anchor_files(item, folder) for split, item in files.items()}
    if isinstance(files, list):
        return [_anchor_files(item, folder) for item in files]
    is_local = isinstance(files, str) and (glob.glob(files, root_dir=folder) or (folder / files).exists())
    return _anchor_path(files, folder) if is_local else files


def _anchor_path(path: str, folder: Path) -> str:
    if not path or "://" in path:
        return path
    absolute = _absolute(path, folder)
    if os.path.exists(absolute):
        return absolute
    if glob.has_magic(path):
        return _absolute(path, Path(glob.escape(str(folder))))
    is_file_name = re.search(r"\.(jsonl?|[ct]sv|parquet|arrow|txt|md|xlsx|gz|bz2|xz|zst|zip)$", path, re.I)
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not is_file_name
    return path if could_be_hub_id else absolute


def _absolute(path: str | os.PathLike[str], folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(path))


def plain_values(study: Study) -> dict[str, Any]:
    """What differs from the defaults, as plain data with no credentials. Objects become their names."""
    values: dict[str, Any] = _plain(study)
    return values | ({"ray": redact(study.ray)} if study.ray else {})


def _plain(value: Any) -> Any:
    if hasattr(type(value), "model_fields"):
        fields, fixed = type(value).model_fields.items(), getattr(value, "fixed", {})
        return {
            field.alias or name: _plain(getattr(value, name))
            for name, field in fields
            if field.is_required()
            or name in fixed
            or getattr(getattr(value, name), "fixed", None)
            or getattr(value, name) != field.get_default(call_default_factory=True)
        } | (_public_origin(value) if isinstance(value, Source) else {})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value).__module__ == "optuna.distributions":
        return repr(value)
    if callable(value):
        return f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
    return str(value) if type(value).__module__.startswith("tunestream") else type(value).__name__


def _public_origin(source: Source) -> dict[str, Any]:
    origin = {"path": source.path, "load": _plain(source.load)}
    return {key: drop_from(value) for key, value in origin.items() if value}


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(dict(values), text)
    return text.getvalue()

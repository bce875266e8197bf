"""A study that lists several models or methods, as one study for each candidate."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunestream.config.hyperparameters import ADAPTER_TUNABLES
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest

NAMING = ("model", "method")
"""The parameters that tell a trial's candidate, in a study of several."""


def candidate_name(params: Mapping[str, Any]) -> str | None:
    return ", ".join(params[key] for key in NAMING if key in params) or None


def each_candidate(study: Study) -> list[tuple[dict[str, str], Study]]:
    """In order, each with the parameters that name it."""
    return [
        (({"model": name} if study.other_models else {}) | ({"method": method} if method else {}), own)
        for name, of_model in each_model(study).items()
        for method, own in _each_method(of_model).items()
    ]


def each_model(study: Study) -> dict[str, Study]:
    """A study for each model, in order, by the name that trials and reports use."""
    models = [study.model, *study.other_models]
    names = dict(zip(models, _short_names(models), strict=True))
    wanted = [_name_of(first["model"], names) if "model" in first else None for first in study.try_first]
    return {
        name: study.model_copy(
            update={
                "model": model,
                "other_models": [],
                "try_first": [
                    _without({"model"}, first)
                    for first, only in zip(study.try_first, wanted, strict=True)
                    if only in (None, name)
                ],
            }
        )
        for model, name in names.items()
    }


def _each_method(study: Study) -> dict[str | None, Study]:
    found: dict[str | None, Study] = {}
    for method in study.methods:
        unused = {"method", *((*ADAPTER_TUNABLES, "lora_targets") if method == "full" else ())}
        train = {key: getattr(study.train, key) for key in study.train.model_fields_set - unused}
        tried = [first for first in study.try_first if first.get("method", method) == method]
        found[method if len(study.methods) > 1 else None] = study.model_copy(
            update={
                "train": type(study.train).model_construct(**train, method=method),
                "search": _without(unused, study.search),
                "try_first": [rest for first in tried if (rest := _without(unused, first))],
            }
        )
    return found or {None: study}


def _without(keys: set[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _short_names(models: Sequence[str]) -> list[str]:
    """Each Hub id, or the shortest end of a folder's path that is unique, so that a project can move."""

    def ending(model: str, parts: int) -> str:
        return Path(*Path(model).parts[-parts:]).as_posix() if os.path.isabs(model) else model

    def name(model: str) -> str:
        parts = 1 + (Path(model).name == "best")
        while any(ending(other, parts) == ending(model, parts) for other in models if other != model):
            parts += 1
        return ending(model, parts)

    return list(map(name, models))


def _name_of(given: object, names: dict[str, str]) -> str:
    found = given if given in names.values() else names.get(os.path.abspath(str(given)))
    if not isinstance(found, str):
        raise InputError(
            f'try: "{given}" is not in the list of models. {suggest(str(given), names.values())}'
        )
    return found

"""A study that lists several models, as one study for each."""

import os
from collections.abc import Sequence
from pathlib import Path

from tunestream.config.study import Study
from tunestream.errors import InputError, suggest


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
                    {key: value for key, value in first.items() if key != "model"}
                    for first, only in zip(study.try_first, wanted, strict=True)
                    if only in (None, name)
                ],
            }
        )
        for model, name in names.items()
    }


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

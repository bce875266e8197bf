"""A study's folder as one of its several models sees it: with facts and trials of its own."""

import copy
from typing import Any

from tunestream.config.models import NAMING, candidate_name
from tunestream.store.database import Database
from tunestream.store.facts import StudyFacts
from tunestream.store.folder import StudyFolder

_OF_THE_WHOLE_STUDY = {"seconds", "budget", "ended"}


class _ModelDatabase(Database):
    def __init__(self, whole: Database, model: str) -> None:
        vars(self).update(vars(whole))
        self._whole, self._model, self.prefix = whole, model, f"{model}\n"

    def put(self, key: str, value: Any) -> None:
        super().put(self.prefix + key, value)

    def get(self, key: str) -> Any:
        return super().get(key if key in _OF_THE_WHOLE_STUDY else self.prefix + key)

    def trials(self) -> list[dict[str, Any]]:
        own = (params for params in self._whole.trials() if candidate_name(params) == self._model)
        return [{name: value for name, value in params.items() if name not in NAMING} for params in own]

    def rewrite_trials(self, trials: list[dict[str, Any]]) -> None:
        new = iter(trials)
        self._whole.rewrite_trials(
            [
                {key: old[key] for key in NAMING if key in old} | next(new)
                if candidate_name(old) == self._model
                else old
                for old in self._whole.trials()
            ]
        )


def database_of(database: Database, model: str | None) -> Database:
    """With the facts of this one of several models. `model` is a trial's value of that parameter, if any."""
    return database if model is None else _ModelDatabase(database, model)


def folder_of(folder: StudyFolder, model: str) -> StudyFolder:
    """It shares the lock and the connection, and is never closed."""
    view = copy.copy(folder)
    view.database = database_of(folder.database, model)
    view.facts = StudyFacts(view.database)
    return view


def adopt(folder: StudyFolder, view: StudyFolder) -> None:
    """The model's facts become the study's too, where those of a study of one model lie."""
    database, identity = view.database, folder.facts.identity
    assert isinstance(database, _ModelDatabase)
    with folder.database.transaction():
        for (key,) in folder.database.execute("SELECT key FROM facts"):
            if key.startswith(database.prefix):
                folder.database.put(key.removeprefix(database.prefix), folder.database.get(key))
        own = {key: value for key, value in view.facts.identity.items() if key != "space"}
        folder.facts.identity = {key: value for key, value in identity.items() if key != "base_model"} | own

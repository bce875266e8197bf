"""What `tune()` adds around a user's function: named objectives, rows, folds and a verdict."""

from contextlib import closing
from functools import partial
from typing import Any

from tunestream.errors import InputError, whole_number
from tunestream.functions.objective import Function
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.tuning.driver import drive
from tunestream.tuning.events import Watch
from tunestream.tuning.settings import Settings
from tunestream.workers.execution import Objective


def check_row_options(data: Any, validation: Any, test: Any, folds: Any, confirm: Any) -> None:
    given = {"validation": validation, "test": test, "folds": folds, "confirm": confirm or None}
    if data is None and (names := [name for name, value in given.items() if value is not None]):
        raise InputError(f"`{names[0]}` needs the training rows too. Give them as `data`.")
    whole_number("folds", 2 if folds is None else folds, least=2)
    whole_number("confirm", confirm, least=0)


def search(
    function: Objective,
    space: Space,
    folder: StudyFolder,
    settings: Settings,
    watch: Watch,
    sources: tuple[Any, Any, Any],
    folds: int | None,
    confirm: int,
) -> Space:
    """`sources` are the data, the validation set and the test set. Returns the space, with its mixture."""
    has_data, identity = sources[0] is not None, folder.facts.identity
    if identity and has_data != ("content" in identity):
        raise folder.changed([f"It was made {'without' if has_data else 'with'} `data`."])
    names = list(settings.ranking.objectives)
    watch_metric = partial(watch, [*names, "value"][0])
    if not has_data:
        drive(Function(function, names) if names else function, space, folder, settings, watch_metric())
        return space
    from tunestream.functions.conclusion import conclude
    from tunestream.functions.rows import StudyRows

    with closing(StudyRows(*sources, folds and int(folds), folder)) as rows:
        objective, space = Function(function, names, rows, settings.keep == "best"), rows.with_mixture(space)
        if not drive(objective, space, folder, settings, watch_metric()):
            conclude(objective, rows, space, folder, settings, confirm)
    return space

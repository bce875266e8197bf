"""`start_from`: the trials of an earlier study, fitted to this one."""

import logging
import os
from typing import Any

from tunestream.errors import InputError
from tunestream.search.history import TrialHistory
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.result import Result, load, ranking_of
from tunestream.store.trial_result import search_curve
from tunestream.tuning.settings import Settings

logger = logging.getLogger(__name__)


def earlier_trials(folder: StudyFolder, space: Space, settings: Settings) -> list[TrialHistory]:
    """They are copied into this study, which then resumes alike whatever becomes of the earlier one."""
    if settings.start_from is None:
        return []
    if (stored := folder.facts.earlier) is None:
        stored = folder.facts.earlier = _read(space, settings)
    return [
        TrialHistory(number, space.from_json(params), state, [(step, value) for step, value in curve])
        for number, (params, state, curve) in enumerate(stored)
    ]


def load_earlier(folder: str | os.PathLike[str]) -> Result:
    try:
        return load(folder)
    except InputError as error:
        raise InputError(f"start_from: {error}") from None


def _read(space: Space, settings: Settings) -> list[Any]:
    result = load_earlier(settings.start_from or "")
    if not set(result.space or ()) & set(space.names):
        raise InputError(
            f"start_from: {settings.start_from} shares no parameter with this study. Name another."
        )
    ranking, trials = ranking_of(result), []
    for trial in result.trials:
        losses = [point for point in ranking.losses(search_curve(trial)) if point[0] <= result.steps]
        curve = {max(1, step * settings.steps // result.steps): loss for step, loss in losses}
        if (curve or trial.state != "paused") and (params := _fit(trial.params, space)) is not None:
            trials.append([params, trial.state, list(curve.items())])
    if not trials:
        logger.warning("start_from: no trial of %s lies in this study's space.", settings.start_from)
    return trials


def _fit(params: dict[str, Any], space: Space) -> dict[str, Any] | None:
    """None if it lies outside the space. A parameter that is new, or is now fixed, takes its prior."""
    searched = {name: params[name] for name in space.names if name in params and space.dimensions[name].width}
    try:
        return space.to_json(space.complete(space.check(searched)))
    except InputError:
        return None

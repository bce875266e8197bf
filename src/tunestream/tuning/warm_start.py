"""`start_from`: the trials and the winner of an earlier study, fitted to this one."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tunestream import wording
from tunestream.errors import InputError
from tunestream.search.dimensions import NO_PRIOR, Dimension, Range, is_number
from tunestream.search.history import Params, TrialHistory
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.result import Result, load, ranked_trials, ranking_of
from tunestream.store.trial_result import TrialResult, search_curve
from tunestream.tuning.settings import Settings

logger = logging.getLogger(__name__)


def earlier_trials(folder: StudyFolder, space: Space, settings: Settings) -> list[TrialHistory]:
    """They are copied into this study, which then resumes alike whatever becomes of the earlier one."""
    if settings.start_from is None:
        return []
    if folder.facts.earlier is None:
        _copy(load_earlier(settings.start_from), folder, space, settings)
    return [
        TrialHistory(number, space.complete(space.from_json(params)), state, [(s, v) for s, v in curve])
        for number, (params, state, curve) in enumerate(folder.facts.earlier or ())
    ]


def earlier_winner(folder: StudyFolder, space: Space, settings: Settings) -> list[Params]:
    """To try first. `earlier_trials` has copied it."""
    winner = None if settings.start_from is None else folder.facts.earlier_winner
    return [] if winner is None else [space.from_json(winner)]


def warn_if_untried(winner: Params, trials: Sequence[TrialHistory], space: Space) -> None:
    wanted = space.encode(space.complete(winner))
    if not any(np.allclose(space.encode(trial.params), wanted) for trial in trials):
        logger.warning("start_from: the budget ended before the earlier winner was tried. Raise the budget.")


def load_earlier(folder: str | os.PathLike[str]) -> Result:
    try:
        return load(folder)
    except InputError as error:
        raise InputError(f"start_from: {error}") from None


def leader_of(result: Result) -> TrialResult | None:
    """The winner, or in a study that has none, the trial that got furthest with the best score."""
    scored = (t for t in ranked_trials(result) if t.state in ("finished", "paused") and t.value is not None)
    return next(scored, None)


def tell(message: str) -> None:
    """News that a caller from Python must see too, where only warnings show unless logging is set up."""
    level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
    logger.log(level, "%s", wording.printable(message))


def _copy(result: Result, folder: StudyFolder, space: Space, settings: Settings) -> None:
    name = wording.short_path(result.path or Path())
    if not set(result.space or ()) & set(space.names):
        raise InputError(f"start_from: {name} shares no parameter with this study. Name another.")
    ranking, trials = ranking_of(result), []
    for trial in result.trials:
        losses = [point for point in ranking.losses(search_curve(trial)) if point[0] <= result.steps]
        curve = {max(1, step * settings.steps // result.steps): loss for step, loss in losses}
        if curve or trial.state != "paused":
            with suppress(InputError):  # It lies outside the space.
                params = space.complete(space.check(_searched(trial.params, space)))
                trials.append([space.to_json(params), trial.state, list(curve.items())])
    leader = leader_of(result)
    winner = space.to_json(_nearest_configuration(leader.params, space)) if leader else None
    with folder.database.transaction():
        folder.facts.earlier, folder.facts.earlier_winner = trials, winner
    if leader is None or winner is None:
        logger.warning("start_from: no trial of %s has a score, so there is no winner to try.", name)
        return
    searched = {key: value for key, value in winner.items() if space.dimensions[key].width}
    is_moved = any(leader.params.get(key, value) != value for key, value in winner.items())
    tell(
        f"start_from: the {'winner' if result.best else 'leading trial'} of {name}, trial {leader.number}, "
        f"is tried first{', at the nearest values' * is_moved}: {wording.settings(searched or winner)}. "
        f"{len(trials):,} of its {wording.counted(len(result.trials), 'trial')} lie in this space."
    )


def _searched(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """A parameter that is new, or is now fixed, is left to its prior."""
    return {name: params[name] for name in space.names if name in params and space.dimensions[name].width}


def _nearest_configuration(params: Mapping[str, Any], space: Space) -> Params:
    found = {
        name: _nearest(value, space.dimensions[name]) for name, value in _searched(params, space).items()
    }
    return space.complete({name: value for name, value in found.items() if value is not NO_PRIOR})


def _nearest(value: Any, dimension: Dimension) -> Any:
    if isinstance(dimension, Mixture) and isinstance(value, Mapping):
        value = {source: share for source, share in value.items() if source in dimension.sources}
    with suppress(InputError):
        return dimension.check(value)
    if not is_number(value):
        return NO_PRIOR
    if isinstance(dimension, Range):
        return dimension.nearest(value)
    return min(
        filter(is_number, dimension.values or ()), key=lambda near: abs(near - value), default=NO_PRIOR
    )

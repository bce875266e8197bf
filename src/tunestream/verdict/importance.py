"""Parameter importances and mixture effects of a stored study."""

import json
from statistics import median
from typing import Any

from tunestream import wording
from tunestream.search import importance
from tunestream.search.history import TrialHistory
from tunestream.search.space import Space
from tunestream.store.result import (
    Result,
    conclusion_of,
    description_of,
    models_of,
    ranking_of,
    stored_params,
)
from tunestream.store.trial_result import search_curve

_FULL_RUNS_A_PARAMETER = 10
_LEAST_IMPORTANCE = 0.02


def searched(result: Result) -> list[str]:
    """The parameters that are not fixed."""
    return _open(_space(result))


def _open(space: dict[str, Any]) -> list[str]:
    return [name for name, entry in space.items() if "choices" not in entry or len(entry["choices"]) > 1]


def _space(result: Result) -> dict[str, Any]:
    """The space, less the parameters that vary only because each base model has its own default."""
    space, described = result.space or {}, description_of(result)
    if not described or not described.models:
        return space
    left = {*_open(space)} - {
        "model",
        "method",
        *(name for model in described.models for name in _open(model.space)),
    }
    return {name: entry for name, entry in space.items() if name not in left}


def key(value: Any) -> str:
    """A hashable key for a choice, which tells True from 1."""
    return json.dumps(value, sort_keys=True)


def _history(result: Result) -> tuple[Space, list[TrialHistory]]:
    space, ranking = Space.parse(_space(result)), ranking_of(result)
    return space, [
        TrialHistory(
            trial.number,
            space.from_json({name: value for name, value in params.items() if name in space.dimensions}),
            trial.state,
            [point for point in ranking.losses(search_curve(trial)) if point[0] <= result.steps],
        )
        for trial, params in zip(result.trials, stored_params(result), strict=True)
        if trial.segments
    ]


def importances(result: Result) -> dict[str, float]:
    """Those of the verdict, if it was drawn. Empty where the full runs can't tell."""
    if (stored := conclusion_of(result).importances) is not None:
        return dict(stored)
    return importance.importances(*_history(result)) if searched(result) else {}


def importances_note(result: Result, shares: dict[str, float]) -> str:
    """What the importances rest on, or why there are none."""
    if (stored := conclusion_of(result)).importances is not None or len(searched(result)) < 2:
        return stored.importances_note
    runs, advice = _full_runs(result)
    if shares:
        return f"The importances rest on {runs}, and on short runs as far as those bear them out."
    return f"No importances are given, since {runs} left them in doubt and short runs may mislead. {advice}"


def _full_runs(result: Result) -> tuple[str, str]:
    """How many there are, and how to get enough. The default policy keeps its own near the winner."""
    count = sum(trial.state == "finished" for trial in result.trials)
    budget = max(_FULL_RUNS_A_PARAMETER * len(searched(result)), 2 * count)
    return wording.counted(count, "full run"), f'A new study of {budget}x with the policy "random" may tell.'


def mixture_effects(result: Result) -> dict[str, Any]:
    if (stored := conclusion_of(result).mixture) is not None:
        return dict(stored)
    has_mixture = any("mixture" in entry for entry in (result.space or {}).values())
    return importance.mixture_effects(*_history(result)) if has_mixture else {}


def mixture_findings(result: Result) -> str:
    """Which sources helped and which hurt, in a sentence. Empty with no mixture."""
    effects = mixture_effects(result)
    names = {
        verdict: [wording.printable(name) for name, effect in effects.items() if effect["verdict"] == verdict]
        for verdict in ("helped", "hurt")
    }
    if found := [f"{wording.listed(sources)} {verdict}" for verdict, sources in names.items() if sources]:
        return f"Compared with leaving a source out, {'; '.join(found)}."
    shares = result.best.params.get("mixture") if effects and result.best else None
    if isinstance(shares, dict) and (
        unused := [wording.printable(name) for name in shares if not shares[name]]
    ):
        return f"The winner leaves out {wording.listed(unused)}."
    return "No source clearly helped or hurt in {}. {}".format(*_full_runs(result)) if effects else ""


def at_edges(result: Result) -> dict[str, str]:
    """The winner's values at an end of their range, less those that are unlikely to matter."""
    space, params = Space.parse(winners_space(result)), stored_params(result)[result.best.trial]
    own = {name: value for name, value in params.items() if name in space.dimensions}
    edges = importance.at_edges(space, space.from_json(own))
    shares = importance.plausible_shares(*_history(result)) if edges else {}
    return {name: end for name, end in edges.items() if median(shares.get(name, [1])) >= _LEAST_IMPORTANCE}


def winners_space(result: Result) -> dict[str, Any]:
    """Each of several base models has ranges of its own."""
    return dict(models[0].space if (models := models_of(result)) else result.space)

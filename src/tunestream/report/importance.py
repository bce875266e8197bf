"""What mattered: the search's own reading of a stored study."""

import json
from typing import Any

from tunestream import wording
from tunestream.search import importance
from tunestream.search.history import TrialHistory
from tunestream.search.space import Space
from tunestream.store.result import Result, conclusion_of, ranking_of, stored_params
from tunestream.store.trial_result import search_curve


def searched(result: Result) -> list[str]:
    """The parameters that are not fixed."""
    entries = (result.space or {}).items()
    return [name for name, entry in entries if "choices" not in entry or len(entry["choices"]) > 1]


def key(value: Any) -> str:
    """Tells choices apart, be they lists, or True and 1."""
    return json.dumps(value, sort_keys=True)


def _history(result: Result) -> tuple[Space, list[TrialHistory]]:
    space, ranking = Space.parse(result.space), ranking_of(result)
    return space, [
        TrialHistory(
            trial.number,
            space.from_json(params),
            trial.state,
            [point for point in ranking.losses(search_curve(trial)) if point[0] <= result.steps],
        )
        for trial, params in zip(result.trials, stored_params(result), strict=True)
        if trial.segments
    ]


def importances(result: Result) -> dict[str, float]:
    """Those of the verdict, if it was drawn. Empty where there are too few trials to tell."""
    if (stored := conclusion_of(result).importances) is not None:
        return dict(stored)
    return importance.importances(*_history(result)) if searched(result) else {}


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
    return "No source clearly helped or hurt." if effects else ""


def at_edges(result: Result) -> dict[str, str]:
    space = Space.parse(result.space)
    return dict(importance.at_edges(space, space.from_json(stored_params(result)[result.best.trial])))

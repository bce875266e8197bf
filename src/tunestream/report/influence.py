"""What mattered: the search's own reading of a stored study."""

import json
from typing import Any

from tunestream.search.history import TrialHistory
from tunestream.search.space import Space
from tunestream.store.result import Result


def stored_params(result: Result) -> list[dict[str, Any]]:
    """By trial, as JSON data, also where tune() put the user's own objects back."""
    return [trial["params"] for trial in result.to_dict()["trials"]]


def searched(result: Result) -> list[str]:
    """The parameters that are not fixed."""
    return [name for name, entry in (result.space or {}).items() if len(entry.get("choices", "any")) > 1]


def same(first: Any, second: Any) -> bool:
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _history(result: Result, space: Space) -> list[TrialHistory]:
    sign = -1 if result.direction == "maximize" else 1
    return [
        TrialHistory(
            trial.number,
            space.from_json(params),
            trial.state,
            [(step, sign * value) for step, value in trial.curve if value is not None],
        )
        for trial, params in zip(result.trials, stored_params(result), strict=True)
    ]


def _insight() -> Any:
    from importlib import import_module
    from importlib.util import find_spec

    return find_spec("tunestream.search.insight") and import_module("tunestream.search.insight")


def importances(result: Result) -> dict[str, float]:
    if not searched(result) or not _insight():
        return {}
    space = Space.parse(result.space)
    return _insight().importances(space, _history(result, space))


def mixture_effects(result: Result) -> dict[str, Any]:
    if not searched(result) or not _insight():
        return {}
    space = Space.parse(result.space)
    return _insight().mixture_effects(space, _history(result, space))


def at_edges(result: Result) -> dict[str, str]:
    if not result.best or not _insight():
        return {}
    space = Space.parse(result.space)
    return _insight().at_edges(space, space.from_json(stored_params(result)[result.best.trial]))


def findings(result: Result) -> list[str]:
    return []

"""A study's space: the defaults for its method and model, overridden by `search` and `train`."""

import math
from collections.abc import Mapping
from typing import Any

from tunestream.config.hyperparameters import ADAPTER_TUNABLES, Hyperparameters, Scale, is_searched_by_default
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.search.space import Space
from tunestream.tasks import all_tasks, task_of

_NUMBERS = {"low", "high", "prior"}


def space_for(study: Study, scale: Scale, shares: Mapping[str, float], sizes: Mapping[str, float]) -> Space:
    """Every tunable that applies. A fixed one has a single choice."""
    entries, fixed = task_of(study).default_space(scale), study.train.fixed
    searched = {name: entry for name, entry in study.search.items() if name != "length"}
    for section, names in (("train", fixed), ("search", searched)):
        for name in names:
            if name in fixed and section == "search":
                raise InputError(
                    f"{name} is fixed under train and searched under search. Keep one of the two."
                )
            if name not in entries and name != "mixture":
                raise InputError(
                    f"{section}.{name} has no effect here: it is for {_where_it_applies(name)}. Remove it."
                )
    for name, value in scale.settled.items():
        if name in searched or any(given.get(name, value) != value for given in (fixed, *study.try_first)):
            raise InputError(
                f"{name}: the model is an adapter, which keeps its own, {value}. Remove {name}, or train a "
                "new adapter on the merged model: tunestream export DIR --merge"
            )
    fixed |= scale.settled
    conditions = (entry.get("when") for entry in searched.values() if isinstance(entry, Mapping))
    parents = {name for when in conditions if isinstance(when, Mapping) for name in when}
    for name, entry in entries.items():
        if name in fixed:
            entries[name] = fixed[name]
        elif name in searched:
            entries[name] = _overridden(name, entry, searched[name])
        elif name not in parents:
            entry = entry["prior"] if isinstance(entry, dict) and not is_searched_by_default(name) else entry
            entries[name] = _including(
                name, entry, [first[name] for first in study.try_first if name in first]
            )
    entries |= _mixture(study, shares, sizes)
    try:
        return Space.parse(entries)
    except InputError as error:
        raise InputError(f"search.{error}") from None


def _where_it_applies(name: str) -> str:
    tasks = [task for task in all_tasks() if name in task.default_space(Scale())]
    names = [task.name for task in tasks if task.variant_of not in [each.name for each in tasks]]
    is_for_adapters = name in ADAPTER_TUNABLES
    where = [f"task={' or '.join(names)}"] * (len(tasks) < len(all_tasks()))
    return " with ".join(where + ["train.method=lora or qlora"] * is_for_adapters)


def _including(name: str, entry: Any, values: list[Any]) -> Any:
    """A default entry, widened to hold the values under `try`."""
    if not (values := [_checked(name, value, "try") for value in values]):
        return entry
    if isinstance(entry, dict) and "low" in entry:
        return entry | {"low": min(entry["low"], *values), "high": max(entry["high"], *values)}
    entry = entry if isinstance(entry, dict) else {"choices": [entry], "prior": entry}
    return entry | {"choices": sorted({*entry["choices"], *values})}


def _with_default_bounds(name: str, entry: dict[str, Any], default: dict[str, Any]) -> dict[str, Any]:
    """A default bound moves with the model, so it gives way to the values that the user gave."""
    merged = {key: value for key, value in default.items() if key != "prior"} | entry
    if default.get("log") and (given := [_checked(name, entry[k]) for k in entry.keys() & _NUMBERS]):
        if "low" not in entry and min(given) <= default["low"]:
            merged["low"] = float(f"{min(given) / 10:g}")
        if "high" not in entry and max(given) >= default["high"]:
            merged["high"] = float(f"{max(given) * 10:g}")
    return merged


def _overridden(name: str, default: Any, given: Any) -> dict[str, Any]:
    """The user's entry in the tunable's own type, with the default as its prior unless it has one."""
    default = default if isinstance(default, dict) else {"choices": [default], "prior": default}
    if hasattr(given, "choices") or hasattr(given, "low"):  # One of Optuna's distributions.
        given = Space.parse({name: given}).describe()[name]
    if not isinstance(given, Mapping):
        given = {"choices": list(given) if isinstance(given, list | tuple | range) else [given]}
    entry = {key: value for key, value in given.items() if value is not None}
    if "choices" not in entry and not {"low", "high"} <= entry.keys():
        same_kind = "low" in default or not entry.keys() & {"low", "high"}
        entry = _with_default_bounds(name, entry, default) if same_kind else entry
    for key in entry.keys() & _NUMBERS:
        entry[key] = _checked(name, entry[key])
    if default.get("log") and entry.get("low", 0) > 0 and "step" not in entry:
        entry.setdefault("log", True)
    if isinstance(entry.get("choices"), list):
        entry["choices"] = [_checked(name, choice) for choice in entry["choices"]]
    if isinstance(default["prior"], str) and "low" in entry:
        raise InputError(f"search.{name}: give a list of choices, such as [{default['prior']}].")
    if isinstance(default["prior"], int) and entry.get("step") is not None:
        entry["step"] = _checked(name, entry["step"])
    if "prior" not in entry:
        entry["prior"] = _nearest(name, entry, default["prior"])
    return entry


def _checked(name: str, value: Any, section: str = "search") -> Any:
    if value is None:
        raise InputError(f"{section}.{name}: null is no value. Give a number or a name.")
    try:
        return getattr(Hyperparameters.parse({name: value}), name)
    except InputError as error:
        raise InputError(f"{section}.{error}") from None


def _nearest(name: str, entry: dict[str, Any], wanted: Any) -> Any:
    try:
        values = Space.parse({name: {k: v for k, v in entry.items() if k != "when"}}).dimensions[name].values
    except InputError as error:
        raise InputError(f"search.{error}") from None
    if values is None:
        return min(max(wanted, entry["low"]), entry["high"])
    if isinstance(wanted, str):
        return wanted if wanted in values else values[0]
    return min(values, key=lambda value: abs(value - wanted))


def _mixture(study: Study, shares: Mapping[str, float], sizes: Mapping[str, float]) -> dict[str, Any]:
    wish, names = study.search.get("mixture"), [source.name for source in study.data if source.weight != 0]
    if wish is not None and not isinstance(wish, bool):
        raise InputError(
            f"search.mixture: got {wish!r}. Give true or false; the sources' weights are the prior."
        )
    if (fixed := study.train.mixture) is not None:
        idle = {name for name in shares if not fixed.get(name)}
        if unknown := fixed.keys() - {*names, *idle}:
            raise InputError(
                f'train.mixture: no source in use is called "{min(unknown)}". They are: {", ".join(names)}.'
            )
        if not (total := sum(fixed.values())):
            raise InputError("train.mixture: every share is 0. Give at least one source a share.")
        total = 1 if math.isclose(total, 1) else total  # A replayed winner keeps its last digits.
        return {"mixture": {"choices": [{name: fixed.get(name, 0) / total for name in shares}]}}
    if len(names) > 1 and (wish or (wish is None and all(source.weight is None for source in study.data))):
        prior, proportional = ({name: values[name] for name in names} for values in (shares, sizes))
        return {"mixture": {"mixture": names, "prior": prior, "also": [proportional]}}
    return {"mixture": {"choices": [dict(shares)]}} if len(shares) > 1 else {}

"""A study's space: the defaults for its method and model, overridden by `search` and `train`."""

import math
from collections.abc import Mapping
from typing import Any

from tunestream.config.hyperparameters import Hyperparameters, Scale
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.search.space import Space
from tunestream.tasks import all_tasks, task_of


def space_for(study: Study, scale: Scale, shares: Mapping[str, float], sizes: Mapping[str, float]) -> Space:
    """Every tunable that applies. A fixed one has a single choice."""
    entries, fixed = task_of(study).default_space(scale), study.train.fixed
    for section, names in (("train", fixed), ("search", study.search)):
        for name in names:
            if name in fixed and section == "search":
                raise InputError(
                    f"{name} is fixed under train and searched under search. Keep one of the two."
                )
            if name not in entries and name != "mixture":
                applies = _where_it_applies(name)
                raise InputError(f"{section}.{name} has no effect here: it is for {applies}. Remove it.")
    entries |= {
        name: _overridden(name, entries[name], given)
        for name, given in study.search.items()
        if name in entries
    }
    entries |= {name: value for name, value in fixed.items() if name in entries}
    entries |= _mixture(study, shares, sizes)
    try:
        return Space.parse(entries)
    except InputError as error:
        raise InputError(f"search.{error}") from None


def _where_it_applies(name: str) -> str:
    tasks = [task.name for task in all_tasks() if name in task.default_space(Scale())]
    return "train.method=lora or qlora" if len(tasks) == len(all_tasks()) else f"task={' or '.join(tasks)}"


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
        entry = {key: value for key, value in default.items() if key != "prior" and same_kind} | entry
    for key in entry.keys() & {"low", "high", "prior"}:
        entry[key] = _checked(name, entry[key])
    if isinstance(entry.get("choices"), list):
        entry["choices"] = [_checked(name, choice) for choice in entry["choices"]]
    if isinstance(default["prior"], str) and "low" in entry:
        raise InputError(f"search.{name}: give a list of choices, such as [{default['prior']}].")
    if isinstance(default["prior"], int) and entry.get("step") is not None:
        entry["step"] = _checked(name, entry["step"])
    if "prior" not in entry:
        entry["prior"] = _nearest(name, entry, default["prior"])
    return entry


def _checked(name: str, value: Any) -> Any:
    if value is None:
        raise InputError(f"search.{name}: null is no value. Give a number or a name.")
    try:
        return getattr(Hyperparameters.parse({name: value}), name)
    except InputError as error:
        raise InputError(f"search.{error}") from None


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

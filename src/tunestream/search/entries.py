"""One entry of a space, as a user writes it, checked and turned into a dimension."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from tunestream.errors import InputError, suggest
from tunestream.search.dimensions import Choice, Dimension, Range, as_json, is_number
from tunestream.search.mixture import Mixture

_KEYS = {
    "mixture": ("mixture", "also", "prior", "when"),
    "choices": ("choices", "ordered", "prior", "when"),
    "low": ("low", "high", "log", "step", "prior", "when"),
}
_LISTS = (list, tuple, range, np.ndarray, set, frozenset)


def parse_entry(entry: Any) -> Dimension:
    entry = _as_mapping(entry)
    kind = next((kind for kind in _KEYS if kind in entry), "low")
    for key in entry:
        if key not in _KEYS[kind]:
            known = _KEYS[kind] if kind in entry else (*_KEYS[kind], "choices", "mixture")
            raise InputError(f'unknown key "{key}". {suggest(str(key), known)}')
    dimension = {"mixture": _mixture, "choices": _choice, "low": _range}[kind](entry)
    dimension.when = _conditions(entry.get("when", {}))
    if "prior" in entry and (entry["prior"] is not None or kind == "choices"):
        prior = _number(entry, "prior") if kind == "low" else entry["prior"]
        try:
            dimension.prior = dimension.check(prior)
        except InputError as error:
            raise InputError(f"bad prior: {error}") from None
    elif dimension.width == 0:
        dimension.prior = dimension.decode(np.empty(0))
    return dimension


def _as_mapping(entry: Any) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        return entry
    if isinstance(entry, tuple) and len(entry) == 2 and all(map(is_number, entry)):
        raise InputError(
            f'{entry} can be read in several ways. Write {{"low": {entry[0]}, "high": {entry[1]}}} '
            f"for a range, {list(entry)} for two choices, or [{entry}] for a fixed pair."
        )
    if any(kind.__module__ == "optuna.distributions" for kind in type(entry).__mro__):
        if hasattr(entry, "choices"):
            return {"choices": entry.choices, "ordered": False}
        return {"low": entry.low, "high": entry.high, "log": entry.log, "step": entry.step}
    return {"choices": entry if isinstance(entry, _LISTS) else [entry]}


def _number(entry: Mapping[str, Any], key: str) -> float:
    if key not in entry:
        raise InputError(f'"{key}" is missing. Give "low" and "high", or a list of choices.')
    value = entry[key]
    if isinstance(value, str):
        with suppress(ValueError):  # YAML 1.1 readers take 1e-5 for text.
            value = float(value)
    if not is_number(value):
        raise InputError(f'"{key}" is {entry[key]!r}. Give a finite number.')
    return int(value) if isinstance(value, Integral) else float(value)


def _flag(entry: Mapping[str, Any], key: str, default: bool) -> bool:
    value = default if entry.get(key) is None else entry[key]
    if not isinstance(value, bool):
        raise InputError(f'"{key}" is {value!r}. Give true or false.')
    return value


def _range(entry: Mapping[str, Any]) -> Dimension:
    low, high, log = _number(entry, "low"), _number(entry, "high"), _flag(entry, "log", False)
    step = None if entry.get("step") is None else _number(entry, "step")
    if low > high:
        raise InputError(f"low ({low}) is above high ({high}). Swap them.")
    if log and low <= 0:
        raise InputError(f"a log scale can't start at {low}. Give a low above 0, or leave out log.")
    if step is not None and step <= 0:
        raise InputError(f"the step is {step}. Give a step above 0.")
    if all(isinstance(number, int) for number in (low, high, step or 1)):
        step = step or 1
    else:
        low, high = float(low), float(high)
    if low == high:
        return Choice([low])
    if step and step > (high - low) * (1 + 1e-9):
        raise InputError(f"the step ({step}) is wider than the range from {low} to {high}. Make it smaller.")
    return Range(low, high, log, step)


def _choice(entry: Mapping[str, Any]) -> Dimension:
    given = entry["choices"]
    if not isinstance(given, _LISTS) or len(given) == 0:
        raise InputError(f"the choices are {given!r}. Give a list of at least one value.")
    if isinstance(given, set | frozenset):
        given = sorted(given, key=lambda choice: str(as_json(choice)))
    choices = _distinct([item.item() if isinstance(item, np.generic) else item for item in given])
    numbers = all(map(is_number, choices))
    # Where 1 stands beside 1.0, they mean different things, and are no neighbours.
    ordered = _flag(entry, "ordered", numbers and len(set(choices)) == len(choices)) and len(choices) > 1
    return Choice(sorted(choices) if numbers and ordered else choices, ordered)


def _distinct(choices: Sequence[Any]) -> list[Any]:
    def identity(choice: Any) -> Any:
        if isinstance(choice, list | tuple):
            return (type(choice), *map(identity, choice))
        return (type(choice), choice if isinstance(choice, str) or is_number(choice) else id(choice))

    return list({identity(choice): choice for choice in choices}.values())


def _mixture(entry: Mapping[str, Any]) -> Dimension:
    sources = entry["mixture"]
    if not isinstance(sources, list | tuple) or not all(isinstance(source, str) for source in sources):
        raise InputError(f'"mixture" is {sources!r}. Give a list of the names of its sources.')
    if len(sources) < 2 or len(set(sources)) < len(sources):
        raise InputError(f"a mixture needs two or more sources with different names, not {list(sources)}.")
    also = entry.get("also") or []
    mixture = Mixture(list(sources))
    mixture.also = [mixture.check(shares) for shares in (also if isinstance(also, list | tuple) else [also])]
    return mixture


def _conditions(when: Any) -> dict[str, list[Any]]:
    if not isinstance(when, Mapping):
        raise InputError(f'"when" is {when!r}. Name a parameter and its values: {{"optimizer": "sgd"}}')
    return {name: list(values) if isinstance(values, list) else [values] for name, values in when.items()}

"""What differs between the study in a folder and the one asked for."""

import json
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


def differences(stored: Any, given: Any, place: str = "") -> Iterator[str]:
    """One line for each dotted key whose JSON values differ."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            inner = f"{place}.{key}" if place else key
            yield from differences(stored.get(key, _ABSENT), given.get(key, _ABSENT), inner)
    elif stored != given and _spell(stored) != _spell(
        given
    ):  # NaN differs from itself, its spelling doesn't.
        yield f"{place}: was {_short(stored)}, now {_short(given)}"


def _spell(value: Any) -> str:
    return "not given" if value is _ABSENT else json.dumps(value, ensure_ascii=False)


def _short(value: Any) -> str:
    text = _spell(value)
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-75:]}"

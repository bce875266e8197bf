"""Subclasses of float and int that print as they were written in the data."""

import json
from collections.abc import Mapping
from typing import Any, Self

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class Spelled(float):
    """A number as it was typed: 1.10 stays 1.10, and 1e5 stays 1e5."""

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __repr__(self) -> str:
        return self.spelling

    def __reduce__(self) -> tuple[Any, ...]:
        return Spelled, (self.spelling,)


class ClassIndex(int):
    """The value of a `datasets.ClassLabel`, which prints as the name of its class."""

    name: str

    def __new__(cls, index: int, name: str) -> Self:
        number = super().__new__(cls, index)
        number.name = name
        return number

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassIndex, (int(self), self.name)


def named(index: Any, name: Any) -> Any:
    """A class, or a list of classes, with its name. One that has none is unlabelled."""
    if isinstance(name, list):
        return list(map(named, index, name))
    return None if name is None else ClassIndex(index, name)


def as_json(value: Any) -> str:
    """As `json.dumps` writes it, but numbers keep their spelling."""
    if isinstance(value, str):
        return _ENCODER.encode(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.spelling if isinstance(value, Spelled) else _ENCODER.encode(value)

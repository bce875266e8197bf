"""The kinds of parameter. Each maps its values to and from a few columns of numbers between 0 and 1."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tunestream.errors import InputError

Array = NDArray[np.float64]
NO_PRIOR: Final[Any] = ...  # None is a valid choice, so it can't stand for "not given".


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def as_json(value: Any) -> Any:
    """The value itself where JSON can hold it, or else a name that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str) or is_number(value):
        return value if not isinstance(value, Real) or isinstance(value, int | float) else float(value)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=str)
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def json_key(data: Any) -> str:
    """For comparing JSON data. Unlike `==`, it tells 1, 1.0 and True apart."""
    return json.dumps(data, sort_keys=True)


@dataclass(kw_only=True)
class Dimension(ABC):
    prior: Any = NO_PRIOR
    when: dict[str, list[Any]] = field(default_factory=dict)
    """It exists only where each of these other parameters has one of the listed values."""

    @property
    def width(self) -> int:
        return 1

    @property
    def values(self) -> Sequence[Any] | None:
        """All its values, or None where there are too many to list."""
        return None

    @abstractmethod
    def check(self, value: Any) -> Any:
        """The value as an objective gets it. Raises InputError where it is not allowed."""

    @abstractmethod
    def encode(self, value: Any) -> Sequence[float]: ...

    @abstractmethod
    def decode(self, columns: Array) -> Any: ...

    @abstractmethod
    def snap(self, columns: Array) -> Array:
        """Move each row to the nearest one that stands for a value."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    def is_among(self, value: Any, values: Sequence[Any]) -> bool:
        return value is not NO_PRIOR and self.encode(value) in map(self.encode, values)

    def spread(self, uniform: Array) -> Array:
        """Turn uniform random numbers into evenly spread values."""
        return self.snap(uniform)

    def move(self, columns: Array, scale: Array, rng: np.random.Generator) -> Array:
        """A random neighbour of each row; `scale` is about the share of the range that it may move."""
        return self.snap(columns + scale * rng.standard_normal(columns.shape))

    def features(self, columns: Array) -> Array:
        return columns

    def to_json(self, value: Any) -> Any:
        return as_json(value)


@dataclass
class Range(Dimension):
    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def integer(self) -> bool:
        return all(isinstance(number, Integral) for number in (self.low, self.high, self.step))

    @cached_property
    def values(self) -> Sequence[Any] | None:
        if self.step is None or self._last > 100_000:
            return None
        return [self._on_grid(index) for index in range(self._last + 1)]

    @cached_property
    def _last(self) -> int:
        return math.floor((self.high - self.low) / self.step + 1e-9) if self.step else 0

    @cached_property
    def _ends(self) -> tuple[float, float]:
        # Half a step more at each end gives the first and last values their fair share of draws.
        half = (self.step or 0) / 2
        high = self._on_grid(self._last) + half if self.step else self.high
        if self.log:
            return math.log(max(self.low - half, self.low / 2)), math.log(high)
        return self.low - half, high

    def _on_grid(self, index: int) -> float:
        value = self.low + index * (self.step or 0)
        return value if self.integer else round(float(f"{value:.12g}"), 12 - _magnitude(self.step or 1))

    def _to_unit(self, value: Any) -> Any:
        low, high = self._ends
        return ((np.log(value) if self.log else value) - low) / (high - low)

    def _from_unit(self, unit: Any) -> Any:
        low, high = self._ends
        value = low + unit * (high - low)
        return np.exp(value) if self.log else value

    def check(self, value: Any) -> float:
        if not is_number(value) or not self.low <= value <= self.high:
            raise InputError(f"{value!r} is not a number from {self.low} to {self.high}.")
        if self.step is None:
            return float(value)
        index = (value - self.low) / self.step
        if abs(index - round(index)) > 1e-6:
            hint = f" For fractions, write the bound as {self.high}.0." if self.integer else ""
            raise InputError(f"{value!r} is not {self.low} plus a multiple of {self.step}.{hint}")
        return self._on_grid(round(index))

    def nearest(self, value: float) -> float:
        if self.step:
            return self._on_grid(min(max(round((value - self.low) / self.step), 0), self._last))
        return float(min(max(value, self.low), self.high))

    def encode(self, value: Any) -> Sequence[float]:
        return [self._to_unit(value)]

    def decode(self, columns: Array) -> float:
        value = float(self._from_unit(columns[0]))
        if self.step:
            return self.nearest(value)
        # People read and retype these, so drop the digits that are far below the range's size.
        size = min(value, self.high - self.low) if self.log else self.high - self.low
        return self.nearest(round(value, 4 - _magnitude(size)))

    def snap(self, columns: Array) -> Array:
        columns = np.minimum(np.maximum(columns, 0), 1)
        if self.step:
            index = np.rint((self._from_unit(columns) - self.low) / self.step)
            columns = self._to_unit(self.low + np.minimum(np.maximum(index, 0), self._last) * self.step)
        return columns

    def describe(self) -> dict[str, Any]:
        entry = {"low": self.low, "high": self.high, "log": self.log}
        return entry if self.step is None else entry | {"step": self.step}


def _magnitude(number: float) -> int:
    return math.floor(math.log10(number))


@dataclass
class Choice(Dimension):
    """Ordered choices lie along one column. Others have a column each. A fixed value is a single choice."""

    choices: list[Any]
    ordered: bool = False

    @property
    def width(self) -> int:
        return 0 if len(self.choices) == 1 else 1 if self.ordered else len(self.choices)

    @property
    def values(self) -> Sequence[Any]:
        return self.choices

    @cached_property
    def labels(self) -> list[Any]:
        """The choices as JSON data. Two objects of one name, such as lambdas, get their positions too."""
        labels = [self._label(choice) for choice in self.choices]
        keys = [json_key(label) for label in labels]
        alike = len(set(keys)) < len(keys)
        return [
            f"{label} #{index + 1}" if alike and keys.count(keys[index]) > 1 else label
            for index, label in enumerate(labels)
        ]

    @property
    def has_namesakes(self) -> bool:
        return self.labels != list(map(self._label, self.choices))

    @cached_property
    def _lists(self) -> set[str]:
        return {json_key(as_json(choice)) for choice in self.choices if isinstance(choice, list)}

    def _label(self, value: Any) -> Any:
        """JSON has no tuples, so one that stands beside its list is spelled out."""
        label = as_json(value)
        return str(tuple(label)) if isinstance(value, tuple) and json_key(label) in self._lists else label

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {json_key(label): index for index, label in enumerate(self.labels)}

    def index(self, value: Any) -> int:
        """The position of a choice, given as itself or as its label. 1 finds 1.0 if there is no 1."""
        for index, choice in enumerate(self.choices):
            if choice is value:
                return index
        if (position := self._positions.get(json_key(self._label(value)))) is not None:
            return position
        for index, choice in enumerate(self.choices):
            if is_number(value) and is_number(choice) and choice == value:
                return index
        raise InputError(f"{value!r} is not among {self.labels}.")

    def check(self, value: Any) -> Any:
        return self.choices[self.index(value)]

    def encode(self, value: Any) -> Sequence[float]:
        if self.width == 1:
            return [(self.index(value) + 0.5) / len(self.choices)]
        index = self.index(value)
        return [float(column == index) for column in range(self.width)]

    def decode(self, columns: Array) -> Any:
        if self.width == 1:
            return self.choices[min(int(columns[0] * len(self.choices)), len(self.choices) - 1)]
        return self.choices[int(columns.argmax()) if self.width else 0]

    def snap(self, columns: Array) -> Array:
        count = len(self.choices)
        if self.width == 1:
            return np.asarray((np.clip(np.floor(columns * count), 0, count - 1) + 0.5) / count)
        if not self.width:
            return columns
        return np.asarray(columns.argmax(1)[:, None] == np.arange(count), float)

    def move(self, columns: Array, scale: Array, rng: np.random.Generator) -> Array:
        if self.width == 1:
            return super().move(columns, 1.5 * scale, rng)
        redrawn = rng.random((len(columns), 1)) < 2 * scale
        return np.where(redrawn, self.snap(rng.random(columns.shape)), columns)

    def features(self, columns: Array) -> Array:
        # Two unordered choices lie about as far apart as two random values of a range.
        return columns if self.ordered else 0.3 + 0.4 * columns

    def describe(self) -> dict[str, Any]:
        return {"choices": self.labels, "ordered": self.ordered}

    def to_json(self, value: Any) -> Any:
        return self.labels[self.index(value)]

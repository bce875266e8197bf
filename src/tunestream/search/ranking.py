"""Which of two results is the better one: the metric's direction, and the limits that a winner must keep."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from tunestream.errors import InputError, suggest

SortKey = tuple[bool, float]
"""Whether a result breaks a limit, and its loss. Lower is better."""


@dataclass(frozen=True)
class Requirement:
    """A bound on a value that trials record."""

    name: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, name: str, condition: Any) -> "Requirement":
        if isinstance(condition, str) and (parts := re.fullmatch(r"\s*([<>]=?)(.+)", condition)):
            with suppress(ValueError):
                if math.isfinite(bound := float(parts[2])):
                    return cls(name, parts[1], bound)
        raise InputError(
            f'require: got {condition!r} for {name}. Give <=, <, >= or > and a number, such as "<= 20".'
        )

    @property
    def condition(self) -> str:
        return f"{self.relation} {self.bound:.15g}"

    def __str__(self) -> str:
        return f"{self.name} {self.condition}"

    def excess(self, value: Any) -> float:
        """How far the value lies on the wrong side. What is no number lies infinitely far."""
        if not isinstance(value, Real) or math.isnan(value):
            return math.inf
        excess = float(value) - self.bound if "<" in self.relation else self.bound - float(value)
        return math.ulp(self.bound) if excess == 0 and "=" not in self.relation else excess


def parse_requirements(require: Any) -> tuple[Requirement, ...]:
    """From `{name: condition}`. A value that is bounded on both sides has a list of two conditions."""
    if not isinstance(require, Mapping):
        raise InputError(f'require: got {require!r}. Give a dict, such as {{"latency_ms": "<= 20"}}.')
    return tuple(
        Requirement.parse(str(name), condition)
        for name, given in sorted(require.items())
        for condition in (given if isinstance(given, list | tuple) else [given])
    )


@dataclass(frozen=True)
class Ranking:
    direction: str = "minimize"
    limits: Mapping[str, float] = field(default_factory=dict)
    """The highest value allowed for each of these records, such as the guard's loss."""
    require: tuple[Requirement, ...] = ()
    objectives: Mapping[str, str] = field(default_factory=dict)
    """Where they have names, the direction of each. The first is a trial's value, and all are records."""

    @classmethod
    def of(cls, direction: Any, require: Any) -> "Ranking":
        """`direction` is one, or a dict with one for each objective."""
        if not isinstance(direction, Mapping) or not direction:
            return cls(str(direction), require=parse_requirements(require))
        objectives = {str(name): cls(str(own)).direction for name, own in direction.items()}
        return cls(next(iter(objectives.values())), {}, parse_requirements(require), objectives)

    def __post_init__(self) -> None:
        if self.direction not in (directions := ("minimize", "maximize")):
            raise InputError(f"direction: got {self.direction!r}. {suggest(str(self.direction), directions)}")

    @property
    def maximizes(self) -> bool:
        return self.direction == "maximize"

    @property
    def better(self) -> str:
        return "higher" if self.maximizes else "lower"

    def loss(self, value: float) -> float:
        """The value, turned so that lower is better."""
        return -value if self.maximizes else value

    def gain(self, value: float, rival: float) -> float:
        """Positive where `value` is the better one."""
        return self.loss(rival) - self.loss(value)

    def losses(self, curve: Iterable[tuple[int, float | None]]) -> list[tuple[int, float]]:
        return [(step, self.loss(value)) for step, value in curve if value is not None]

    def other_losses(self, records: Mapping[str, Any]) -> tuple[float, ...]:
        """Those of the objectives after the first. NaN where one is not recorded."""
        values = ((records.get(name), way) for name, way in list(self.objectives.items())[1:])
        return tuple(Ranking(way).loss(v) if isinstance(v, int | float) else math.nan for v, way in values)

    def describe_require(self) -> dict[str, list[str]]:
        """As `parse_requirements` reads it."""
        return {r.name: [s.condition for s in self.require if s.name == r.name] for r in self.require}

    def constraints(self, records: Mapping[str, Any], *, paused: bool = False) -> dict[str, float]:
        """How far each record lies beyond its limit. As in Optuna, zero or less is feasible.

        A required value may be measured only at a run's end, so a `paused` trial may lack it.
        """
        return {
            name: Requirement(name, "<=", limit).excess(records.get(name))
            for name, limit in self.limits.items()
        } | {
            str(rule): 0.0 if paused and rule.name not in records else rule.excess(records.get(rule.name))
            for rule in self.require
        }

    def admits(self, records: Mapping[str, Any], *, paused: bool = False) -> bool:
        return all(excess <= 0 for excess in self.constraints(records, paused=paused).values())

    def sort_key(self, value: float, records: Mapping[str, Any], *, paused: bool = False) -> SortKey:
        return not self.admits(records, paused=paused), self.loss(value)

    def required(self, records: Mapping[str, Any]) -> dict[str, Any]:
        names = [*(rule.name for rule in self.require), *self.objectives]
        return {name: records[name] for name in names if name in records}

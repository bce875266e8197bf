"""Which of two results is the better one: the metric's direction, and the limits that a winner must keep."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunestream.errors import InputError, suggest

BEHIND_ALL = 1e9


@dataclass(frozen=True)
class Ranking:
    direction: str = "minimize"
    limits: Mapping[str, float] = field(default_factory=dict)
    """The highest value allowed for each of these records, such as the guard's loss."""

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

    def constraints(self, records: Mapping[str, Any]) -> dict[str, float]:
        """How far each record lies above its limit. As in Optuna, zero or less is feasible."""
        found = {name: math.nan if records.get(name) is None else records[name] for name in self.limits}
        return {
            name: math.inf if math.isnan(found[name]) else found[name] - limit
            for name, limit in self.limits.items()
        }

    def admits(self, records: Mapping[str, Any]) -> bool:
        return all(excess <= 0 for excess in self.constraints(records).values())

    def sort_key(self, value: float, records: Mapping[str, Any]) -> float:
        """The loss. One that breaks a limit sorts behind all that keep to it, and in order among its like."""
        return self.loss(value) + (0 if self.admits(records) else BEHIND_ALL)

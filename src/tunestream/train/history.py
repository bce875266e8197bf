"""A run's training loss, gradient norm, learning rate and task's statistics, thinned to a bounded size."""

from collections.abc import Mapping
from typing import Any

MOST_POINTS = 128


class History:
    """Each point is the mean over a stretch of updates. When it is full, the stretches double."""

    def __init__(self) -> None:
        self._stride = 1
        self._sums: list[list[float]] = []
        """Tokens at the stretch's end, its updates, and their sums of loss, norm, rate and the others."""
        self._others: list[str] = []

    def add(
        self, tokens: int, loss: float, norm: float, rate: float, others: Mapping[str, float] = {}
    ) -> None:
        if len(self._sums) == MOST_POINTS and self._sums[-1][1] == self._stride:
            pairs = zip(self._sums[0::2], self._sums[1::2], strict=True)
            self._sums, self._stride = [_joined(*pair) for pair in pairs], 2 * self._stride
        point, self._others = [tokens, 1, loss, norm, rate, *others.values()], list(others)
        is_open = self._sums and self._sums[-1][1] < self._stride
        self._sums.append(_joined(self._sums.pop(), point) if is_open else point)

    def points(self, last: int = MOST_POINTS) -> list[tuple[int, dict[str, float]]]:
        names = ("loss", "grad_norm", "learning_rate", *self._others)
        return [
            (
                int(tokens),
                {name: float(f"{total / count:.5g}") for name, total in zip(names, sums, strict=True)},
            )
            for tokens, count, *sums in self._sums[-last:]
        ]

    def last(self, name: str, updates: int) -> list[float]:
        """The means of the points that cover the last `updates`. A shorter run has none."""
        points = self.points(wanted := -(-updates // self._stride) + 1)
        return [means[name] for _, means in points] if len(points) == wanted else []

    def state_dict(self) -> dict[str, Any]:
        return {"stride": self._stride, "sums": list(self._sums), "others": self._others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stride, self._sums = state["stride"], list(state["sums"])
        self._others = state.get("others", [])


def _joined(earlier: list[float], later: list[float]) -> list[float]:
    return [later[0], *(a + b for a, b in zip(earlier[1:], later[1:], strict=True))]

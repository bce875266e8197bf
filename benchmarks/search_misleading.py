"""Made-up curves whose early scores mislead, as tasks for regret.py. `t` is the share of the run."""

import math

import numpy as np


def diverging(edge, when, value):
    """A higher `x` is better, as a higher rate is, until the run breaks down late."""
    return lambda x, t: value if x > edge and t > when else 1 - x / 2 + 1 / (1 + 10 * t)


DIVERGING = [
    diverging(0.7, 0.67, math.nan),
    diverging(0.55, 0.4, math.nan),
    diverging(0.8, 0.9, 4.0),
    diverging(0.9, 0.55, 2.5),
    diverging(0.65, 0.25, 10.0),
]
CROSSING = [
    lambda x, t: 1 + math.exp(-8 * 10 ** (2 * x - 1) * t) + 0.15 * max(0, 10 ** (2 * x - 1) * t - 0.5),
    lambda x, t: (1 - t) * (2 - x) + 0.9 * t * (x - 0.15) ** 2,
    lambda x, t: x / 2 + 2 * math.exp(-t * (2 + 30 * x * x)),
    lambda x, t: (x - 0.3) ** 2 * math.tanh(8 * (t - 0.6)) + 1 / (1 + 5 * t),
]


def misleading_suites(regret) -> dict[str, list]:
    class Curve(regret.Task):
        steps = 50

        def __init__(self, curve) -> None:
            self.curve, self.space = curve, {name: {"low": 0.0, "high": 1.0} for name in "xyz"}
            points = np.random.default_rng(0).random((3000, 3))
            finals = [self.value(regret.decode(self.space, point), self.steps) for point in points]
            self.finals = np.nan_to_num(finals, nan=1e9)

        def value(self, params: dict, step: int) -> float:
            others = (params["y"] - 0.4) ** 2 + (params["z"] - 0.4) ** 2
            return self.curve(params["x"], step / self.steps) + 0.1 * others

    return {"diverging": list(map(Curve, DIVERGING)), "crossing": list(map(Curve, CROSSING))}

"""The recorded LoRA runs of nmtlc, as tasks for regret.py."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

STEPS = 20
SPACE = {
    "lr": {"low": 2e-5, "high": 2e-4, "log": True},
    "batch_size": {"low": 16, "high": 64, "log": True},
    "rank": {"low": 2, "high": 64, "log": True},
}


def lora_suites(regret, path: Path) -> dict[str, list]:
    """One task for each model. As in TaskSet, a configuration gets the nearest recorded run.

    The runs were stopped early, after 7 to 28 evaluations, so each is stretched to STEPS. Most overfit.
    `lora-last` scores a step by its own loss; `lora-best` by the best so far, as early stopping would.
    """

    class Lora(regret.Task):
        steps, space = STEPS, SPACE

        def __init__(self, rows: list[dict], score) -> None:
            self.points = np.array([regret.encode(SPACE, row) for row in rows])
            self.curves = np.array([stretch(score(row["loss"])) for row in rows])
            self.finals = self.curves[:, -1]

        def value(self, params: dict, step: int) -> float:
            nearest = ((self.points - regret.encode(SPACE, params)) ** 2).sum(1).argmin()
            return float(self.curves[nearest, step - 1])

    scores = {"lora-last": np.array, "lora-best": np.minimum.accumulate}
    return {name: [Lora(rows, score) for rows in by_model(path)] for name, score in scores.items()}


def stretch(curve: np.ndarray) -> np.ndarray:
    return np.interp(np.linspace(0, len(curve) - 1, STEPS), np.arange(len(curve)), curve)


def by_model(path: Path) -> list[list[dict]]:
    """Two of the models have the same family and width. Their runs are told apart by their order."""
    models, seen = defaultdict(list), defaultdict(int)
    for row in pq.read_table(path).to_pylist():
        model = (row["family"], row["hidden"])
        run = (*model, *(row[name] for name in SPACE))
        models[*model, seen[run]].append(row)
        seen[run] += 1
    return list(models.values())

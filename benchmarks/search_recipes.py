"""The runs of recipes.jsonl, as tasks for regret.py."""

import numpy as np
from commands import read_rows
from recipes import CENTRE, JOBS, TABLE

STEPS = 20
CHANGED = {"batch_size": np.log, "lora_rank": np.log, "adam_beta1": np.asarray}


def recipe_tasks(regret) -> list:
    """A task for each job. Runs differ from a centre in one setting, so the settings' effects are added.

    Between recorded values, and between recorded points of a curve, the loss is interpolated.
    """

    class Job(regret.Task):
        steps = STEPS

        def __init__(self, job: str) -> None:
            epochs, rates, _ = JOBS[job]
            centre = CENTRE | {"learning_rate": rates[0], "epochs": epochs}
            marks = np.log(epochs * np.arange(1, STEPS + 1) / STEPS)
            rows = [row for row in read_rows(TABLE) if row["job"] == job]
            self.lines, self.space = {}, {}
            for name, scale in ({"learning_rate": np.log} | CHANGED).items():
                along = [row for row in rows if row["run"] | {name: centre[name]} == centre]
                along.sort(key=lambda row: row["run"][name])
                values = [row["run"][name] for row in along]
                curves = np.array([curve_at(marks, row["curve"]) for row in along])
                self.centre = curves[values.index(centre[name])]
                self.lines[name] = scale, scale(values), curves - self.centre
                self.space[name] = {"low": values[0], "high": values[-1], "log": scale is np.log}
            units = np.random.default_rng(0).random((2000, len(self.space)))
            self.finals = np.array([self.value(regret.decode(self.space, unit), STEPS) for unit in units])

        def value(self, params: dict, step: int) -> float:
            effects = (
                np.interp(scale(params[name]), values, changes[:, step - 1])
                for name, (scale, values, changes) in self.lines.items()
            )
            return float(self.centre[step - 1] + sum(effects))

    return [Job(job) for job in JOBS]


def curve_at(marks: np.ndarray, curve: list) -> np.ndarray:
    epochs, losses = np.array(curve).T
    return np.interp(marks, np.log(epochs), losses)

"""The objective of the study in f06032d/tune. A stored study rests on it, so never change what it does."""

import tunestream

STEPS = 20


def loss(progress):
    return 1 + abs(progress - 10) / 10


def objective(trial):
    state = {"progress": 0.0}
    for _ in trial.steps(state=state):
        state["progress"] += trial.params["rate"]
    trial.record(progress=state["progress"])
    return loss(state["progress"])


def tune_keeping_the_best(folder, budget):
    space = {"rate": {"low": 0.8, "high": 3.0, "prior": 1.1}}
    return tunestream.tune(objective, space, steps=STEPS, budget=budget, keep="best", out=folder / "tune")

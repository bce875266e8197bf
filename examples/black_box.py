"""A function that runs in one piece: with steps=1 it needn't call `trial.steps()`."""

import tunestream


def objective(trial):
    x, y = trial.params["x"], trial.params["y"]
    return (x - 1) ** 2 + (y + 2) ** 2


space = {"x": {"low": -5.0, "high": 5.0}, "y": {"low": -5.0, "high": 5.0}}

if __name__ == "__main__":
    result = tunestream.tune(objective, space, steps=1, budget="40x")
    print(result)

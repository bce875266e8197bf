"""LightGBM on the UCI table of students' dropout. A step is a boosting round.

python boosting.py students.csv
"""

import sys

import lightgbm
import numpy as np

import tunestream

CLASSES = ["Dropout", "Enrolled", "Graduate"]
FIXED = {"objective": "multiclass", "num_class": len(CLASSES), "force_col_wise": True, "verbose": -1}


def arrays(rows):
    return np.column_stack([rows[name] for name in rows if name != "Target"]), rows["Target"].numpy()


def losses(booster, rows):
    inputs, labels = arrays(rows)
    return -np.log(booster.predict(inputs)[np.arange(len(labels)), labels])


def objective(trial):
    table, state = lightgbm.Dataset(*arrays(next(trial.data.batches(trial.training_rows)))), {"booster": None}
    for step in trial.steps(state=state):
        if step == trial.start:
            options = {"init_model": state["booster"], "keep_training_booster": True}
            state["booster"] = lightgbm.train(FIXED | trial.params, table, 1, **options)
        else:
            state["booster"].update()
    return losses(state["booster"], trial.held_out[:])


space = {
    "learning_rate": {"low": 0.01, "high": 0.5, "log": True, "prior": 0.1},
    "num_leaves": {"low": 2, "high": 64, "log": True, "prior": 31},
    "min_data_in_leaf": {"low": 5, "high": 200, "log": True, "prior": 20},
}

if __name__ == "__main__":
    data = {"path": sys.argv[1], "load": {"features": {"Target": CLASSES}}}
    result = tunestream.tune(objective, space, steps=100, budget="8x", data=data, keep="best")
    result.restore(state=(state := {}))
    print(result)

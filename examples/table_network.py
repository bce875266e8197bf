"""A network on the UCI table of students' dropout. The mixture of several files is searched.

python table_network.py ours.csv theirs.csv
"""

import sys

import torch
from torch import nn

import tunestream

CLASSES = ["Dropout", "Enrolled", "Graduate"]


def encode(row):
    label = CLASSES.index(row.pop("Target"))
    return {"inputs": [float(row[name]) for name in sorted(row)], "label": label}


def build(width):
    scale = nn.BatchNorm1d(36, momentum=None)  # A moving average lags, so short runs would score at random.
    return nn.Sequential(scale, nn.Linear(36, width), nn.ReLU(), nn.Linear(width, len(CLASSES)))


def losses(model, rows):
    return nn.functional.cross_entropy(model(rows["inputs"]), rows["label"], reduction="none")


def objective(trial):
    model = build(trial.params["width"])
    optimizer = torch.optim.AdamW(model.parameters(), trial.params["lr"], weight_decay=trial.params["decay"])
    for _, batch in zip(trial.steps(model=model, optimizer=optimizer), trial.data.batches(64), strict=False):
        losses(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses(model.eval(), trial.held_out[:])


space = {
    "lr": {"low": 1e-4, "high": 0.1, "log": True, "prior": 1e-3},
    "decay": {"low": 1e-3, "high": 3.0, "log": True, "prior": 0.01},
    "width": {"choices": [16, 64, 256], "prior": 64},
}

if __name__ == "__main__":
    data = [{"path": path, "transform": encode} for path in sys.argv[1:]]
    result = tunestream.tune(objective, space, steps=200, budget="8x", data=data)
    result.restore(model=(model := build(result.best.params["width"])))
    print(result)

"""A convolutional network with augmentation, on a folder or zip with a folder for each of ten classes.

python image_folder.py train.zip test.zip
"""

import sys

import torch
from torch import nn

import tunestream


def resize(row):  # It runs once, and is cached.
    return row | {"image": row["image"].convert("L").resize((20, 20))}


def shift(row, rng):  # It runs in each epoch, on training rows only.
    return row | {"image": row["image"].rotate(0, translate=tuple(rng.integers(-1, 2, size=2)))}


def build(channels):
    layers = [nn.Conv2d(1, channels, 5), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * channels, 10))


def losses(model, rows):
    return nn.functional.cross_entropy(model(rows["image"] / 255), rows["label"], reduction="none")


def objective(trial):
    model = build(trial.params["channels"])
    optimizer = torch.optim.AdamW(model.parameters(), trial.params["lr"], weight_decay=trial.params["decay"])
    for _, batch in zip(trial.steps(model=model, optimizer=optimizer), trial.data.batches(32), strict=False):
        losses(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses(model.eval(), trial.held_out[:])


space = {
    "lr": {"low": 1e-4, "high": 0.1, "log": True, "prior": 1e-3},
    "decay": {"low": 1e-3, "high": 3.0, "log": True, "prior": 0.01},
    "channels": {"choices": [4, 8, 16, 32], "prior": 8},
}

if __name__ == "__main__":
    data = {"path": sys.argv[1], "transform": resize, "augment": shift}
    result = tunestream.tune(objective, space, steps=100, budget="6x", data=data, test=sys.argv[2])
    result.restore(model=(model := build(result.best.params["channels"])))
    print(result)

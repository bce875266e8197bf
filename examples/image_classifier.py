"""A convolutional network in plain PyTorch, on scikit-learn's 8x8 digits. It needs torchdata."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tunestream

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)


def build(channels):
    return nn.Sequential(
        nn.Conv2d(1, channels, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(36 * channels, 10)
    )


def endless(loader):
    while True:
        yield from loader


def objective(trial):
    model = build(trial.params["channels"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.params["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.total_steps)
    loader = StatefulDataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True)
    steps = trial.steps(model=model, optimizer=optimizer, schedule=schedule, loader=loader)
    for _, (inputs, targets) in zip(steps, endless(loader), strict=False):
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = model.eval()(images[1400:])
    trial.record(accuracy=(logits.argmax(1) == labels[1400:]).float().mean())
    return nn.functional.cross_entropy(logits, labels[1400:])


space = {
    "lr": {"low": 1e-4, "high": 0.3, "log": True, "prior": 1e-3},
    "channels": {"choices": [4, 8, 16, 32], "prior": 8},
}

if __name__ == "__main__":
    result = tunestream.tune(objective, space, steps=100, budget="6x")
    model = build(result.best.params["channels"])
    result.restore(model=model)
    print(result)

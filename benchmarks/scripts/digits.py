"""An ordinary training script: scikit-learn's MLP on shifted copies of its digits, for 10 epochs."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--alpha", type=float, default=1e-4)
parser.add_argument("--noise", type=float, default=0.0)
options = parser.parse_args()

rng, digits = np.random.default_rng(0), load_digits()
images, labels = np.float32(digits.images / 16), digits.target
shifts = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]
inputs = np.concatenate([np.roll(images[:1200], shift, (1, 2)) for shift in shifts]).reshape(-1, 64)
model = MLPClassifier(
    (256, 128), solver="sgd", batch_size=32, random_state=0,
    learning_rate_init=options.lr, momentum=options.momentum, alpha=options.alpha,
)  # fmt: skip
for epoch in range(1, 11):
    noisy = inputs + options.noise * rng.standard_normal(inputs.shape, np.float32)
    model.partial_fit(noisy, np.tile(labels[:1200], len(shifts)), classes=range(10))
    loss = log_loss(labels[1200:], model.predict_proba(images[1200:].reshape(-1, 64)))
    print(f"epoch {epoch} val_loss: {loss:.5f}")

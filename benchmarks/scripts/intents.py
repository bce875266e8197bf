"""An ordinary training script: a bag-of-words classifier in NumPy on Banking77, for 20 epochs."""

import argparse
import csv
import re

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("data", help="Banking77's training file, with the columns text and category.")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--weight-decay", type=float, default=0.01)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--word-dropout", type=float, default=0.0)
parser.add_argument("--init", type=float, default=0.1, help="The scale of the first embeddings.")
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()

with open(options.data, newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
rng, words, classes = np.random.default_rng(0), {}, {}
texts = [[words.setdefault(w, len(words)) for w in re.findall(r"\w+", row["text"].lower())] for row in rows]
labels = np.array([classes.setdefault(row["category"], len(classes)) for row in rows])
bags = np.zeros((len(rows), len(words)), bool)
for bag, text in zip(bags, texts, strict=True):
    bag[text] = True
validation, training = np.split(rng.permutation(len(rows)), [2000])

shapes = ((len(words), options.width), options.init), ((options.width, len(classes)), 0.1)
weights = embedding, head = [scale * rng.standard_normal(shape, np.float32) for shape, scale in shapes]
means, squares = ([np.zeros_like(weight) for weight in weights] for _ in range(2))


def drop(values, share):
    return values * (rng.random(values.shape, np.float32) >= share) / np.float32(1 - share)


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


updates = 0
for epoch in range(20):
    rate = options.lr * float(1 + np.cos(np.pi * epoch / 20)) / 2
    for batch in np.array_split(rng.permutation(training), 100):
        seen = np.flatnonzero(bags[batch].any(0))
        inputs = drop(np.float32(bags[batch][:, seen]), options.word_dropout)
        before = inputs @ embedding[seen]
        gate = drop(np.float32(before > 0), options.dropout)
        error = np.exp(log_softmax(before * gate @ head))
        error[np.arange(len(batch)), labels[batch]] -= 1
        gradients = np.zeros_like(embedding), (before * gate).T @ error
        gradients[0][seen] = inputs.T @ (error @ head.T * gate)
        updates += 1
        for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):  # AdamW.
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            step = mean / (1 - 0.9**updates) / (np.sqrt(square / (1 - 0.999**updates)) + 1e-8)
            weight -= rate * (step + options.weight_decay * weight)
    scores = log_softmax(np.maximum(np.float32(bags[validation]) @ embedding, 0) @ head)
    loss, right = -scores[np.arange(2000), labels[validation]].mean(), scores.argmax(1) == labels[validation]
    print(f"epoch {epoch + 1} val_loss: {loss:.5f} accuracy: {right.mean():.4f}")

"""Small pieces for tests of the training layer."""

import copy
from types import SimpleNamespace

import numpy as np
import torch

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.load import load_study
from tunestream.tasks import task_of
from tunestream.text.examples import Example, Tokens
from tunestream.train.weights import Weights

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def network_for(folder, labels=(), task="sft", device="cpu", **train):
    study = {
        "model": folder,
        "data": "unused.jsonl",
        "task": "classify" if labels else task,
        "device": device,
    }
    study = load_study(study | {"train": {"dtype": "float32", "max_length": 128} | train})
    return task_of(study).load_model(study, {"labels": list(labels), "classes": list(labels)}, "float32")


def save(kind, weights, tokenizer, folder):
    folder.mkdir()
    kind(weights.base, SimpleNamespace(tokenizer=copy.deepcopy(tokenizer), max_length=128)).save(
        weights, folder
    )


def random_examples(count, seed=0, pairs=False, labels=(), opening=10):
    """All open with the same tokens, as under a system prompt. Some have two trained runs."""
    rng = np.random.default_rng(seed)

    def draw(low, high):
        return rng.integers(3, 384, rng.integers(low, high))

    def answered(prompt):
        ids = np.concatenate([prompt, draw(4, 50)]).astype(np.int32)
        trained = np.arange(len(ids)) >= len(prompt)
        if not pairs and len(ids) % 2:
            trained[[len(prompt) + 1, -1]] = False
        return Tokens(ids, trained)

    prompts = [np.concatenate([np.arange(5, 5 + opening), draw(2, 50)]) for _ in range(count)]
    return [
        Example(
            "rows",
            answered(p),
            i,
            answered(p) if pairs else None,
            labels[i % len(labels)] if labels else None,
        )
        for i, p in enumerate(prompts)
    ]


def shaken(network, **recipe):
    """Weights to enter, as after some training: an adapter at zero would hide half of its gradient."""
    weights = Weights(network, Hyperparameters(**{"learning_rate": 1e-3, "lora_rank": 4} | recipe), seed=0)
    generator = torch.Generator().manual_seed(1)
    for adapter in weights.adapters.values():
        adapter.up.data.copy_(torch.randn(adapter.up.shape, generator=generator) * 0.02)
    return weights


def gradients(weights):
    """By the names that peft and transformers use."""
    found = {name: weight.grad for name, weight in weights.base.direct.items()}
    for name, adapter in weights.adapters.items():
        found[f"base_model.model.{name}.lora_A.default.weight"] = adapter.down.grad
        found[f"base_model.model.{name}.lora_B.default.weight"] = adapter.up.grad
        if hasattr(adapter, "magnitude"):
            found[f"base_model.model.{name}.lora_magnitude_vector.default.weight"] = adapter.magnitude.grad
    return {name: grad.detach().cpu().clone() for name, grad in found.items() if grad is not None}


def padded(sequences):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], True, value)

    return {
        "input_ids": pad([tokens.ids for tokens in sequences], 0),
        "attention_mask": pad([np.ones(len(tokens)) for tokens in sequences], 0),
        "labels": pad([tokens.labels() for tokens in sequences], -100),
    }


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    largest = max(float(grad.abs().max()) for grad in theirs.values())
    assert largest > 0
    for name, grad in theirs.items():
        torch.testing.assert_close(ours[name], grad, rtol=10 * tolerance, atol=tolerance * largest, msg=name)


def gradients_of(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


class Cycle:
    """The least stream that the loop accepts."""

    def __init__(self, examples):
        self.examples, self.position = examples, 0

    def peek(self):
        return self.examples[self.position % len(self.examples)]

    def __next__(self):
        example = self.peek()
        self.position += 1
        return example

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

"""Studies and scores to report on, made without a model."""

import math

import numpy as np

import tunestream
from tunestream.train.scores import Scores

SPACE = {
    "lr": {"low": 1e-5, "high": 1e-1, "log": True, "prior": 1e-4},
    "width": {"choices": [32, 64, 128, 256], "ordered": True, "prior": 64},
    "kind": {"choices": ["relu", "gelu"], "prior": "relu"},
    "layers": 2,
}


def learning_curve(trial):
    """Best at a learning rate of 1e-3, and diverging above 3e-2. `kind` has no effect."""
    done = max(trial.steps(), default=0) + 1
    if trial.params["lr"] > 3e-2:
        return math.nan
    distance = (math.log10(trial.params["lr"]) + 3) ** 2
    return 1 + 0.3 * distance + 0.05 * abs(math.log2(trial.params["width"] / 128)) + done**-0.5


def tuned(out=None, objective=learning_curve, space=SPACE, **options):
    return tunestream.tune(objective, space, out=out, **{"steps": 30, "budget": "8x"} | options)


def scores(by_source, *, tokens=None, groups=None, metric="loss", weights=None):
    """From each example's value: a list, or lists by source. By default every example is its own group."""
    by_source = by_source if isinstance(by_source, dict) else {"data": by_source}
    counts, numbered, first = {}, {}, 0
    for name, values in by_source.items():
        lengths = np.ones(len(values)) if tokens is None else np.asarray(tokens[name], float)
        counts[name] = np.column_stack([np.asarray(values, float) * lengths, lengths])
        own = np.arange(first, first + len(values)) if groups is None else groups[name]
        numbered[name], first = np.asarray(own, np.uint64), first + len(values)
    return Scores(metric, counts, numbered, weights or dict.fromkeys(by_source, 1.0))

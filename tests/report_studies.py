"""Studies and scores to report on, most of them made without a model."""

import math

import numpy as np
from tiny import colour_rows, write_jsonl

import tunestream
from tunestream.search.space import Space
from tunestream.store.database import SegmentResult
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Description, Setup
from tunestream.tasks.sft import Supervised
from tunestream.train.scores import Formula, Scores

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
    return tunestream.tune(objective, space, out=out, **{"steps": 10, "budget": "4x"} | options)


def scores(by_source, *, tokens=None, groups=None, metric="loss", weights=None):
    """From each example's value: a list, or lists by source. By default every example is its own group."""
    by_source = by_source if isinstance(by_source, dict) else {"data": by_source}
    counts, numbered, first = {}, {}, 0
    for name, values in by_source.items():
        lengths = np.ones(len(values)) if tokens is None else np.asarray(tokens[name], float)
        counts[name] = np.column_stack([np.asarray(values, float) * lengths, lengths])
        own = np.arange(first, first + len(values)) if groups is None else groups[name]
        numbered[name], first = np.asarray(own, np.uint64), first + len(values)
    return Scores(
        Supervised.metrics.get(metric, Formula("maximize")),
        counts,
        numbered,
        weights or dict.fromkeys(by_source, 1.0),
    )


MARKUP = '</script><img src=x onerror="alert(1)"><a href="page.html">%{x}</a> &amp; [bold]*'
SUMS = [{"prompt": f"{MARKUP} {i} plus 1?", "completion": f"<b>{i + 1}</b>"} for i in range(40)]
TEST_ROWS = colour_rows(12, seed=1)


def fine_tuned(folder, model, *, train=None, **keys):
    """A study of a tiny model, with markup in the name and the rows of one source."""
    data = [
        {"path": str(write_jsonl(folder / "colours.jsonl", colour_rows(60)))},
        {"path": str(write_jsonl(folder / "sums.jsonl", SUMS)), "name": "<i>sums</i>"},
    ]
    study = {"model": str(model), "data": data, "out": str(folder / "study"), "budget": "1x"}
    return tunestream.run(study | {"train": {"length": "1500 tokens"} | (train or {})} | keys, progress=False)


SETUP = Setup(
    model="m", revision=None, method="lora", device="cpu", dtype="float32", packed=True, checkpointing=False,
    micro_batch_tokens=512, length=200_000, epoch_tokens=200_000, max_length=512, labels=[],
    validation_examples=100, test_examples=100,
)  # fmt: skip


def scripted(curves, *, steps=100, direction="minimize", space=None, params=None, out=None, metric=None):
    """A finished study with these curves, {step: value}, one for each trial. Trial 0 is the default."""
    space = Space.parse(space or {"lr": {"low": 1e-5, "high": 1e-1, "log": True, "prior": 1e-3}})
    with StudyFolder(out) as folder:
        folder.agree({"space": space.describe(), "steps": steps, "direction": direction})
        for number, curve in enumerate(curves):
            for start, (stop, value) in zip([0, *curve], curve.items(), strict=False):
                state = "diverged" if value is None else "finished" if stop == steps else "paused"
                folder.database.start(number, params[number] if params else space.default(), start, stop)
                folder.database.end(SegmentResult(number, start, stop, state, value, stop - start, 1, 1, 1))
        ends = {n: curve[steps] for n, curve in enumerate(curves) if curve.get(steps) is not None}
        best = (min if direction == "minimize" else max)(ends, key=ends.get, default=None)
        facts = folder.facts
        facts.default, facts.best, facts.ended, facts.budget = 0, best, True, "10x"
        if metric:
            facts.description = Description(
                metric=metric, task="sft", study={}, setup=SETUP, sources=[], versions={}
            )
        return folder.write_result()

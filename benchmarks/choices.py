"""Record real runs that each differ from the default in one choice: the table behind the default space.

usage: choices.py DATA [JOB[:CHOICE,...] ...]      record what choices.jsonl lacks
       choices.py                                  print the table

A run goes on while its validation loss falls. For dpo that is DPO's own loss, at a beta of 0.1.
"""

import json
import math
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from commands import read_rows
from jobs import study_of

TABLE = Path(__file__).with_suffix(".jsonl")
# What each changes. `rate` and `batch` multiply the default's, and the other lower-case keys are tunables.
CHOICES = {
    "default": {},
    "output": {"output_layer_rate": 1.0},
    "rate*3": {"rate": 3},
    "rate/3": {"rate": 1 / 3},
    "output/4": {"output_layer_rate": 0.25},
    "output*3": {"output_layer_rate": 3.0},
    "batch*4": {"batch": 4, "rate": 2},
    "dropout": {"lora_dropout": 0.2},
    "decay": {"weight_decay": 3.0},
    "noise": {"NOISE": 5},
    "prompt": {"PROMPT": True},
    "embeddings": {"EMBEDDINGS": 0.25},
    "full": {"METHOD": "full"},
}
MORE = {
    "own-dropout": {"OWN_DROPOUT": True},
    "rate*10": {"rate": 10},
}
MOST_EPOCHS = 6


def applies(change, task):
    is_for_text = "output_layer_rate" in change or "PROMPT" in change
    return not (task == "classify" and is_for_text) and not (task == "dpo" and "PROMPT" in change)


def alter(context, run, change, stack):
    """The choices that the product does not offer."""
    import torch

    from tunestream.train.optimizers import Optimizer

    task, embeddings = context.task, context.base.model.get_input_embeddings()
    if "NOISE" in change:  # NEFTune (Jain et al., 2023).
        size = change["NOISE"] / math.sqrt(context.sizes.example_tokens * context.base.width)
        stack.enter_context(
            embeddings.register_forward_hook(
                lambda _, __, x: x + size * (2 * torch.rand_like(x) - 1) if torch.is_grad_enabled() else x
            )
        )
    if "PROMPT" in change:

        def backward(batch, *arguments):
            whole = [replace(e, tokens=replace(e.tokens, trained=np.arange(len(e)) > 0)) for e in batch]
            return type(task).backward(task, whole, *arguments)

        task.backward = backward
        stack.callback(delattr, task, "backward")
    if "OWN_DROPOUT" in change:  # The opposite of what the task does.
        task.uses_dropout = lambda hparams: not type(task).uses_dropout(task, hparams)
        stack.callback(delattr, task, "uses_dropout")
    if "EMBEDDINGS" in change:
        groups = run.weights.groups()
        for group in groups:
            group["params"] = [(name, w) for name, w in group["params"] if w is not embeddings.weight]
        own = {"params": [("embeddings", embeddings.weight)], "rate": change["EMBEDDINGS"], "weight_decay": 0}
        run._optimizer = Optimizer([*groups, own], run.weights.hparams)


def loss_of(context, weights, split):
    if context.study.task != "dpo":
        return context.score(context.held_out(split), weights).value
    task, outputs = context.task, context.outputs(context.held_out(split), weights)
    margins = outputs.of(task.margins, lambda batch: task.before_loss(batch, weights))
    return float(np.logaddexp(0, -0.1 * margins).mean())


def record(prepared, change):
    context, params = prepared.context, prepared.plan.space.default() | {"output_layer_rate": 0.0}
    params |= {key: value for key, value in change.items() if key.islower()}
    params["learning_rate"] *= params.pop("rate", 1)
    params["batch_size"] *= params.pop("batch", 1)
    epoch, curve, began = context.sizes.epoch_tokens, [], time.process_time()
    if "METHOD" in change:
        params |= {"schedule": "constant", "weight_averaging": 0.25}
    with context.training(params, epoch, seed=0) as (run, _), ExitStack() as stack:
        alter(context, run, change, stack)
        for mark in [0.25, *range(1, MOST_EPOCHS + 1)]:
            list(run.updates_until(int(mark * epoch)))
            with run.weights.replaced_by(run.average):
                loss = math.inf if run.diverged else loss_of(context, run.weights, "validation")
            gain = min((earlier for _, earlier in curve), default=math.inf) - loss
            curve.append([mark, round(loss, 4)] if math.isfinite(loss) else [mark, None])
            if mark >= 1 and not gain > 0.003:
                break
    return {
        "learning_rate": params["learning_rate"],
        "curve": curve,
        "cpu": round(time.process_time() - began),
    }


def prepared_for(keys, change, stack):
    from tunestream.config.load import load_study
    from tunestream.finetune.context import TrainingContext
    from tunestream.finetune.preparation import open_context, prepare, read_data
    from tunestream.store.folder import StudyFolder

    study = load_study(
        keys | {"device": "cpu", "budget": "1x", "train": {"method": change.get("METHOD", "lora")}}
    )
    folder = stack.enter_context(StudyFolder(None, plain=True))
    context = stack.enter_context(closing(open_context(study, folder, TrainingContext)))
    read_data(context, folder)()
    prepared = prepare(context, folder, timed=False)
    if "EMBEDDINGS" in change:
        context.base._train_directly({"embeddings": context.base.model.get_input_embeddings().weight})
    return prepared


def main(data, *jobs):
    from tunestream.train.device import tuned_cpu

    for job, _, names in (job.partition(":") for job in jobs):
        done = {row["choice"] for row in read_rows(TABLE) if row["job"] == job}
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack, tuned_cpu():
            keys, loaded = study_of(job, data, scratch), {}
            for name in names.split(",") if names else CHOICES:
                if name not in done and applies(change := (CHOICES | MORE)[name], keys["task"]):
                    if (kind := (change.get("METHOD"), "EMBEDDINGS" in change)) not in loaded:
                        loaded[kind] = prepared_for(keys, change, stack)
                    line = json.dumps({"job": job, "choice": name, **record(loaded[kind], change)})
                    with TABLE.open("a") as file:
                        print(line, file=file)


def best_losses():
    """By job and choice."""
    import pandas

    runs = pandas.DataFrame(read_rows(TABLE))
    runs["loss"] = [min(loss or math.inf for _, loss in curve) for curve in runs.curve]
    return runs.pivot_table("loss", "choice", "job", sort=False)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        losses = best_losses()
        print((losses - losses.loc["default"]).round(3).T.to_string(na_rep=""))

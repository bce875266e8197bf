"""Record real fine-tuning runs with their validation curves: the table that the defaults are fitted to.

usage: recipes.py DATA [JOB ...]

It appends to recipes.jsonl beside this file, and skips the runs that are there. Each job is run over
learning rates, and then with one setting changed at a time. A curve gives the loss by epochs, so a run
whose schedule doesn't depend on its end stands for every shorter length too.
"""

import json
import math
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from commands import read_rows
from jobs import study_of

TABLE = Path(__file__).with_suffix(".jsonl")
CENTRE = {
    "batch_size": 2,
    "lora_rank": 64,
    "adam_beta1": 0.5,
    "adam_beta2": 0.95,
    "warmup": 0.05,
    "schedule": "constant",
    "weight_averaging": 0.25,
}
LINEAR = {"schedule": "linear", "weight_averaging": 0.0}
CHANGES = [
    {"batch_size": 1},
    {"batch_size": 8},
    {"lora_rank": 16},
    {"adam_beta1": 0.9},
    LINEAR | {"epochs": 3},
]
MORE_CHANGES = [{"adam_beta1": 0.0}, {"warmup": 0.2}, {"lora_dropout": 0.1}, LINEAR | {"epochs": 1}]
USUAL = LINEAR | {"lora_rank": 16, "adam_beta1": 0.9, "adam_beta2": 0.999}
# A job: its epochs, its learning rates, of which the first is the centre's, and its changes.
JOBS = {
    "pythia-14m/e2e/160": (4, [8e-4, 2e-4, 4e-4, 1.6e-3, 3.2e-3], CHANGES + MORE_CHANGES),
    "smollm2/instructions/64": (3, [1.6e-3, 4e-4, 8e-4, 3.2e-3], CHANGES),
    "distilgpt2/e2e/64": (4, [1.6e-3, 4e-4, 8e-4, 3.2e-3], CHANGES),
    "pythia-70m/instructions/128": (3, [4e-4, 1e-4, 2e-4, 8e-4], CHANGES),
    "pythia-14m/gsm8k/256": (4, [8e-4, 2e-4, 4e-4, 1.6e-3], CHANGES),
}
# Left out of the fit: another model on other data, and a long run.
CHECKS = {
    "gpt2/mbpp/40": (2, [8e-4, 4e-4, 1.6e-3, 3.2e-3], [USUAL | {"epochs": 1, "learning_rate": 4e-4}]),
    "pythia-14m/gsm8k/2048": (
        1,
        [6e-4, 1.5e-4, 3e-4, 1.2e-3],
        [{"adam_beta1": 0.5}, {"adam_beta1": 0.9}, USUAL],
    ),
}
CENTRES = {"pythia-14m/gsm8k/2048": {"batch_size": 8, "adam_beta1": 0.8}}


def runs_of(job):
    epochs, rates, changes = (JOBS | CHECKS)[job]
    centre = CENTRE | CENTRES.get(job, {}) | {"learning_rate": rates[0], "epochs": epochs}
    return [centre | change for change in [*({"learning_rate": rate} for rate in rates), *changes]]


def record(context, run):
    from tunestream.train.device import tuned_cpu

    epoch, epochs, curve = context.sizes.epoch_tokens, run["epochs"], []
    schedule = epoch * epochs if run["schedule"] == "linear" else epoch
    with tuned_cpu(), context.training(run, schedule, seed=0) as (training, _):
        for mark in [*([0.15, 0.4] if schedule == epoch else []), *range(1, epochs + 1)]:
            list(training.updates_until(int(mark * epoch)))
            with training.weights.replaced_by(training.average):
                loss = math.inf if training.diverged else context.assess(training.weights)["value"]
            curve.append([mark, round(loss, 4) if math.isfinite(loss) else None])
            if training.diverged or (mark >= 1 and loss > curve[0][1] + 0.05):
                break
    model = {"width": context.base.width, "weight_rms": round(context.base.weight_rms, 4)}
    return model | {"examples": context.sizes.examples, "curve": curve}


def main(data, *jobs):
    from tunestream.config.load import load_study
    from tunestream.finetune.context import Choices, TrainingContext

    for job in jobs or JOBS | CHECKS:
        done = [row["run"] for row in read_rows(TABLE) if row["job"] == job] if TABLE.exists() else []
        with tempfile.TemporaryDirectory() as scratch:
            study = load_study(study_of(job, data, scratch) | {"device": "cpu"})
            with closing(TrainingContext(study, Choices(512, micro_batch={"tokens": 1024}), None)) as context:
                for run in (run for run in runs_of(job) if run not in done):
                    line = json.dumps({"job": job, "run": run, **record(context, run)})
                    with TABLE.open("a") as file:
                        print(line, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])

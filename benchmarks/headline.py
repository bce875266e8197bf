"""Validation loss against wall time: ours, and 20 Optuna trials of `Trainer.hyperparameter_search`.

usage: headline.py DATA RESULTS.jsonl JOB [SEED ...]      measure, and append to RESULTS.jsonl
       headline.py --plot RESULTS.jsonl PLOT.png

JOB is one of jobs.py, such as pythia-14m/gsm8k/256. Both sides have the same token ids and the same loss. The
peer's trials last one epoch. Ours has no settings but its budget: a part of the time that the peer just took,
from process start to exit.
"""

import json
import sys
import tempfile
import time

from commands import command, read_rows, study
from jobs import VALIDATION_ROWS, study_of
from training import in_peer_process

PARTS = {"fifth": 5, "tenth": 10, "fifteenth": 15, "thirtieth": 30}
MICRO_BATCH = 2  # The peer's fastest on a CPU: see training.py.


def peer_search(base, examples, seed, began):
    """`finished` has the seconds and the loss of each trial that was not pruned."""
    import optuna
    import peers
    import transformers
    from datasets import Dataset

    class Trainer(transformers.Trainer):
        """Its evaluation loss is the mean over tokens, as ours is, and not over batches."""

        def prediction_step(self, model, inputs, *arguments, **named):
            loss, *rest = super().prediction_step(model, inputs, *arguments, **named)
            self.parts.append((loss.item(), (inputs["labels"][:, 1:] != -100).sum().item()))
            return loss, *rest

        def _report_to_hp_search(self, trial, step, metrics):
            """By the quarter of the run, or the pruner couldn't compare trials of unlike batch sizes."""
            super()._report_to_hp_search(trial, round(4 * step / self.state.max_steps), metrics)

        def evaluation_loop(self, *arguments, **named):
            self.parts = []
            output = super().evaluation_loop(*arguments, **named)
            total = sum(count for _, count in self.parts)
            output.metrics["eval_loss"] = sum(loss * count for loss, count in self.parts) / total
            if self.state.global_step == self.state.max_steps:
                finished.append((time.time() - began, output.metrics["eval_loss"]))
            return output

    def split(name):
        rows = [{key: e[key] for key in ("input_ids", "labels")} for e in examples if e["split"] == name]
        return Dataset.from_list(
            sorted(rows, key=lambda row: len(row["labels"])) if name != "train" else rows
        )

    def model(trial):
        rank = trial.suggest_categorical("lora_rank", [4, 8, 16, 32, 64]) if trial else 16
        return peers.language_model(base, rank)

    def space(trial):
        batch_size = trial.suggest_categorical("batch_size", [1, 2, 4, 8, 16])
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
            "per_device_train_batch_size": min(batch_size, MICRO_BATCH),
            "gradient_accumulation_steps": max(batch_size // MICRO_BATCH, 1),
        }

    peers.tune_process()
    optuna.logging.set_verbosity(optuna.logging.INFO)
    finished = []
    evaluation = {"eval_strategy": "steps", "eval_steps": 0.25, "per_device_eval_batch_size": MICRO_BATCH}
    settings = peers.arguments(MICRO_BATCH, MICRO_BATCH, seed=seed, prediction_loss_only=True, **evaluation)
    trainer = Trainer(
        model_init=model,
        args=transformers.TrainingArguments(**settings, train_sampling_strategy="group_by_length"),
        data_collator=transformers.DataCollatorForSeq2Seq(peers.tokenizer_of(base)),
        train_dataset=split("train"),
        eval_dataset=split("validation"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    best = trainer.hyperparameter_search(
        space,
        lambda metrics: metrics["eval_loss"],
        n_trials=20,
        backend="optuna",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(),
    )
    finished = [(seconds, loss) for seconds, loss in finished if loss == loss]
    return {
        "seconds": time.time() - began,
        "loss": min(loss for _, loss in finished),
        "finished": finished,
        "params": best.hyperparameters,
    }


def ours(data, seed, budget):
    try:
        result, seconds = study(*data, f"seed={seed}", "--budget", budget)
    except RuntimeError as error:
        if "too small" not in str(error):
            raise
        return {"budget": budget, "refused": "too small for one run"}
    if result.setup.validation_examples < VALIDATION_ROWS:  # Its loss can't be compared with the peer's.
        return {"budget": budget, "refused": "the holdout was thinned"}
    finished = [(segment.ended, segment.value) for segment in result.segments if segment.state == "finished"]
    return {
        "budget": budget,
        "seconds": seconds,
        "loss": result.best.validation,
        "finished": finished,
        "params": result.best.params,
    }


def measure(folder, results, job, *seeds):
    with tempfile.TemporaryDirectory() as scratch:
        keys = study_of(job, folder, scratch)
        data = [word for key, value in keys.items() for word in (f"--{key}", value)]
        examples = [
            json.loads(line) for line in command("inspect", *data, "--rows", "all", "--json").splitlines()
        ]
        for seed in map(int, seeds or range(3)):
            sides = {"peer": in_peer_process(peer_search, keys["model"], examples, seed, time.time())}
            seconds = sides["peer"]["seconds"]
            budgets = {name: f"{seconds // part:.0f}s" for name, part in PARTS.items()}
            sides |= {name: ours(data, seed, budget) for name, budget in budgets.items()}
            with open(results, "a") as file:
                print(json.dumps({"job": job, "seed": seed, **sides}), file=file)
            for name, side in sides.items():
                found = side.get("refused") or f"loss {side['loss']:.4f} in {side['seconds']:.1f} s"
                print(f"seed {seed}, {name} {side.get('budget', '')}: {found}", flush=True)


def plot(results, picture):
    import matplotlib.pyplot as plt
    import numpy as np

    _, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    labels = {
        "peer": "Trainer.hyperparameter_search, 20 trials",
        "fifth": "tunestream, a fifth of that time",
        "fifteenth": "tunestream, a fifteenth",
    }
    for row in read_rows(results):
        for name, colour in (("peer", "tab:grey"), ("fifth", "tab:blue"), ("fifteenth", "tab:orange")):
            if row[name].get("refused"):
                continue
            seconds, losses = zip(
                *row[name]["finished"], (row[name]["seconds"], row[name]["loss"]), strict=True
            )
            axes.step(
                seconds,
                np.minimum.accumulate(losses),
                where="post",
                color=colour,
                label=labels.pop(name, None),
            )
            axes.plot(seconds[-1], row[name]["loss"], "o", color=colour)
    axes.set(
        xscale="log",
        ylim=(None, 2.8),
        xlabel="seconds",
        ylabel="validation loss of the best finished run",
        title="One line a seed",
    )
    axes.set_xticks(ticks := [10, 20, 50, 100, 200, 500], map(str, ticks))
    axes.minorticks_off()
    axes.legend(frameon=False, loc="center left", fontsize="small")
    plt.savefig(picture, dpi=110)


if __name__ == "__main__":
    plot(*sys.argv[2:]) if sys.argv[1] == "--plot" else measure(*sys.argv[1:])

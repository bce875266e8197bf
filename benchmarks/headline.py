"""Validation loss against time: ours, and 20 Optuna trials of `Trainer.hyperparameter_search`.

usage: headline.py DATA RESULTS.jsonl JOB [SEED ...]

JOB is one of jobs.py, such as pythia-14m/e2e/160. Both sides have the same token ids, the same loss and one
thread. The peer chooses its rate, batch size, rank and epochs, and counts with its best epoch. Its time is
CPU time, and is kept in RESULTS.jsonl. Ours has no settings but its budget: a part of that time, on the
clock, from process start to exit.
"""

import json
import os
import sys
import tempfile
import time

from commands import command, read_rows, study
from jobs import VALIDATION_ROWS, study_of
from training import in_peer_process

PARTS = (10, 20, 30)
MICRO_BATCH = 2  # The peer's fastest on a CPU: see training.py.


def peer_search(base, examples, seed):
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
            """By the epoch, or the pruner couldn't compare trials of unlike batch sizes."""
            super()._report_to_hp_search(trial, round(self.state.epoch), metrics)

        def evaluation_loop(self, *arguments, **named):
            self.parts = []
            output = super().evaluation_loop(*arguments, **named)
            total = sum(count for _, count in self.parts)
            output.metrics["eval_loss"] = sum(loss * count for loss, count in self.parts) / total
            losses.append(output.metrics["eval_loss"])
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
            "num_train_epochs": trial.suggest_int("num_train_epochs", 1, 5),
            "per_device_train_batch_size": min(batch_size, MICRO_BATCH),
            "gradient_accumulation_steps": max(batch_size // MICRO_BATCH, 1),
        }

    peers.tune_process()
    optuna.logging.set_verbosity(optuna.logging.INFO)
    losses = []
    evaluation = {"eval_strategy": "epoch", "per_device_eval_batch_size": MICRO_BATCH}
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
    loss = min(loss for loss in losses if loss == loss)
    return {"seconds": time.process_time(), "loss": loss, "params": best.hyperparameters}


def ours(data, seed, budget):
    try:
        result, seconds = study(*data, f"seed={seed}", "--budget", budget)
    except RuntimeError as error:
        if "too small" not in str(error):
            raise
        return "too small for one run"
    if result.setup.validation_examples < VALIDATION_ROWS:  # Its loss can't be compared with the peer's.
        return "the holdout was thinned"
    return (
        f"loss {result.best.validation:.4f} in {seconds:.1f} s, {result.startup_seconds:.1f} of them start-up"
    )


def measure(folder, results, job, *seeds):
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        keys = study_of(job, folder, scratch)
        data = [word for key, value in keys.items() for word in (f"--{key}", value)]
        for seed in map(int, seeds or range(3)):
            known = read_rows(results) if os.path.exists(results) else []
            if not (peer := next((row for row in known if (row["job"], row["seed"]) == (job, seed)), None)):
                examples = list(
                    map(json.loads, command("inspect", *data, "--rows", "all", "--json").splitlines())
                )
                peer = {"job": job, "seed": seed} | in_peer_process(
                    peer_search, keys["model"], examples, seed
                )
                with open(results, "a") as file:
                    print(json.dumps(peer), file=file)
            print(f"{job}, seed {seed}, peer: loss {peer['loss']:.4f} in {peer['seconds']:.0f} s", flush=True)
            for part in PARTS:
                budget = f"{peer['seconds'] // part:.0f}s"
                print(f"  1/{part}: {ours(data, seed, budget)}", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[1:])

"""The three examples of tune(data=...), beside Optuna's TPE with a pruner, which gets twice the time.

usage: tune_examples.py DATA SEEDS [EXAMPLE ...]

DATA holds students/ and oracle-mnist/. Both sides run the example's own objective on the same streams, and
begin with its default. Optuna's trials never pause, and report five times. Time is this process's CPU time,
with one thread and a warm cache. Optuna's clock stops at its last trial, and ours after the verdict.
"""

import random
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import optuna

import tunestream
from tunestream.data.row_corpus import RowCorpus
from tunestream.store import randomness

STEPS, BUDGET = 100, "6x"
EXAMPLES = ("table_network", "boosting", "image_folder")
PRUNERS = {
    "median": optuna.pruners.MedianPruner,
    "hyperband": lambda: optuna.pruners.HyperbandPruner(STEPS // 10, STEPS),
}
REPORTS = (10, 20, 30, 60, 90)


def sources(name, example, data, folder):
    """Training, validation and test. The table's second source has a random label in half of its rows."""
    if name == "image_folder":
        train = {"transform": example["resize"], "augment": example["shift"]}
        return [train | {"path": data / "oracle-mnist/train.zip"}], None, data / "oracle-mnist/test.zip"
    train, test = data / "students/train.csv", data / "students/test.csv"
    if name == "boosting":
        return [{"path": train, "load": {"features": {"Target": example["CLASSES"]}}}], None, test
    (head, *rows), rng = train.read_text().splitlines(), random.Random(0)
    rng.shuffle(rows)
    rows[1400::2] = [f"{row.rpartition(',')[0]},{rng.choice(example['CLASSES'])}" for row in rows[1400::2]]
    for part, own in (("validation", rows[:400]), ("ours", rows[400:1400]), ("theirs", rows[1400:])):
        (folder / f"{part}.csv").write_text("\n".join([head, *own]))
    given = [{"path": folder / f"{part}.csv", "transform": example["encode"]} for part in ("ours", "theirs")]
    return given, folder / "validation.csv", test


class PrunedTrial:
    """What the example's objective needs of a trial, on top of one of Optuna's."""

    start = 0

    def __init__(self, trial, example, corpus, held_out, seed):
        self.trial, self.losses, self.held_out = trial, example["losses"], held_out
        self.params = {name: self.suggest(name, entry) for name, entry in example["space"].items()}
        share = trial.suggest_float("share", 0, 1) if len(corpus.names) > 1 else 1
        self.data = corpus.rows(dict(zip(corpus.names, (share, 1 - share), strict=False)), seed)
        self.training_rows = sum(corpus.epoch_examples().values())

    def suggest(self, name, entry):
        if choices := entry.get("choices"):
            return choices[self.trial.suggest_int(name, 0, len(choices) - 1)]
        suggest = self.trial.suggest_int if isinstance(entry["low"], int) else self.trial.suggest_float
        return suggest(name, entry["low"], entry["high"], log=True)

    def steps(self, **objects):
        self.objects = objects
        for step in range(STEPS):
            if step in REPORTS:
                self.trial.report(self.score(self.held_out), step)
                if self.trial.should_prune():
                    raise optuna.TrialPruned
            yield step

    def score(self, rows):
        if not (model := self.objects.get("model")):
            return self.losses(self.objects["state"]["booster"], rows[:]).mean()
        value = self.losses(model.eval(), rows[:]).mean().item()
        model.train()
        return value


def peer(example, given, pruner, seconds, seed):
    """The test score of its best finished trial, and how many it started."""
    began, trials = time.process_time(), []
    with RowCorpus(*given) as corpus:
        held_out = corpus.held_out_rows("validation").rows

        def objective(trial):
            trials.append(own := PrunedTrial(trial, example, corpus, held_out, seed))
            with own.data, randomness.seeded(seed):
                return example["objective"](own).mean().item()

        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(sampler=sampler, pruner=PRUNERS[pruner](), study_name=str(seed))
        priors = {
            n: e["choices"].index(e["prior"]) if "choices" in e else e["prior"]
            for n, e in example["space"].items()
        }
        study.enqueue_trial(priors | {"share": corpus.default_shares()[corpus.names[0]]})
        while time.process_time() - began < seconds:
            study.optimize(objective, n_trials=1)
        return trials[study.best_trial.number].score(corpus.held_out_rows("test").rows), len(trials)


def measure(name, data, seeds, folder):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    given = sources(name, example, data, folder)
    options = dict(zip(("data", "validation", "test"), given, strict=True)) | {"direction": "minimize"}
    tunestream.tune(example["objective"], example["space"], steps=2, budget="2x", **options)
    found = []
    for seed in seeds:
        began = time.process_time()
        result = tunestream.tune(
            example["objective"], example["space"], steps=STEPS, budget=BUDGET, seed=seed, **options
        )
        seconds = time.process_time() - began
        peers = [figure for pruner in PRUNERS for figure in peer(example, given, pruner, 2 * seconds, seed)]
        found.append([seconds, result.default.test, result.best.test, len(result.trials), *peers])
    titles = ["seconds", "default", "ours", "trials", *(t for pruner in PRUNERS for t in (pruner, "trials"))]
    for label, row in [*zip(seeds, found, strict=True), ("mean", np.mean(found, axis=0))]:
        print(name, label, *(f" {t} {value:.4g}" for t, value in zip(titles, row, strict=True)), flush=True)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[3:] or EXAMPLES:
            measure(name, Path(sys.argv[1]), range(int(sys.argv[2])), Path(folder))

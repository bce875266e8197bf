"""One study of three base models, beside a study of each: which model wins, and the CPU seconds.

usage: base_models.py DATA SET [BUDGET]

Every study is a new process on one thread, with an empty token cache and the same budget. The separate
studies score in bits per byte too, and the one with the best validation score is their pick.
"""

import os
import resource
import sys
import tempfile
from pathlib import Path

from commands import study, write_rows
from jobs import MODELS, SETS

LISTED = [MODELS[name] for name in ("pythia-14m", "distilgpt2", "smollm2")]
ROWS = {"data": 48, "validation": 16, "test": 16}


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measured(models, arguments):
    before = cpu_seconds()
    result, _ = study(*(word for model in models for word in ("--model", model)), *arguments)
    seconds = cpu_seconds() - before
    scores = f"validation {result.best.validation:.4f}, test {result.best.test:.4f}"
    print(f"{len(models)} listed: {result.setup.model}, {scores}, {seconds:.0f} CPU seconds", flush=True)
    return result, seconds


def main(data, name, budget="10x"):
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["--budget", budget, "metric=bits_per_byte"]
        for (role, count), rows in zip(ROWS.items(), SETS[name](Path(data)), strict=True):
            arguments += [f"--{role}", write_rows(Path(scratch) / f"{role}.jsonl", rows[:count])]
        joint, seconds = measured(LISTED, arguments)
        separate = [measured([model], arguments) for model in LISTED]
    pick = min((result for result, _ in separate), key=lambda result: result.best.validation)
    same = "the same model" if pick.setup.model == joint.setup.model else "ANOTHER MODEL"
    print(f"{name} at {budget}: {same}, in {seconds / sum(each for _, each in separate):.0%} of the time")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Whole studies with no settings but model, data and budget, beside the best run in choices.jsonl.

usage: whole_jobs.py DATA BUDGET SEEDS JOB ...

SEEDS is a list such as 0,1,2. The rival is the default stopped early. For a job that ends in /noisy, the rows
that it lists are set against those that were made wrong.
"""

import sys
import tempfile
from pathlib import Path

from choices import best_losses
from jobs import SETS, corrupted, study_of

import tunestream


def gain(found):
    return f"{found.value:+.3f} ({found.low:+.3f} to {found.high:+.3f})"


def scores(job, result):
    recorded = best_losses()
    above = (
        result.best.validation - recorded[job].min() if job in recorded and result.metric == "loss" else None
    )
    tests = {name: {k: round(v, 3) for k, v in result[name].metrics.items()} for name in ("default", "best")}
    rival = "stopped early" if result.get("trained_on") else "after one run"
    parts = [f"validation {result.best.validation:.3f}", f"test {tests}"]
    parts += [] if above is None else [f"{above:+.3f} on the best recorded run"]
    return ", ".join([*parts, f"gain over the default {rival} {gain(result.tuning_gain)}"])


def suspects(job, data, result):
    _, name, count, *noise = job.split("/")
    wrong = corrupted(SETS[name](Path(data))[0][: int(count)], 0.3 * (noise == ["noisy"]))[1]
    found = {each["row"] - 1 for each in result.suspect_rows}
    return f"{len(found)} suspects, with {len(found & wrong)} of the {len(wrong)} wrong rows"


def effort(result):
    changed = {key: value for key, value in result.best.params.items() if result.default.params[key] != value}
    return f"{result.best.epochs} epochs with {changed}; {result.steps_spent / result.steps:.1f}x spent"


def main(data, budget, seeds, *jobs):
    for seed in seeds.split(","):
        for job in jobs:
            with tempfile.TemporaryDirectory() as scratch:
                study = study_of(job, data, scratch) | {
                    "budget": budget,
                    "seed": int(seed),
                    "out": f"{scratch}/out",
                }
                result = tunestream.run(study, progress=False)
                said = scores(job, result), effort(result), suspects(job, data, result)
                print(f"{job}, seed {seed}: {'; '.join(said)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What recipes.jsonl says about the defaults: the rate's fit, each setting's effect, and large models.

usage: recipes_fit.py CURVES/tinker/sft_sweep.csv
"""

import sys

import numpy as np
import pandas
from commands import read_rows
from recipes import CHECKS, JOBS, TABLE, runs_of

from tunestream.config.defaults import Scale, learning_rates


def losses_by_rate(job):
    """The centre's recorded rates, and each one's loss after one epoch."""
    centre = runs_of(job)[0]
    rows = [row for row in read_rows(TABLE) if row["job"] == job]
    along = [row for row in rows if row["run"] | {"learning_rate": 0} == centre | {"learning_rate": 0}]
    points = sorted((row["run"]["learning_rate"], dict(row["curve"])[1]) for row in along)
    return *np.array(points).T, Scale(
        "lora", rows[0]["width"], rows[0]["weight_rms"], batch_size=centre["batch_size"]
    )


def best_rate(rates, losses):
    """The vertex of the parabola through the best rate and its neighbours."""
    middle = np.clip(losses.argmin(), 1, len(rates) - 2)
    a, b, _ = np.polyfit(np.log(rates[middle - 1 : middle + 2]), losses[middle - 1 : middle + 2], 2)
    return float(np.clip(np.exp(-b / (2 * a)), rates[0], rates[-1]))


def rates():
    features, targets = [], []
    for job in JOBS | CHECKS:
        tried, losses, scale = losses_by_rate(job)
        best, default = best_rate(tried, losses), learning_rates(scale)["prior"]
        excess = np.interp(np.log(default), np.log(tried), losses) - losses.min()
        print(f"{job:30} best rate {best:.1e}, default {default:.0e}, which loses {excess:.3f}")
        if job in JOBS:
            features.append([1, np.log(2048 / scale.width), np.log(max(1, scale.weight_rms / 0.02))])
            targets.append(np.log(best / (scale.batch_size / 8) ** 0.5))
    base, width, size = np.linalg.lstsq(features, targets)[0]
    print(f"least squares: {np.exp(base):.1e} x (2048 / width)^{width:.2f} x (rms / 0.02)^{size:.2f}")


def changes():
    found = []
    for job in JOBS | CHECKS:
        centre, rows = runs_of(job)[0], [row for row in read_rows(TABLE) if row["job"] == job]
        curves = {str(row["run"]): dict(row["curve"]) for row in rows}
        for run in runs_of(job):
            change = {
                key: value for key, value in run.items() if centre.get(key) != value and key != "epochs"
            }
            if change.keys() - {"learning_rate"}:
                best = [
                    min(loss for mark, loss in curves[str(each)].items() if mark <= run["epochs"])
                    for each in (run, centre)
                ]
                found.append({"job": job, "change": str(change), "loss": round(best[0] - best[1], 3)})
    print(pandas.DataFrame(found).pivot_table("loss", "change", "job").to_string())


def large_models(file):
    runs = pandas.read_csv(file)
    runs["excess"] = 100 * (runs.test_nll / runs.groupby("model").test_nll.transform("min") - 1)
    chosen = runs[runs.lora_rank.isin([16, 64]) & runs.learning_rate.isin([1e-4, 3e-4, 1e-3])]
    print("per cent above each model's best run:")
    print(chosen.groupby(["lora_rank", "learning_rate"]).excess.agg(["median", "max", "count"]).round(2))


if __name__ == "__main__":
    rates()
    changes()
    large_models(sys.argv[1])

"""How the scheduler shares a budget between the rate and the length, on the runs of recipes.jsonl.

usage: search_fine_tuning.py

Each job is searched from its default rate, and from a third of it, 0.6, 1.7 and 3 times it. The figure is the
winner's mean loss above that of the job's best rate and length. The loss is interpolated
between recorded rates and points. Beyond them it only gets worse.
"""

import math

import numpy as np
from commands import read_rows
from recipes import TABLE
from search_simulation import simulate

from tunestream.search.fidelity import Fidelity
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

# The default rate, and a guess at the loss before training, which was not recorded.
JOBS = {
    "pythia-14m/e2e/160": (4e-4, 4.6),
    "pythia-14m/gsm8k/256": (4e-4, 3.9),
    "pythia-70m/instructions/128": (3e-4, 3.6),
    "distilgpt2/e2e/64": (8e-4, 4.2),
    "smollm2/instructions/64": (1e-3, 1.25),
    "gpt2/mbpp/40": (8e-4, 4.0),
}
MARKS = np.log([0.15, 0.4, 1, 2, 3, 4, 8])


def loss_of(job):
    rows = [row for row in read_rows(TABLE) if row["job"] == job]
    rows = [row for row in rows if row["run"] | {"learning_rate": 0} == rows[0]["run"] | {"learning_rate": 0}]
    rows.sort(key=lambda row: row["run"]["learning_rate"])
    rates, curves = np.log([row["run"]["learning_rate"] for row in rows]), []
    for epochs, losses in (np.array(row["curve"]).T for row in rows):
        at = np.log(epochs)
        rise = max(0.02, (losses[-1] - losses[-2]) / (at[-1] - at[-2]))
        curves.append(np.interp(MARKS, at, losses) + rise * np.maximum(0, MARKS - at[-1]))

    def loss(params, step):
        rate = math.log(params["learning_rate"])
        above = int(np.clip(np.searchsorted(rates, rate), 1, len(rates) - 1))
        share = (rate - rates[above - 1]) / (rates[above] - rates[above - 1])
        inside, change = np.clip(share, 0, 1), curves[above] - curves[above - 1]
        curve = curves[above - 1] + inside * change + abs((share - inside) * change)
        return float(np.interp(math.log(step / 100), MARKS, curve))

    return loss


def main():
    for name, longest, slots in (("up to 8 epochs", 800, 1), ("4 in a pass", 800, 4), ("one epoch", 100, 1)):
        gaps, passes = ({runs: [] for runs in (2, 3, 5, 10)} for _ in range(2))
        for job, (default, untrained) in JOBS.items():
            loss, steps = loss_of(job), range(100, min(longest, 400) + 1, 100)
            best = min(loss({"learning_rate": r}, s) for r in np.geomspace(1e-4, 3.2e-3, 26) for s in steps)
            for prior in default * np.array([1, 0.33, 0.6, 1.7, 3]):
                rate = {"low": prior / 15, "high": prior * 15, "log": True, "prior": prior}
                branch = Branch(
                    Space.parse({"learning_rate": rate}), rate="learning_rate", untrained=untrained
                )
                for runs, found in gaps.items():
                    scheduler = make_scheduler(
                        "auto", [branch], Fidelity((15, 100), longest, keeps_best=True), 0
                    )
                    trials = simulate(scheduler, loss, 100 * runs, 10, slots=slots, ends=(ends := []))
                    found.append(min(t.key[1] for t in trials) - best)
                    passes[runs].append(ends[-1] / sum(t.step for t in trials))
        cells = (f"{runs}x {np.mean(g):.3f} ± {np.std(g) / len(g) ** 0.5:.3f}" for runs, g in gaps.items())
        print(f"{name:16}", *cells, sep="   ")
        if slots > 1:
            print(
                f"{'passes an update':16}",
                *(f"{runs}x {np.mean(p):.2f}" for runs, p in passes.items()),
                sep="   ",
            )


if __name__ == "__main__":
    main()

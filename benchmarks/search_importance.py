"""The importances and the sources' effects that a study reports, against those of full runs.

usage: search_importance.py CURVES STUDIES [POLICY:BUDGET ...]

CURVES is the folder that holds regret.py and its data. The error is half of the summed differences of the
shares: 0 is exact, and 1 is all on the wrong parameters. A source's verdict is wrong if it is `helped` or
`hurt`, and full runs show no effect or the opposite one.
"""

import math
import sys
from pathlib import Path

import numpy as np
from search_fronts import noise
from search_lora import lora_suites
from search_misleading import misleading_suites
from search_simulation import simulate
from sklearn.ensemble import GradientBoostingRegressor

from tunestream.search.fidelity import Fidelity
from tunestream.search.importance import importances, mixture_effects
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.scores import compressed
from tunestream.search.space import Space

LARGE_ERROR = 0.25
SOURCES = "abc"


class MadeUp:
    """`curve` takes the rate, the decay, the share of source `a`, and the share of the run."""

    steps = 50

    def __init__(self, curve):
        self.curve = curve
        self.space = {name: {"low": 0.0, "high": 1.0} for name in ("rate", "decay", "idle")}
        self.space["mixture"] = {"mixture": list(SOURCES)}

    def exact(self, params, step):
        return self.curve(params["rate"], params["decay"], params["mixture"]["a"], step / self.steps)

    def value(self, params, step):
        return self.exact(params, step) + step**-0.5 + 0.005 * noise(params, step)


MADE_UP = {
    "the order lasts": [
        lambda r, d, a, t: 2 * (r - 0.6) ** 2 + 0.6 * (d - 0.3) ** 2 + 0.4 * a,
        lambda r, d, a, t: ((r - 0.3) ** 2 - 0.2 * math.log(0.1 + a)) * t**-0.3,
    ],
    "a source matters only early": [
        lambda r, d, a, t: (r - 0.6) ** 2 + 0.2 * (d - 0.3) ** 2 - 2 * math.exp(-15 * t) * a,
        lambda r, d, a, t: (r - 0.6) ** 2 + 0.2 * (d - 0.3) ** 2 - 0.8 * (1 - t) * a,
        lambda r, d, a, t: (r - 0.6) ** 2 + (1.1 * t**0.5 - 0.9) * a,
    ],
    "a parameter matters only late": [
        lambda r, d, a, t: (r - 0.6) ** 2 + 1.5 * t * t * (d - 0.2) ** 2 + 0.1 * a,
        lambda r, d, a, t: (r - 0.4) ** 2 * (1 - t / 2) + 0.4 * t * a,
    ],
}


def load_suites(regret, curves):
    deberta = curves / "deberta/deberta-base_tuning.results.jsonl"
    return {name: list(map(MadeUp, each)) for name, each in MADE_UP.items()} | {
        "crossing": misleading_suites(regret)["crossing"],
        "deberta": [regret.Deberta(deberta, epochs) for epochs in (1, 2, 3, 4)],
        "taskset": [regret.TaskSet(path) for path in sorted((curves / "taskset").glob("*.parquet"))],
        "lora": lora_suites(regret, curves / "nmtlc/zh-en.parquet")["lora-best"],
    }


def true_importances(task):
    """Sobol's total effects. Recorded runs are smoothed, or the step to another run would count for all."""
    space = Space.parse(task.space)

    def finals(uniform):
        value = getattr(task, "exact", task.value)
        return np.array([value(space.decode(point), task.steps) for point in space.spread(uniform)])

    if hasattr(task, "points"):
        scores = compressed(np.nan_to_num(task.curves[:, -1], nan=np.inf), everywhere=True)
        finals = GradientBoostingRegressor(subsample=0.7, random_state=0).fit(task.points, scores).predict
    uniform, others = np.random.default_rng(0).random((2, 1000, space.width))
    scores, effects = finals(uniform), []
    for columns in space.columns.values():
        redrawn = uniform.copy()
        redrawn[:, columns] = others[:, columns]
        effects.append(np.var(finals(redrawn) - scores))
    return dict(zip(space.columns, effects / np.sum(effects), strict=True))


def true_verdict(task, source):
    scores = []
    for used in (SOURCES.replace(source, ""), SOURCES):
        shares = {name: (name in used) / len(used) for name in SOURCES}
        scores.append(task.exact({"rate": 0.5, "decay": 0.5, "mixture": shares}, task.steps))
    return "unclear" if math.isclose(*scores) else "helped" if scores[0] > scores[1] else "hurt"


def study(task, policy, budget, seed):
    scheduler = make_scheduler(policy, [Branch(Space.parse(task.space))], Fidelity.of(task.steps), seed)
    return simulate(scheduler, task.value, budget * task.steps)


def summary(studies, truths):
    """Each of `studies` is a task and its trials."""
    errors, verdicts = [], []
    for task, trials in studies:
        space = Space.parse(task.space)
        if found := importances(space, trials):
            errors.append(sum(abs(found[name] - share) for name, share in truths[task].items()) / 2)
        for source, effect in mixture_effects(space, trials).items():
            if effect["verdict"] != "unclear":
                verdicts.append(effect["verdict"] == true_verdict(task, source))
    return (
        f"shown {len(errors):2} of {len(studies)}, error {np.mean(errors or [math.nan]):.2f}, "
        f"{sum(error > LARGE_ERROR for error in errors):2} above {LARGE_ERROR}; "
        f"sources: {sum(verdicts):2} right, {verdicts.count(False):2} wrong"
    )


def measure(curves, count, methods):
    sys.path.append(str(curves))
    import regret

    for name, tasks in load_suites(regret, curves).items():
        truths, turns = {task: true_importances(task) for task in tasks}, (tasks * count)[:count]
        for policy, budget in (method.split(":") for method in methods):
            studies = [(task, study(task, policy, int(budget), seed)) for seed, task in enumerate(turns)]
            print(f"{name:30}{policy:7}{budget:>3}x  {summary(studies, truths)}", flush=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or ["auto:10", "auto:30", "random:40"])

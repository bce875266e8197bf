"""Methods for regret.py that pay for each evaluation: 3% of a run, as with 50 rows held out of 550.

The trials of the `restarts` methods can't resume, as in a sweep, and pay for each start instead.
"""

from functools import partial

import numpy as np
from search_simulation import simulate

from tunestream.search.fidelity import Fidelity
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

PRICE = 0.03


def policy(task, budget, seed, price=PRICE, restarts=False):
    """The scheduler alone, as a time budget drives it. With `restarts`, each run of it includes a start."""
    fidelity, cost = Fidelity.of(task.steps, resumable=not restarts), price * task.steps
    scheduler = make_scheduler("auto", [Branch(Space.parse(task.space))], fidelity, seed)
    trials = simulate(scheduler, task.value, budget * (task.steps + cost * restarts), cost, charged=True)
    return min((trial.curve[-1][1] for trial in trials if trial.state == "finished"), default=np.inf)


def methods(regret) -> dict:
    def halving(task, budget, seed):
        marks, left = np.geomspace(2, task.steps, 4).round().astype(int), budget * task.steps
        costs = np.diff(marks, prepend=0) + PRICE * task.steps
        units = np.random.default_rng(seed + 1).random((int(0.4 * left / costs[0]), len(task.space)))
        alive = [regret.decode(task.space, unit) for unit in units]
        for mark, cost, share in zip(marks, costs, (1, 0.3, 0.4, 1), strict=True):
            alive = alive[: max(1, int(share * left / cost))]
            left -= len(alive) * cost
            values = np.nan_to_num([task.value(params, mark) for params in alive], nan=np.inf)
            alive = [alive[index] for index in np.argsort(values)]
        return values.min()

    def asha(task, budget, seed):
        """It evaluates only where its pruner looks."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.SuccessiveHalvingPruner(2, 3)
        study, left, best = optuna.create_study(sampler=sampler, pruner=pruner), budget * task.steps, np.inf
        marks = [*(mark for mark in (2, 6, 18) if mark < task.steps), task.steps]
        while True:
            trial = study.ask()
            params = {
                name: (trial.suggest_int if isinstance(entry["low"], int) else trial.suggest_float)(
                    name, **entry
                )
                for name, entry in task.space.items()
            }
            for mark, steps in zip(marks, np.diff(marks, prepend=0), strict=True):
                if (left := left - steps - PRICE * task.steps) < 0:
                    return best
                trial.report(value := task.value(params, mark), mark)
                if not np.isfinite(value) or (mark < task.steps and trial.should_prune()):
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break
            else:
                study.tell(trial, value)
                best = min(best, value)

    return {
        "scheduler": partial(policy, price=0),
        "priced": policy,
        "priced-halving": halving,
        "priced-asha": asha,
        "restarts-5": partial(policy, price=0.05, restarts=True),
        "restarts-20": partial(policy, price=0.2, restarts=True),
        "optuna-whole": lambda *study: regret.with_optuna(*study, lambda pruners: pruners.NopPruner()),
    }

"""Regret against budget on recorded learning curves, ours beside the peers, by the rules of regret.py.

usage: search.py CURVES STUDIES [METHOD:BUDGET,BUDGET ...] [--suites NAME,NAME] [--keep FILE]

CURVES is the folder that holds regret.py and its data. The suites are deberta, lcbench, taskset and recipes,
nmtlc's lora-last and lora-best, and the made-up diverging and crossing. They leave out the tasks that the
policy was developed on, which are deberta-dev, lcbench-dev and taskset-dev. The methods are regret.py's, and
those of search_priced.py and search_ablations.py.
Each suite gets about STUDIES studies for each method and budget.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import search_ablations
import search_priced
from search_lora import lora_suites
from search_misleading import misleading_suites
from search_recipes import recipe_tasks

EVERYTHING = [
    f"{method}:3,5,10,20" for method in ("tunestream", "halving", "optuna", "optuna-hyperband", "optuna-asha")
]


def load_suites(regret, curves: Path, names: list[str]) -> dict[str, list]:
    developed = regret.suites()
    deberta = curves / "deberta/deberta-base_tuning.results.jsonl"
    suites = {
        "deberta": [regret.Deberta(deberta, epochs) for epochs in (2, 4)],
        "deberta-dev": [regret.Deberta(deberta, epochs) for epochs in (1, 3)],
        "lcbench": regret.suites(first=2)["lcbench"] if "lcbench" in names else [],
        "lcbench-dev": developed["lcbench"],
        "taskset": developed["taskset"][1::2],
        "taskset-dev": developed["taskset"][::2],
        "recipes": recipe_tasks(regret),
        **misleading_suites(regret),
        **lora_suites(regret, curves / "nmtlc/zh-en.parquet"),
    }
    return {name: suites[name] for name in names}


def measure(regret, suites: dict, methods: list[str], studies: int, keep: Path | None) -> dict:
    """By suite, method and budget: for each seed, the regret on each task. The seeds are regret.py's own."""
    kept = [json.loads(line) for line in keep.read_text().splitlines()] if keep and keep.exists() else []
    results = defaultdict(list)
    for suite, method, budget, regrets in kept:
        results[suite, method, budget].append(regrets)
    cells = [
        (suite, method, int(budget))
        for suite in suites
        for method, _, budgets in (entry.partition(":") for entry in methods)
        for budget in budgets.split(",")
    ]
    for seed in range(studies):
        due = (cell for cell in cells if len(results[cell]) == seed and seed * len(suites[cell[0]]) < studies)
        for suite, method, budget in due:
            tasks = enumerate(suites[suite], seed * len(suites[suite]))
            regrets = [task.regret(regret.METHODS[method](task, budget, own)) for own, task in tasks]
            results[suite, method, budget].append(regrets)
            if keep:
                with keep.open("a") as file:
                    print(json.dumps([suite, method, budget, regrets]), file=file)
    return {cell: np.array(results[cell]) for cell in cells if results[cell]}


def standard_error(regrets: np.ndarray) -> float:
    return float(np.sqrt(regrets.var(0, ddof=len(regrets) > 1).mean() / regrets.size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("curves", type=Path)
    parser.add_argument("studies", type=int)
    parser.add_argument("methods", nargs="*", default=EVERYTHING)
    parser.add_argument("--suites", default="deberta,lcbench,taskset,recipes")
    parser.add_argument("--keep", type=Path, help="add results to this file, and go on from those it holds")
    arguments = parser.parse_args()
    sys.path.append(str(arguments.curves))
    import regret

    regret.METHODS |= search_priced.methods(regret) | search_ablations.METHODS
    suites = load_suites(regret, arguments.curves, arguments.suites.split(","))
    results = measure(regret, suites, arguments.methods, arguments.studies, arguments.keep)
    for (suite, method, budget), regrets in results.items():
        figure = f"{regrets.mean():.3f} ± {standard_error(regrets):.3f}"
        print(f"{suite:15}{method:21}{budget:3}x  {figure}  {regrets.size} studies")


if __name__ == "__main__":
    main()

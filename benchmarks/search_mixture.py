"""How well the search's model ranks RegMix's unseen 1M mixtures, from 64 runs.

usage: search_mixture.py REGMIX_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from tunestream.search.forecast import Forecast
from tunestream.search.history import TrialHistory
from tunestream.search.history_table import HistoryTable
from tunestream.search.space import Space

RUNS, DRAWS = 64, 20


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The shares of each run, and the mean of its losses."""
    shares, losses = (
        np.loadtxt(folder / f"{split}_{kind}_1m.csv", delimiter=",", skiprows=1)[:, 1:]
        for kind in ("mixture", "pile_loss")
    )
    return shares / shares.sum(1, keepdims=True), losses.mean(1)


def main(folder: Path) -> None:
    (shares, losses), (unseen, unseen_losses) = read(folder, "train"), read(folder, "test")
    sources = [f"source{index}" for index in range(shares.shape[1])]
    space, correlations = Space.parse({"mixture": {"mixture": sources}}), []
    for draw in range(DRAWS):
        runs = np.random.default_rng(draw).choice(len(shares), RUNS, replace=False)
        mixtures = [{"mixture": dict(zip(sources, row, strict=True))} for row in shares[runs]]
        trials = [TrialHistory(n, mixtures[n], "finished", [(1, losses[run])]) for n, run in enumerate(runs)]
        model = Forecast(HistoryTable.of_trials(space, trials), everywhere=True).model
        correlations.append(spearmanr(model.posterior(unseen).mean, unseen_losses).statistic)
    print(f"Spearman over {DRAWS} draws: mean {np.mean(correlations):.3f}, least {min(correlations):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

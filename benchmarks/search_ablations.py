"""Methods for regret.py: the default policy with one of its parts taken out."""

from unittest.mock import patch

import numpy as np
from search_priced import policy

from tunestream.search import gp_sampler, halving, scores
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import Posterior


def latest_scores(forecast, rows):
    latest = [row[~np.isnan(row)][-1:].sum() for row in forecast.scores[rows]]
    return Posterior(np.array(latest), np.zeros(len(rows)))


def uncompressed(values, everywhere):
    return np.minimum(values, values[np.isfinite(values)].max(initial=0))


PARTS = {
    "proposals": (gp_sampler.GaussianProcessSampler, "_to_explore", lambda *_: ()),
    "design": (gp_sampler.GaussianProcessSampler, "_initial_design", lambda *_: ()),
    "neighbours": (gp_sampler, "_NOISY", 0),
    "forecasts": (Forecast, "final_scores", latest_scores),
    "crowding": (Forecast, "crowding", lambda forecast, points, others: np.zeros(len(points))),
    "risk": (Forecast, "risk", lambda forecast, points, lowest=0: np.zeros(len(points))),
    "compression": (scores, "compressed", uncompressed),
    "rounds": (halving, "_FRONT_LOADING", 0),
    "control": (halving, "_RUNS_FOR_A_CONTROL", np.inf),
}


def without(part):
    def method(task, budget, seed):
        with patch.object(*PARTS[part]):
            return policy(task, budget, seed, price=0)

    return method


METHODS = {f"without-{part}": without(part) for part in PARTS}

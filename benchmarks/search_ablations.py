"""Methods for regret.py: the default policy with one of its parts taken out."""

from unittest.mock import patch

import numpy as np
from search_priced import policy

from tunestream.search import auto, scores
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import Posterior
from tunestream.search.proposals import Proposer, random_untried

EXPLORE = Proposer.to_explore


def latest_scores(forecast, rows):
    latest = [row[~np.isnan(row)][-1:].sum() for row in forecast.scores[rows]]
    return Posterior(np.array(latest), np.zeros(len(rows)))


def at_random(proposer, table, forecast, near_leaders):
    return random_untried(proposer._space, table, proposer._seed)


def never_near_leaders(proposer, table, forecast, near_leaders):
    return EXPLORE(proposer, table, forecast, near_leaders=False)


def uncompressed(values, everywhere):
    return np.minimum(values, values[np.isfinite(values)].max(initial=0))


PARTS = {
    "nothing": (auto, "_FRONT_LOADING", auto._FRONT_LOADING),
    "proposals": (Proposer, "to_explore", at_random),
    "neighbours": (Proposer, "to_explore", never_near_leaders),
    "forecasts": (Forecast, "of_trials", latest_scores),
    "crowding": (Forecast, "crowding", lambda forecast, points, others: np.zeros(len(points))),
    "compression": (scores, "compressed", uncompressed),
    "rounds": (auto, "_FRONT_LOADING", 0),
    "control": (auto, "_RUNS_FOR_A_CONTROL", np.inf),
}


def without(part):
    def method(task, budget, seed):
        with patch.object(*PARTS[part]):
            return policy(task, budget, seed, price=0)

    return method


METHODS = {f"without-{part}": without(part) for part in PARTS}

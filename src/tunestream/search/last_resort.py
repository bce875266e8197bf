"""Which trial to finish once every finalist has failed."""

from collections.abc import Sequence

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.history import TrialHistory, progress_key
from tunestream.search.space import Space

_DRAWS = 64


def safest_trial(space: Space, trials: Sequence[TrialHistory], seed: int) -> TrialHistory | None:
    """The best of the half that lies furthest from the failures, since the leaders tend to fail alike.

    It is a paused trial if there is one, and otherwise a new one.
    """
    failed = [trial for trial in trials if trial.state in ("diverged", "failed")]
    candidates = [trial for trial in trials if trial.state == "paused"]
    if not candidates:
        points = space.spread(np.random.default_rng([seed, len(trials)]).random((_DRAWS, space.width)))
        candidates = [TrialHistory(len(trials), space.decode(point)) for point in points]

    def features(group: Sequence[TrialHistory]) -> Array:
        return space.features(np.array([space.encode(trial.params) for trial in group]))

    distances = np.linalg.norm(features(candidates)[:, None] - features(failed), axis=2).min(1)
    rows = np.flatnonzero((distances >= np.median(distances)) & (distances > 0))
    return min((candidates[row] for row in rows), key=progress_key, default=None)

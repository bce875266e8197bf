"""Several objectives: the Pareto front, and the one score by which the scheduler ranks trials."""

import numpy as np
from numpy.typing import NDArray

from tunestream.search.dimensions import Array

_DIRECTIONS = 64
_AUGMENTATION = 0.2
"""The weight of the sum of the losses, which puts a trial ahead of one that it dominates."""
_LEAST_GAP = 0.05
"""So that any direction may be drawn, also where every trial is a finalist."""


def non_dominated(losses: Array) -> NDArray[np.bool_]:
    """Of rows of losses, those that no other beats in one column and equals in the rest."""
    kept = np.ones(len(losses), bool)
    for row in np.argsort(losses.sum(1), kind="stable"):
        if kept[row]:
            kept &= (losses < losses[row]).any(1) | (losses == losses[row]).all(1)
    return kept


def scalarised(losses: Array, finalists: NDArray[np.bool_]) -> Array:
    """From losses by trial, rung and objective to scores by trial and rung.

    A score is how far the trial reaches from the reference point in one direction, as in the hypervolume
    scalarisation (Golovin and Zhang, 2020). The direction is drawn anew with each finalist. It favours those
    in which the finalists lay furthest behind the front of the lowest rung.
    """
    rng, scores = np.random.default_rng(int(finalists.sum())), losses[..., 0].copy()
    directions = abs(rng.standard_normal((_DIRECTIONS, losses.shape[2])))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    places, chosen = np.full(losses[:, 0].shape, np.nan), None
    for rung in np.flatnonzero(np.isfinite(scores).any(0)):
        rows = np.isfinite(scores[:, rung])
        places[rows] = _placed(losses[rows, rung], places[rows])
        margins = 1.1 - places[rows]
        reach = (margins[:, None] / directions).min(2)
        if chosen is None:
            volumes = np.maximum(reach, 0) ** losses.shape[2]
            gaps = volumes.max(0) - volumes[finalists[rows]].max(0, initial=0)
            chosen = ((gaps + _LEAST_GAP) * rng.random(_DIRECTIONS)).argmax()
        scores[rows, rung] = -reach[:, chosen] - _AUGMENTATION * margins.sum(1)
    return scores


def _placed(losses: Array, below: Array) -> Array:
    """On the lowest rung the front spans 0 to 1. Above, trials keep the mean and spread that they had below.

    A loss that is unknown counts as the worst.
    """
    is_known = np.isfinite(losses)
    worst = np.nan_to_num(losses.max(0, where=is_known, initial=-np.inf), neginf=0)
    losses = np.where(is_known, losses, worst)
    front = losses[non_dominated(losses)]
    spans = np.where(np.ptp(front, axis=0) > 0, np.ptp(front, axis=0), np.median(losses, 0) - front.min(0))
    places = (losses - front.min(0)) / np.where(spans > 0, spans, 1)
    if (seen := ~np.isnan(below[:, 0])).any():
        for own, earlier in zip(places.T, below[seen].T, strict=True):
            if np.ptp(earlier) > 0 and np.ptp(own[seen]) > 0:
                own[:] = earlier.mean() + (own - own[seen].mean()) * earlier.std() / own[seen].std()
    return np.asarray(places)

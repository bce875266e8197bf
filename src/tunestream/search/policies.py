"""The policies by name."""

from collections.abc import Sequence
from typing import Any

from tunestream.search.baselines import Asha, Grid, Random
from tunestream.search.history import Params, TrialHistory, progress_key
from tunestream.search.policy import Policy
from tunestream.search.space import Space
from tunestream.search.stop_or_go import AutoOrStopOrGo

POLICIES: dict[str, type[Policy]] = {"auto": AutoOrStopOrGo, "random": Random, "grid": Grid, "asha": Asha}


def make_policy(
    policy: Any,
    space: Space,
    *,
    steps: int,
    seed: int,
    first: Sequence[Params] = (),
    earlier: Sequence[TrialHistory] = (),
) -> Policy:
    """`policy` is a name in POLICIES, or an Optuna sampler or its name.

    `first` lists configurations to start first, whole or in part. `earlier` is another study's history.
    """
    if isinstance(policy, str) and policy.lower() in POLICIES:
        return POLICIES[policy.lower()](space, steps=steps, seed=seed, first=first, earlier=earlier)
    from tunestream.search.sampler import OptunaSampler, find_sampler

    sampler = find_sampler(policy, list(POLICIES))
    return OptunaSampler(sampler, space, steps=steps, seed=seed, first=first, earlier=earlier)


def least_promising(trials: Sequence[TrialHistory]) -> list[int]:
    """The paused trials, least likely to be resumed first."""
    paused = [
        trial for trial in trials if trial.state == "paused" and trial.curve and trial.running_to is None
    ]
    return [trial.number for trial in sorted(paused, key=progress_key, reverse=True)]

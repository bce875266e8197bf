"""A policy's name stands for a sampler and a way of pruning."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tunestream.search.fidelity import Fidelity
from tunestream.search.gp_sampler import GaussianProcessSampler
from tunestream.search.halving import Pruning
from tunestream.search.history import TrialHistory
from tunestream.search.probes import ProbeSampler
from tunestream.search.sampler import Branch, GridSampler, RandomSampler, Sampler
from tunestream.search.scheduler import Scheduler

MakeSampler = Callable[[Branch, int, Sequence[TrialHistory]], Sampler]


def _auto(branch: Branch, seed: int, earlier: Sequence[TrialHistory]) -> Sampler:
    return (ProbeSampler if branch.rate else GaussianProcessSampler)(branch, seed, earlier)


POLICIES: dict[str, tuple[MakeSampler, Pruning]] = {
    "auto": (_auto, "rounds"),
    "random": (RandomSampler, "none"),
    "grid": (GridSampler, "none"),
    "asha": (RandomSampler, "asha"),
}


def find_policy(policy: Any) -> tuple[MakeSampler, Pruning]:
    """`policy` is a name in POLICIES, or an Optuna sampler or its name."""
    if isinstance(policy, str) and policy.lower() in POLICIES:
        return POLICIES[policy.lower()]
    from tunestream.search.optuna_sampler import OptunaSampler, find_sampler

    return partial(OptunaSampler, find_sampler(policy, list(POLICIES))), "none"


def make_scheduler(
    policy: Any,
    branches: Sequence[Branch],
    fidelity: Fidelity,
    seed: int,
    earlier: Sequence[TrialHistory] = (),
) -> Scheduler:
    """`earlier` is another study's history."""
    make, pruning = find_policy(policy)
    return Scheduler([make(branch, seed, branch.own(earlier)) for branch in branches], fidelity, pruning)

"""Optimisers: one file each, with a function `build(groups, hparams)` that gives a PyTorch optimiser."""

from importlib import import_module
from typing import Any

from torch.optim import Optimizer

from tunestream.config.hyperparameters import Hyperparameters


def make_optimizer(groups: list[dict[str, Any]], hparams: Hyperparameters) -> Optimizer:
    """The loop sets each group's "lr" before every update."""
    optimizer: Optimizer = import_module(f"{__name__}.adamw").build(groups, hparams)
    return optimizer


def named_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its state, by the name of each parameter that has one."""
    names = _names(optimizer)
    return {names[index]: state for index, state in optimizer.state_dict()["state"].items()}


def load_named_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    by_index = {index: state[name] for index, name in enumerate(_names(optimizer)) if name in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})


def _names(optimizer: Optimizer) -> list[str]:
    return [name for group in optimizer.param_groups for name in group["param_names"]]

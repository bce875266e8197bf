"""One file an optimiser, with a function `build(groups, hparams)` that gives a list of PyTorch optimisers."""

from importlib import import_module
from typing import Any

import torch

from tunestream.config.hyperparameters import Hyperparameters


class Optimizer:
    """The one that `hparams.optimizer` names. Its state is stored by parameter name.

    A group's `rate` is its multiple of the learning rate.
    """

    def __init__(self, groups: list[dict[str, Any]], hparams: Hyperparameters) -> None:
        build = import_module(f"{__name__}.{hparams.optimizer}").build
        self._parts: list[torch.optim.Optimizer] = build(groups, hparams)

    def step(self, learning_rate: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = learning_rate * group["rate"]
            part.step()

    def state_dict(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for part in self._parts:
            names = _names(part)
            named |= {names[index]: state for index, state in part.state_dict()["state"].items()}
        return named

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in self._parts:
            by_index = {index: state[name] for index, name in enumerate(_names(part)) if name in state}
            part.load_state_dict(part.state_dict() | {"state": by_index})


def _names(optimizer: torch.optim.Optimizer) -> list[str]:
    return [name for group in optimizer.param_groups for name in group["param_names"]]

from typing import Any

from torch.optim import SGD, Optimizer

from tunestream.config.hyperparameters import Hyperparameters


def build(groups: list[dict[str, Any]], hparams: Hyperparameters) -> list[Optimizer]:
    return [SGD(groups, momentum=hparams.adam_beta1)]

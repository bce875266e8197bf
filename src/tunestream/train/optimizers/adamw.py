from typing import Any

from torch.optim import AdamW, Optimizer

from tunestream.config.hyperparameters import Hyperparameters


def build(groups: list[dict[str, Any]], hparams: Hyperparameters) -> list[Optimizer]:
    return [AdamW(groups, betas=(hparams.adam_beta1, hparams.adam_beta2), fused=True)]

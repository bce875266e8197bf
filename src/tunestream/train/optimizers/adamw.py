from typing import Any

from torch.optim import AdamW

from tunestream.config.hyperparameters import Hyperparameters


def build(groups: list[dict[str, Any]], hparams: Hyperparameters) -> AdamW:
    return AdamW(groups, fused=True)

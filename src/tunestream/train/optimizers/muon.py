"""Muon (Jordan et al., 2024), scaled to take the same rates as AdamW. It is for matrices alone."""

from typing import Any

from torch.optim import Muon, Optimizer

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.optimizers import adamw


def build(groups: list[dict[str, Any]], hparams: Hyperparameters) -> list[Optimizer]:
    def part(matrices: bool) -> list[dict[str, Any]]:
        chosen = [
            group | {"params": [(n, w) for n, w in group["params"] if (w.dim() == 2) == matrices]}
            for group in groups
        ]
        return [group for group in chosen if group["params"]]

    muon = Muon(part(True), momentum=hparams.adam_beta1, adjust_lr_fn="match_rms_adamw")
    return [muon, *(adamw.build(others, hparams) if (others := part(False)) else [])]

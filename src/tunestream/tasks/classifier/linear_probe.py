"""Start a new head from a linear model of the frozen model's features.

A random head sends noise into the model for much of a short run (Kumar et al., 2022).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Criterion = Callable[[Tensor, Tensor], Tensor]
"""The mean loss of outputs against targets."""


def fit_head(
    layer: nn.Linear,
    features_ND: Tensor,
    targets: Tensor,
    sizes: Sequence[int],
    criterion: Criterion,
    penalties: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """The layer's weight and its bias, which is zero where it has none. `sizes` has each example's rows.

    Each penalty is tried with a fifth of the examples held out. One output is quick to fit, and its loss is
    noisy, so there each fifth has its turn.
    """
    has_bias, outputs = layer.bias is not None, layer.out_features
    mean_D = features_ND.mean(0)
    spread = (features_ND - mean_D).norm(dim=1).mean().clamp(min=1e-12)
    scaled_ND = (features_ND - mean_D) / spread
    folds_N = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)) % 5

    def held_out_loss(penalty: float, held_N: Tensor) -> float:
        weight_CD, bias_C = regress(scaled_ND[~held_N], targets[~held_N], outputs, penalty, criterion)
        return criterion(scaled_ND[held_N] @ weight_CD.T + bias_C, targets[held_N]).item()

    folds = [folds_N == fold for fold in (range(5) if outputs == 1 else [4]) if len(sizes) >= 5]
    penalty = min(penalties, key=lambda penalty: sum(held_out_loss(penalty, held_N) for held_N in folds))
    weight_CD, bias_C = regress(scaled_ND, targets, outputs, penalty, criterion)
    weight_CD = weight_CD / spread
    bias_C = bias_C - weight_CD @ mean_D
    if has_bias:
        return weight_CD, bias_C
    # Features share a large common part, which can carry the bias: this direction reads about 1 from each.
    ridge_DD = 1e-3 * len(targets) * spread**2 / len(mean_D) * torch.eye(len(mean_D))
    gram_DD = (features_ND.double().T @ features_ND.double()) + ridge_DD
    constant_D = torch.linalg.solve(gram_DD, features_ND.double().sum(0)).float()
    return weight_CD + torch.outer(bias_C, constant_D), torch.zeros_like(bias_C)


@torch.enable_grad()
def regress(
    features_ND: Tensor, targets: Tensor, outputs: int, penalty: float, criterion: Criterion
) -> tuple[Tensor, Tensor]:
    weight_CD = torch.zeros(outputs, features_ND.shape[1], requires_grad=True)
    bias_C = torch.zeros(outputs, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight_CD, bias_C], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        solver.zero_grad()
        fit = criterion(features_ND @ weight_CD.T + bias_C, targets)
        total = fit + penalty / 20 * (weight_CD.square().sum() + bias_C.square().sum())
        total.backward()
        return total

    solver.step(loss)
    return weight_CD.detach(), bias_C.detach()

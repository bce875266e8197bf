"""Start a classifier's new head from logistic regression on the frozen model's features.

A random head sends noise into the model for much of a short run (Kumar et al., 2022).
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tunestream.tasks.classifier.model import Classifier
from tunestream.text.examples import Example
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import in_batches

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
"""Each is tried with a fifth of the examples held out."""


def fit_head(base: Classifier, features_ND: Tensor, classes: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
    """The weight and the bias of `base.new_head`. The bias is zero where the layer has none."""
    classes_N = torch.from_numpy(classes)
    has_bias = base.new_head.bias is not None
    mean_D = features_ND.mean(0)
    spread = (features_ND - mean_D).norm(dim=1).mean().clamp(min=1e-12)
    scaled_ND = (features_ND - mean_D) / spread
    held_N = torch.arange(len(classes)) % 5 == 4

    def held_out_loss(penalty: float) -> float:
        weight_CD, bias_C = regress(scaled_ND[~held_N], classes_N[~held_N], len(base.classes), penalty)
        return F.cross_entropy(scaled_ND[held_N] @ weight_CD.T + bias_C, classes_N[held_N]).item()

    penalty = min(_PENALTIES, key=held_out_loss) if held_N.any() else _PENALTIES[0]
    weight_CD, bias_C = regress(scaled_ND, classes_N, len(base.classes), penalty)
    weight_CD = weight_CD / spread
    bias_C = bias_C - weight_CD @ mean_D
    if has_bias:
        return weight_CD, bias_C
    # Features share a large common part, which can carry the bias: this direction reads about 1 from each.
    ridge_DD = 1e-3 * len(classes) * spread**2 / len(mean_D) * torch.eye(len(mean_D))
    gram_DD = (features_ND.double().T @ features_ND.double()) + ridge_DD
    constant_D = torch.linalg.solve(gram_DD, features_ND.double().sum(0)).float()
    return weight_CD + torch.outer(bias_C, constant_D), torch.zeros_like(bias_C)


def features(base: Classifier, examples: Sequence[Example], micro: MicroBatching) -> Tensor:
    """What the head's last layer is given."""
    seen: list[Tensor] = []

    def forward(batch: Sequence[Example]) -> Tensor:
        base.logits([example.tokens.ids for example in batch])
        return seen.pop()

    with base.last_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].float())):
        return torch.from_numpy(in_batches(base, micro, examples, forward))


@torch.enable_grad()
def regress(
    features_ND: Tensor, classes_N: Tensor, classes: int, penalty: float, weights_C: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    weight_CD = torch.zeros(classes, features_ND.shape[1], requires_grad=True)
    bias_C = torch.zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight_CD, bias_C], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        solver.zero_grad()
        fit = F.cross_entropy(features_ND @ weight_CD.T + bias_C, classes_N, weights_C)
        total = fit + penalty / 20 * (weight_CD.square().sum() + bias_C.square().sum())
        total.backward()
        return total

    solver.step(loss)
    return weight_CD.detach(), bias_C.detach()

"""Log-probabilities of target tokens, without holding the logits of the whole vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunestream.train.native import kernels, library

_MOST_KEPT = 2**26
"""An adapter's fused pass keeps a number for each token and word. More than this are computed twice."""

Factors = tuple[Tensor, Tensor] | tuple[()]
"""`low_TR` and `up_VR`, whose product an adapter adds to the logits."""


@dataclass(frozen=True)
class LMHead:
    """logits = softcap(scale * (hidden @ weight.T + low @ up.T + bias))"""

    linear: Any
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: Any) -> "LMHead":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def _factors(self, hidden_TD: Tensor) -> Factors | None:
        """None where the layer's adapter does more than add a product."""
        adapter = getattr(self.linear, "adapter", None)
        return adapter.factors(hidden_TD) if adapter else ()

    def log_probabilities(self, hidden_TD: Tensor, targets_T: Tensor) -> Tensor:
        if (factors := self._factors(hidden_TD)) is None:
            logits_TV = self.scale_and_cap(self.linear(hidden_TD))
            return -torch.nn.functional.cross_entropy(logits_TV, targets_T, reduction="none")
        weight_VD, bias_V = self.linear.weight, self.linear.bias
        fits = not factors or len(hidden_TD) * len(weight_VD) <= _MOST_KEPT
        if torch.is_grad_enabled() and not weight_VD.requires_grad and self._is_plain(hidden_TD) and fits:
            log_p_T: Tensor = _FusedLogProbabilities.apply(hidden_TD, weight_VD, targets_T, *factors)  # type: ignore[no-untyped-call]
            if log_p_T.isfinite().all():
                return log_p_T
        return _ChunkedLogProbabilities.apply(hidden_TD, weight_VD, bias_V, self, targets_T, *factors)  # type: ignore[no-any-return, no-untyped-call]

    def _is_plain(self, hidden_TD: Tensor) -> bool:
        """Whether the CPU kernel can compute it. That overflows at a loss of 88, and the chunks take over."""
        return self.linear.bias is None and not self.softcap and self.scale == 1 and library.serves(hidden_TD)

    def scale_and_cap(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def chunks(self, hidden_TD: Tensor, factors: Factors = ()) -> Iterator[tuple[slice, Tensor]]:
        """The logits of each chunk of the vocabulary, in one buffer."""
        weight_VD, bias_V = self.linear.weight, self.linear.bias
        # On a CPU the buffer should stay in the cache; a GPU wants few large calls.
        cells = 2**19 if hidden_TD.device.type == "cpu" else 2**26
        width = min(len(weight_VD), max(512, cells // max(1, len(hidden_TD)) // 64 * 64))
        buffer = hidden_TD.new_empty(len(hidden_TD) * width)
        for start in range(0, len(weight_VD), width):
            weight_CD = weight_VD[part := slice(start, start + width)].to(hidden_TD.dtype)
            raw_TC = buffer[: len(hidden_TD) * len(weight_CD)].view(len(hidden_TD), len(weight_CD))
            torch.mm(hidden_TD, weight_CD.T, out=raw_TC)
            if factors:
                raw_TC.addmm_(factors[0], factors[1][part].T)
            yield part, self.scale_and_cap(raw_TC if bias_V is None else raw_TC.add_(bias_V[part]))

    def targets_and_normalisers(
        self, hidden_TD: Tensor, targets_T: Tensor, factors: Factors
    ) -> tuple[Tensor, Tensor]:
        """Each row's logit at its target, and the logsumexp of its logits."""
        if self._is_plain(hidden_TD):
            weight_VD = self.linear.weight
            target_logits_T = _logits_at(targets_T, hidden_TD, weight_VD, factors)
            sums_T, *_ = kernels.vocabulary_sums(
                hidden_TD, target_logits_T, weight_VD, *factors, weighted=False
            )
            if sums_T.isfinite().all():
                return target_logits_T, target_logits_T + sums_T.log()
        # Both come from the same rounded logits, or in bfloat16 a probability could pass 1.
        target_logits, normalisers = [], []
        for part, logits_TC in self.chunks(hidden_TD, factors):
            columns_T1, inside_T1 = _within(targets_T, part, logits_TC)
            target_logits.append(logits_TC.gather(1, columns_T1).where(inside_T1, 0))
            normalisers.append(logits_TC.logsumexp(1))
        return torch.cat(target_logits, dim=1).sum(1), torch.stack(normalisers).logsumexp(0)

    def most_likely(self, hidden_TD: Tensor) -> Tensor:
        if (factors := self._factors(hidden_TD)) is None:
            return torch.argmax(self.linear(hidden_TD), 1)
        tops = [(part.start, logits_TC.max(1)) for part, logits_TC in self.chunks(hidden_TD, factors)]
        winners_1T = torch.stack([top.values for _, top in tops]).argmax(0, keepdim=True)
        return torch.stack([start + top.indices for start, top in tops]).gather(0, winners_1T)[0]


def _logits_at(targets_T: Tensor, hidden_TD: Tensor, weight_VD: Tensor, factors: Factors) -> Tensor:
    """The kernel shifts by these, which saves a pass to find the maximum."""
    logits_T = (hidden_TD * weight_VD[targets_T]).sum(-1)
    return logits_T + (factors[0] * factors[1][targets_T]).sum(-1) if factors else logits_T


def _within(targets_T: Tensor, part: slice, logits_TC: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in a chunk, and whether it lies in that chunk at all."""
    columns_T1 = targets_T[:, None] - part.start
    clamped_T1 = columns_T1.clamp(0, logits_TC.shape[1] - 1)
    return clamped_T1, clamped_T1 == columns_T1


class _ChunkedLogProbabilities(torch.autograd.Function):
    """Log-probabilities by chunks of the vocabulary. The backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden_TD: Tensor, _: Tensor, __: Any, head: LMHead, targets_T: Tensor, *factors: Any
    ) -> Tensor:
        target_logits_T, normalisers_T = head.targets_and_normalisers(hidden_TD, targets_T, factors)
        ctx.save_for_backward(hidden_TD, targets_T, normalisers_T, *factors)
        ctx.head = head
        return target_logits_T - normalisers_T

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_TD, targets_T, normalisers_T, *factors), head = ctx.saved_tensors, ctx.head
        weight_VD, bias_V = head.linear.weight, head.linear.bias
        grad_hidden_TD = torch.zeros_like(hidden_TD, dtype=torch.float32)
        grad_weight_VD = torch.empty_like(weight_VD) if ctx.needs_input_grad[1] else None
        grad_bias_V = torch.empty_like(bias_V) if ctx.needs_input_grad[2] else None
        grad_factors = [torch.zeros_like(factor, dtype=torch.float32) for factor in factors]
        for part, logits_TC in head.chunks(hidden_TD, factors):
            slope = grad_T[:, None] * -head.scale
            if head.softcap:
                slope = slope * (1 - (logits_TC / head.softcap).square())
            columns_T1, inside_T1 = _within(targets_T, part, logits_TC)
            probabilities_TC = logits_TC.sub_(normalisers_T[:, None]).exp_()
            grad_TC = (
                probabilities_TC.scatter_add_(1, columns_T1, -inside_T1.float())
                .mul_(slope)
                .to(hidden_TD.dtype)
            )
            grad_hidden_TD += grad_TC @ weight_VD[part].to(hidden_TD.dtype)
            if grad_weight_VD is not None:
                grad_weight_VD[part] = grad_TC.T @ hidden_TD
            if grad_bias_V is not None:
                grad_bias_V[part] = grad_TC.sum(0)
            if factors:
                grad_factors[0] += grad_TC @ factors[1][part]
                grad_factors[1][part] = grad_TC.T @ factors[0]
        return grad_hidden_TD.to(hidden_TD.dtype), grad_weight_VD, grad_bias_V, None, None, *grad_factors


class _FusedLogProbabilities(torch.autograd.Function):
    """With a frozen output layer, one pass of the CPU kernel gives log-probabilities and their gradient.

    The gradient of log p is weight[target] - softmax(hidden @ weight.T) @ weight.
    """

    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, targets_T: Tensor, *factors: Any) -> Tensor:
        target_logits_T = _logits_at(targets_T, hidden_TD, weight_VD, factors)
        sums_T, weighted_TD, terms_VT = kernels.vocabulary_sums(
            hidden_TD, target_logits_T, weight_VD, *factors, weighted=True
        )
        slopes_TD = weight_VD[targets_T] - weighted_TD / sums_T[:, None]
        ctx.save_for_backward(slopes_TD, terms_VT, sums_T, targets_T, *factors)
        return -sums_T.log().where(slopes_TD.sum(1).isfinite(), torch.inf)

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor | None, ...]:
        (slopes_TD, terms_VT, sums_T, targets_T, *factors), grad_T1 = ctx.saved_tensors, grad_T[:, None]
        if not factors:
            return grad_T1 * slopes_TD, None, None
        (low_TR, up_VR), sums_T1 = factors, sums_T[:, None]
        grad_low_TR = grad_T1 * (up_VR[targets_T] - (up_VR.T @ terms_VT).T / sums_T1)
        grad_up_VR = (terms_VT @ (low_TR * -grad_T1 / sums_T1)).index_add_(0, targets_T, low_TR * grad_T1)
        return grad_T1 * slopes_TD, None, None, grad_low_TR, grad_up_VR

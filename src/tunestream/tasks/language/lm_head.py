"""Log-probabilities of target tokens, without ever holding the logits of the whole vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunestream.train.native import kernels, library

_LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class LMHead:
    """logits = softcap(scale * (hidden @ weight.T + bias))"""

    linear: Any
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: Any) -> "LMHead":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def log_probabilities(self, hidden_TD: Tensor, targets_T: Tensor) -> Tensor:
        weight_VD, bias_V = self.linear.weight, self.linear.bias
        if torch.is_grad_enabled() and not weight_VD.requires_grad and self._has_fast_path(hidden_TD):
            return _FusedLogProbabilities.apply(hidden_TD * self.scale, weight_VD, targets_T)  # type: ignore[no-any-return, no-untyped-call]
        return _ChunkedLogProbabilities.apply(hidden_TD, weight_VD, bias_V, self, targets_T)  # type: ignore[no-any-return, no-untyped-call]

    def _has_fast_path(self, hidden_TD: Tensor) -> bool:
        """Whether the head is a plain float32 matrix product on a CPU, which has fast paths."""
        plain = self.linear.bias is None and not self.softcap
        return plain and hidden_TD.device.type == "cpu" and hidden_TD.dtype == torch.float32

    def scale_and_cap(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def _weight_chunks(self, hidden_TD: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk of the vocabulary: its slice, its weights, and a reused buffer for its logits."""
        weight_VD = self.linear.weight
        # On a CPU the buffer should stay in the cache; a GPU wants few large calls.
        cells = 2**19 if hidden_TD.device.type == "cpu" else 2**26
        width = min(len(weight_VD), max(512, cells // max(1, len(hidden_TD)) // 64 * 64))
        buffer = hidden_TD.new_empty(len(hidden_TD) * width)
        for start in range(0, len(weight_VD), width):
            weight_CD = weight_VD[start : start + width].to(hidden_TD.dtype)
            buffer_TC = buffer[: len(hidden_TD) * len(weight_CD)].view(len(hidden_TD), len(weight_CD))
            yield slice(start, start + width), weight_CD, buffer_TC

    def chunks(self, hidden_TD: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits of each chunk of the vocabulary."""
        bias_V = self.linear.bias
        for part, weight_CD, buffer_TC in self._weight_chunks(hidden_TD):
            raw_TC = torch.mm(hidden_TD, weight_CD.T, out=buffer_TC)
            yield part, self.scale_and_cap(raw_TC if bias_V is None else raw_TC.add_(bias_V[part]))

    def targets_and_normalisers(self, hidden_TD: Tensor, targets_T: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logit at its target, and the logsumexp of its logits."""
        if self._has_fast_path(hidden_TD):
            # Shifting by the target's logit saves a pass to find the maximum. It overflows at a loss of 88.
            target_logits_T = (hidden_TD * self.linear.weight.index_select(0, targets_T)).sum(-1) * self.scale
            sums_T = self._sums_of_exponentials(hidden_TD, target_logits_T)
            if sums_T.isfinite().all():
                return target_logits_T, target_logits_T + sums_T.log()
        # Both come from the same rounded logits, or in bfloat16 a probability could pass 1.
        target_logits, normalisers = [], []
        for part, logits_TC in self.chunks(hidden_TD):
            columns_T1, inside_T1 = _within(targets_T, part, logits_TC)
            target_logits.append(logits_TC.gather(1, columns_T1).where(inside_T1, 0))
            normalisers.append(logits_TC.logsumexp(1))
        return torch.cat(target_logits, dim=1).sum(1), torch.stack(normalisers).logsumexp(0)

    def _sums_of_exponentials(self, hidden_TD: Tensor, shift_T: Tensor) -> Tensor:
        if library.serves(hidden_TD):
            scaled_TD = hidden_TD * self.scale
            return kernels.vocabulary_sums(scaled_TD, shift_T, self.linear.weight, weighted=False)[0]
        # The product itself can scale and subtract, and exp2 takes half the time of exp.
        sums_T, shift_T1 = torch.zeros_like(shift_T), shift_T[:, None] * -_LOG2_E
        for _, weight_CD, buffer_TC in self._weight_chunks(hidden_TD):
            torch.addmm(shift_T1, hidden_TD, weight_CD.T, alpha=self.scale * _LOG2_E, out=buffer_TC)
            sums_T += buffer_TC.exp2_().sum(1)
        return sums_T

    def most_likely(self, hidden_TD: Tensor) -> Tensor:
        tops = [(part.start, logits_TC.max(1)) for part, logits_TC in self.chunks(hidden_TD)]
        winners_1T = torch.stack([top.values for _, top in tops]).argmax(0, keepdim=True)
        return torch.stack([start + top.indices for start, top in tops]).gather(0, winners_1T)[0]


def _within(targets_T: Tensor, part: slice, logits_TC: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in a chunk, and whether it lies in that chunk at all."""
    columns_T1 = targets_T[:, None] - part.start
    clamped_T1 = columns_T1.clamp(0, logits_TC.shape[1] - 1)
    return clamped_T1, clamped_T1 == columns_T1


class _ChunkedLogProbabilities(torch.autograd.Function):
    """Log-probabilities by chunks of the vocabulary. The backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, bias_V: Tensor | None, head: LMHead, targets_T: Tensor
    ) -> Tensor:
        target_logits_T, normalisers_T = head.targets_and_normalisers(hidden_TD, targets_T)
        ctx.save_for_backward(hidden_TD, targets_T, normalisers_T)
        ctx.head = head
        return target_logits_T - normalisers_T

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_TD, targets_T, normalisers_T), head = ctx.saved_tensors, ctx.head
        weight_VD, bias_V = head.linear.weight, head.linear.bias
        grad_hidden_TD = torch.zeros_like(hidden_TD, dtype=torch.float32)
        grad_weight_VD = torch.empty_like(weight_VD) if ctx.needs_input_grad[1] else None
        grad_bias_V = torch.empty_like(bias_V) if ctx.needs_input_grad[2] else None
        for part, logits_TC in head.chunks(hidden_TD):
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
        return grad_hidden_TD.to(hidden_TD.dtype), grad_weight_VD, grad_bias_V, None, None


class _FusedLogProbabilities(torch.autograd.Function):
    """With a frozen output layer, one fused pass gives log-probabilities and their gradient.

    The gradient of log p is weight[target] - softmax(hidden @ weight.T) @ weight.
    The second term is attention with the frozen weight as keys and as values. A fused kernel gives it,
    and the normaliser too, in one pass over chunks that stay in the cache.
    """

    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, targets_T: Tensor) -> Tensor:
        rows_TD = weight_VD.index_select(0, targets_T)
        target_logits_T = (hidden_TD * rows_TD).sum(-1)
        if library.serves(hidden_TD):
            sums_T, weighted_TD = kernels.vocabulary_sums(
                hidden_TD, target_logits_T, weight_VD, weighted=True
            )
            if (sums_T + weighted_TD.sum(1)).isfinite().all():
                ctx.save_for_backward(rows_TD - weighted_TD / sums_T[:, None])
                return -sums_T.log()
        # PyTorch's kernel is parallel over heads, so make each chunk of the vocabulary a head.
        heads = min(len(weight_VD), torch.get_num_threads())
        even = len(weight_VD) // heads * heads
        parts = [weight_VD[:even].view(1, heads, even // heads, -1), weight_VD[None, None, even:]]
        means, normalisers = zip(
            *(
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    hidden_TD.expand(1, part.shape[1], -1, -1), part, part, scale=1.0
                )
                for part in parts
                if part.numel()
            ),
            strict=True,
        )
        means_HTD, normalisers_HT = torch.cat(means, dim=1)[0], torch.cat(normalisers, dim=1)[0]
        ctx.save_for_backward(rows_TD - (normalisers_HT.softmax(0)[..., None] * means_HTD).sum(0))
        return target_logits_T - normalisers_HT.logsumexp(0)

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor, None, None]:
        return grad_T[:, None] * ctx.saved_tensors[0], None, None

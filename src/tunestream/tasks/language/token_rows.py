"""The embedding rows of tokens that the base model never learned, trained beside the adapters.

Chat markup is often reserved in a base model's vocabulary, but never seen in its training. Such rows are all
but equal, so no adapter can make the model write one and not the others.

The trained rows are written into the frozen matrices, so every way of running the model sees them. Their
gradient comes from terms whose value is zero, which spares a gradient for the whole vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunestream.tasks.language.lm_head import LMHead

_PEFT_NAME = "token_adapter.trainable_tokens_delta"
_CHUNK = 8192
_TWIN_COSINE, _VANISHED = 0.995, 0.1
"""SmolLM2 has <|im_end|> at a cosine of 1.00 to its nearest row, and at 0.97 once it is instruction-tuned."""


class TokenRows:
    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self._inputs, self._outputs = model.get_input_embeddings(), model.get_output_embeddings()
        self._ids_K = torch.tensor(self.tokens, device=self._inputs.weight.device)
        self.is_tied = self._outputs.weight is self._inputs.weight
        layers = [self._inputs] if self.is_tied else [self._inputs, self._outputs]
        self._rows = {layer: nn.Parameter(layer.weight[self._ids_K].float(), False) for layer in layers}
        names = {module: name for name, module in model.named_modules()}
        self.layer_names = [names[layer] for layer in layers]
        self.parameters = {f"{names[layer]}.{_PEFT_NAME}": rows for layer, rows in self._rows.items()}
        self._output_rows_KD = self._rows[layers[-1]]
        self._inputs.register_forward_hook(self._input_gradient)
        self._outputs.register_forward_hook(self._logit_gradient)

    @torch.no_grad()
    def write(self) -> None:
        for layer, rows_KD in self._rows.items():
            layer.weight[self._ids_K] = rows_KD.to(layer.weight.dtype)

    def _input_gradient(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows_KD = self._rows[layer]
        if not (torch.is_grad_enabled() and rows_KD.requires_grad):
            return output
        zero_KD = (rows_KD - rows_KD.detach()) * getattr(layer, "embed_scale", 1)
        return output + ((inputs[0][..., None] == self._ids_K).float() @ zero_KD).to(output.dtype)

    def _logit_gradient(self, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Where transformers computes the logits, and not `LMHead`."""
        if not torch.is_grad_enabled():
            return output
        zero_KD = self._output_rows_KD - self._output_rows_KD.detach()
        return output.index_add(-1, self._ids_K, (inputs[0].float() @ zero_KD.T).to(output.dtype))

    def with_gradient(self, log_p_T: Tensor, head: LMHead, hidden_TD: Tensor, targets_T: Tensor) -> Tensor:
        """The slope of log p in a row's logit is 1 at its own token, less its probability."""
        if not torch.is_grad_enabled():
            return log_p_T
        hidden_TD, bias_V = hidden_TD.detach().float(), head.linear.bias
        raw_TK = hidden_TD @ self._output_rows_KD.T
        raw_T = (hidden_TD * head.linear.weight[targets_T]).sum(-1)
        if bias_V is not None:
            raw_TK, raw_T = raw_TK + bias_V[self._ids_K], raw_T + bias_V[targets_T]
        logits_TK, is_target_TK = head.scale_and_cap(raw_TK), targets_T[:, None] == self._ids_K
        leads_TK = (logits_TK - head.scale_and_cap(raw_T)[:, None]).where(~is_target_TK, 0)
        slopes_TK = is_target_TK.float() - (log_p_T[:, None] + leads_TK).exp().clamp(max=1)
        return log_p_T + (slopes_TK.detach() * (logits_TK - logits_TK.detach())).sum(-1)


@torch.no_grad()
def untrained_rows(weight_VD: Tensor, tokens: Sequence[int]) -> set[int]:
    """Those that have all but vanished, lie at the mean of all rows, or have a twin.

    Unseen tokens get the same gradient at every step, and so end up alike (Land and Bartolo, 2024).
    """
    sample_ND, rows_KD = weight_VD[:: len(weight_VD) // _CHUNK + 1].float(), weight_VD[list(tokens)].float()
    mean_D = sample_ND.mean(0)
    least = _VANISHED * (sample_ND - mean_D).norm(dim=1).median()
    vanished_K = torch.minimum(rows_KD.norm(dim=1), (rows_KD - mean_D).norm(dim=1)) < least
    directions_KD = F.normalize(rows_KD - mean_D, dim=1)
    alike_K = sum(
        (directions_KD @ F.normalize(chunk_CD.float() - mean_D, dim=1).T > _TWIN_COSINE).sum(1)
        for chunk_CD in weight_VD.split(_CHUNK)
    )
    return {token for token, untrained in zip(tokens, vanished_K | (alike_K > 1), strict=True) if untrained}

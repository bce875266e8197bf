"""The adapter that a study names as its `model`. It is what the base model is scored with, and each trial
starts as a copy of it."""

from typing import Any

import torch
from peft import LoraConfig, load_peft_weights
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.train.adapters import Adapter, adapter_class
from tunestream.train.adapters.experts import ExpertLora
from tunestream.train.pretrained import explained, not_trainable
from tunestream.train.targets import ExpertLayer, find_experts, find_targets, matches, peft_names, untie

_ROWS = ".token_adapter.trainable_tokens_delta"


class GivenAdapter:
    """Making one attaches it to the model, frozen."""

    def __init__(
        self, study: Study, model: Any, output_layer: dict[str, Any], *, ignores_head: bool, multimodal: bool
    ) -> None:
        self._model = model
        with explained(study.model):
            self._config: Any = LoraConfig.from_pretrained(study.model, revision=study.revision)
            stored = load_peft_weights(study.model, device="cpu", revision=study.revision)
        tensors = {name.removeprefix("base_model.model."): values for name, values in stored.items()}
        variant = "dora" if self._config.use_dora else "rslora" if self._config.use_rslora else "plain"
        self.shape: dict[str, Any] = {
            "lora_rank": self._config.r,
            "lora_alpha": float(self._config.lora_alpha),
            "lora_variant": variant,
        }
        """The tunables that it has settled."""
        self.adapters: dict[str, Adapter] = {}
        parameters = self._config.target_parameters or ()
        self.experts = {name: own for name, own in find_experts(model).items() if matches(name, parameters)}
        wrappers = peft_names(list(self.experts))
        for name, layer in (find_targets(model, None) | output_layer | self.experts).items():
            key = wrappers.get(name, name)
            key = _stored_name(model, key, tensors) if multimodal else key
            if f"{key}.lora_A.weight" in tensors:
                self.adapters[name] = adapter = self._like(name, layer, Hyperparameters())
                for part, weight in adapter.parameters().items():
                    values = tensors.pop(f"{key}.{part}", None)
                    if values is None or values.shape != weight.shape:
                        raise _misfit(study, self._config, f"{key}.{part}")
                    weight.requires_grad_(False).copy_(values)
        self.shape["output_layer_rate"] = float(bool(adapted := output_layer.keys() & self.adapters.keys()))
        for name in adapted:
            # peft saves the frozen layer too, in case that its embeddings were resized.
            if (whole := tensors.get(f"{name}.base_layer.weight")) is not None:
                frozen = output_layer[name].weight
                if torch.equal(whole.to(frozen), frozen):
                    del tensors[f"{name}.base_layer.weight"]
        self.tokens = self._write_rows(model, tensors, multimodal)
        """Those whose embeddings it has trained."""
        # A head starts anew, since an adapter's files don't say what its outputs mean.
        left = [
            name for name in tensors if not ignores_head or name.startswith(f"{model.base_model_prefix}.")
        ]
        if left or not self.adapters:
            raise not_trainable(study.model, f"it changes {min(left or tensors, default='nothing')}")
        self.attach()

    def _like(self, name: str, layer: Any, hparams: Hyperparameters) -> Adapter:
        own = dict(self.shape)
        for tunable, pattern in (
            ("lora_rank", self._config.rank_pattern),
            ("lora_alpha", self._config.alpha_pattern),
        ):
            own[tunable] = pattern.get(get_pattern_key(list(pattern), name), own[tunable])
        kind = ExpertLora if isinstance(layer, ExpertLayer) else adapter_class(own["lora_variant"])
        return kind(layer, hparams.model_copy(update=own), torch.Generator())

    def _write_rows(self, model: Any, tensors: dict[str, Tensor], multimodal: bool) -> list[int]:
        indices, tokens = self._config.trainable_token_indices, set()
        for name, layer in model.named_modules() if indices else ():
            key = _stored_name(model, name, tensors, _ROWS) if multimodal else name
            if (rows := tensors.pop(key + _ROWS, None)) is not None:
                by_layer = indices if isinstance(indices, dict) else {name: indices}
                # An output layer that is tied to the embeddings goes by their entry.
                ids = by_layer[min(by_layer, key=lambda end: not name.endswith(end))]
                layer.weight.data[ids] = rows.to(layer.weight)
                tokens.update(ids)
        return sorted(tokens)

    @property
    def layers(self) -> dict[str, Any]:
        return {name: adapter.layer for name, adapter in self.adapters.items() if name not in self.experts}

    @property
    def weights(self) -> list[Tensor]:
        return [weight for adapter in self.adapters.values() for weight in adapter.parameters().values()]

    def attach(self) -> None:
        for adapter in self.adapters.values():
            adapter.attach()

    def merge(self) -> None:
        """Into the model's own weights, for training all of them."""
        if self.shape["output_layer_rate"]:
            untie(self._model)
        for adapter in self.adapters.values():
            adapter.layer.weight.data = adapter.merged_weight()
            adapter.detach()

    def copy(self, hparams: Hyperparameters) -> dict[str, Adapter]:
        """For a trial to train, with its own dropout."""
        copies = {name: self._like(name, own.layer, hparams) for name, own in self.adapters.items()}
        for name, adapter in self.adapters.items():
            for part, weight in copies[name].parameters().items():
                weight.data.copy_(adapter.parameters()[part])
        return copies


def _stored_name(model: Any, name: str, tensors: dict[str, Tensor], part: str = ".lora_A.weight") -> str:
    """transformers renames a multimodal model's layers as it loads them. An adapter may use either name."""
    if name + part in tensors:
        return name
    [renamed] = revert_weight_conversion(model, {name + part: torch.empty(0)})
    return str(renamed).removesuffix(part)


def _misfit(study: Study, config: Any, weight: str) -> InputError:
    return InputError(
        f'model: the adapter "{study.model}" does not fit its base model, '
        f'"{config.base_model_name_or_path}": {weight} is missing or has another shape.\n'
        "Correct base_model_name_or_path in its adapter_config.json."
    )

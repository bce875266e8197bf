"""Write trained weights in the forms that peft and transformers load."""

import copy
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from tunestream.train.pretrained import quietly
from tunestream.train.targets import is_quantised, matches, plain_weight
from tunestream.train.weights import Weights

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def save_model(
    weights: Weights,
    tokenizer: Any,
    folder: Path,
    *,
    model: str,
    revision: str | None,
    stops: Sequence[int] = (),
) -> None:
    """An adapter where there is one. A classifier is saved whole, since its labels live in its config."""
    folder.mkdir(parents=True, exist_ok=True)
    base = weights.base
    with quietly():
        if base.labels:
            _save_classifier(weights, tokenizer, folder)
        elif weights.adapters:
            _save_adapter(weights, folder, model, revision)
        else:
            base.model.save_pretrained(folder)
        if not base.labels:
            settings = copy.deepcopy(base.model.generation_config)
            settings.eos_token_id = wider_stops(base.model, stops) or settings.eos_token_id
            settings._from_model_config = False  # Or transformers would derive it from config.json again.
            settings.to_json_file(folder / "generation_config.json")
        _ending_with(tokenizer, stops).save_pretrained(folder)
        for name in _PROCESSOR_FILES if base.is_multimodal else ():
            with suppress(OSError):
                shutil.copyfile(str(cached_file(model, name, revision=revision)), folder / name)


def wider_stops(model: Any, stops: Sequence[int]) -> list[int]:
    """`stops` and the model's own, or nothing where those suffice."""
    own = model.generation_config.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    return [] if set(stops) <= set(own) else list(dict.fromkeys([*stops, *own]))


def _ending_with(tokenizer: Any, stops: Sequence[int]) -> Any:
    """A server stops at the tokenizer's EOS, and reads no generation config beside an adapter."""
    if not stops or tokenizer.eos_token_id in stops or "eos_token" in str(tokenizer.chat_template):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    return tokenizer


def _save_adapter(weights: Weights, folder: Path, model: str, revision: str | None) -> None:
    from peft import LoraConfig

    adapters, base, rows = weights.adapters, weights.base, weights.base.token_rows
    short_names = sorted({name.rpartition(".")[2] for name in adapters})
    matched = {name for name, _ in weights.base.model.named_modules() if matches(name, short_names)}
    options = {name: adapter.peft_options() for name, adapter in adapters.items()}
    usual = next(iter(options.values()))
    ranks, alphas = (
        {name: own[key] for name, own in options.items() if own[key] != usual[key]}
        for key in ("r", "lora_alpha")
    )
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model,
        revision=revision,
        target_modules=short_names if matched == set(adapters) and not base.is_multimodal else list(adapters),
        trainable_token_indices=dict.fromkeys(rows.layer_names, rows.tokens) if rows else None,
        fan_in_fan_out=any(isinstance(adapter.layer, Conv1D) for adapter in adapters.values()),
        inference_mode=True,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        **usual,
    ).save_pretrained(str(folder))
    named = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.parameters.items()}
    if base.is_multimodal:  # transformers renames these as it loads them, and servers go by the files' names.
        named = revert_weight_conversion(base.model, named)
    tensors = {f"base_model.model.{name}": weight for name, weight in named.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _save_classifier(weights: Weights, tokenizer: Any, folder: Path) -> None:
    model = weights.base.model
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    if weights.base.forward.causal:
        _give_a_padding_token(tokenizer, config)
    with torch.device("meta"):
        whole = type(model)(config)
    state = model.state_dict() | {f"{name}.weight": a.merged_weight() for name, a in weights.adapters.items()}
    for name, layer in model.named_modules():
        if is_quantised(layer) and name not in weights.adapters:
            state[f"{name}.weight"] = plain_weight(layer)
    whole.load_state_dict(
        {name: state[name].to("cpu", copy=True) for name in whole.state_dict()}, assign=True
    )
    whole.float().save_pretrained(folder)


def _give_a_padding_token(tokenizer: Any, config: Any) -> None:
    """A decoder classifies by its last token that isn't padding, and can't take a batch without one."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id

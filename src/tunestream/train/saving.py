"""Write trained weights in the forms that peft and transformers load."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tunestream.train.pretrained import quietly
from tunestream.train.targets import matches, plain_weight
from tunestream.train.weights import Weights


def save_model(weights: Weights, tokenizer: Any, folder: Path, *, model: str, revision: str | None) -> None:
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
        tokenizer.save_pretrained(folder)


def _save_adapter(weights: Weights, folder: Path, model: str, revision: str | None) -> None:
    from peft import LoraConfig

    adapters = weights.adapters
    short_names = sorted({name.rpartition(".")[2] for name in adapters})
    matched = {name for name, _ in weights.base.model.named_modules() if matches(name, short_names)}
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model,
        revision=revision,
        target_modules=short_names if matched == set(adapters) else list(adapters),
        fan_in_fan_out=any(isinstance(adapter.layer, Conv1D) for adapter in adapters.values()),
        inference_mode=True,
        **next(iter(adapters.values())).peft_options(),
    ).save_pretrained(str(folder))
    tensors = {
        f"base_model.model.{name}": weight.detach().to("cpu", copy=True)
        for name, weight in weights.parameters.items()
    }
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
        if hasattr(getattr(layer, "weight", None), "quant_state") and name not in weights.adapters:
            state[f"{name}.weight"] = plain_weight(layer)
    whole.load_state_dict(
        {name: state[name].to("cpu", copy=True) for name in whole.state_dict()}, assign=True
    )
    whole.save_pretrained(folder)


def _give_a_padding_token(tokenizer: Any, config: Any) -> None:
    """A decoder classifies by its last token that isn't padding, and can't take a batch without one."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id

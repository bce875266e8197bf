"""Write trained weights in the forms that peft and transformers load."""

import copy
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from tunestream.train.base_model import HEAD_FILE
from tunestream.train.pretrained import commit_of, without_adapter
from tunestream.train.targets import is_quantised, matches, peft_names, plain_weight
from tunestream.train.weights import Weights


def save_adapter(weights: Weights, folder: Path, **settings: Any) -> None:
    """`settings` are further arguments of peft's `LoraConfig`."""
    from peft import LoraConfig

    adapters, base, study = weights.adapters, weights.base, without_adapter(weights.base.study)
    wrappers = peft_names([name for name in adapters if name in base.experts])
    linear = [name for name in adapters if name not in wrappers]
    short_names = sorted({name.rpartition(".")[2] for name in linear})
    matched = {name for name, _ in base.model.named_modules() if matches(name, short_names)}
    options = {name: adapter.peft_options() for name, adapter in adapters.items()}
    # Beside experts, peft refuses dropout, and doubles a rank and an alpha that are not spelled out.
    usual: dict[str, Any] = next(iter(options.values())) | ({"lora_dropout": 0.0} if wrappers else {})
    ranks, alphas = (
        {name: own[key] for name, own in options.items() if own[key] != usual[key] or name in wrappers}
        for key in ("r", "lora_alpha")
    )
    LoraConfig(
        base_model_name_or_path=study.model,
        revision=commit_of(study) if study.revision else None,
        target_modules=short_names if matched == set(linear) and not base.is_multimodal else linear,
        target_parameters=list(wrappers) or None,
        fan_in_fan_out=any(isinstance(adapter.layer, Conv1D) for adapter in adapters.values()),
        inference_mode=True,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        **usual,
        **settings,
    ).save_pretrained(str(folder))
    named = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.parameters.items()}
    for name, wrapper in wrappers.items():
        named |= {f"{wrapper}.{part}": named.pop(f"{name}.{part}") for part in adapters[name].parameters()}
    if base.is_multimodal:  # transformers renames these as it loads them, and servers go by the files' names.
        named = revert_weight_conversion(base.model, named)
    tensors = {f"base_model.model.{name}": weight for name, weight in named.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def save_merged(weights: Weights, folder: Path, **settings: Any) -> None:
    merged_model(weights, **settings).save_pretrained(folder)
    if (head := weights.base.added_head) is not None:
        save_file({name: values.cpu() for name, values in head.state_dict().items()}, folder / HEAD_FILE)


def merged_model(weights: Weights, **settings: Any) -> Any:
    """A copy to save, in float32, with the adapters merged into it. `settings` go into its config.json."""
    with weights.base.shards.on_the_host() if weights.base.shards else nullcontext():
        return _merged_model(weights, settings)


def _merged_model(weights: Weights, settings: dict[str, Any]) -> Any:
    model = weights.base.model
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.update(settings)
    with torch.device("meta"):
        whole = type(model)(config)
    # state_dict() would have FSDP put its shards back.
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    state = {name: values.detach() for name, values in named}
    state |= {n if n in state else f"{n}.weight": a.merged_weight() for n, a in weights.adapters.items()}
    for name, layer in model.named_modules():
        if is_quantised(layer) and name not in weights.adapters:
            state[f"{name}.weight"] = plain_weight(layer)
    # Tied weights share one copy, and so are saved once.
    keys = {name: (state[name].data_ptr(), state[name].shape) for name in whole.state_dict()}
    distinct = {key: state[name] for name, key in keys.items()}
    copies = {
        k: w.to("cpu", torch.float32 if w.is_floating_point() else None, copy=True)
        for k, w in distinct.items()
    }
    whole.load_state_dict({name: copies[key] for name, key in keys.items()}, assign=True)
    return whole.float()

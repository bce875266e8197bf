"""What `axolotl train` reads."""

from collections.abc import Mapping
from typing import Any

from tunestream.config.trainers.conversion import OWN_HOLDOUT, PACKS, TRANSFORMERS, Conversion

KEYS = TRANSFORMERS | {
    "model": "base_model",
    "revision": "revision_of_model",
    "chat_template": "chat_template_jinja",
    "beta": "rl_beta|dpo_beta",
    "rslora": "peft_use_rslora",
    "dora": "peft_use_dora",
    "max_length": "sequence_len",
    "batch_size": "micro_batch_size",
    "length": "num_epochs",
    "schedule": "lr_scheduler",
    "optimizer": "optimizer",
}


def read(config: Conversion) -> None:
    study, method, adapter = config.study, config.take("rl"), config.take("adapter")
    if method == "dpo":
        study["task"] = "dpo"
    elif method or config.peek("reward_model"):
        raise config.refuse(method or "reward_model")
    config.read_table(has_adapters=adapter)
    if adapter == "qlora":
        study["train"]["method"] = "qlora"
    elif adapter and adapter != "lora":
        config.leave("adapter", "The adapters are LoRA's")
    if adapter and config.take("lora_target_linear") and study["train"].pop("lora_targets", None):
        config.leave("lora_target_modules", "lora_target_linear adapts all linear layers")
    for role, key in (("data", "datasets"), ("data", "pretraining_dataset"), ("validation", "test_datasets")):
        study[role] += [source for entry in config.entries(key) for source in _sources(config, entry)]
    for key, reason in (("val_set_size", OWN_HOLDOUT), ("sample_packing", PACKS)):
        if config.peek(key):
            config.leave(key, reason)


def _sources(config: Conversion, entry: str) -> list[dict[str, Any]]:
    if isinstance(config.peek(entry), str):
        return config.sources(config.take(entry), None, {})
    templates: dict[str, Any] = {}
    if isinstance(kind := config.peek(f"{entry}.type"), Mapping):
        own = f"{entry}.type."
        text = config.take(own + "format") or "{instruction}"
        for name in ("instruction", "input"):
            text = text.replace(f"{{{name}}}", f"{{\0{config.take(f'{own}field_{name}') or name}}}")
        templates = {"prompt": text.replace("\0", ""), "system": config.take(own + "system_prompt")}
        templates["completion"] = config.template(own + "field_output") or "{output}"
        if config.study["task"] == "dpo":
            templates = {
                name: config.template(f"{own}field_{name}") for name in ("prompt", "chosen", "rejected")
            }
    elif config.take(f"{entry}.type") in ("completion", "pretrain"):
        templates["text"] = config.template(f"{entry}.field", f"{entry}.text_column") or "{text}"
    elif kind and not str(kind).startswith("chat_template"):
        config.leave(f"{entry}.type", "Columns are found by name, and put into the model's own chat template")
    load = {key: config.take(f"{entry}.{key}") for key in ("name", "data_files", "revision")}
    config.take(f"{entry}.ds_type")  # The file shows its format.
    return config.sources(config.take(f"{entry}.path"), config.take(f"{entry}.split"), load, **templates)

"""What `axolotl train` reads."""

from collections.abc import Mapping
from typing import Any

from tunestream.config.trainers.conversion import Conversion


def read(config: Conversion) -> None:
    study = config.study
    if (method := config.take("rl")) == "dpo":
        study["task"] = "dpo"
        config.set("beta", config.number("rl_beta", "dpo_beta"), "rl_beta")
    elif method or config.peek("reward_model"):
        raise config.refuse(method or "reward_model")
    study["model"], study["revision"] = config.take("base_model"), config.take("revision_of_model")
    study["trust_remote_code"], study["seed"] = config.take("trust_remote_code"), config.take("seed")
    study["chat_template"] = config.take("chat_template_jinja")
    for role, key in (("data", "datasets"), ("data", "pretraining_dataset"), ("validation", "test_datasets")):
        study[role] += [source for entry in config.entries(key) for source in _sources(config, entry)]
    if config.peek("val_set_size"):
        config.leave("val_set_size", "The study sizes its own holdout")
    if adapter := config.take("adapter"):
        if adapter not in ("lora", "qlora"):
            config.leave("adapter", "The adapters are LoRA's")
        quantised, rslora, dora = map(config.take, ("load_in_4bit", "peft_use_rslora", "peft_use_dora"))
        config.adapters(quantised=quantised or adapter == "qlora", rslora=rslora, dora=dora)
        config.copy(lora_rank="lora_r", lora_alpha="lora_alpha", lora_dropout="lora_dropout")
        if not config.take("lora_target_linear"):
            config.set("lora_targets", config.take("lora_target_modules"), "lora_target_modules")
    else:
        study["train"]["method"] = "full"
    config.copy(
        **{key: key for key in ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm")}
    )
    config.copy(max_length="sequence_len")
    config.batch("micro_batch_size", 1)
    if config.peek("sample_packing"):
        config.leave(
            "sample_packing", "batch_size counts examples, not packs: raise it for as many tokens an update"
        )
    config.length("num_epochs", "warmup_steps", "max_steps")
    config.schedule("lr_scheduler", config.take("lr_scheduler"))
    config.optimizer("optimizer")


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

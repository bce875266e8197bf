"""What `tune run RECIPE --config` reads."""

import re
from typing import Any

from tunestream.config.trainers.conversion import PACKS, Conversion

KEYS = {
    **{name: f"model.{name}" for name in ("lora_rank", "lora_alpha", "lora_dropout")},
    "model": "checkpointer.checkpoint_dir",
    "seed": "seed",
    "beta": "loss.beta",
    "quantised": "model.quantize_base",
    "dora": "model.use_dora",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas.0",
    "adam_beta2": "optimizer.betas.1",
    "max_grad_norm": "clip_grad_norm",
    "max_length": "tokenizer.max_seq_len",
    "batch_size": "batch_size",
    "length": "epochs",
    "warmup": "lr_scheduler.num_warmup_steps",
    "updates": "max_steps_per_epoch",
    "schedule": "lr_scheduler._component_",
    "optimizer": "optimizer._component_",
}
_HUB_IDS = {
    "alpaca_dataset": "tatsu-lab/alpaca",
    "alpaca_cleaned_dataset": "yahma/alpaca-cleaned",
    "cnn_dailymail_articles_dataset": "ccdv/cnn_dailymail",
    "grammar_dataset": "liweili/c4_200m",
    "hh_rlhf_helpful_dataset": "RLHFlow/HH-RLHF-Helpful-standard",
    "samsum_dataset": "Samsung/samsum",
    "slimorca_dataset": "Open-Orca/SlimOrca-Dedup",
    "stack_exchange_paired_dataset": "lvwerra/stack-exchange-paired",
    "wikitext_dataset": "EleutherAI/wikitext_document_level",
}
_TEXT_COLUMNS = {
    "text_completion_dataset": "text",
    "cnn_dailymail_articles_dataset": "article",
    "wikitext_dataset": "page",
}
_INSTRUCT = ("instruct_dataset", "grammar_dataset", "samsum_dataset")
_MLP = ["gate_proj", "up_proj", "down_proj"]


def read(config: Conversion) -> None:
    study, loss = config.study, str(config.take("loss._component_"))
    if config.peek("teacher_model") or not re.search("DPOLoss$|CE|CrossEntropy|^None$", loss):
        raise config.refuse("a teacher" if config.peek("teacher_model") else loss)
    if "multimodal" in str(config.peek("dataset")):
        raise config.refuse("images")
    study["task"] = "dpo" if loss.endswith("DPOLoss") else "sft"
    study["train"] = {"max_grad_norm": 0} | ({} if config.peek("lr_scheduler") else {"schedule": "constant"})
    builder = str(config.take("model._component_"))
    config.read_table(has_adapters="lora" in builder)
    # `tune download` puts Meta's own format into original/, inside the Hub's.
    study["model"] = str(study["model"] or "").rstrip("/").removesuffix("/original")
    if "qlora" in builder:
        study["train"]["method"] = "qlora"
    if "lora" in builder and ".phi" not in builder:  # transformers fuses Phi's projections.
        names = [str(name).replace("output_", "o_") for name in config.take("model.lora_attn_modules") or ()]
        config.set("lora_targets", names + _MLP * bool(config.take("model.apply_lora_to_mlp")) or None)
    if not config.peek("model.apply_lora_to_output"):
        config.take("model.apply_lora_to_output")
    for role, key in (("data", "dataset"), ("validation", "dataset_val")):
        study[role] += [source for entry in config.entries(key) for source in _sources(config, entry)]


def _sources(config: Conversion, entry: str) -> list[dict[str, Any]]:
    builder = str(config.take(f"{entry}._component_")).rpartition(".")[2]
    templates = {"system": config.take(f"{entry}.new_system_prompt")}
    if builder in _TEXT_COLUMNS:
        templates["text"] = config.template(f"{entry}.column") or f"{{{_TEXT_COLUMNS[builder]}}}"
    elif builder in _INSTRUCT and config.peek(f"{entry}.column_map"):
        templates["prompt"] = config.template(f"{entry}.column_map.input") or "{input}"
        templates["completion"] = config.template(f"{entry}.column_map.output") or "{output}"
    if config.peek(f"{entry}.packed"):
        config.leave(f"{entry}.packed", PACKS)
    load = {key: config.take(f"{entry}.{key}") for key in ("name", "data_dir", "data_files")}
    path = config.take(f"{entry}.source") or _HUB_IDS.get(builder)
    return config.sources(path, config.take(f"{entry}.split") or "train", load, **templates)

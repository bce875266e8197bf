"""What `tune run RECIPE --config` reads."""

from typing import Any

from tunestream.config.trainers.conversion import Conversion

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
_MLP = ["gate_proj", "up_proj", "down_proj"]


def read(config: Conversion) -> None:
    study, loss = config.study, str(config.peek("loss._component_"))
    if config.peek("teacher_model") or not (
        loss.endswith("DPOLoss") or "CE" in loss or "CrossEntropy" in loss or loss == "None"
    ):
        raise config.refuse("a teacher" if config.peek("teacher_model") else loss)
    if "multimodal" in str(config.peek("dataset")):
        raise config.refuse("images")
    config.take("loss._component_")
    if loss.endswith("DPOLoss"):
        study["task"] = "dpo"
        config.copy(beta="loss.beta")
    # `tune download` puts Meta's own format into original/, inside the Hub's.
    study["model"] = (
        str(config.take("checkpointer.checkpoint_dir") or "").rstrip("/").removesuffix("/original")
    )
    study["seed"] = config.take("seed")
    for role, key in (("data", "dataset"), ("validation", "dataset_val")):
        study[role] += [source for entry in config.entries(key) for source in _sources(config, entry)]
    if "lora" in (builder := str(config.take("model._component_"))):
        quantised = config.take("model.quantize_base") or "qlora" in builder
        config.adapters(quantised=quantised, rslora=False, dora=config.take("model.use_dora"))
        config.copy(**{name: f"model.{name}" for name in ("lora_rank", "lora_alpha", "lora_dropout")})
        if ".phi" not in builder:  # transformers fuses Phi's projections.
            targets = [
                str(name).replace("output_", "o_") for name in config.take("model.lora_attn_modules") or ()
            ]
            targets += _MLP if config.take("model.apply_lora_to_mlp") else []
            config.set("lora_targets", targets or None, "model.lora_attn_modules")
        if not config.peek("model.apply_lora_to_output"):
            config.take("model.apply_lora_to_output")
    else:
        study["train"]["method"] = "full"
    config.copy(learning_rate="optimizer.lr", weight_decay="optimizer.weight_decay")
    config.copy(
        adam_beta1="optimizer.betas.0", adam_beta2="optimizer.betas.1", max_length="tokenizer.max_seq_len"
    )
    config.set("max_grad_norm", config.number("clip_grad_norm") or 0, "clip_grad_norm")
    config.batch("batch_size", 1)
    config.length("epochs", "lr_scheduler.num_warmup_steps", "max_steps_per_epoch")
    schedule = config.take("lr_scheduler._component_") or "constant"
    config.schedule("lr_scheduler._component_", "cosine" if "cosine" in str(schedule) else schedule)
    config.optimizer("optimizer._component_")


def _sources(config: Conversion, entry: str) -> list[dict[str, Any]]:
    builder = str(config.take(f"{entry}._component_")).rpartition(".")[2]
    templates = {"system": config.take(f"{entry}.new_system_prompt")}
    if builder in _TEXT_COLUMNS:
        templates["text"] = config.template(f"{entry}.column") or f"{{{_TEXT_COLUMNS[builder]}}}"
    elif builder in ("instruct_dataset", "grammar_dataset", "samsum_dataset") and config.peek(
        f"{entry}.column_map"
    ):
        templates["prompt"] = config.template(f"{entry}.column_map.input") or "{input}"
        templates["completion"] = config.template(f"{entry}.column_map.output") or "{output}"
    if config.peek(f"{entry}.packed"):
        config.leave(
            f"{entry}.packed", "batch_size counts examples, not packs: raise it for as many tokens an update"
        )
    load = {key: config.take(f"{entry}.{key}") for key in ("name", "data_dir", "data_files")}
    path = config.take(f"{entry}.source") or _HUB_IDS.get(builder)
    return config.sources(path, config.take(f"{entry}.split") or "train", load, **templates)

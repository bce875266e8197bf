"""How TRL, Axolotl and torchtune name their settings."""

from collections.abc import Mapping
from typing import Any

_TRANSFORMERS = {
    **{key: key for key in ("seed", "trust_remote_code", "learning_rate", "weight_decay", "max_grad_norm")},
    **{key: key for key in ("adam_beta1", "adam_beta2", "lora_alpha", "lora_dropout")},
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules",
    "quantised": "load_in_4bit",
    "warmup": "warmup_steps|warmup_ratio",
    "updates": "max_steps",
}
KEYS = {
    "TRL": {
        **_TRANSFORMERS,
        "model": "model_name_or_path",
        "revision": "model_revision",
        "beta": "beta",
        "kl_weight": "beta",
        "group_size": "num_generations",
        "temperature": "temperature",
        "rslora": "use_rslora",
        "dora": "use_dora",
        "max_length": "max_length|max_seq_length",
        "batch_size": "per_device_train_batch_size",
        "length": "num_train_epochs",
        "schedule": "lr_scheduler_type",
        "optimizer": "optim",
    },
    "Axolotl": {
        **_TRANSFORMERS,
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
    },
    "torchtune": {
        **{name: f"model.{name}" for name in ("lora_rank", "lora_alpha", "lora_dropout")},
        **{name: name for name in ("seed", "batch_size")},
        "model": "checkpointer.checkpoint_dir",
        "beta": "loss.beta",
        "quantised": "model.quantize_base",
        "dora": "model.use_dora",
        "learning_rate": "optimizer.lr",
        "weight_decay": "optimizer.weight_decay",
        "adam_beta1": "optimizer.betas.0",
        "adam_beta2": "optimizer.betas.1",
        "max_grad_norm": "clip_grad_norm",
        "max_length": "tokenizer.max_seq_len",
        "length": "epochs",
        "warmup": "lr_scheduler.num_warmup_steps",
        "updates": "max_steps_per_epoch",
        "schedule": "lr_scheduler._component_",
        "optimizer": "optimizer._component_",
    },
}
"""Each trainer's dotted key for our name. Of "a|b", the first that is given counts."""

TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
"""The functions that TRL's script knows by a bare name."""

TORCHTUNE_DATASETS = {
    "alpaca_dataset": ("tatsu-lab/alpaca", None),
    "alpaca_cleaned_dataset": ("yahma/alpaca-cleaned", None),
    "cnn_dailymail_articles_dataset": ("ccdv/cnn_dailymail", "{article}"),
    "grammar_dataset": ("liweili/c4_200m", None),
    "hh_rlhf_helpful_dataset": ("RLHFlow/HH-RLHF-Helpful-standard", None),
    "samsum_dataset": ("Samsung/samsum", None),
    "slimorca_dataset": ("Open-Orca/SlimOrca-Dedup", None),
    "stack_exchange_paired_dataset": ("lvwerra/stack-exchange-paired", None),
    "text_completion_dataset": (None, "{text}"),
    "wikitext_dataset": ("EleutherAI/wikitext_document_level", "{page}"),
}
"""Each builder's Hub id, and its template if the rows are plain text."""

REASONS = {
    "batch_size counts examples, not packs: raise it for as many tokens an update": "pack(ed|ing)$",
    "A run is counted in epochs or tokens: set train.length": "^max_steps",
    "Only answers are trained, in the model's own chat template": (
        r"train_on_|_only_loss|roles_to_train|chat_template|prompt_template|\.type$"
    ),
    "The study holds out, scores, logs and saves by itself, and chooses how to compute": (
        "output_dir|log(?!it)|eval|save|report_to|wandb|run_name|resume|best_model|checkpoint(er|ing)|"
        "prepared_path|early_stopping|(set|split)_size|pack|pad|(bf|fp)16|tf32|d(s_)?type|offload|profiler|"
        "att(ention|n_impl)|compile|kernel|fused|^device|use_cpu|num_proc|dataloader|group_by_length|shuffle|"
        "^tokenizer[._]|^model_type|in_bwd|^bnb_|vllm"
    ),
}
"""Why a key that fits the pattern is not carried over."""


def trainer_of(values: Any) -> str | None:
    """None for anything that may be a study."""
    if not isinstance(values, Mapping):
        return None
    if isinstance(model := values.get("model"), Mapping) and "_component_" in model:
        return "torchtune"
    if "model" in values or "data" in values:
        return None
    of_trl = {"model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs"}
    return "Axolotl" if "base_model" in values else "TRL" if values.keys() & of_trl else None

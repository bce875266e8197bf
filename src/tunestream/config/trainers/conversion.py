"""Builds a study from a trainer's configuration, and tracks the keys that were not carried over."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.config.training import Training
from tunestream.errors import InputError

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
TRANSFORMERS = {
    **{key: key for key in ("seed", "trust_remote_code", "learning_rate", "weight_decay", "max_grad_norm")},
    **{key: key for key in ("adam_beta1", "adam_beta2", "lora_alpha", "lora_dropout")},
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules",
    "quantised": "load_in_4bit",
    "warmup": "warmup_steps",
    "updates": "max_steps",
}
"""The keys that TRL and Axolotl share, by our name for them. Each trainer's table adds to these."""
PACKS = "batch_size counts examples, not packs: raise it for as many tokens an update"
OWN_HOLDOUT = "The study sizes its own holdout"
_TOP_LEVEL = ("model", "revision", "trust_remote_code", "seed", "chat_template")
_NUMBERS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm", "max_length")
_UNKNOWN = "The built-in loop has no such setting"
_REASONS = {
    "Only answers are trained, in the model's own chat template": (
        "train_on_input|_only_loss|roles_to_train|train_on_eo|chat_template|prompt_template"
    ),
    "The study pauses, scores, logs and saves by itself": (
        "output_dir|log(?!it)|eval|save|report_to|wandb|run_name|resume|load_best|metric_for_best|profiler"
        r"|^checkpointer\.|prepared_path|early_stopping"
    ),
    "How to compute it is chosen for you": (
        "pack|pad|bf16|fp16|tf32|dtype|checkpointing|offload|att(ention|n_impl)|compile|kernel|fused|^device"
        r"|use_cpu|num_proc|dataloader|group_by_length|shuffle|^tokenizer[._]|^model_type|in_bwd|^bnb_|^loss\._"
    ),
}


class Conversion:
    """`keys` is the trainer's table: its dotted key for each of our names. "a|b" takes the first given."""

    def __init__(self, values: Mapping[str, Any], trainer: str, keys: Mapping[str, str]) -> None:
        self.trainer, self._values, self._keys = trainer, values, keys
        self.study: dict[str, Any] = {"model": None, "task": "sft", "data": [], "validation": [], "train": {}}
        self._taken: set[str] = set()
        self._reasons: dict[str, str] = {}

    def peek(self, key: str) -> Any:
        """The value at a dotted key, or None."""
        node: Any = self._values
        for part in key.split("."):
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(part) if isinstance(node, Mapping) else None
        return node

    def take(self, *keys: str) -> Any:
        """The value of the first key that is given. All of them count as carried over."""
        self._taken.update(keys)
        value = next((value for key in keys if (value := self.peek(key)) is not None), None)
        if isinstance(value, str):  # OmegaConf's ${key}.
            return re.sub(r"\$\{([\w.]+)\}", lambda match: str(self.peek(match[1]) or match[0]), value)
        return value

    def number(self, key: str) -> Any:
        value = self.take(key)
        if value is None or type(value) in (int, float):
            return value
        try:
            return float(value)
        except (TypeError, ValueError):
            return self.leave(key, "It is no number")

    def leave(self, key: str, reason: str) -> None:
        self._reasons[key] = reason

    def entries(self, key: str) -> list[str]:
        """The dotted key of each item of a list, or of the one item in its place."""
        value = self.peek(key)
        places = range(len(value)) if isinstance(value, list) else ()
        return [f"{key}.{index}" for index in places] or [key] * bool(value)

    def _key(self, name: str) -> str:
        keys = self._keys.get(name, "").split("|")
        return next((key for key in keys if self.peek(key) is not None), keys[0])

    def set(self, name: str, value: Any) -> None:
        """Set one value under `train`, or leave its key with the reason why it doesn't fit."""
        if value is not None:
            try:
                Training.parse({name: value})
                self.study["train"][name] = value
            except InputError as error:
                self.leave(self._key(name), str(error).splitlines()[0].rstrip("."))

    def refuse(self, what: str) -> InputError:
        return InputError(
            f"This {self.trainer} configuration trains with {what}, which the built-in loop doesn't.\n"
            "Tune it as it is, with tunestream sweep."
        )

    def read_table(self, *, has_adapters: bool, default_batch: int = 1) -> None:
        """Carry over all that the table names."""
        key, train = self._key, self.study["train"]
        self.study |= {name: self.take(key(name)) for name in _TOP_LEVEL}
        train["method"] = "full" if not has_adapters else "qlora" if self.take(key("quantised")) else "lora"
        numbers = [*_NUMBERS, *["beta"] * (self.study["task"] == "dpo")]
        if has_adapters:
            numbers += ["lora_rank", "lora_alpha", "lora_dropout"]
            if variants := [name for name in ("dora", "rslora") if self.take(key(name))]:
                train["lora_variant"] = variants[0]
            if (targets := self.take(key("lora_targets"))) not in ("all-linear", ["all-linear"]):
                self.set("lora_targets", targets)
        for name in numbers:
            self.set(name, self.number(key(name)))
        size, parts = self.number(key("batch_size")), self.number("gradient_accumulation_steps")
        if size or parts:
            self.set("batch_size", (size or default_batch) * (parts or 1))
        self._read_length()
        if schedule := self.take(key("schedule")):  # Also torchtune's get_cosine_schedule_with_warmup.
            self.set("schedule", re.sub(r"^.*get_|(_schedule)?_with_warmup$", "", str(schedule)))
        if optimizer := str(self.take(key("optimizer")) or "").rpartition(".")[2].lower():
            self.set("optimizer", "adamw" if "adamw" in optimizer else optimizer)
            if re.search(r"\dbit", optimizer):
                self.leave(key("optimizer"), "The optimiser's state is kept at full precision")

    def _read_length(self) -> None:
        updates_key, warmup_key = self._key("updates"), self._key("warmup")
        if updates := max(self.number(updates_key) or 0, 0):
            self.leave(updates_key, "A run is counted in epochs or tokens: set train.length")
        if epochs := self.number(self._key("length")):
            self.set("length", f"{epochs:g} epoch{'s' * (epochs != 1)}")
        warmup = self.number(warmup_key)
        if not warmup and self.peek("warmup_ratio") is not None:
            warmup = self.number("warmup_ratio")
        if warmup is None or warmup < 1:
            self.set("warmup", warmup)
        elif updates:
            total = updates * ((epochs or 1) if updates_key.endswith("per_epoch") else 1)
            self.set("warmup", round(min(1, warmup / total), 4))
        else:
            self.leave(warmup_key, "The warm-up is a share of the run: set train.warmup, such as 0.05")

    def sources(self, path: Any, split: Any, load: Mapping[str, Any], **keys: Any) -> list[dict[str, Any]]:
        """The sources for these arguments of `datasets.load_dataset`."""
        load = {key: value for key, value in load.items() if value is not None}
        files, paths = load.get("data_files"), [path]
        if isinstance(files, Mapping) and split in files:
            files = load["data_files"] = files[split]
            split = None
        if path in _BUILDERS and isinstance(files, str | list):
            paths = [files] if isinstance(files, str) else files
            del load["data_files"]
        if split not in (None, "train"):
            load["split"] = split
        rest = {key: value for key, value in (keys | {"load": load}).items() if value}
        return [{"path": str(each), **rest} for each in paths if each]

    def template(self, *keys: str) -> str | None:
        """A template for the column that a key names."""
        return None if (column := self.take(*keys)) is None else f"{{{column}}}"

    def left(self) -> dict[str, list[str]]:
        """The keys that were not carried over, by reason, with those that change the training first."""
        left: dict[str, list[str]] = {}
        for key, reason in self._reasons.items():
            left.setdefault(reason, []).append(key)
        left |= {reason: [] for reason in (_UNKNOWN, *_REASONS, "Not set")}
        for key in self._untaken(self._values, ""):
            known = (reason for reason, pattern in _REASONS.items() if re.search(pattern, key))
            left["Not set" if self.peek(key) is None else next(known, _UNKNOWN)].append(key)
        return {reason: keys for reason, keys in left.items() if keys}

    def _untaken(self, node: Any, prefix: str) -> Iterator[str]:
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            key, seen = f"{prefix}{name}", self._taken | self._reasons.keys()
            if key in seen:
                continue
            if isinstance(value, Mapping | list) and any(other.startswith(f"{key}.") for other in seen):
                yield from self._untaken(value, f"{key}.")
            else:
                yield key

"""A study in the making, and which keys of the trainer's configuration have gone into it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.config.training import Training
from tunestream.errors import InputError

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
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
    def __init__(self, values: Mapping[str, Any], trainer: str) -> None:
        self.trainer, self._values = trainer, values
        self.study: dict[str, Any] = {"model": None, "task": "sft", "data": [], "validation": [], "train": {}}
        self._taken: set[str] = set()
        self._reasons: dict[str, str] = {}

    def peek(self, key: str) -> Any:
        """By dotted key. None where it is not given."""
        node: Any = self._values
        for part in key.split("."):
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(part) if isinstance(node, Mapping) else None
        return node

    def take(self, *keys: str) -> Any:
        """The first that is given."""
        self._taken.update(keys)
        value = next((value for key in keys if (value := self.peek(key)) is not None), None)
        if isinstance(value, str):  # OmegaConf's ${key}.
            return re.sub(r"\$\{([\w.]+)\}", lambda match: str(self.peek(match[1]) or match[0]), value)
        return value

    def number(self, *keys: str) -> Any:
        value = self.take(*keys)
        if value is None or type(value) in (int, float):
            return value
        try:
            return float(value)
        except (TypeError, ValueError):
            return self.leave(next(key for key in keys if self.peek(key) is not None), "It is no number")

    def leave(self, key: str, reason: str) -> None:
        self._reasons[key] = reason

    def entries(self, key: str) -> list[str]:
        """The dotted key of each item of a list, or of the one item in its place."""
        value = self.peek(key)
        return (
            [f"{key}.{index}" for index in range(len(value))]
            if isinstance(value, list)
            else [key] * bool(value)
        )

    def set(self, name: str, value: Any, key: str) -> None:
        """One value under `train`, which came from `key`."""
        if value is not None:
            try:
                Training.parse({name: value})
                self.study["train"][name] = value
            except InputError as error:
                self.leave(key, str(error).splitlines()[0].rstrip("."))

    def copy(self, **keys: str) -> None:
        for name, key in keys.items():
            self.set(name, self.number(key), key)

    def refuse(self, what: str) -> InputError:
        return InputError(
            f"This {self.trainer} configuration trains with {what}, which the built-in loop doesn't.\n"
            "Tune it as it is, with tunestream sweep."
        )

    def batch(self, key: str, default: int) -> None:
        size, parts = self.number(key), self.number("gradient_accumulation_steps")
        if size or parts:
            self.set("batch_size", (size or default) * (parts or 1), key)

    def length(self, epochs_key: str, warmup_key: str, updates_key: str) -> None:
        updates = max(self.number(updates_key) or 0, 0)
        if updates:
            self.leave(updates_key, "A run is counted in epochs or tokens: set train.length")
        if epochs := self.number(epochs_key):
            self.set("length", f"{epochs:g} epoch{'s' * (epochs != 1)}", epochs_key)
        warmup = (
            self.number("warmup_ratio", warmup_key) if not self.peek(warmup_key) else self.number(warmup_key)
        )
        if warmup is None or warmup < 1:
            self.set("warmup", warmup, warmup_key)
        elif updates:
            total = updates * ((epochs or 1) if updates_key.endswith("per_epoch") else 1)
            self.set("warmup", round(min(1, warmup / total), 4), warmup_key)
        else:
            self.leave(warmup_key, "The warm-up is a share of the run: set train.warmup, such as 0.05")

    def schedule(self, key: str, name: Any) -> None:
        if name is not None:
            self.set("schedule", _SCHEDULES.get(str(name), name), key)

    def optimizer(self, key: str) -> None:
        if (given := self.take(key)) is not None:
            name = str(given).rpartition(".")[2].lower()
            self.set("optimizer", "adamw" if "adamw" in name else name, key)
            if re.search(r"\dbit", name):
                self.leave(key, "The optimiser's state is kept at full precision")

    def adapters(self, *, quantised: bool, rslora: bool, dora: bool) -> None:
        self.study["train"]["method"] = "qlora" if quantised else "lora"
        if rslora or dora:
            self.study["train"]["lora_variant"] = "dora" if dora else "rslora"

    def sources(self, path: Any, split: Any, load: Mapping[str, Any], **keys: Any) -> list[dict[str, Any]]:
        """From the arguments of `datasets.load_dataset`."""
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
        """For a key that names a column."""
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

"""A study from a trainer's configuration, and the keys that were not carried over."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.config.trainers import KEYS, REASONS, TORCHTUNE_DATASETS, TRL_REWARDS
from tunestream.config.training import Training
from tunestream.errors import InputError

_TOP_LEVEL = ("model", "revision", "trust_remote_code", "seed", "chat_template")
_NUMBERS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm", "max_length")
_LOAD = ("name", "data_dir", "data_files", "revision", "split")
_UNKNOWN, _OFF = "The built-in loop has no such setting", "Unset or off"


class Conversion:
    """Making one fills `study`."""

    def __init__(self, values: Mapping[str, Any], trainer: str) -> None:
        self._values, self._trainer, self._train = values, trainer, dict[str, Any]()
        self._taken, self._reasons = set[str](), dict[str, str]()
        self.study = {name: self._take(self._key(name)) for name in _TOP_LEVEL}
        self.study |= {"task": "sft", "data": [], "validation": [], "train": self._train}
        {"TRL": self._trl, "Axolotl": self._axolotl, "torchtune": self._torchtune}[trainer]()

    def left(self) -> dict[str, list[str]]:
        """The keys that were not carried over, by reason, with those that change the training first."""
        left = {reason: list[str]() for reason in (*self._reasons.values(), _UNKNOWN, *REASONS, _OFF)}
        for key in dict.fromkeys([*self._reasons, *self._untaken(self._values, "")]):
            reason = next((why for why, pattern in REASONS.items() if re.search(pattern, key)), _UNKNOWN)
            left[self._reasons.get(key, reason if self._peek(key) else _OFF)].append(key)
        return {reason: keys for reason, keys in left.items() if keys}

    def _untaken(self, node: Any, prefix: str) -> Iterator[str]:
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            if (key := f"{prefix}{name}") in self._taken:
                continue
            if isinstance(value, Mapping | list) and any(k.startswith(f"{key}.") for k in self._taken):
                yield from self._untaken(value, f"{key}.")
            else:
                yield key

    def _key(self, name: str) -> str:
        keys = KEYS[self._trainer].get(name, "").split("|")
        return max(keys, key=lambda key: (bool(self._peek(key)), self._peek(key) is not None))

    def _peek(self, key: str) -> Any:
        """The value at a dotted key, or None."""
        node: Any = self._values
        for part in key.split("."):
            node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            node = node.get(part) if isinstance(node, Mapping) else None
        return node

    def _take(self, key: str) -> Any:
        self._taken.add(key)
        if isinstance(value := self._peek(key), str):  # OmegaConf's ${key}.
            return re.sub(r"\$\{([\w.]+)\}", lambda match: str(self._peek(match[1]) or match[0]), value)
        return value

    def _number(self, key: str) -> Any:
        if (value := self._take(key)) is None or type(value) in (int, float):
            return value
        try:
            return float(value)
        except (TypeError, ValueError):
            self._reasons[key] = "It is no number"

    def _column(self, key: str) -> str | None:
        """A template for the column that the key names."""
        return None if (column := self._take(key)) is None else f"{{{column}}}"

    def _set(self, name: str, value: Any) -> None:
        """Set one value under `train`, or leave its key with the reason why it doesn't fit."""
        if value is not None:
            try:
                Training.parse({name: value})
                self._train[name] = value
            except InputError as error:
                self._reasons[self._key(name)] = str(error).splitlines()[0].rstrip(".")

    def _refuse(self, what: str) -> InputError:
        cause = f"This {self._trainer} configuration trains with {what}, which the built-in loop doesn't."
        return InputError(f"{cause}\nTune it as it is, with tunestream sweep.")

    def _read_table(self, *, has_adapters: bool, is_qlora: bool = False, default_batch: int = 1) -> None:
        key, train = self._key, self._train
        train["method"] = "full"
        numbers = [*_NUMBERS, *["beta"] * (self.study["task"] == "dpo")]
        if has_adapters:
            train["method"] = "qlora" if self._take(key("quantised")) or is_qlora else "lora"
            numbers += ["lora_rank", "lora_alpha", "lora_dropout"]
            self._set("lora_variant", next((n for n in ("dora", "rslora") if self._take(key(n))), None))
            if (targets := self._take(key("lora_targets"))) not in ("all-linear", ["all-linear"]):
                self._set("lora_targets", targets)
        for name in numbers:
            self._set(name, self._number(key(name)))
        size, parts = self._number(key("batch_size")), self._number("gradient_accumulation_steps")
        if size or parts:
            self._set("batch_size", (size or default_batch) * (parts or 1))
        if epochs := self._number(key("length")):
            self._set("length", f"{epochs:g} epoch{'s' * (epochs != 1)}")
        if (warmup := self._number(key("warmup"))) is None or warmup < 1:
            self._set("warmup", warmup)
        elif isinstance(updates := self._peek(key("updates")), int) and updates > 0:
            total = updates * ((epochs or 1) if key("updates").endswith("per_epoch") else 1)
            self._set("warmup", round(min(1, warmup / total), 4))
        else:
            self._reasons[key("warmup")] = "The warm-up is a share of the run: set train.warmup, such as 0.05"
        if schedule := self._take(key("schedule")):  # Also torchtune's get_cosine_schedule_with_warmup.
            self._set("schedule", re.sub(r"^.*get_|(_schedule)?_with_warmup$", "", str(schedule)))
        if optimizer := str(self._take(key("optimizer")) or "").rpartition(".")[2].lower():
            self._set("optimizer", "adamw" if "adamw" in optimizer else optimizer)
            if re.search(r"\dbit", optimizer):
                self._reasons[key("optimizer")] = "The optimiser's state is kept at full precision"

    def _entries(self, **roles: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The role, the dotted key and the `load` options of each dataset under the roles' keys."""
        for role, keys in roles.items():
            for key in filter(self._peek, keys.split("|")):
                value = self._peek(key)
                for entry in [f"{key}.{n}" for n in range(len(value))] if isinstance(value, list) else [key]:
                    yield role, entry, {name: self._take(f"{entry}.{name}") for name in _LOAD}

    def _add(self, role: str, path: Any, load: dict[str, Any], **keys: Any) -> None:
        """Add the sources for these arguments of `datasets.load_dataset`."""
        files, split, paths = load.get("data_files"), load.get("split") or "train", [path]
        if isinstance(files, Mapping) and split in files:
            files, split = files[split], "train"
        if path in ("json", "csv", "parquet", "arrow", "text") and isinstance(files, str | list):
            paths, files = [files] if isinstance(files, str) else files, None
        load = load | {"data_files": files, "split": None if split == "train" else split}
        keys["load"] = {key: value for key, value in load.items() if value is not None}
        self.study[role] += [{"path": str(p)} | {k: v for k, v in keys.items() if v} for p in paths if p]

    def _trl(self) -> None:
        if self._peek("reward_model_name_or_path"):
            raise self._refuse("a reward model")
        loss, is_grpo = self._peek("loss_type"), any(map(self._peek, ("reward_funcs", "num_generations")))
        if is_grpo or self._peek("beta") is not None or loss in ("sigmoid", ["sigmoid"]):
            self.study["task"] = "grpo" if is_grpo else "dpo"
        if loss in ("nll", "sigmoid", ["sigmoid"], "dapo"):
            self._take("loss_type")
        self._read_table(has_adapters=self._take("use_peft"), default_batch=8)
        if is_grpo:
            self._trl_rewards()
        if str(self._peek("chat_template_path")).endswith(".jinja"):
            self.study["chat_template"] = self._take("chat_template_path")
        text = self._column("dataset_text_field")
        text = None if text == "{text}" else text  # TRL's default doesn't say that the rows are plain text.
        keys = {
            "text": text,
            "prompt": self._column("dataset_prompt_column"),
            "system": self._take("system_prompt"),
        }
        for role, entry, load in self._entries(data="datasets"):
            weight = self._number(f"{entry}.fraction")
            self._add(role, self._take(f"{entry}.path"), load, **keys, weight=weight)
        if not self.study["data"]:
            path, load = self._take("dataset_name"), {"name": self._take("dataset_config")}
            self._add("data", path, load | {"split": self._take("dataset_train_split")}, **keys)
            if self._peek("eval_strategy") not in (None, "no", False):
                split = self._take("dataset_test_split") or "test"
                self._add("validation", path, load | {"split": split}, **keys)

    def _trl_rewards(self) -> None:
        for name in ("group_size", "temperature", "kl_weight"):
            self._set(name, self._number(self._key(name)))
        if answers := self._train.get("batch_size"):  # TRL counts answers, and a study prompts.
            self._set("batch_size", max(1, answers // self._train.get("group_size", 8)))
        self.study["metric"] = {"max_new_tokens": self._number("max_completion_length") or 512}
        names, weights = self._take("reward_funcs") or [], self._take("reward_weights") or []
        self.study["reward"] = []
        for index, name in enumerate([names] if isinstance(names, str) else names):
            module, _, function = str(name).rpartition(".")
            weight = {"weight": weights[index]} if index < len(weights) else {}
            if name in TRL_REWARDS or (module and ":" not in name):
                self.study["reward"].append({"name": f"{module or 'trl.rewards'}:{function}"} | weight)
            else:
                reason = f"Add {name} under reward, as module:function, with weight {weight.get('weight', 1)}"
                self._reasons[f"reward_funcs.{index}"] = reason
        if self._take("scale_rewards") not in (None, True, "group"):
            self._reasons["scale_rewards"] = "Advantages are always scaled by their group's deviation"

    def _axolotl(self) -> None:
        method, adapter = self._take("rl"), self._take("adapter")
        if method != "dpo" and (method or self._peek("reward_model")):
            raise self._refuse(method or "reward_model")
        self.study["task"] = method or "sft"
        self._read_table(has_adapters=adapter, is_qlora=adapter == "qlora")
        if adapter and adapter not in ("lora", "qlora"):
            self._reasons["adapter"] = "The adapters are LoRA's"
        if adapter and self._take("lora_target_linear") and self._train.pop("lora_targets", None):
            self._reasons["lora_target_modules"] = "lora_target_linear adapts all linear layers"
        entries = self._entries(data="datasets|pretraining_dataset", validation="test_datasets")
        for role, entry, load in entries:
            path = self._take(entry if isinstance(self._peek(entry), str) else f"{entry}.path")
            self._add(role, path, load, **self._axolotl_templates(entry, f"{entry}.type"))

    def _axolotl_templates(self, entry: str, kind: str) -> dict[str, Any]:
        if self._peek(kind) in ("completion", "pretrain"):
            self._take(kind)
            column = self._column(f"{entry}.field") or self._column(f"{entry}.text_column")
            return {"text": column or "{text}"}
        if not isinstance(self._peek(kind), Mapping):
            return {}
        if self.study["task"] == "dpo":
            return {name: self._column(f"{kind}.field_{name}") for name in ("prompt", "chosen", "rejected")}
        text = self._take(f"{kind}.format") or "{instruction}"
        text = re.sub("{(instruction|input)}", lambda m: self._column(f"{kind}.field_{m[1]}") or m[0], text)
        completion = self._column(f"{kind}.field_output") or "{output}"
        return {"prompt": text, "completion": completion, "system": self._take(f"{kind}.system_prompt")}

    def _torchtune(self) -> None:
        loss, builder = str(self._take("loss._component_")), str(self._take("model._component_"))
        if self._peek("teacher_model") or not re.search("DPOLoss$|CE|CrossEntropy|^None$", loss):
            raise self._refuse("a teacher" if self._peek("teacher_model") else loss)
        if "multimodal" in str(self._peek("dataset")):
            raise self._refuse("images")
        self.study["task"] = "dpo" if loss.endswith("DPOLoss") else "sft"
        # `tune download` puts Meta's own format into original/, inside the Hub's.
        self.study["model"] = str(self.study["model"] or "").rstrip("/").removesuffix("/original")
        self._train |= {"max_grad_norm": 0} | ({} if self._peek("lr_scheduler") else {"schedule": "constant"})
        self._read_table(has_adapters="lora" in builder, is_qlora="qlora" in builder)
        if "lora" in builder and ".phi" not in builder:  # transformers fuses Phi's projections.
            names = [str(n).replace("output_", "o_") for n in self._take("model.lora_attn_modules") or ()]
            names += ["gate_proj", "up_proj", "down_proj"] * bool(self._take("model.apply_lora_to_mlp"))
            self._set("lora_targets", names or None)
        for role, entry, load in self._entries(data="dataset", validation="dataset_val"):
            builder = str(self._take(f"{entry}._component_")).rpartition(".")[2]
            path, text = TORCHTUNE_DATASETS.get(builder, (None, None))
            keys = {"system": self._take(f"{entry}.new_system_prompt")}
            keys["text"] = text and (self._column(f"{entry}.column") or text)
            if builder.startswith(("instruct", "grammar", "samsum")) and self._peek(f"{entry}.column_map"):
                keys["prompt"] = self._column(f"{entry}.column_map.input") or "{input}"
                keys["completion"] = self._column(f"{entry}.column_map.output") or "{output}"
            self._add(role, self._take(f"{entry}.source") or path, load, **keys)

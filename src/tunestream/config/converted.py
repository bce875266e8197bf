"""The study file that `tunestream init --from` writes."""

import copy
import glob
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunestream.config.conversion import Conversion
from tunestream.config.functions import anchor
from tunestream.config.load import read_yaml, to_yaml
from tunestream.config.study import Study
from tunestream.config.trainers import trainer_of
from tunestream.errors import InputError
from tunestream.urls import redact
from tunestream.wording import printable


def converted_study(config: Path, to: Path, flags: Mapping[str, Any], templates: Mapping[str, str]) -> str:
    """The study file's text. `flags` override the configuration."""
    values = read_yaml(config, "configuration")
    if not (trainer := trainer_of(values)):
        raise InputError(
            f"{config} is no configuration of TRL (model_name_or_path), Axolotl (base_model) or torchtune "
            "(model._component_).\nTo tune another trainer's, use tunestream sweep."
        )
    conversion = Conversion(values, trainer)
    study = conversion.study | dict(flags)
    study = {key: value for key, value in study.items() if value or (key, value) == ("seed", 0)}
    needed = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "train.jsonl"}
    if study.get("task") == "grpo":
        needed["reward"] = "module:function"
    for key, example in needed.items():
        if key not in study:
            raise InputError(f"{config} names no {key} that can be carried over. Add --{key} {example}")
    for key in study.keys() & {"model", "chat_template"}:
        study[key] = _from_the_study(str(study[key]), config, to)
    for role in study.keys() & {"data", "validation", "test"}:
        sources = [source if isinstance(source, dict) else {"path": source} for source in study[role]]
        moved = [s | {"path": _from_the_study(s["path"], config, to)} | dict(templates) for s in sources]
        study[role] = list(map(copy.deepcopy, moved))  # A shared object would be written as a YAML anchor.
    if "reward" in study:
        rewards = [reward if isinstance(reward, dict) else {"name": reward} for reward in study["reward"]]
        study["reward"] = [r | {"name": _function_from_the_study(r["name"], config, to)} for r in rewards]
    if (rate := study["train"].pop("learning_rate", None)) is not None:
        study["search"] = {"learning_rate": {"prior": rate}}
    study["budget"] = "10x"
    Study.parse(study)
    lines = [
        f"# From the {trainer} configuration {config.name!r}. The rest takes tunestream's defaults.",
        "# Paths are relative to this file. A value under train is fixed: move it to search to tune it.",
        *["# Its learning rate is tried first, and the verdict compares with it."] * bool(rate),
        f"\n{to_yaml(study)}",
        *["# Not carried over:"] * bool(left := conversion.left()),
    ]
    for reason, keys in left.items():
        text = printable(f"# - {', '.join(keys)}: {reason}.")
        lines += textwrap.wrap(text, 110, subsequent_indent="#   ", break_long_words=False)
    return "\n".join(lines).rstrip() + "\n"


def _function_from_the_study(name: str, config: Path, to: Path) -> str:
    for folder in (Path(), config.parent):
        if (anchored := anchor(name, folder)) != name:
            return os.path.relpath(anchored, to.parent.resolve())
    return name


def _from_the_study(path: str, config: Path, to: Path) -> str:
    """A trainer's path, relative to the study file. It may start in the working folder or at `config`."""
    if "://" in path or os.path.isabs(path):
        return redact(path)
    for folder in (Path(), config.parent):
        if os.path.exists(folder / path) or glob.glob(path, root_dir=folder):
            return os.path.relpath(folder / path, to.parent)
    return path

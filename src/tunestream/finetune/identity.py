"""What must stay the same for a study to go on. It is stored, so its form holds for every later release."""

import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunestream.config.functions import load_function
from tunestream.config.load import plain_values
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.tasks import metric_of
from tunestream.train.pretrained import commit_of, model_kind

_WEIGHT_FILES = (".safetensors", ".bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def settings_identity(study: Study) -> dict[str, Any]:
    """Without paths, so that a project can move. `Corpus.fingerprints` stands for what the paths hold."""
    values = plain_values(study)
    guard = values.get("guard") or {}
    rewards = [[each.as_metric.label, each.weight, each.pattern] for each in study.reward]
    return {
        "task": study.task,
        "train": {
            key: value
            for key, value in values.get("train", {}).items()
            if (key, value) != ("length", "1 epoch")
            and key != "keep"  # Both are checked against the stored plan.
        },
        "search": values.get("search", {}),
        "seed": study.seed,
        "metric": values.get("metric", {}) | _metric(metric_of(study)),
        **{role: _sources(values.get(role, [])) for role in ("data", "validation", "test")},
        "guard": guard and guard | {"data": _sources(guard["data"])},
        **({"reward": rewards} if rewards else {}),
    }


def _metric(metric: Metric) -> dict[str, str]:
    identity = {"name": metric.label}
    if metric.is_custom:
        with suppress(OSError, TypeError):  # A function made in a shell has no source.
            code = inspect.getsource(load_function(metric.name))
            identity["code"] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return identity


def _sources(sources: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        source["name"]: {
            key: _placeless(key, value)
            for key, value in source.items()
            if key not in ("name", "path", "strict", "dataset")
        }
        for source in sources
    }


def _placeless(key: str, value: Any) -> Any:
    if key == "load":
        return {option: item for option, item in value.items() if option not in ("data_files", "data_dir")}
    return value.rpartition(":")[2] if key in ("filter", "transform", "generator") else value


def model_identity(study: Study, chat_template: object) -> dict[str, Any]:
    folder = Path(study.model)
    model = (
        {"files": _fingerprint(folder, ["preprocessor_config.json"] * (model_kind(study) == "image model"))}
        if folder.is_dir()
        else {"id": study.model, "commit": commit_of(study)}
    )
    return {"model": model, "chat_template": hashlib.sha256(str(chat_template).encode()).hexdigest()[:16]}


def _fingerprint(folder: Path, others: list[str]) -> str:
    """Training changes weights throughout, so samples tell two models apart without reading gigabytes."""
    digest = hashlib.sha256()
    for file in sorted(folder.iterdir()):
        if file.name in ("config.json", "tokenizer.json", *others):
            digest.update(file.read_bytes())
        elif file.suffix in _WEIGHT_FILES:
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    stream.seek(start)
                    digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]

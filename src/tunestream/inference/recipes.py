"""What went into a study's model, in words that compare."""

from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.config.hyperparameters import TUNABLES, Hyperparameters
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.result import stored_params
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.verdict import tables


def recipe_differences(first: StoredStudy, second: StoredStudy) -> dict[str, tuple[Any, Any]]:
    """None stands for what one of the two does not have."""
    ours, theirs = _recipe(first), _recipe(second)
    if ours["model"] != theirs["model"]:
        del ours["revision"], theirs["revision"]
    if ours["data"] == theirs["data"] and _content(first) != _content(second):
        theirs["data"] += ", with other content"
    pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _content(study: StoredStudy) -> list[str | None]:
    return [study.identity["content"].get(f"data/{source['name']}") for source in study.sources("data")]


def _recipe(study: StoredStudy) -> dict[str, Any]:
    result, setup, given = study.result, study.setup, study.described.study
    sizes = [
        f"{use.name} ({'' if use.exact else 'about '}{wording.counted(use.rows, 'row')})"
        for use in tables.source_uses(result)
        if use.role == "data"
    ]
    reading = {
        key: ", ".join(
            dict.fromkeys(_short(source[key]) for source in study.sources("data") if key in source)
        )
        for key in (*TEMPLATE_KEYS, "system", "filter", "transform")
    }
    params = stored_params(result)[result.best.trial]
    # A tunable that is newer than a study had its plain default there.
    lacking = ("lora_", "beta", "head_init", "mixture")
    tunables = {name: getattr(Hyperparameters(), name) for name in TUNABLES if not name.startswith(lacking)}
    if setup.method != "full":
        tunables["lora_variant"] = "plain"
    return {
        "model": _short(study.base_name),
        "revision": setup.revision,
        "task": study.task.name,
        "method": setup.method,
        "data": ", ".join(sizes),
        **{key: value for key, value in reading.items() if value},
        "chat_template": _short(given["chat_template"]) if "chat_template" in given else None,
        "length": tables.trained_length(result, "best"),
        **tunables | {name: value for name, value in params.items() if name in TUNABLES},
        "lora_targets": ", ".join(given.get("train", {}).get("lora_targets", ())) or None,
        "max_length": setup.max_length,
        "dtype": setup.dtype,
        "tuned for": study.described.metric,
        "budget": result.budget,
        "seed": given.get("seed", 0),
    }


def _short(text: str) -> str:
    return wording.short_path(Path(text)) if text.startswith("/") else text

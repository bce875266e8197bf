"""What went into a study's model, in words that compare."""

from typing import Any

from tunestream import wording
from tunestream.config.hyperparameters import TUNABLES, Hyperparameters
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.result import stored_params
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.verdict import tables


def recipe_differences(*studies: StoredStudy) -> dict[str, tuple[Any, Any]]:
    """Of two studies. None stands for what one of them does not have."""
    if not all(study.is_study for study in studies):
        return {"model": (studies[0].name, studies[1].name)}
    ours, theirs = map(_recipe, studies)
    if ours["model"] != theirs["model"]:
        del ours["revision"], theirs["revision"]
    if ours.pop("content") != theirs.pop("content") and ours["data"] == theirs["data"]:
        theirs["data"] += ", with other content"
    pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _recipe(study: StoredStudy) -> dict[str, Any]:
    result, setup, given, data = study.result, study.setup, study.described.study, study.sources("data")
    uses = [use for use in study.described.sources if use.role == "data"]
    sizes = [f"{use.name} ({'about ' * (not use.exact)}{wording.counted(use.rows, 'row')})" for use in uses]
    params = stored_params(result)[result.best.trial]
    # A tunable that is newer than a study had its plain default there. These don't apply to every study.
    optional = ("lora_", "beta", "head_init", "mixture")
    return {
        "model": wording.short_place(study.base_name),
        "revision": setup.revision,
        "task": study.task.name,
        "method": setup.method,
        "data": ", ".join(sizes),
        "content": [study.identity["content"].get(f"data/{source['name']}") for source in data],
        **{
            key: ", ".join(dict.fromkeys(wording.short_place(s[key]) for s in data if key in s)) or None
            for key in (*TEMPLATE_KEYS, "system", "filter", "transform")
        },
        "chat_template": wording.short_place(given.get("chat_template", "")) or None,
        "length": tables.trained_length(result, "best"),
        **{name: getattr(Hyperparameters(), name) for name in TUNABLES if not name.startswith(optional)},
        "lora_variant": None if setup.method == "full" else "plain",
        **{name: value for name, value in params.items() if name in TUNABLES},
        "lora_targets": ", ".join(given.get("train", {}).get("lora_targets", ())) or None,
        "max_length": setup.max_length,
        "dtype": setup.dtype,
        "tuned for": study.described.metric,
        "budget": result.budget,
        "seed": given.get("seed", 0),
    }

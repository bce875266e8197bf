"""A study's space: the defaults for its method and model, with `search` and `train` laid over them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tunestream.config.study import Study
from tunestream.config.training import Tunables
from tunestream.errors import InputError
from tunestream.search.space import Space
from tunestream.train.recipe import Recipe

_WHOLE = ("batch_size", "lora_rank")
# Adam needs some hundred steps to get anywhere, so a short run takes smaller batches.
_ENOUGH_UPDATES = 100


@dataclass(frozen=True)
class Scale:
    """What the defaults follow. The stand-ins serve to check a study before its model and data are read."""

    width: int = 2048
    """The model's hidden size."""
    examples: float = math.inf
    """In one full run."""


def space_for(
    study: Study, scale: Scale, shares: Mapping[str, float], sizes: Mapping[str, float]
) -> dict[str, Any]:
    """Every tunable that applies, as `Space.parse` takes it. A fixed one has a single choice."""
    entries = _defaults(study, scale)
    fixed = {
        name: value for name in Tunables.model_fields if (value := getattr(study.train, name)) is not None
    }
    for section, names in (("train", fixed), ("search", study.search)):
        for name in names:
            if name in fixed and section == "search":
                raise InputError(
                    f"{name} is fixed under train and searched under search. Keep one of the two."
                )
            if name not in entries and name != "mixture":
                applies = "task=dpo" if name == "beta" else "train.method=lora or qlora"
                raise InputError(f"{section}.{name} has no effect here: it is for {applies}. Remove it.")
    entries |= {
        name: _laid_over(name, entries[name], given)
        for name, given in study.search.items()
        if name in entries
    }
    entries |= {name: value for name, value in fixed.items() if name in entries}
    entries |= _mixture(study, shares, sizes)
    try:
        return Space.parse(entries).describe()
    except InputError as error:
        raise InputError(f"search.{error}") from None


def _defaults(study: Study, scale: Scale) -> dict[str, Any]:
    """Published practice: small batches, and a fixed alpha so that one rate holds across ranks."""
    lora = study.train.method != "full"
    # Narrower models take higher rates, LoRA ten times full fine-tuning's, and dpo a tenth of sft's.
    rate = 3e-4 * (2048 / scale.width) ** 0.25 * (1 if lora else 0.1) * (0.1 if study.task == "dpo" else 1)
    rate = float(f"{rate:.1g}")
    entries: dict[str, Any] = asdict(Recipe(rate)) | {
        "learning_rate": {
            "low": float(f"{rate / 10:g}"),
            "high": float(f"{rate * 10:g}"),
            "log": True,
            "prior": rate,
        },
        "batch_size": _batch_sizes(16 if study.task == "classify" else 8, scale.examples),
        "warmup": {"low": 0.0, "high": 0.2, "prior": 0.05},
    }
    if lora:
        entries["lora_rank"] = {"choices": [4, 8, 16, 32, 64], "prior": 16}
    else:
        entries = {name: entry for name, entry in entries.items() if not name.startswith("lora_")}
        entries["weight_decay"] = {"choices": [0.0, 0.01, 0.1], "prior": 0.01}
    if study.task == "dpo":
        entries["beta"] = {"low": 0.01, "high": 0.5, "log": True, "prior": 0.1}
    else:
        del entries["beta"]
    return entries


def _batch_sizes(usual: int, examples: float) -> dict[str, Any]:
    size = usual
    while size > 2 and size * _ENOUGH_UPDATES > examples:
        size //= 2
    return {"choices": [size * 2**power // 4 for power in range(5) if size * 2**power >= 4], "prior": size}


def _laid_over(name: str, default: Any, given: Any) -> dict[str, Any]:
    """The user's entry in the tunable's own type, with the default as its prior unless it has one."""
    default = default if isinstance(default, dict) else {"choices": [default], "prior": default}
    if hasattr(given, "choices") or hasattr(given, "low"):  # One of Optuna's distributions.
        given = Space.parse({name: given}).describe()[name]
    if not isinstance(given, Mapping):
        given = {"choices": list(given) if isinstance(given, list | tuple | range) else [given]}
    entry = {key: value for key, value in given.items() if value is not None}
    if "choices" not in entry and not {"low", "high"} <= entry.keys():
        same_kind = "low" in default or not entry.keys() & {"low", "high"}
        entry = {key: value for key, value in default.items() if key != "prior" and same_kind} | entry
    for key in entry.keys() & {"low", "high", "prior"}:
        entry[key] = _checked(name, entry[key])
    if isinstance(entry.get("choices"), list):
        entry["choices"] = [_checked(name, choice) for choice in entry["choices"]]
    if name == "schedule" and "low" in entry:
        raise InputError("search.schedule: give a list of choices, such as [linear, cosine].")
    if name in _WHOLE and entry.get("step") is not None:
        entry["step"] = _checked(name, entry["step"])
    if "prior" not in entry:
        entry["prior"] = _nearest(name, entry, default["prior"])
    return entry


def _checked(name: str, value: Any) -> Any:
    try:
        checked = getattr(Tunables.parse({name: value}), name)
    except InputError as error:
        raise InputError(f"search.{error}") from None
    if checked is None:
        raise InputError(f"search.{name}: null is no value. Give a number or a name.")
    return checked


def _nearest(name: str, entry: dict[str, Any], wanted: Any) -> Any:
    try:
        values = Space.parse({name: {k: v for k, v in entry.items() if k != "when"}}).dimensions[name].values
    except InputError as error:
        raise InputError(f"search.{error}") from None
    if values is None:
        return min(max(wanted, entry["low"]), entry["high"])
    if isinstance(wanted, str):
        return wanted if wanted in values else values[0]
    return min(values, key=lambda value: abs(value - wanted))


def _mixture(study: Study, shares: Mapping[str, float], sizes: Mapping[str, float]) -> dict[str, Any]:
    wish, names = study.search.get("mixture"), [source.name for source in study.data if source.weight != 0]
    if wish is not None and not isinstance(wish, bool):
        raise InputError(
            f"search.mixture: got {wish!r}. Give true or false; the sources' weights are the prior."
        )
    if (fixed := study.train.mixture) is not None:
        idle = {name for name in shares if not fixed.get(name)}
        if unknown := fixed.keys() - {*names, *idle}:
            raise InputError(
                f'train.mixture: no source in use is called "{min(unknown)}". They are: {", ".join(names)}.'
            )
        if not (total := sum(fixed.values())):
            raise InputError("train.mixture: every share is 0. Give at least one source a share.")
        total = 1 if math.isclose(total, 1) else total  # A replayed winner keeps its last digits.
        return {"mixture": {"choices": [{name: fixed.get(name, 0) / total for name in shares}]}}
    if len(names) > 1 and (wish or (wish is None and all(source.weight is None for source in study.data))):
        prior, proportional = ({name: values[name] for name in names} for values in (shares, sizes))
        return {"mixture": {"mixture": names, "prior": prior, "also": [proportional]}}
    return {"mixture": {"choices": [dict(shares)]}} if len(shares) > 1 else {}

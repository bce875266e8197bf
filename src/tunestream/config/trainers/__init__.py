"""Other trainers' configurations, carried over into studies."""

from collections.abc import Mapping
from typing import Any

from tunestream.config.trainers import axolotl, torchtune, trl
from tunestream.config.trainers.conversion import Conversion

_TRAINERS = {"TRL": trl, "Axolotl": axolotl, "torchtune": torchtune}
_OF_TRL = {"model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs"}


def trainer_of(values: Any) -> str | None:
    """None for anything that may be a study."""
    if not isinstance(values, Mapping):
        return None
    if isinstance(model := values.get("model"), Mapping) and "_component_" in model:
        return "torchtune"
    if "model" in values or "data" in values:
        return None
    return "Axolotl" if "base_model" in values else "TRL" if values.keys() & _OF_TRL else None


def convert(values: Mapping[str, Any], trainer: str) -> Conversion:
    conversion = Conversion(values, trainer, _TRAINERS[trainer].KEYS)
    _TRAINERS[trainer].read(conversion)
    return conversion

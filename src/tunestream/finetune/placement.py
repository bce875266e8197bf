"""Where a study's model is loaded: on one device, whole on each of several, or sharded over them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tunestream import wording
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.train.pretrained import adapter_file, load_config, model_kind, parameter_count

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel

_MOST_FOR_WEIGHTS = 0.6
"""Of a device's memory. Adapters, their optimiser and activations need the rest."""


def placed(load: Callable[[Study], "BaseModel"], study: Study, dtype: str) -> "BaseModel":
    from tunestream.train.device import choose_device, device_count, free_memory
    from tunestream.train.ranks.leader import Ranks

    if (wanted := study.gpus_per_trial) == 1:
        return load(study)
    if model_kind(study) == "image model":
        raise InputError("gpus_per_trial: an image model trains on one GPU. Use more with --workers.")
    device = choose_device(study.device)
    if study.device != "cpu" and (found := device_count() * (device.type == "cuda")) < wanted:
        if study.ray:  # The driver's node need not be like the workers'.
            return load(study)
        raise InputError(
            f"gpus_per_trial: it is {wanted}, and PyTorch finds {wording.counted(found, 'GPU')}. "
            "Lower it, or set device=cpu to use processes of the CPU."
        )
    obstacle = _obstacle_to_sharding(study)
    if study.shard and obstacle:
        raise InputError(f"shard: a model can't be sharded {obstacle}. Drop one of the two.")
    size = parameter_count(study) * (2 if dtype.endswith("16") else 4)
    is_large = size > _MOST_FOR_WEIGHTS * free_memory(device) / (1 if device.type == "cuda" else wanted)
    return Ranks(load, study, shards=is_large and not obstacle if study.shard is None else study.shard).base


def _obstacle_to_sharding(study: Study) -> str | None:
    """Only plain, frozen layers are sharded."""
    from tunestream.train.quantisation import stored_method

    obstacles = {
        f"with train.method={study.train.method}": study.train.method != "lora",
        "with quantised weights": stored_method(load_config(study)),
        "under an adapter that is trained further": adapter_file(study),
        "with DoRA": "dora" in str([study.train.lora_variant, study.search.get("lora_variant")]),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def worker_gpus(study: Study) -> int | None:
    """How many each worker must have to itself."""
    return study.gpus_per_trial if study.gpus_per_trial > 1 and study.device != "cpu" else None

"""Find a model's files, and explain what is wrong when they can't be had."""

import copy
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

from tunestream.config.study import Study
from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact

ModelKind = Literal["decoder", "encoder", "encoder-decoder", "image model"]

# With any of these, a LoRA adapter computes something else, or belongs on a changed base model.
_OTHER_LORAS = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "megatron_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_BUILT_IN = (None, "eager", "sdpa", "grouped_mm", "batched_mm")


def adapter_file(study: Study) -> str | None:
    """The model's adapter_config.json, if it is an adapter and no whole model."""
    if _is_folder(study.model):
        whole = any(
            glob.glob(name, root_dir=study.model) for name in ("model*.safetensors", "pytorch_model*")
        )
        file = os.path.join(study.model, "adapter_config.json")
        return file if os.path.isfile(file) and not whole else None
    return _hub_adapter_file(study.model, study.revision)


@cache
def _hub_adapter_file(model: str, revision: str | None) -> str | None:
    from transformers.utils.peft_utils import find_adapter_config_file

    with explained(model):
        return find_adapter_config_file(model, revision=revision)


def without_adapter(study: Study) -> Study:
    """The same study of the whole model that its adapter lies on, if it names an adapter."""
    if not (file := adapter_file(study)):
        return study
    with explained(study.model):
        config = json.loads(Path(file).read_bytes())
    if config.get("peft_type") != "LORA":
        raise not_trainable(study.model, f"it is {config.get('peft_type')}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise not_trainable(study.model, f"it began as {start}, which changes the base model")
    if others := [name for name in _OTHER_LORAS if config.get(name)]:
        raise not_trainable(study.model, f"it has {others[0]}")
    if config.get("use_dora") and config.get("use_rslora"):
        raise not_trainable(study.model, "it is both DoRA and rsLoRA")
    name = config.get("base_model_name_or_path") or ""
    if not name or (_is_path(name) and not os.path.isfile(os.path.join(name, "config.json"))):
        raise InputError(
            f'model: the base model of the adapter "{study.model}" is not in "{name}".\n'
            f"Put it back, or correct base_model_name_or_path in {file}."
        )
    name = os.path.abspath(name) if os.path.isdir(name) else name
    return study.model_copy(update={"model": name, "revision": config.get("revision")})


def not_trainable(adapter: str, cause: str) -> InputError:
    return InputError(
        f'model: only LoRA on linear layers can be trained further, and "{adapter}" is not: {cause}.\n'
        "Merge it with peft's merge_and_unload(), save that with its tokenizer, and give the folder."
    )


def load_config(study: Study) -> Any:
    """The whole model's configuration. It is shared: copy it before changing it."""
    study = without_adapter(study)
    stamp = _config_stamp(study.model)
    return _load_config(study.model, study.revision, study.trust_remote_code, stamp)


def _is_path(model: str) -> bool:
    return os.path.exists(model) or model.startswith((".", "/", "~")) or model.count("/") > 1


def _is_folder(model: str) -> bool:
    """Otherwise it may be a Hub id."""
    if _is_path(model) and not os.path.isdir(model):
        raise InputError(f'model: "{redact(model)}" is no folder. Give a model\'s folder, or a Hub id.')
    return os.path.isdir(model)


def _config_stamp(model: str) -> int | None:
    if not _is_folder(model):
        return None
    if os.path.isfile(config := os.path.join(model, "config.json")):
        return os.stat(config).st_mtime_ns
    raise InputError(f"model: {model} has no config.json. Give a saved model, such as a study's best/.")


@cache
def _load_config(model: str, revision: str | None, trust_remote_code: bool, _stamp: int | None) -> Any:
    from transformers import AutoConfig

    with explained(model):
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=trust_remote_code)
    return with_built_in_kernels(config)


def with_built_in_kernels(config: Any) -> Any:
    """For a config.json that names FlashAttention, say, transformers would download a kernel and run it."""
    for setting in ("_attn_implementation", "_experts_implementation"):
        if any(getattr(part, setting) not in _BUILT_IN for part in (config, config.get_text_config())):
            setattr(config, setting, None)
    return config


def model_kind(study: Study) -> ModelKind:
    from transformers.models.auto import modeling_auto as kinds

    config = load_config(study)
    if config.is_encoder_decoder:
        return "encoder-decoder"
    if config.model_type in kinds.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "image model"
    masked = config.model_type in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "encoder" if masked and not getattr(config, "is_decoder", False) else "decoder"


def is_decoder(study: Study) -> bool:
    """Whether tokens see only those before them."""
    return model_kind(study) == "decoder"


def parameter_count(study: Study) -> int:
    """From the configuration alone, and without an output layer."""
    import torch

    config = copy.deepcopy(load_config(study))
    with explained(study.model), torch.device("meta"):
        model = trunk_class(study).from_config(config, trust_remote_code=study.trust_remote_code)
    return int(model.base_model.num_parameters())


def trunk_class(study: Study) -> Any:
    """It loads the model without a head, unless the model's own code offers it only with one."""
    import transformers

    offered = getattr(load_config(study), "auto_map", {}) if study.trust_remote_code else {}
    names = ("AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification")
    return getattr(transformers, next((name for name in names if name in offered), names[0]))


def is_multimodal(config: Any) -> bool:
    """Whether its text decoder lies beside a vision or an audio tower."""
    from transformers.models.auto import modeling_auto as kinds

    has_parts = config.get_text_config() is not config
    return has_parts and config.model_type in kinds.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def commit_of(study: Study) -> str | None:
    """The Hub commit that the study's revision stands for; None for a folder."""
    if os.path.isdir(study.model):
        return None
    from huggingface_hub import try_to_load_from_cache

    load_config(study)
    file = adapter_file(study) or try_to_load_from_cache(study.model, "config.json", revision=study.revision)
    return os.path.basename(os.path.dirname(file)) if isinstance(file, str) else None


def hub_options(study: Study) -> dict[str, Any]:
    return {"revision": study.revision, "trust_remote_code": study.trust_remote_code}


def weight_options(study: Study) -> dict[str, Any]:
    """Unasked, transformers would download kernels on a GPU, and run them."""
    return hub_options(study) | {"use_kernels": False}


def use_hub_kernels(model: Any) -> None:
    """Those with a backward pass, for the device that the model is on."""
    try:
        with quietly():
            model.train().set_use_kernels(True)
    except ValueError as error:
        raise InputError(f"hub_kernels: {error}") from error
    model._use_kernels = False  # Or eval() would choose again, for inference, and dpo trains in that mode.
    model.eval()
    for block in model.modules():
        # A kernel for a whole block reads the weights of its layers, past their adapters.
        if hasattr(block, "kernel_layer_name") and any(block.children()):
            vars(block).pop("forward", None)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and advice, which are about choices that tunestream makes."""
    from transformers.utils import logging as library_logging

    verbosity, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        if bars:
            library_logging.enable_progress_bar()


@contextmanager
def explained(model: str) -> Iterator[None]:
    """Load quietly, and turn the libraries' failures into short messages."""
    from safetensors import SafetensorError

    try:
        with quietly():
            yield
    except TunestreamError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f'Cannot load the model "{model}": {_cause(error, model)}') from error


def _cause(error: BaseException, model: str) -> str:
    if "trust_remote_code" in str(error):
        return "it brings its own code.\nIf you trust that code, set trust_remote_code=true."
    cause = str(error).strip().partition("\n")[0]
    if os.path.isdir(model):
        return f"{cause}\nThe folder needs the model and its tokenizer, as save_pretrained writes them."
    return (
        f"{cause}\nCheck the name, `revision` and your connection, or give a folder. For a private or gated "
        "model, accept its terms on the Hub, and run `hf auth login` or set HF_TOKEN."
    )

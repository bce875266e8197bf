"""Quantised weights: those that qlora makes, and those that a checkpoint comes with."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from tunestream.errors import InputError, import_extra

_UNPACKED_AT_LOADING = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
"""Their kernels have no backward pass."""


def preload_bitsandbytes() -> None:
    """Without the kernels that it would download from the Hub and run. peft imports it if it can."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        _import_without_kernels()
    if on_mps := sys.modules.get("bitsandbytes.backends.mps.ops"):  # From macOS 26, at the first use.
        vars(on_mps)["_kernel_load_failed"] = True


def _import_without_kernels() -> None:
    """On some CPUs the download is part of the import."""
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def four_bit(dtype: torch.dtype, spared: list[str] | None = None) -> Any:
    """How qlora quantises. Its adapter belongs on a base model loaded the same way."""
    preload_bitsandbytes()
    import_extra("bitsandbytes", "qlora", "train.method=qlora")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=spared,
    )


def stored_method(config: Any) -> str | None:
    """How the checkpoint is quantised, if it is."""
    stored = _stored_settings(config)
    return str(stored.get("quant_method", "bitsandbytes")) if stored else None


def unpacking_class(config: Any) -> str | None:
    """The configuration class of transformers with which the checkpoint is unpacked, if it is."""
    return _UNPACKED_AT_LOADING.get(stored_method(config) or "")


def forget_packing(model: Any) -> None:
    """transformers would try to pack again what is saved from a quantised checkpoint. For bitsandbytes
    that raises, and for MXFP4, 5.17 leaves out the experts."""
    vars(model).pop("_weight_conversions", None)


def _stored_settings(config: Any) -> dict[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def quantisation_options(
    config: Any, method: str, dtype: torch.dtype, device: torch.device, spared: list[str] | None = None
) -> dict[str, Any]:
    """For `from_pretrained`. With a device_map among them, the model can't be moved afterwards."""
    import transformers

    stored = stored_method(config)
    if unpacking := unpacking_class(config):
        if method == "qlora":
            raise InputError(
                f"train.method: the model is stored as {stored}, which is unpacked for training, and qlora "
                "can't quantise it again. Use train.method=lora, or the unquantised model."
            )
        return {"quantization_config": getattr(transformers, unpacking)(dequantize=True)}
    if stored and (method == "full" or stored != "bitsandbytes"):
        fix = "train.method=qlora, or give" if stored == "bitsandbytes" else "train.method=qlora with"
        raise InputError(
            f"model: its weights are quantised by {stored}, and {method} can't train on those.\n"
            f"Use {fix} the unquantised model."
        )
    if stored:
        preload_bitsandbytes()
        import_extra("bitsandbytes", "qlora", "A quantised model")
        if spared and (skipped := _stored_settings(config).get("llm_int8_skip_modules")):
            skipped.extend(spared)  # A list made for the language model doesn't name a classifier's new head.
        return {"device_map": {"": device}}
    if method == "qlora":
        return {"quantization_config": four_bit(dtype, spared), "device_map": {"": device}}
    return {}

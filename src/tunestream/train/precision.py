"""The number type of `dtype: auto`: 16 bits where the device is fast in them and the model can bear them."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from tunestream.config.study import Study
from tunestream.train.device import free_memory, half_dtype, release_memory
from tunestream.train.forward import plain_forward, probe_sequences
from tunestream.train.prefix_tree import Ids
from tunestream.train.pretrained import (
    explained,
    is_decoder,
    load_config,
    model_kind,
    parameter_count,
    trunk_class,
    weight_options,
)
from tunestream.train.quantisation import stored_method

logger = logging.getLogger("tunestream")

MOST_ERROR = 0.05
"""Of the last hidden states. docs/benchmarks.md has it for some models, beside the change in their loss."""
TF32 = "tf32"
"""float32, whose matrix products round their factors to 10 bits."""
_PROBED_TOKENS = 256


def choose_dtype(study: Study, device: torch.device, sequences: Sequence[Ids]) -> str:
    """The name of a type of torch's, or `TF32`."""
    if (half := half_dtype(device)) is None or model_kind(study) == "image model":
        return "float32"
    name = str(half).removeprefix("torch.")
    if stored_method(load_config(study)) or 4 * parameter_count(study) > 0.6 * free_memory(device):
        return name  # It could not train in float32.
    errors = rounding_errors(study, device, half, sequences)
    release_memory()
    if errors[name] < MOST_ERROR:
        return name
    bears_tf32 = errors.get(TF32, torch.inf) < MOST_ERROR
    logger.info(
        f"Training in float32{' with TF32' * bears_tf32}, since {name} moves this model's hidden states by "
        f"{errors[name]:.0%}."
    )
    return TF32 if bears_tf32 else "float32"


@torch.no_grad()
def rounding_errors(
    study: Study, device: torch.device, half: torch.dtype, sequences: Sequence[Ids]
) -> dict[str, float]:
    """How far `half`, and TF32 where the device has it, move the last hidden states, against how far those
    lie apart. An overflow gives inf."""
    options = weight_options(study) | {"config": copy.deepcopy(load_config(study)), "dtype": torch.float32}
    with explained(study.model):  # Each weight goes straight to the device: the host may have no room.
        model = trunk_class(study).from_pretrained(study.model, device_map={"": device}, **options)
    forward, known = plain_forward(model.eval(), is_decoder(study)), model.get_input_embeddings()
    sequences = [ids[:_PROBED_TOKENS] % known.num_embeddings for ids in sequences or probe_sequences(model)]
    # An encoder-decoder's encoder gets the first half.
    wanted = [np.arange(len(ids) // 2 * model.config.is_encoder_decoder, len(ids)) for ids in sequences]
    with float32_products("ieee"):
        exact_TD = forward.hidden(sequences, wanted)

    def error() -> float:
        moved = (forward.hidden(sequences, wanted).float() - exact_TD).norm()
        return float((moved / (exact_TD - exact_TD.mean(0)).norm()).nan_to_num(torch.inf, torch.inf))

    with float32_products(TF32):
        errors = {TF32: error()} if has_tf32(device) else {}
    for weight in model.parameters():  # Buffers, such as rotary frequencies, stay in float32.
        weight.data = weight.data.to(half)
    return errors | {str(half).removeprefix("torch."): error()}


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def float32_products(precision: str | None) -> Iterator[None]:
    """How CUDA multiplies float32 matrices, for a while. None leaves the user's own setting."""
    matmul = torch.backends.cuda.matmul
    if precision in (None, own := matmul.fp32_precision):
        yield
        return
    matmul.fp32_precision = precision
    try:
        yield
    finally:
        # An inherited value reads like one of its own, and must go on following the global one.
        matmul.fp32_precision = "none"
        if matmul.fp32_precision != own:
            matmul.fp32_precision = own

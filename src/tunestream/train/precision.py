"""The number type of `dtype: auto`: 16 bits where the device is fast in them and the model can bear them."""

import copy
import logging
from collections.abc import Sequence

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
_PROBED_TOKENS = 256


def choose_dtype(study: Study, device: torch.device, sequences: Sequence[Ids]) -> str:
    if (half := half_dtype(device)) is None or model_kind(study) == "image model":
        return "float32"
    name = str(half).removeprefix("torch.")
    if stored_method(load_config(study)) or 4 * parameter_count(study) > 0.6 * free_memory(device):
        return name  # It could not train in float32.
    error = rounding_error(study, device, half, sequences)
    release_memory()
    if error < MOST_ERROR:
        return name
    logger.info(f"Training in float32, since {name} moves this model's hidden states by {error:.0%}.")
    return "float32"


@torch.no_grad()
def rounding_error(study: Study, device: torch.device, half: torch.dtype, sequences: Sequence[Ids]) -> float:
    """How far `half` moves the last hidden states, against how far they lie apart. An overflow gives inf."""
    options = weight_options(study) | {"config": copy.deepcopy(load_config(study)), "dtype": torch.float32}
    with explained(study.model):
        model = trunk_class(study).from_pretrained(study.model, **options)
    forward, known = plain_forward(model.to(device).eval(), is_decoder(study)), model.get_input_embeddings()
    sequences = [ids[:_PROBED_TOKENS] % known.num_embeddings for ids in sequences or probe_sequences(model)]
    # An encoder-decoder's encoder gets the first half.
    wanted = [np.arange(len(ids) // 2 * model.config.is_encoder_decoder, len(ids)) for ids in sequences]
    exact_TD = forward.hidden(sequences, wanted)
    for weight in model.parameters():  # Buffers, such as rotary frequencies, stay in float32.
        weight.data = weight.data.to(half)
    moved = (forward.hidden(sequences, wanted).float() - exact_TD).norm()
    return float((moved / (exact_TD - exact_TD.mean(0)).norm()).nan_to_num(torch.inf, torch.inf))

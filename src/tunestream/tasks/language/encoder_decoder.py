"""An encoder-decoder, such as T5 or BART, as a language model."""

from functools import cached_property
from typing import Any, cast

import numpy as np
from transformers import GenerationConfig

from tunestream.tasks.language.model import LanguageModel
from tunestream.train.forward import EncoderDecoder
from tunestream.train.prefix_tree import Ids
from tunestream.train.targets import find_targets, typical_weight

_KEPT = ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id", "eos_token_id", "pad_token_id")


class Seq2SeqModel(LanguageModel):
    def _load(self, config: Any) -> tuple[Any, set[str]]:
        """Beams, a least length and a ban on repeats were chosen for the base model's job, so they go."""
        model, trained = super()._load(config)
        model.generation_config = GenerationConfig(**{k: getattr(model.generation_config, k) for k in _KEPT})
        return model, trained

    @cached_property
    def weight_rms(self) -> float:
        return typical_weight(self.targets or find_targets(self.model, None))

    def lead(self, prompt: Ids) -> Ids:
        return np.array([cast(EncoderDecoder, self.forward).start], np.int32)

"""Batched greedy answers are those that transformers gives each prompt alone."""

import numpy as np
import pytest
import torch
from tiny import save_tiny_model

from tunestream.config.load import load_study
from tunestream.tasks.language import generation, kv_cache
from tunestream.tasks.language.model import LanguageModel
from tunestream.train.microbatch import MicroBatching

SETTINGS = {
    "llama": {"max_position_embeddings": 40},
    "gpt2": {"n_positions": 40},
    "gpt_neox": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "attn_implementation": "eager", "tie_word_embeddings": False},
    "mistral": {"sliding_window": 8},
    "bloom": {},
}


@pytest.mark.parametrize("architecture", SETTINGS)
def test_rows_may_end_move_and_outgrow_the_memory(architecture, tmp_path, monkeypatch):
    for module in (generation, kv_cache):
        monkeypatch.setattr(module, "SPARE", 3)
    folder = save_tiny_model(tmp_path, architecture, initializer_range=0.3, **SETTINGS[architecture])
    model = LanguageModel(load_study({"model": str(folder), "data": "unread", "device": "cpu"}))
    assert model.forward.is_packed == (architecture != "bloom")
    rng, stops, ended = np.random.default_rng(0), [*range(0, 384, 12)], []
    prompts = [np.r_[20 : 20 + n % 2 * 10, rng.integers(384, size=n)].astype(np.int32) for n in range(1, 21)]
    written = generation.continuations(model, prompts, 16, stops, MicroBatching(16), ended.append)
    for prompt, ids in zip(prompts, written, strict=True):
        most = min(16, (model.positions or 99) - len(prompt))
        asked = torch.tensor(prompt[None]).long()
        alone = model.model.generate(
            asked, attention_mask=asked * 0 + 1, max_new_tokens=most, eos_token_id=stops
        )
        theirs = alone[0, len(prompt) :].tolist()
        assert ids[: len(theirs)] == theirs and (len(ids) == len(theirs) or architecture == "bloom")
    assert sorted(ended) == [*range(20)] and 0 < sum(ids[-1] in stops for ids in written) < 20

"""A study's special tokens: those that end an answer, and those the model has yet to learn."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tunestream.data.labels import listed
from tunestream.errors import InputError
from tunestream.tasks.language.decoding import decode
from tunestream.text.examples import Example
from tunestream.text.tokenising import Encoder

if TYPE_CHECKING:
    from tunestream.tasks.language.model import LanguageModel

logger = logging.getLogger("tunestream")

_PROBED_EXAMPLES = 2
_BELOW_CHANCE = 2.0
"""In nats. Where the examples have it, a token that the model knows is likelier than a random one."""


def ending_tokens(encoder: Encoder) -> list[int]:
    """Those that the chat template ends answers and tool calls with, where they are tokens of their own."""
    lasts = (encoder.vocabulary.encode([ending])[0].ids[-1] for ending in encoder.template.endings)
    return [token for token in dict.fromkeys(lasts) if encoder.vocabulary.added.get(token, "").strip()]


def ends_turns(encoder: Encoder, examples: Sequence[Example]) -> bool:
    """Whether the examples have one of the `ending_tokens`. It warns if they end in other text instead."""
    try:
        endings = encoder.template.endings
    except InputError:  # Plain text needs no template that works.
        return False
    if _added_tokens(encoder, examples).intersection(ending_tokens(encoder)):
        return True
    for ending in endings[:1]:
        if any(ending in decode(encoder.tokenizer, example.tokens.ids.tolist()) for example in examples[:8]):
            logger.warning(
                f"The chat template ends answers with {ending!r}, which is no token of its own, so "
                f"generation won't stop there. Pass stop_strings=[{ending!r}] and the tokenizer to "
                "generate(), or use a template that ends answers with the tokenizer's eos_token."
            )
    return False


def untrained_tokens(base: "LanguageModel", encoder: Encoder, examples: Sequence[Example]) -> list[int]:
    from tunestream.tasks.language.token_rows import untrained_rows

    matrices = {
        layer.weight for layer in (base.model.get_input_embeddings(), base.model.get_output_embeddings())
    }
    tokens = sorted(token for token in _added_tokens(encoder, examples) if token < min(map(len, matrices)))
    found = {token for matrix in matrices if tokens for token in untrained_rows(matrix, tokens)}
    others = set(tokens) - found - {encoder.vocabulary.eos_id}
    found |= {token for token in others if _is_below_chance(base, token, examples)}
    if found:
        named = listed(encoder.vocabulary.added[token] for token in sorted(found))
        logger.warning(
            f"The model has not learned {named}, so those rows of its embeddings are trained too. peft loads "
            "them. For a server that takes plain LoRA alone, such as vLLM, use `tunestream export --merge`."
        )
    return sorted(found)


def _added_tokens(encoder: Encoder, examples: Sequence[Example]) -> set[int]:
    """Some tokenizers add runs of spaces, which are no markup."""
    sides = [side.ids for example in examples for side in (example.tokens, example.rejected) if side]
    added = encoder.vocabulary.added
    return {token for token in np.unique(np.concatenate(sides)).tolist() if added.get(token, "").strip()}


def _is_below_chance(base: "LanguageModel", token: int, examples: Sequence[Example]) -> bool:
    import torch

    sides = [e.tokens for e in examples if (e.tokens.ids[e.tokens.trained] == token).any()]
    found = []
    for side in sorted(sides, key=len)[:_PROBED_EXAMPLES]:
        with torch.no_grad(), base.running():
            found += base.log_probabilities([side]).cpu()[side.ids[side.trained] == token].tolist()
    chance = -math.log(base.model.config.get_text_config().vocab_size)
    return bool(found) and max(found) < chance - _BELOW_CHANCE

"""Answers to held-out prompts: greedy text, or the likeliest label."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from tunestream.text.examples import Example
from tunestream.train.base_model import BaseModel
from tunestream.train.device import to_device, without_cudnn
from tunestream.train.prefix_tree import Ids
from tunestream.train.references import split_at_answer


@dataclass(frozen=True)
class Answer:
    prompt: str
    reference: str
    text: str


def answer_room(examples: Iterable[Example]) -> int:
    """The default of `max_new_tokens`."""
    return max(0 if e.label else len(split_at_answer(e.tokens)[1]) for e in examples) * 5 // 4 + 4


def reference_text(tokenizer: Any, example: Example) -> str:
    if example.label is not None:
        return example.label
    ids = split_at_answer(example.tokens)[1].tolist()
    stops = _stops(tokenizer, ids[-1:])
    return _text(tokenizer, ids, stops)


def _stops(tokenizer: Any, last_tokens: Iterable[int]) -> list[int]:
    ends = {tokenizer.eos_token_id, *last_tokens}
    return sorted(ends & {tokenizer.eos_token_id, *tokenizer.added_tokens_decoder} - {None})


def _text(tokenizer: Any, ids: Sequence[int] | Ids, stops: list[int]) -> str:
    end = next((index for index, token in enumerate(ids) if token in stops), len(ids))
    return str(tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False))


@dataclass
class _EachToken(LogitsProcessor):
    notify: Callable[[], None]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.notify()
        return scores


@torch.no_grad()
def generate(
    base: BaseModel,
    tokenizer: Any,
    examples: Sequence[Example],
    most_tokens: int,
    advance: Callable[[float], None] = lambda share: None,
) -> list[Answer]:
    """`advance` is told how much more of the work is done, in shares that sum to 1."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    if base.labels:
        with base.running():
            classes = base.class_logits([example.tokens.ids for example in examples]).argmax(1).tolist()
        advance(1)
        return [
            Answer(
                decode(example.tokens.ids, skip_special_tokens=True), str(example.label), base.labels[said]
            )
            for example, said in zip(examples, classes, strict=True)
        ]
    prompts, references = zip(*(split_at_answer(example.tokens) for example in examples), strict=True)
    width = max(map(len, prompts))
    positions = getattr(base.model.config.get_text_config(), "max_position_embeddings", None)
    if positions and width + most_tokens > positions and len({len(prompt) for prompt in prompts}) > 1:
        # A long prompt must not use up the room of its neighbours' answers.
        return [
            generate(base, tokenizer, [one], most_tokens, lambda share: advance(share / len(examples)))[0]
            for one in examples
        ]
    stops = _stops(tokenizer, (int(ids[-1]) for ids in references))
    real_BL = np.arange(width) >= width - np.array([[len(prompt)] for prompt in prompts])
    ids_BL = np.zeros(real_BL.shape, np.int64)
    ids_BL[real_BL] = np.concatenate(prompts)
    settings = GenerationConfig(
        max_new_tokens=min(most_tokens, positions - width) if positions else most_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
    )
    if base.token_rows:
        base.token_rows.write()
    with without_cudnn():
        written_BL = base.model.eval().generate(
            to_device(ids_BL, base.device),
            attention_mask=to_device(real_BL.astype(np.int64), base.device),
            generation_config=settings,
            logits_processor=LogitsProcessorList([_EachToken(lambda: advance(1 / most_tokens))]),
        )
    advance(1 - (written_BL.shape[1] - width) / most_tokens)
    text = partial(_text, tokenizer, stops=stops)
    return [
        Answer(decode(prompt), text(reference), text(written))
        for prompt, reference, written in zip(
            prompts, references, written_BL[:, width:].tolist(), strict=True
        )
    ]

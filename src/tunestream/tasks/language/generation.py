"""Greedy answers to held-out prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import StoppingCriteria

from tunestream.tasks.language.decoding import answer_text, split_at_answer, stops_among
from tunestream.tasks.language.model import LanguageModel
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import Advance, Outputs
from tunestream.train.prefix_tree import Ids


def answers(
    model: LanguageModel, tokenizer: Any, outputs: Outputs, ends: list[int]
) -> list[tuple[str, bool]]:
    """Each with whether it was cut off. Examples with the same prompt share one answer."""
    prompts, references = zip(*(split_at_answer(e.tokens) for e in outputs.examples), strict=True)
    most_tokens = outputs.max_new_tokens or max(map(len, references)) * 5 // 4 + 4
    stops = stops_among(tokenizer, {*ends, *(int(ids[-1]) for ids in references)})
    times = Counter(prompt.tobytes() for prompt in prompts)
    asked = {ids.tobytes(): (ids, example) for ids, example in zip(prompts, outputs.examples, strict=True)}
    distinct, examples = zip(*asked.values(), strict=True)

    def attempt(advance: Advance) -> list[tuple[str, bool]]:
        found: dict[bytes, tuple[str, bool]] = {}
        # A cached token takes far less memory than one that waits for a backward pass.
        for part in MicroBatching(8 * outputs.micro.tokens).cut(examples, packed=False):
            for batch in _with_room([distinct[index] for index in part], most_tokens, model):
                step = sum(times[prompt.tobytes()] for prompt in batch) / most_tokens
                written = model.generate(batch, most_tokens, stops, _EachToken(advance, step))
                advance(step * (most_tokens - len(written[0])))
                for prompt, ids in zip(batch, written, strict=True):
                    found[prompt.tobytes()] = answer_text(tokenizer, ids, stops), not {*stops} & {*ids}
        return [found[prompt.tobytes()] for prompt in prompts]

    return outputs.once("answers", attempt)


def _with_room(prompts: list[Ids], most_tokens: int, model: LanguageModel) -> Sequence[list[Ids]]:
    """A long prompt must not use up the room of its neighbours' answers."""
    lengths, positions = {len(model.lead(prompt)) for prompt in prompts}, model.positions
    is_cramped = positions and max(lengths) + most_tokens > positions and len(lengths) > 1
    return [[prompt] for prompt in prompts] if is_cramped else [prompts]


@dataclass
class _EachToken(StoppingCriteria):
    advance: Callable[[float], None]
    step: float

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self.advance(self.step)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

"""Answers to prompts: greedy ones for held-out prompts, and sampled ones to train on."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.tasks.language.decoding import answer_text, split_at_answer, stops_among
from tunestream.tasks.language.kv_cache import SPARE, KVCache
from tunestream.tasks.language.model import LanguageModel
from tunestream.train.forward import Packed, hides_a_window
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import Advance, Outputs
from tunestream.train.prefix_tree import Ids


class Sampling(NamedTuple):
    """A token is the quantile of its distribution that its draw names, so batching changes no answer."""

    temperature: float
    draws_PL: NDArray[np.float32]
    """From 0 to 1, for each prompt and each place in its answer."""

    def tokens(self, prompts: list[int], logits_BV: torch.Tensor, places: int | list[int]) -> torch.Tensor:
        sums_BV = (logits_BV.float() / self.temperature).softmax(-1).cumsum_(-1)
        wanted_B1 = sums_BV.new_tensor(self.draws_PL[prompts, places])[:, None] * sums_BV[:, -1:]
        return torch.searchsorted(sums_BV, wanted_B1, right=True)[:, 0].clamp_(max=sums_BV.shape[1] - 1)


class Written(NamedTuple):
    text: str
    ids: list[int]
    is_cut: bool


def answers(model: LanguageModel, tokenizer: Any, outputs: Outputs, ends: list[int]) -> list[Written]:
    """Examples with the same prompt share one answer."""
    prompts, references = zip(*(split_at_answer(e.tokens) for e in outputs.examples), strict=True)
    most_tokens = outputs.max_new_tokens or max(map(len, references)) * 5 // 4 + 4
    stops = stops_among(tokenizer, {*ends, *(int(ids[-1]) for ids in references)})
    times = Counter(prompt.tobytes() for prompt in prompts)
    distinct = [np.frombuffer(prompt, np.int32) for prompt in times]

    def attempt(advance: Advance) -> list[Written]:
        def done(index: int) -> None:
            advance(times[distinct[index].tobytes()])

        written = continuations(model, distinct, most_tokens, stops, outputs.micro, done)
        texts = (Written(answer_text(tokenizer, ids, stops), ids, not {*stops} & {*ids}) for ids in written)
        found = dict(zip(times, texts, strict=True))
        return [found[prompt.tobytes()] for prompt in prompts]

    return outputs.once("answers", attempt)


def continuations(
    model: LanguageModel,
    prompts: Sequence[Ids],
    most_tokens: int,
    stops: list[int],
    micro: MicroBatching,
    done: Callable[[int], None] = lambda index: None,
    sampling: Sampling | None = None,
) -> list[list[int]]:
    """The tokens after each prompt, up to a stop. Without `sampling` they are greedy."""
    written, waiting = (
        [list[int]() for _ in prompts],
        sorted(range(len(prompts)), key=lambda i: len(prompts[i])),
    )
    # A cached token takes far less memory than one that waits for a backward pass.
    room, forward, config = 8 * micro.tokens, model.forward, model.model.config.get_text_config()
    longest = len(prompts[waiting[-1]]) + most_tokens
    if not (model.head and isinstance(forward, Packed)) or hides_a_window(model.model, forward, longest):
        for part in MicroBatching(room).cut(prompts, packed=False):
            for batch in _with_room(part, prompts, most_tokens, model):
                choose = sampling and partial(sampling.tokens, batch)
                padded = model.generate([prompts[i] for i in batch], most_tokens, stops, choose=choose)
                for index, ids in zip(batch, padded, strict=True):
                    written[index] = ids[
                        : next((n for n, token in enumerate(ids, 1) if token in stops), None)
                    ]
                    done(index)
        return written
    room *= config.num_attention_heads // (
        getattr(config, "num_key_value_heads", 0) or config.num_attention_heads
    )
    limits = [min(most_tokens, (model.positions or np.inf) - len(prompt)) for prompt in prompts]
    with torch.no_grad(), model.running(), model.autocast():
        while waiting:
            waiting.sort(key=lambda index: len(prompts[index]) + len(written[index]))
            width = len(prompts[waiting[-1]]) + len(written[waiting[-1]]) + min(most_tokens, SPARE) + SPARE
            batches = -(-len(waiting) // max(1, room // width))
            batch = [waiting.pop() for _ in range(-(-len(waiting) // batches))]
            batch.sort(key=lambda index: prompts[index].tobytes())  # Neighbours share their openings.
            cache = KVCache(model, [np.r_[prompts[i], written[i]].astype(np.int32) for i in batch], micro)
            while batch:
                states_BD = cache.states_BD.to(model.dtype)
                if sampling:
                    logits_BV = model.head.scale_and_cap(model.head.linear(states_BD))
                    tokens_B = (
                        sampling.tokens(batch, logits_BV, [len(written[i]) for i in batch]).cpu().numpy()
                    )
                else:
                    tokens_B = model.head.most_likely(states_BD).cpu().numpy()
                rows: list[int] = []
                for row, (index, token) in enumerate(zip(batch, tokens_B.tolist(), strict=True)):
                    written[index].append(token)
                    if token in stops or len(written[index]) >= limits[index]:
                        done(index)
                    elif rows and (len(rows) + 1) * cache.room > room:
                        waiting.append(index)  # It has outgrown the memory, and is read again later.
                    else:
                        rows.append(row)
                # The last rows fill the gaps.
                kept, last = set(rows), reversed(rows)
                rows = [row if row in kept else next(last) for row in range(len(rows))]
                if batch := [batch[row] for row in rows]:
                    cache.step(np.array(rows), tokens_B[rows])
            del cache
    return written


def _with_room(
    part: list[int], prompts: Sequence[Ids], most_tokens: int, model: LanguageModel
) -> list[list[int]]:
    """A long prompt must not use up the room of its neighbours' answers."""
    lengths, positions = {len(model.lead(prompts[index])) for index in part}, model.positions
    is_cramped = positions and max(lengths) + most_tokens > positions and len(lengths) > 1
    return [[index] for index in part] if is_cramped else [part]

"""Greedy answers to held-out prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tunestream.tasks.language.decoding import answer_text, split_at_answer, stops_among
from tunestream.tasks.language.kv_cache import SPARE, KVCache
from tunestream.tasks.language.model import LanguageModel
from tunestream.train.forward import Packed, hides_a_window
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
    distinct = [np.frombuffer(prompt, np.int32) for prompt in times]

    def attempt(advance: Advance) -> list[tuple[str, bool]]:
        def done(index: int) -> None:
            advance(times[distinct[index].tobytes()])

        written = continuations(model, distinct, most_tokens, stops, outputs.micro, done)
        texts = ((answer_text(tokenizer, ids, stops), not {*stops} & {*ids}) for ids in written)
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
) -> list[list[int]]:
    """The greedy tokens after each prompt, as far as a stop at least."""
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
                for index, ids in zip(
                    batch, model.generate([prompts[i] for i in batch], most_tokens, stops), strict=True
                ):
                    written[index] = ids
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
                tokens_B = model.head.most_likely(cache.states_BD.to(model.dtype)).cpu().numpy()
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

"""Several sampled answers to each prompt. Answers share their passes for as long as they agree."""

from collections.abc import Container, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.tasks.language.model import LanguageModel
from tunestream.train.device import without_cudnn
from tunestream.train.prefix_tree import Ids


@torch.no_grad()
def sample(
    model: LanguageModel,
    prompts: Sequence[Ids],
    draws_PGL: NDArray[np.float32],
    temperature: float,
    stops: Container[int],
) -> list[list[int]]:
    """G answers of up to L tokens to each prompt in turn, each with the token that stopped it.

    A token is that quantile of its distribution which its draw names, so batching changes no answer.
    """
    (_, group, most), lengths_B1 = draws_PGL.shape, np.array([[len(prompt)] for prompt in prompts])
    real_BT = np.arange(lengths_B1.max())[::-1] < lengths_B1
    ids_BT: NDArray[np.int64] = np.zeros(real_BT.shape, np.int64)
    ids_BT[real_BT] = np.concatenate(prompts)
    draws_AL, room_A = draws_PGL.reshape(-1, most), (model.positions or np.inf) - lengths_B1.repeat(group)
    answers, cache = [list[int]() for _ in draws_AL], None
    rows = {answer: answer // group for answer in range(len(answers))}
    """The row of the batch that each unfinished answer is in."""
    if model.token_rows:
        model.token_rows.write()
    for place in range(most):
        positions_BT = (real_BT.cumsum(1) - 1).clip(0)[:, -ids_BT.shape[1] :]
        with without_cudnn(), model.autocast():
            output = model.model(
                input_ids=model.tensor(ids_BT),
                attention_mask=model.tensor(real_BT.astype(np.int64)),
                position_ids=model.tensor(positions_BT),
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
        sums_BV = (output.logits[:, -1].float() / temperature).softmax(-1).cumsum_(-1)
        wanted_BG = np.zeros((len(sums_BV), group), np.float32)
        places = list(rows.values()), [answer % group for answer in rows]
        wanted_BG[places] = draws_AL[list(rows), place]
        chosen_BG = torch.searchsorted(sums_BV, model.tensor(wanted_BG) * sums_BV[:, -1:], right=True)
        tokens = chosen_BG.clamp_(max=sums_BV.shape[1] - 1).cpu().numpy()[places].tolist()
        branches, before, rows = dict[tuple[int, int], int](), rows, {}
        for (answer, row), token in zip(before.items(), tokens, strict=True):
            answers[answer].append(token)
            if token not in stops and place + 1 < room_A[answer]:
                rows[answer] = branches.setdefault((row, token), len(branches))
        if not rows:
            break
        (parents_B, tokens_B), cache = np.array(list(branches)).T, output.cache
        if parents_B.tolist() != list(range(len(sums_BV))):
            cache.reorder_cache(model.tensor(parents_B))
        ids_BT, real_BT = tokens_B[:, None], np.c_[real_BT[parents_B], np.ones(len(parents_B), bool)]
    return answers

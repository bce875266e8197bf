"""Tokens with a mask of the trained ones, as text: a prompt, its reference answer, and what is trained."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunestream.text.examples import Tokens


def _answer_span(tokens: Tokens) -> tuple[int, int]:
    """The last trained run."""
    stop = int(np.flatnonzero(tokens.trained)[-1]) + 1
    return int(np.flatnonzero(~tokens.trained[:stop])[-1]) + 1, stop


def is_plain_text(tokens: Tokens) -> bool:
    return _answer_span(tokens)[0] == 1


def split_at_answer(tokens: Tokens) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The prompt and the answer. A plain text is cut in the middle, to show how a model continues it."""
    start, stop = _answer_span(tokens)
    start = max(1, stop // 2) if start == 1 else start
    return tokens.ids[:start], tokens.ids[start:stop]


def prompt_and_reference(tokenizer: Any, tokens: Tokens) -> dict[str, str]:
    prompt, answer = (ids.tolist() for ids in split_at_answer(tokens))
    reference = answer_text(tokenizer, answer, stops_among(tokenizer, answer[-1:]))
    return {"prompt": decode(tokenizer, prompt), "reference": reference}


def stops_among(tokenizer: Any, last_tokens: Iterable[int]) -> list[int]:
    """The EOS, and those of the answers' last tokens that are markup."""
    added = tokenizer.added_tokens_decoder
    return sorted({tokenizer.eos_token_id, *(token for token in last_tokens if token in added)} - {None})


def answer_text(tokenizer: Any, ids: list[int], stops: list[int]) -> str:
    end = next((index for index, token in enumerate(ids) if token in stops), len(ids))
    return decode(tokenizer, ids[:end], skip_special_tokens=True)


def trained_bytes(tokenizer: Any, sequences: Sequence[Tokens]) -> list[int]:
    """A token that ends an answer brings no bytes, however a template spells it."""
    trained = (tokens.ids[tokens.trained].tolist() for tokens in sequences)
    return [len(decode(tokenizer, ids, skip_special_tokens=True).encode()) for ids in trained]


def stretches(tokenizer: Any, tokens: Tokens) -> list[tuple[str, bool]]:
    """The text in order, and whether each stretch is trained."""
    ids, shown, found = tokens.ids.tolist(), 0, []
    for start, stop in _runs(tokens):
        text = decode(tokenizer, ids[:stop])  # From the start, since many tokenizers drop a leading space.
        found.append((text[shown:], bool(tokens.trained[start])))
        shown = len(text)
    return found


def as_json(tokenizer: Any, tokens: Tokens) -> dict[str, Any]:
    ids = tokens.ids.tolist()
    return {
        "input_ids": ids,
        "labels": tokens.labels().tolist(),
        "text": decode(tokenizer, ids),
        "trained": [decode(tokenizer, ids[a:b]) for a, b in _runs(tokens) if tokens.trained[a]],
    }


def _runs(tokens: Tokens) -> Iterable[tuple[int, int]]:
    return pairwise([0, *(np.flatnonzero(np.diff(tokens.trained)) + 1).tolist(), len(tokens)])


def decode(tokenizer: Any, ids: list[int], *, skip_special_tokens: bool = False) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False))

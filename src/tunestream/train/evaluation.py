"""Score the model, as it stands, on a held-out set."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.config.functions import load_function
from tunestream.config.scoring import Metric
from tunestream.data.examples import Example
from tunestream.errors import InputError
from tunestream.train.generation import Answer, generate, split_at_answer
from tunestream.train.microbatch import MicroBatching
from tunestream.train.scores import HeldOut, Scores
from tunestream.train.task import Task
from tunestream.train.weights import Weights

Counts = NDArray[np.float64]


@dataclass(frozen=True)
class Evaluator:
    task: Task
    tokenizer: Any
    micro: MicroBatching

    @torch.no_grad()
    def score(self, held_out: HeldOut, metric: Metric, weights: Weights | None) -> Scores:
        """`weights` are those attached to the base model just now."""
        sources = held_out.examples
        if metric.generates:
            longest = max(
                0 if e.label else len(split_at_answer(e.tokens)[1])
                for found in sources.values()
                for e in found
            )
            most_tokens = metric.max_new_tokens or longest * 5 // 4 + 4
            measure = partial(self._judge_answers, metric=metric, most_tokens=most_tokens)
        else:
            measure = partial(self._count, metric=metric, weights=weights)
        counts = {name: self.micro.fitting(found, partial(measure, found)) for name, found in sources.items()}
        return held_out.scores(metric, counts)

    @torch.no_grad()
    def class_logits(self, examples: Sequence[Example]) -> torch.Tensor:
        def attempt() -> torch.Tensor:
            base = self.task.base
            parts = self.micro.cut(examples, packed=base.forward.is_packed)
            with base.running():
                found = [
                    base.class_logits([examples[i].tokens.ids for i in part]).cpu().numpy() for part in parts
                ]
            return torch.from_numpy(_in_order(parts, found))

        return self.micro.fitting(examples, attempt)

    def _count(self, examples: Sequence[Example], metric: Metric, weights: Weights | None) -> Counts:
        base = self.task.base
        parts = self.micro.cut(examples, packed=base.forward.is_packed)
        for part in parts:
            self.task.prepare_scoring([examples[i] for i in part], metric.label, weights)
        with base.running():
            return _in_order(
                parts, [self.task.counts([examples[i] for i in part], metric.label) for part in parts]
            )

    def _judge_answers(self, examples: Sequence[Example], metric: Metric, most_tokens: int) -> Counts:
        judge = judge_for(metric)
        # A cached token takes far less memory than one that waits for a backward pass.
        parts = MicroBatching(8 * self.micro.tokens).cut(examples, packed=False)
        answers = (
            generate(self.task.base, self.tokenizer, [examples[i] for i in p], most_tokens) for p in parts
        )
        return _in_order(parts, [np.array([[judge(answer), 1.0] for answer in part]) for part in answers])


def _in_order(parts: list[list[int]], counts: list[Counts]) -> Counts:
    return np.concatenate(counts)[np.argsort(np.concatenate(parts))]


def judge_for(metric: Metric) -> Callable[[Answer], float]:
    """A function from one generated answer to its score."""
    extract = partial(_extract, metric.pattern)
    if not metric.is_custom:
        return lambda answer: float(extract(answer.text) == _expected(metric, answer))
    function = load_function(metric.name)
    signature = inspect.signature(function)
    takes_prompt = "prompt" in signature.parameters
    try:
        signature.bind("", "", **({"prompt": ""} if takes_prompt else {}))
    except TypeError:
        raise InputError(
            f"metric: {metric.label}{signature} must take (answer, reference), and may take `prompt` too."
        ) from None

    def judge(answer: Answer) -> float:
        named = {"prompt": answer.prompt} if takes_prompt else {}
        said = extract(answer.text) or ""
        try:
            value = function(said, _expected(metric, answer), **named)
        except Exception as error:
            raise InputError(
                f"metric: {metric.label} raised {type(error).__name__}: {error}\nThe answer was "
                f"{said[:200]!r}. It must score any text, since an untrained model writes anything."
            ) from error
        with suppress(TypeError, ValueError):
            if math.isfinite(float(value)):
                return float(value)
        raise InputError(f"metric: {metric.label} returned {value!r}. It must return a finite number.")

    return judge


def _expected(metric: Metric, answer: Answer) -> str:
    """A reference that the pattern doesn't match is taken for the bare answer."""
    found = _extract(metric.pattern, answer.reference)
    return answer.reference.strip() if found is None else found


def _extract(pattern: str | None, text: str) -> str | None:
    if pattern is None:
        return text.strip()
    matches = list(re.finditer(pattern, text))
    return matches[-1][matches[-1].lastindex or 0].strip() if matches else None

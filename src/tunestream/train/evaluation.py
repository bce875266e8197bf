"""Score the model, as it stands, on a held-out set."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.config.functions import load_function
from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.text.examples import Example
from tunestream.train.generation import Answer, answer_room, generate, reference_text
from tunestream.train.microbatch import MicroBatching
from tunestream.train.references import require_references, rows_scored_together, split_at_answer
from tunestream.train.scores import HeldOut, Scores
from tunestream.train.task import Task
from tunestream.train.text_metrics import FORMAT_1_METRICS, TEXT_METRICS
from tunestream.train.weights import Weights

Counts = NDArray[np.float64]


@dataclass(frozen=True)
class Evaluator:
    task: Task
    tokenizer: Any
    micro: MicroBatching
    advance: Callable[[float], None] = lambda examples: None
    """Told how many more examples are done. A batch of answers is slow, so it counts token by token."""

    @torch.no_grad()
    def score(self, held_out: HeldOut, metric: Metric, weights: Weights | None) -> Scores:
        """`weights` are those attached to the base model just now."""
        sources = held_out.examples
        if metric.generates:
            require_references(sources, metric)
            most_tokens = metric.max_new_tokens or max(map(answer_room, sources.values()))
            return judged(
                held_out, metric, {n: self.answers(each, most_tokens) for n, each in sources.items()}
            )
        counts = {
            name: self.micro.fitting(found, partial(self._count, found, metric, weights))
            for name, found in sources.items()
        }
        return held_out.scores(metric, counts)

    def class_logits(self, examples: Sequence[Example]) -> torch.Tensor:
        logits = self.task.base.class_logits
        return torch.from_numpy(self.outputs(examples, lambda part: logits([e.tokens.ids for e in part])))

    @torch.no_grad()
    def outputs(
        self, examples: Sequence[Example], forward: Callable[[list[Example]], torch.Tensor]
    ) -> NDArray[Any]:
        """`forward` gives a row for each example of a micro-batch."""

        def attempt() -> NDArray[Any]:
            parts = self.micro.cut(examples, packed=self.task.base.forward.is_packed)
            with self.task.base.running():
                return _in_order(parts, [forward(part).cpu().numpy() for part in self._each(examples, parts)])

        return self.micro.fitting(examples, attempt)

    def answers(self, examples: Sequence[Example], most_tokens: int) -> list[Answer]:
        """Examples with the same prompt share one answer."""
        prompts = [(e.tokens.ids if e.label else split_at_answer(e.tokens)[0]).tobytes() for e in examples]
        asked, times = list(dict(zip(prompts, examples, strict=True)).items()), Counter(prompts)
        distinct = [example for _, example in asked]
        found: dict[bytes, Answer] = {}

        def attempt() -> None:
            # A cached token takes far less memory than one that waits for a backward pass.
            for part in MicroBatching(8 * self.micro.tokens).cut(distinct, packed=False):
                advance = partial(self._advance_by_share, sum(times[asked[i][0]] for i in part))
                said = generate(
                    self.task.base, self.tokenizer, [distinct[i] for i in part], most_tokens, advance
                )
                found.update(zip((asked[i][0] for i in part), said, strict=True))

        self.micro.fitting(distinct, attempt)
        return [
            replace(found[prompt], reference=reference_text(self.tokenizer, example))
            if times[prompt] > 1
            else found[prompt]
            for prompt, example in zip(prompts, examples, strict=True)
        ]

    def _advance_by_share(self, examples: int, share: float) -> None:
        self.advance(share * examples)

    def _count(self, examples: Sequence[Example], metric: Metric, weights: Weights | None) -> Counts:
        base, name = self.task.base, "loss" if metric.label == "bits_per_byte" else metric.label
        parts = self.micro.cut(examples, packed=base.forward.is_packed)
        for part in parts:
            self.task.prepare_scoring([examples[i] for i in part], name, weights)
        with base.running():
            counts = _in_order(parts, [self.task.counts(part, name) for part in self._each(examples, parts)])
        return counts if name == metric.label else in_bits_per_byte(counts, examples, self.tokenizer)

    def _each(self, examples: Sequence[Example], parts: list[list[int]]) -> Iterator[list[Example]]:
        for part in parts:
            yield [examples[index] for index in part]
            self.advance(len(part))


def _in_order(parts: list[list[int]], counts: list[Counts]) -> Counts:
    return np.concatenate(counts)[np.argsort(np.concatenate(parts))]


def in_bits_per_byte(loss_counts: Counts, examples: Sequence[Example], tokenizer: Any) -> Counts:
    """A token that ends an answer costs its bits and brings no bytes, however a template spells it."""
    texts = tokenizer.batch_decode(
        [example.tokens.ids[example.tokens.trained].tolist() for example in examples],
        skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
    return np.column_stack([loss_counts[:, 0] / math.log(2), [len(text.encode()) for text in texts]])


def judged(held_out: HeldOut, metric: Metric, answers: Mapping[str, Sequence[Answer]]) -> Scores:
    judge, counts = _judge_for(metric), {}
    for name, each in answers.items():
        together = rows_scored_together(held_out.examples[name], metric)
        expected = [_expected(metric, answer) for answer in each]
        found = {rows[0]: rows for rows in together}
        scored = {first: judge(each[first], [expected[row] for row in rows]) for first, rows in found.items()}
        counts[name] = [scored[rows[0]] for rows in together]
    return held_out.scores(metric, counts)


def _judge_for(metric: Metric) -> Callable[[Answer, list[str]], list[float]]:
    """A function from one generated answer and its references to its row of counts."""
    extract = partial(_extract, metric.pattern)
    if metric.name == "exact_match":
        return lambda answer, references: [extract(answer.text) in references, 1]
    if not metric.is_custom:
        built_in = (FORMAT_1_METRICS if metric.is_format_1 else TEXT_METRICS)[metric.label]
        return lambda answer, references: built_in(extract(answer.text) or "", references)
    function = load_function(metric.name)
    signature = inspect.signature(function)
    takes_prompt = "prompt" in signature.parameters
    try:
        signature.bind("", "", **({"prompt": ""} if takes_prompt else {}))
    except TypeError:
        raise InputError(
            f"metric: {metric.label}{signature} must take (answer, reference), and may take `prompt` too."
        ) from None

    def judge(answer: Answer, references: list[str]) -> list[float]:
        named = {"prompt": answer.prompt} if takes_prompt else {}
        said = extract(answer.text) or ""
        try:
            value = function(said, references[0], **named)
        except Exception as error:
            raise InputError(
                f"metric: {metric.label} raised {type(error).__name__}: {error}\nThe answer was "
                f"{said[:200]!r}. It must score any text, since an untrained model writes anything."
            ) from error
        with suppress(TypeError, ValueError):
            if math.isfinite(float(value)):
                return [float(value), 1]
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

"""A few held-out prompts, answered by each finalist, for the report."""

from typing import Any

import torch

from tunestream.study.pace import SAMPLE_TOKENS
from tunestream.study.workshop import Workshop
from tunestream.train.generation import Answer, generate

_COUNT = 4


class Samples:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        held_out = workshop.held_out("test") or workshop.held_out("validation")
        # Short ones, which are quick to answer and to read, from each source in turn.
        ranked = [
            (rank, example)
            for examples in held_out.examples.values()
            for rank, example in enumerate(sorted(examples[:: max(1, len(examples) // 8)], key=len))
        ]
        self._examples = [example for _, example in sorted(ranked, key=lambda pair: pair[0])[:_COUNT]]
        self._latest: list[Answer] = []

    def answers(self) -> list[str]:
        """Of the model as it stands."""
        network, tokenizer = self._workshop.network, self._workshop.encoder.tokenizer
        if network.labels:
            with torch.no_grad(), network.running():
                classes = network.class_logits([example.tokens.ids for example in self._examples]).argmax(1)
            self._latest = [
                Answer(
                    tokenizer.decode(
                        e.tokens.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                    ),
                    str(e.label),
                    network.labels[c],
                )
                for e, c in zip(self._examples, classes.tolist(), strict=True)
            ]
        else:
            self._latest = generate(network, tokenizer, self._examples, SAMPLE_TOKENS)
        return [answer.text for answer in self._latest]

    def side_by_side(self, answers: dict[str, list[str]]) -> list[dict[str, Any]]:
        return [
            {"source": example.source, "prompt": answer.prompt, "reference": answer.reference}
            | {
                name: answers[name][index] if name in answers else None
                for name in ("base", "default", "best")
            }
            for index, (example, answer) in enumerate(zip(self._examples, self._latest, strict=True))
        ]

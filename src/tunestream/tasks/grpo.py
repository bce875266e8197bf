"""Group relative policy optimisation (Shao et al., 2024), with each token weighed alike (Yu et al., 2025).

A batch of answers serves one update. So the trained policy is the one that sampled, and nothing is clipped.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tunestream.code_digest import code_digest
from tunestream.config.defaults import Scale, learning_rates
from tunestream.config.functions import load_function
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.groups import Grouping
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import RewardedAnswer
from tunestream.tasks.language import decoding
from tunestream.tasks.language.answer_metrics import ANSWER_FORMULAS
from tunestream.tasks.rewards.functions import Answer, Judge, labels_of
from tunestream.tasks.rewards.prompts import Prompt, PromptEncoder, PromptShape
from tunestream.tasks.sft import Supervised
from tunestream.tasks.task import Facts, Part, Task
from tunestream.text.examples import Tokens
from tunestream.train.scores import Array, Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.train.history import History
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights

logger = logging.getLogger("tunestream")

_FIRST_GROUPS, _MOST_FIRST_GROUPS = 8, 128
"""The base model answers so many prompts at a time, until the rewards of some group differ."""
_FLAT_UPDATES = 32
_SHOWN, _SHOWN_CHARACTERS = 8, 2000


@dataclass(frozen=True)
class Group:
    """The answers to one prompt. It costs the tokens that were generated."""

    prompt: Prompt
    answers: list[Answer]
    each: Array
    """A row for each answer, and a column for each reward."""
    rewards: Array

    def __len__(self) -> int:
        return sum(len(answer.ids) for answer in self.answers)

    @property
    def is_flat(self) -> bool:
        return bool(self.rewards.min() == self.rewards.max())

    @property
    def advantages(self) -> Array:
        spread = np.inf if self.is_flat else float(self.rewards.std(ddof=1)) + 1e-4
        return (self.rewards - float(self.rewards.mean())) / spread


class GroupRelative(Supervised):
    name, title = "grpo", "training with rewards (GRPO)"
    metrics: ClassVar[Mapping[str, Formula]] = {"reward": Formula("maximize"), **ANSWER_FORMULAS}
    takes_reward = True
    scoring_work = 0.15  # One greedy answer, against a group that is sampled and trained on.

    @classmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> PromptEncoder:
        return PromptEncoder(processor, cls.reads, max_length, group_of)

    @classmethod
    def general(cls) -> type[Task]:
        return Supervised

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        """Only a study's `reward` shows it."""
        return False

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        return PromptShape(source, rows).description

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        return {"rewards": labels_of(study.reward)}

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[Any], metric: Metric) -> None:
        compares = metric.label in ANSWER_FORMULAS and metric.label != "valid_json"
        if compares and any(example.parts["reference"] is None for example in examples):
            raise InputError(
                f"metric: {metric.label} needs references. Name them in {name} with --completion."
            )

    @classmethod
    def texts(cls, encoder: Any, example: Any) -> dict[str, str]:
        return super().texts(encoder, example) | {"reference": example.parts["reference"] or ""}

    @classmethod
    def as_json(cls, encoder: Any, example: Any) -> dict[str, Any]:
        return {"input_ids": _ids(example).tolist(), **cls.texts(encoder, example)}

    @classmethod
    def as_parts(cls, encoder: Any, example: Any) -> list[Part]:
        texts = cls.texts(encoder, example)
        return [(f"{name}: " * (name != "prompt"), [(text, False)]) for name, text in texts.items() if text]

    @classmethod
    def lengths(cls, example: Any) -> list[tuple[int, int]]:
        return [(len(_ids(example)), 0)]

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        fixed = {"batch_size": 4, "group_size": 8, "temperature": 1.0, "kl_weight": 0.0}
        own = {"learning_rate": learning_rates(scale, factor=0.3), "output_layer_rate": 0.0}
        return {name: own.get(name, entry) for name, entry in super().default_space(scale).items()} | fixed

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.base.study.reward)

    def prepare(self, sample: Callable[[], list[Any]]) -> None:
        super().prepare(sample)
        study = self.base.study
        code = code_digest([load_function(each.name) for each in study.reward if each.as_metric.is_custom])
        if "cost_ratio" not in self.facts:
            self._try_the_base_model(sample())
        elif code != self.facts["reward_code"]:
            answers, before = (
                [Answer(*each) for each in self.facts["first_answers"]],
                self.facts["first_rewards"],
            )
            for answer, was, now in zip(
                answers, before, self._judge.total(self._judge.each(answers)), strict=True
            ):
                if not np.isclose(was, now):
                    raise InputError(
                        f"reward: it was edited, and gives {now:g} where it gave {was:g}, so trials would "
                        f"not compare.\n{answer}\nUndo that, or give a new folder with --out."
                    )
        self.facts["reward_code"] = code

    def _try_the_base_model(self, prompts: list[Prompt]) -> None:
        """It shows what a group costs, and whether anything can be learned."""
        from tunestream.train.microbatch import MicroBatching

        study, groups = self.base.study, list[Group]()
        rng, usual = np.random.default_rng(study.seed), Hyperparameters.of(study.train.fixed)
        while all(group.is_flat for group in groups):
            if len(groups) >= _MOST_FIRST_GROUPS:
                raise InputError(
                    f"reward: no group's rewards differ, in {len(groups)} groups of {usual.group_size} "
                    f"answers, so nothing can be learned. This one got {groups[0].rewards[0]:g}.\n"
                    f"{groups[0].answers[0]}\nCheck the reward, give part of it for a near miss, raise "
                    "metric.max_new_tokens, or start from a model that is sometimes right, such as the "
                    "best/ of an sft study."
                )
            drawn = [prompts[index] for index in rng.integers(len(prompts), size=_FIRST_GROUPS)]
            groups += self._groups(drawn, usual, MicroBatching(2048), int(rng.integers(2**32)))
        last, stops = groups[-_FIRST_GROUPS:], self._all_stops
        if (
            2 * sum(a.ids[-1] not in stops for g in last for a in g.answers)
            > _FIRST_GROUPS * usual.group_size
        ):
            logger.warning(
                "Most answers are cut off at %d tokens. See metric.max_new_tokens.", self._most_tokens
            )
        self.facts |= {
            "cost_ratio": float(np.mean([len(g) for g in groups]) / np.mean([len(p) for p in prompts])),
            "first_answers": [answer for group in last for answer in group.answers],
            "first_rewards": [reward for group in last for reward in group.rewards.tolist()],
        }

    @classmethod
    def cost_ratio(cls, facts: Facts) -> float:
        return float(facts.get("cost_ratio", 1))

    def critic(self, sample: Sequence[Any], micro: MicroBatching) -> None:
        """A row has no answer that could be wrong."""

    @property
    def _most_tokens(self) -> int:
        metric = self.base.study.metric
        assert metric and metric.max_new_tokens
        return metric.max_new_tokens

    @cached_property
    def _all_stops(self) -> list[int]:
        return decoding.stops_among(self._encoder.tokenizer, self._stops)

    def rollout(self, batch: list[Any], weights: Weights, micro: MicroBatching, seed: int) -> list[Group]:
        self.base.seed_dropout(seed)
        return self._groups(batch, weights.hparams, micro, seed)

    def _groups(
        self, prompts: list[Prompt], hparams: Hyperparameters, micro: MicroBatching, seed: int
    ) -> list[Group]:
        from tunestream.tasks.rewards.sampling import sample

        size, most, stops = hparams.group_size, self._most_tokens, self._all_stops
        draws_PGL = np.random.default_rng(seed).random((len(prompts), size, most), np.float32)

        def attempt() -> list[list[int]]:
            # A cached token takes far less memory than one that waits for a backward pass.
            step = max(1, 8 * micro.tokens // (size * (max(map(len, prompts)) + most)))
            parts = [slice(start, start + step) for start in range(0, len(prompts), step)]
            return [
                ids
                for part in parts
                for ids in sample(
                    self.base, [*map(_ids, prompts[part])], draws_PGL[part], hparams.temperature, stops
                )
            ]

        written = micro.fitting([range(len(prompt) + most) for prompt in prompts] * size, attempt)
        answers = [
            Answer(
                decoding.answer_text(self._encoder.tokenizer, ids, stops), ids, prompt.source, prompt.parts
            )
            for index, ids in enumerate(written)
            for prompt in [prompts[index // size]]
        ]
        each = np.split(self._judge.each(answers), len(prompts))
        return [
            Group(
                prompt,
                answers[index * size : (index + 1) * size],
                each[index],
                self._judge.total(each[index]),
            )
            for index, prompt in enumerate(prompts)
        ]

    def backward(
        self, batch: Sequence[Any], weights: Weights, micro: MicroBatching, scale: float = 1
    ) -> Tensor:
        """Equal answers are computed once. Without a KL term, a flat group needs no pass at all."""
        import torch

        hparams, base, sequences, sums = weights.hparams, self.base, list[Tokens](), list[list[float]]()
        for group in (group for group in batch if hparams.kl_weight or not group.is_flat):
            prompt, distinct = _ids(group.prompt), dict[tuple[int, ...], list[float]]()
            for answer, advantage in zip(group.answers, group.advantages, strict=True):
                distinct.setdefault(tuple(answer.ids), []).append(advantage)
            for ids, advantages in distinct.items():
                whole = np.r_[prompt, ids].astype(np.int32)
                sequences.append(Tokens(whole, np.arange(len(whole)) >= len(prompt)))
                sums.append([sum(advantages), len(advantages)])
        for weight in weights.parameters.values():
            weight.grad = torch.zeros_like(weight)
        total, divisor = torch.zeros((), device=base.device), sum(map(len, batch)) / scale
        for part in micro.cut(sequences, packed=base.forward.is_packed) if sequences else ():
            own = [sequences[index] for index in part]
            by_token = np.array(sums, np.float32)[part].repeat(
                [tokens.trained.sum() for tokens in own], axis=0
            )
            advantages_T, copies_T = base.tensor(by_token).T
            if hparams.kl_weight:
                base.keep_pristine_on_device()
                with torch.no_grad(), weights.detached(), base.running():
                    reference_T = base.log_probabilities(own, hparams.temperature)
            with base.running(checkpointing=micro.checkpointing):
                log_p_T = base.log_probabilities(own, hparams.temperature)
                costs_T = -advantages_T
                if hparams.kl_weight:
                    gaps_T = reference_T - log_p_T
                    costs_T = costs_T + hparams.kl_weight * copies_T * (gaps_T.exp() - gaps_T - 1)
                # The factor is 1, and its gradient is that of the log-probability.
                loss = ((log_p_T - log_p_T.detach()).exp() * costs_T).sum() / divisor
                loss.backward()
            total += loss.detach()
        return total

    def batch_statistics(self, batch: Sequence[Any]) -> dict[str, float]:
        """A reward counts as 0 where it doesn't apply, as it does in the sum."""
        each = np.nan_to_num(np.concatenate([group.each for group in batch]))
        return {
            "reward": float(np.mean([group.rewards for group in batch])),
            **dict(zip(self.reported_metrics(self.facts)[1:], each.mean(0).tolist(), strict=False)),
            "answer_tokens": sum(map(len, batch)) / len(each),
            "flat_groups": float(np.mean([group.is_flat for group in batch])),
        }

    def stop_cause(self, history: History) -> str | None:
        if min(history.last("flat_groups", _FLAT_UPDATES), default=0) < 1:
            return None
        return "Stopped early: no group's rewards differ any more, so nothing can be learned."

    @classmethod
    def reported_metrics(cls, facts: Facts) -> list[str]:
        labels = facts.get("rewards", ())
        return ["reward", *(f"reward/{label}" for label in labels if len(labels) > 1)]

    @classmethod
    def formula(cls, metric: Metric) -> Formula:
        """The guard's metric is the loss."""
        return Formula("maximize") if metric.is_reward else Supervised.formula(metric)

    def _rewards(self, outputs: Outputs) -> Array:
        if "rewards" not in outputs.passes:
            texts, encode = (
                [each["answer"] for each in self.predict(outputs)],
                self._encoder.vocabulary.encode,
            )
            found = zip(texts, encode(texts), outputs.examples, strict=True)
            answers = [Answer(text, own.ids, prompt.source, prompt.parts) for text, own, prompt in found]
            outputs.passes["rewards"] = self._judge.each(answers)
        return np.asarray(outputs.passes["rewards"])

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        if not metric.is_reward:
            return super().statistics(outputs, metric)
        each, label = self._rewards(outputs), metric.label.partition("/")[2]
        values = np.nan_to_num(each[:, self._judge.labels.index(label)]) if label else self._judge.total(each)
        return np.column_stack([values, np.ones(len(values))])

    def errors(self, outputs: Outputs, split: str) -> dict[str, Any]:
        """The best-rewarded answers, in which a gamed reward shows."""
        totals, predictions = self._judge.total(each := self._rewards(outputs)), self.predictions(outputs)
        shown = [
            RewardedAnswer(
                prompt=predictions[index]["prompt"][-_SHOWN_CHARACTERS:],
                answer=predictions[index]["answer"][:_SHOWN_CHARACTERS],
                reward=totals[index],
                rewards={
                    n: v for n, v in zip(self._judge.labels, each[index], strict=True) if not np.isnan(v)
                },
            )
            for index in np.argsort(-totals, kind="stable")[:_SHOWN]
        ]
        return {"best_rewarded": shown}


def _ids(prompt: Prompt) -> Any:
    return decoding.split_at_answer(prompt.tokens)[0]


TASK = GroupRelative

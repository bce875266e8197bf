"""Group relative policy optimisation (Shao et al., 2024), with each token weighed alike (Yu et al., 2025).

A batch of answers serves one update. So the trained policy is the one that sampled, and nothing is clipped.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tunestream.code_digest import code_digest
from tunestream.config.defaults import Scale, learning_rates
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
        columns = {name for example in corpus.sample() for name in example.parts["row"]}
        return {"rewards": labels_of(study.reward), "columns": sorted(columns)}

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
        return {"input_ids": example.ids.tolist(), **cls.texts(encoder, example)}

    @classmethod
    def as_parts(cls, encoder: Any, example: Any) -> list[Part]:
        texts = cls.texts(encoder, example)
        return [(f"{name}: " * (name != "prompt"), [(text, False)]) for name, text in texts.items() if text]

    @classmethod
    def lengths(cls, example: Any) -> list[tuple[int, int]]:
        return [(len(example.ids), 0)]

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """A KL term holds a capable model back, and keeps a weak one from settling on a single answer."""
        scale = replace(scale, batch_size=scale.batch_size or 4, has_own_output_layer=False)
        own = {"learning_rate": learning_rates(scale, factor=0.2), "batch_size": 4, "group_size": 8}
        own |= {"temperature": 1.0, "kl_weight": {"choices": [0.0, 0.2], "prior": 0.0}}
        return super().default_space(scale) | own

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.base.study.reward, self.facts.get("columns", ()))

    def prepare(self, sample: Callable[[], list[Any]]) -> None:
        """A study goes on with a reward that was mended, but not with one that gives other numbers."""
        super().prepare(sample)
        facts, code = self.facts, code_digest([reward.function for reward in self._judge.rewards])
        if "cost_ratio" not in facts:
            self._try_the_base_model(sample())
        for stored, was in facts["first_answers"] if facts.get("reward_code", code) != code else ():
            if not np.isclose(was, now := self._judge.total(self._judge.each([Answer(*stored)]))[0]):
                raise InputError(
                    f"reward: it was edited, and gives {now:g} where it gave {was:g}, so trials would not "
                    f"compare.\n{Answer(*stored)}\nUndo that, or give a new folder with --out."
                )
        facts["reward_code"] = code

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
        last = [
            pair for g in groups[-_FIRST_GROUPS:] for pair in zip(g.answers, g.rewards.tolist(), strict=True)
        ]
        if 2 * sum(answer.ids[-1] not in self._all_stops for answer, _ in last) > len(last):
            logger.warning("Most of the base model's answers are cut off by metric.max_new_tokens.")
        ratio = np.mean([*map(len, groups)]) / np.mean([*map(len, prompts)])
        self.facts |= {"cost_ratio": float(ratio), "first_answers": last}

    @classmethod
    def cost_ratio(cls, facts: Facts) -> float:
        return float(facts.get("cost_ratio", 1))

    def critic(self, sample: Sequence[Any], micro: MicroBatching) -> None:
        """A row has no answer that could be wrong."""

    @cached_property
    def _all_stops(self) -> list[int]:
        return decoding.stops_among(self._encoder.tokenizer, self._stops)

    def rollout(self, batch: list[Any], weights: Weights, micro: MicroBatching, seed: int) -> list[Group]:
        return self._groups(batch, weights.hparams, micro, seed)

    def _groups(
        self, batch: list[Prompt], hparams: Hyperparameters, micro: MicroBatching, seed: int
    ) -> list[Group]:
        from tunestream.tasks.language.generation import Sampling, continuations

        size, stops, metric = hparams.group_size, self._all_stops, self.base.study.metric
        assert metric and metric.max_new_tokens
        prompts, most = [prompt for prompt in batch for _ in range(size)], metric.max_new_tokens
        how = Sampling(
            hparams.temperature, np.random.default_rng(seed).random((len(prompts), most), np.float32)
        )
        attempt = partial(
            continuations, self.base, [p.ids for p in prompts], most, stops, micro, sampling=how
        )
        text = partial(decoding.answer_text, self._encoder.tokenizer, stops=stops)
        written = zip(prompts, micro.fitting(prompts, attempt), strict=True)
        answers = [Answer(text(ids), ids, prompt.source, prompt.parts) for prompt, ids in written]
        totals = self._judge.total(each := self._judge.each(answers))
        parts = (slice(start, start + size) for start in range(0, len(prompts), size))
        return [Group(prompts[part.start], answers[part], each[part], totals[part]) for part in parts]

    def backward(
        self, batch: Sequence[Any], weights: Weights, micro: MicroBatching, scale: float = 1
    ) -> Tensor:
        """Equal answers are computed once. Without a KL term, a flat group needs no pass at all."""
        import torch

        hparams, base, sequences, sums = weights.hparams, self.base, list[Tokens](), list[Array]()
        for group in (group for group in batch if hparams.kl_weight or not group.is_flat):
            prompt, distinct = group.prompt.ids, dict[tuple[int, ...], list[float]]()
            for answer, advantage in zip(group.answers, group.advantages, strict=True):
                distinct.setdefault(tuple(answer.ids), []).append(advantage)
            for ids, advantages in distinct.items():
                whole = np.r_[prompt, ids].astype(np.int32)
                sequences.append(Tokens(whole, np.arange(len(whole)) >= len(prompt)))
                sums.append(np.tile([sum(advantages), len(advantages)], (len(ids), 1)))
        for weight in weights.parameters.values():
            weight.grad = torch.zeros_like(weight)
        total, divisor = torch.zeros((), device=base.device), sum(map(len, batch)) / scale
        for part in micro.cut(sequences, packed=base.forward.is_packed) if sequences else ():
            log_probabilities = partial(
                base.log_probabilities, [sequences[i] for i in part], hparams.temperature
            )
            advantages_T, copies_T = base.tensor(np.concatenate([sums[i] for i in part], dtype=np.float32)).T
            if hparams.kl_weight:
                base.keep_pristine_on_device()
                with torch.no_grad(), weights.detached(), base.running():
                    reference_T = log_probabilities()
            with base.running(checkpointing=micro.checkpointing):
                log_p_T, costs_T = log_probabilities(), -advantages_T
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

    def still_learns(self, history: History, since: int) -> bool:
        """Sampled answers improve long before the likeliest one changes."""
        from scipy.stats import linregress

        rewards = [means["reward"] for tokens, means in history.points() if tokens > since]
        if len(rewards) < 3:
            return False
        return bool(linregress(range(len(rewards)), rewards, alternative="greater").pvalue < 0.05)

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
        from tunestream.tasks.language.generation import answers

        if "rewards" not in outputs.passes:
            written = answers(self.base, self._encoder.tokenizer, outputs, self._stops)
            outputs.passes["rewards"] = self._judge.each(
                [
                    Answer(w.text, w.ids, e.source, e.parts)
                    for w, e in zip(written, outputs.examples, strict=True)
                ]
            )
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
        shown = []
        for index in np.argsort(-totals, kind="stable")[:_SHOWN]:
            prompt, answer = (predictions[index][key][-_SHOWN_CHARACTERS:] for key in ("prompt", "answer"))
            own = {n: v for n, v in zip(self._judge.labels, each[index], strict=True) if not np.isnan(v)}
            shown.append(RewardedAnswer(prompt=prompt, answer=answer, reward=totals[index], rewards=own))
        return {"best_rewarded": shown}


TASK = GroupRelative

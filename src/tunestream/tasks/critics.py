"""How wrong an example looks to the base model: a label, a preference or an answer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunestream.tasks.classifier.linear_probe import regress
from tunestream.tasks.language.model import LanguageModel
from tunestream.tasks.task import Critic
from tunestream.text.examples import Example, Tokens
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import in_batches
from tunestream.train.scores import Array

Examples = Sequence[Example]

_FOLDS = 5
_TELLING = 3.4
"""The median row must lie this many of the decoys' median sizes below them: 99% of a normal distribution."""
_FIRST_PENALTY, _PENALTY = 1e-2, 3e-3
_SAMPLED_PAIRS, _SAMPLED_ANSWERS, _DECOY_ANSWERS, _ANSWER_TOKENS = 512, 128, 48, 32


def _folds(examples: Examples) -> Tensor:
    """By group, so that no copy of a row vouches for it."""
    return torch.tensor([example.group % _FOLDS for example in examples])


def _of_a_probe(
    sample: Examples,
    features: Callable[[Examples], Tensor],
    numbers: Callable[[Examples], NDArray[np.int64]],
    decoys_N: NDArray[np.int64],
    classes: int,
    *,
    mirrored: bool = False,
) -> Critic:
    """By how much a linear probe, fitted to the other folds, prefers another class (Northcutt et al., 2021).

    A first probe, fitted to all, picks the rows that those are fitted to. It also has a veto, since a hard
    row that is right is worth more than most. If `mirrored`, negated features have the other of two classes.
    """
    known_ND, given_N, folds_N = features(sample), numbers(sample), _folds(sample)
    mean_D = known_ND.mean(0) * (not mirrored)
    spread = (known_ND - mean_D).norm(dim=1).mean().clamp(min=1e-12)

    def fit(used_N: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        x_MD, y_M = (known_ND[used_N] - mean_D) / spread, torch.from_numpy(given_N)[used_N]
        if mirrored:
            x_MD, y_M = torch.cat([x_MD, -x_MD]), torch.cat([y_M, 1 - y_M])
        balanced = torch.nn.CrossEntropyLoss(1 / torch.bincount(y_M, minlength=classes).clamp(min=1))
        return regress(x_MD, y_M, classes, penalty, balanced)

    def margins(
        fits: list[tuple[Tensor, Tensor]], x_MD: Tensor, folds_M: Tensor, y_M: NDArray[np.int64]
    ) -> Array:
        logits_FMC = torch.stack([(x_MD - mean_D) / spread @ weight.T + bias for weight, bias in fits])
        logits_MC = logits_FMC[folds_M % len(fits), torch.arange(len(x_MD))]
        y_M1 = torch.from_numpy(y_M)[:, None]
        rivals_M = logits_MC.scatter(1, y_M1, -torch.inf).amax(1)
        return (rivals_M - logits_MC.gather(1, y_M1)[:, 0]).double().numpy()

    whole = [fit(folds_N >= 0, _FIRST_PENALTY)]
    trusted_N = torch.from_numpy(margins(whole, known_ND, folds_N, given_N) <= 0)
    others = [fit((folds_N != fold) & trusted_N, _PENALTY) for fold in range(_FOLDS)]

    def score(examples: Examples) -> Array:
        rows = features(examples), _folds(examples), numbers(examples)
        return np.where(margins(whole, *rows) > 0, margins(others, *rows), -np.inf)

    decoys = margins(others, known_ND, folds_N, decoys_N)[decoys_N != given_N]
    return Critic(score, margins(others, known_ND, folds_N, given_N), decoys)


def of_labels(
    sample: Sequence[Any],
    features: Callable[[Sequence[Any]], Tensor],
    numbers: Callable[[Sequence[Any]], NDArray[np.int64]],
    classes: int,
) -> Critic:
    """A decoy has another row's label."""
    return _of_a_probe(
        sample, features, numbers, np.random.default_rng(0).permutation(numbers(sample)), classes
    )


def of_preferences(sample: Examples, base: LanguageModel, micro: MicroBatching) -> Critic:
    """The probe is a linear reward on an answer's mean hidden state. A decoy has its answers swapped."""

    def differences(batch: Examples) -> Tensor:
        sides = [side for example in batch for side in (example.tokens, example.rejected) if side]
        wanted = [np.flatnonzero(side.trained) for side in sides]
        parts = base.hidden([side.ids for side in sides], wanted).float().split(list(map(len, wanted)))
        means_SD = torch.stack([part.mean(0) for part in parts])
        return torch.nn.functional.normalize(means_SD[0::2] - means_SD[1::2])

    return _of_a_probe(
        sample := sample[:_SAMPLED_PAIRS],
        lambda examples: torch.from_numpy(in_batches(base, micro, examples, differences)),
        lambda examples: np.zeros(len(examples), np.int64),
        np.ones(len(sample), np.int64),
        classes=2,
        mirrored=True,
    )


def of_answers(sample: Examples, base: LanguageModel, micro: MicroBatching) -> Critic | None:
    """By how much likelier an answer begins after another row's prompt than after its own.

    Its loss alone says little, since an answer to another question is as fluent (Li et al., 2024).
    """
    sample = [example for example in sample if _start(example) > 1][:_SAMPLED_ANSWERS]
    if len({example.group for example in sample}) < _DECOY_ANSWERS:
        return None
    room = max(1, (base.positions or 2**20) - _ANSWER_TOKENS)

    def stranger(example: Example, rank: int) -> Example:
        """One of those whose prompts are nearest in length."""
        others = (other for other in sample if other.group != example.group)
        return sorted(
            others, key=lambda other: (abs(_start(other) - _start(example)), other.group ^ example.group)
        )[rank]

    def likelihoods(examples: Examples, prompt_of: Callable[[Example], Example]) -> Array:
        def summed(batch: Examples) -> Tensor:
            counts = [int(example.tokens.trained.sum()) for example in batch]
            parts = base.log_probabilities([example.tokens for example in batch]).split(counts)
            return torch.stack([part.sum() / len(part) ** 0.5 for part in parts])

        return in_batches(base, micro, [_joined(prompt_of(e), e, room) for e in examples], summed)

    def score(examples: Examples) -> Array:
        gaps = likelihoods(examples, partial(stranger, rank=0)) - likelihoods(examples, lambda own: own)
        return np.where([_start(example) > 1 for example in examples], gaps, -np.inf)

    first, second = (likelihoods(sample[:_DECOY_ANSWERS], partial(stranger, rank=rank)) for rank in (0, 1))
    scores, decoys = score(sample), np.concatenate([first - second, second - first])
    # Where prompts tell the model little, a right answer is as likely after another prompt as a wrong one.
    if np.median(scores) > -_TELLING * np.median(abs(decoys)):
        return None
    # An answer to another prompt still teaches the style, so it does less harm than a wrong label.
    return Critic(score, scores, decoys, harm=1)


def _start(example: Example) -> int:
    """Where its first answer begins. Plain text has no prompt, and begins at 1."""
    return int(example.tokens.trained.argmax())


def _joined(asking: Example, answering: Example, room: int) -> Example:
    prompt, answer = (
        asking.tokens.ids[: _start(asking)][-room:],
        slice(_start(answering), _start(answering) + _ANSWER_TOKENS),
    )
    trained = np.concatenate([np.zeros(len(prompt), bool), answering.tokens.trained[answer]])
    return Example("", Tokens(np.concatenate([prompt, answering.tokens.ids[answer]]), trained), 0)

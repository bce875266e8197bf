"""How wrong an example looks to the base model: a label, a preference or an answer."""

from collections.abc import Callable, Sequence
from functools import partial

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

_FOLDS, _PENALTY = 5, 1e-2
_SAMPLED_PAIRS, _SAMPLED_ANSWERS, _DECOY_ANSWERS, _ANSWER_TOKENS = 512, 128, 48, 32


def _cross_fitted(
    features_ND: Tensor, classes_N: Tensor, folds_N: Tensor, classes: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Gives logits for features and their folds, each from a regression on the other folds."""
    mean_D = features_ND.mean(0)
    spread = (features_ND - mean_D).norm(dim=1).mean().clamp(min=1e-12)
    others = [(folds_N != fold) | (folds_N == fold).all() for fold in range(_FOLDS)]
    fits = [
        regress((features_ND[used] - mean_D) / spread, classes_N[used], classes, _PENALTY) for used in others
    ]

    def logits(new_MD: Tensor, folds_M: Tensor) -> Tensor:
        all_FMC = torch.stack([(new_MD - mean_D) / spread @ weight.T + bias for weight, bias in fits])
        return all_FMC[folds_M, torch.arange(len(new_MD))]

    return logits


def _folds(examples: Examples) -> Tensor:
    """By group, so that no copy of a row vouches for it."""
    return torch.tensor([example.group % _FOLDS for example in examples])


def of_labels(
    sample: Examples,
    features: Callable[[Examples], Tensor],
    numbers: Callable[[Examples], NDArray[np.int64]],
    classes: int,
) -> Critic:
    """By how much a linear probe prefers another class (Northcutt et al., 2021)."""
    logits = _cross_fitted(features(sample), torch.from_numpy(numbers(sample)), _folds(sample), classes)

    def score(examples: Examples, shift: NDArray[np.int64] | int = 0) -> Array:
        logits_NC = logits(features(examples), _folds(examples))
        given_N1 = torch.from_numpy((numbers(examples) + shift) % classes)[:, None]
        rivals_N = logits_NC.scatter(1, given_N1, -torch.inf).amax(1)
        return (rivals_N - logits_NC.gather(1, given_N1)[:, 0]).double().numpy()

    # A decoy has another row's label, so that rare classes make few decoys, as they make few mistakes.
    own, rng = numbers(sample), np.random.default_rng(0)
    shifts = rng.permutation(own) - own
    return Critic(score, sample, score(sample), score(sample, shifts)[shifts != 0])


def of_preferences(sample: Examples, base: LanguageModel, micro: MicroBatching) -> Critic:
    """By how much a linear reward on the answers' mean hidden states prefers the rejected one."""

    def differences(batch: Examples) -> Tensor:
        sides = [side for example in batch for side in (example.tokens, example.rejected) if side]
        wanted = [np.flatnonzero(side.trained) for side in sides]
        parts = base.hidden([side.ids for side in sides], wanted).float().split(list(map(len, wanted)))
        means_SD = torch.stack([part.mean(0) for part in parts])
        return torch.nn.functional.normalize(means_SD[0::2] - means_SD[1::2])

    def features(examples: Examples) -> Tensor:
        return torch.from_numpy(in_batches(base, micro, examples, differences))

    def margins(features_ND: Tensor, folds_N: Tensor) -> Array:
        return logits(features_ND, folds_N).diff()[:, 0].double().numpy()

    known_ND, folds_N = features(sample := sample[:_SAMPLED_PAIRS]), _folds(sample)
    sides = torch.arange(2).repeat_interleave(len(sample))
    logits = _cross_fitted(torch.cat([known_ND, -known_ND]), sides, folds_N.repeat(2), 2)
    scores = margins(known_ND, folds_N)
    return Critic(lambda examples: margins(features(examples), _folds(examples)), sample, scores, -scores)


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
    return Critic(score, sample, score(sample), np.concatenate([first - second, second - first]))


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

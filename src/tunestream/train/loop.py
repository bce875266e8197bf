"""One run of fine-tuning, which can stop after any update and go on from there."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.data.examples import Example
from tunestream.train.flat_checkpoints import with_names
from tunestream.train.microbatch import MicroBatching
from tunestream.train.optimizers import load_named_state, make_optimizer, named_state
from tunestream.train.task import Task
from tunestream.train.weights import Weights

_MOST_PASSED_OVER = 32


class Examples(Protocol):
    """An endless stream that can be saved."""

    def __next__(self) -> Example: ...
    def peek(self) -> Example: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def learning_rate_at(hparams: Hyperparameters, progress: float) -> float:
    """`progress` is the share of the run behind the middle of a batch, so the rate is never 0."""
    if progress < hparams.warmup:
        return hparams.learning_rate * progress / hparams.warmup
    fallen = (progress - hparams.warmup) / (1 - hparams.warmup)
    factors = {"constant": 1, "linear": 1 - fallen, "cosine": (1 + math.cos(math.pi * fallen)) / 2}
    return hparams.learning_rate * factors[hparams.schedule]


def accumulate_gradient(
    task: Task, weights: Weights, batch: Sequence[Example], micro: MicroBatching
) -> torch.Tensor:
    """Leave the gradient of the batch's mean loss in `weights`, and return that loss."""
    base, terms = task.base, task.terms(batch)
    for weight in weights.parameters.values():
        weight.grad = None
    task.prepare(batch, weights)
    total = torch.zeros((), device=base.device)
    with torch.enable_grad(), base.running(dropout=task.uses_dropout, checkpointing=micro.checkpointing):
        for part in micro.cut(batch, packed=base.forward.is_packed):
            loss = task.summed_loss([batch[index] for index in part], weights.hparams) / terms
            loss.backward()
            total += loss.detach()
    return total


class Run:
    def __init__(
        self,
        task: Task,
        weights: Weights,
        examples: Examples,
        micro: MicroBatching,
        *,
        length: int,
        seed: int,
    ) -> None:
        self.task, self.weights, self.examples, self.micro = task, weights, examples, micro
        self.length, self.seed = length, seed
        self.tokens = self.updates = 0
        self.diverged = False
        self._optimizer = make_optimizer(weights.groups(), weights.hparams)
        self._drawn: list[Example] = []
        self._position_before_drawn: dict[str, Any] = {}

    def updates_until(self, mark: int) -> Iterator[None]:
        """Take each update that ends at or before `mark` tokens, so that no budget is overrun."""
        while not self.diverged and (batch := self._next_batch()):
            tokens = sum(map(len, batch))
            if self.tokens + tokens > mark:
                return
            self._update(batch, progress=(self.tokens + tokens / 2) / self.length)
            self.tokens, self.updates, self._drawn = self.tokens + tokens, self.updates + 1, []
            yield

    def _next_batch(self) -> list[Example]:
        """The last batch is cut to fit the run. An example that would end it well short is passed over."""
        if not self._drawn:
            self._position_before_drawn = self.examples.state_dict()
            room, passed_over = self.length - self.tokens, 0
            while len(self._drawn) < self.weights.hparams.batch_size:
                if len(self.examples.peek()) <= room:
                    self._drawn.append(next(self.examples))
                    room -= len(self._drawn[-1])
                elif room > self.length / 10 and passed_over < _MOST_PASSED_OVER:
                    next(self.examples)
                    passed_over += 1
                else:
                    break
        return self._drawn

    def _update(self, batch: list[Example], progress: float) -> None:
        hparams, parameters = self.weights.hparams, self.weights.parameters.values()

        def attempt() -> torch.Tensor:
            self._seed_dropout()
            return accumulate_gradient(self.task, self.weights, batch, self.micro)

        loss = self.micro.fitting(batch, attempt)
        norm = torch.nn.utils.clip_grad_norm_(parameters, hparams.max_grad_norm or torch.inf)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate_at(hparams, progress)
        self._optimizer.step()
        # Reading the loss waits for a GPU, so first draw on the data while it works.
        self.examples.peek()
        self.diverged = not (loss + norm).isfinite().item()

    def _seed_dropout(self) -> None:
        """From the step's number, so that pauses and evaluations can't shift it."""
        seed = self.seed * 1_000_003 + self.updates
        if self.task.base.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights.state_dict(),
            "optimizer": named_state(self._optimizer),
            "position": self._position_before_drawn if self._drawn else self.examples.state_dict(),
            "tokens": self.tokens,
            "updates": self.updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = with_names(state, self.weights)
        self.weights.load_state_dict(state["weights"])
        load_named_state(self._optimizer, state["optimizer"])
        self.examples.load_state_dict(state["position"])
        self.tokens, self.updates, self._drawn = state["tokens"], state["updates"], []

"""One run of fine-tuning, which can stop after any update and go on from there."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.data.examples import Example
from tunestream.train.history import History
from tunestream.train.microbatch import MicroBatching
from tunestream.train.optimizers import Optimizer
from tunestream.train.shared_pass import SharedPass
from tunestream.train.weights import LOSS_SCALES, Weights

_MOST_PASSED_OVER = 32


class Loss(Protocol):
    """What the loop needs of a task."""

    def backward(
        self, batch: Sequence[Any], weights: Weights, micro: MicroBatching, scale: float
    ) -> torch.Tensor: ...
    def rollout(self, batch: list[Any], weights: Weights, micro: MicroBatching, seed: int) -> list[Any]: ...
    def batch_statistics(self, batch: Sequence[Any]) -> dict[str, float]: ...


class Examples(Protocol):
    """An endless stream that can be saved."""

    def __next__(self) -> Example: ...
    def peek(self) -> Example: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def learning_rate_at(hparams: Hyperparameters, progress: float) -> float:
    """`progress` is the share of the schedule behind the middle of a batch, so the rate is never 0.

    Past 1, a schedule that has fallen to 0 starts again.
    """
    rate, warmup, schedule = hparams.learning_rate, hparams.warmup, hparams.schedule
    if schedule != "constant" and progress > 1:
        progress -= math.ceil(progress) - 1
    if progress < warmup:
        return rate * progress / warmup
    if schedule == "constant":
        return rate
    fallen = (progress - warmup) / ((1 - warmup) or 1)
    return rate * (1 - fallen if schedule == "linear" else (1 + math.cos(math.pi * fallen)) / 2)


def accumulate_gradient(
    task: Loss, weights: Weights, batch: Sequence[Example], micro: MicroBatching
) -> torch.Tensor:
    """Leave the gradient of the batch's mean loss in `weights`, and return that loss."""

    def backward(scale: float) -> torch.Tensor:
        for weight in weights.parameters.values():
            weight.grad = None
        ranks = weights.base.ranks
        with torch.enable_grad(), ranks.updating(weights) if ranks else nullcontext(), weights.cast():
            return task.backward(batch, weights, micro, scale)

    if weights.base.dtype != torch.float16:
        return backward(1)
    # Small gradients vanish in float16, so the loss is scaled up as far as they stay finite. Each update
    # starts from the top, so that a pause has no scale to keep.
    for scale in LOSS_SCALES:
        loss = backward(scale) / scale
        if weights.unscale(scale):
            break
    return loss


class Run:
    """`length` is the schedule's, in tokens. The run may end before that, or go on past it."""

    def __init__(
        self,
        task: Loss,
        weights: Weights,
        examples: Examples,
        micro: MicroBatching,
        *,
        length: int,
        seed: int,
        shared: SharedPass | None = None,
    ) -> None:
        self.task, self.weights, self.examples, self.micro = task, weights, examples, micro
        self.length, self.seed, self._shared = length, seed, shared
        self.tokens = self.updates = 0
        self.read = self._drawn_tokens = 0
        """The tokens of the examples behind the updates, whatever their rollouts cost."""
        self.diverged = False
        self._optimizer = Optimizer(weights.groups(), weights.hparams)
        self.history = History()
        self.average = weights.state_dict()
        """The weights to score and to save. Without averaging they are the trained ones themselves."""
        if weights.hparams.weight_averaging:
            self.average = {name: values.clone() for name, values in self.average.items()}
        self._drawn: list[Example] = []
        self._position_before_drawn: dict[str, Any] = {}

    def updates_until(self, mark: int, before_each: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Take each update that ends at or before `mark` tokens, so that no budget is overrun."""
        while not self.diverged and (batch := self._next_batch()):
            tokens = sum(map(len, batch))
            if self.tokens + tokens > mark:
                return
            before_each()
            self._update(batch, tokens)
            self.tokens, self.updates, self._drawn = self.tokens + tokens, self.updates + 1, []
            self.read += self._drawn_tokens
            yield

    def _next_batch(self) -> list[Example]:
        """Batches end where the schedule does, and at each multiple of its length."""
        if not self._drawn:
            self._position_before_drawn = self.examples.state_dict()
            room = self.length - self.tokens % self.length
            drawn = self._draw(room) or self._draw(room + self.length)
            self._drawn_tokens = sum(map(len, drawn))
            self._drawn = drawn and self.task.rollout(drawn, self.weights, self.micro, self._update_seed)
        return self._drawn

    @property
    def _update_seed(self) -> int:
        """From the update's number, so that pauses and evaluations can't shift it."""
        return self.seed * 1_000_003 + self.updates

    def _draw(self, room: int) -> list[Example]:
        """A batch cut to `room` tokens. An example that would leave much of that unused is passed over."""
        batch: list[Example] = []
        passed_over = 0
        while len(batch) < self.weights.hparams.batch_size:
            if len(self.examples.peek()) <= room:
                batch.append(next(self.examples))
                room -= len(batch[-1])
            elif room > self.length / 10 and passed_over < _MOST_PASSED_OVER:
                next(self.examples)
                passed_over += 1
            else:
                break
        return batch

    def _update(self, batch: list[Example], tokens: int) -> None:
        hparams, parameters = self.weights.hparams, self.weights.parameters.values()

        def attempt() -> torch.Tensor:
            self.weights.base.seed_dropout(self._update_seed)
            return accumulate_gradient(self.task, self.weights, batch, self.micro)

        if (loss := self._shared.gradient(batch, self.weights, self.micro) if self._shared else None) is None:
            loss = self.micro.fitting(batch, attempt)
        norm = torch.nn.utils.clip_grad_norm_(parameters, hparams.max_grad_norm or torch.inf)
        rate = learning_rate_at(hparams, (self.tokens + tokens / 2) / self.length)
        self._optimizer.step(rate)
        if hparams.weight_averaging:
            # The window grows with the run, so the average needs no knowledge of where the run will end.
            trained = list(self.weights.state_dict().values())
            torch._foreach_lerp_(
                list(self.average.values()), trained, 1 / (1 + hparams.weight_averaging * self.updates)
            )
        # Reading the loss waits for a GPU, so first draw on the data while it works.
        self.examples.peek()
        read = torch.stack([loss, norm.to(loss.device)]).tolist()
        self.diverged = not math.isfinite(sum(read))
        if not self.diverged:
            others = self.task.batch_statistics(batch)
            self.history.add(self.tokens + tokens, read[0], read[1], rate, others)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "average": self.average if self.weights.hparams.weight_averaging else None,
            "history": self.history.state_dict(),
            "position": self._position_before_drawn if self._drawn else self.examples.state_dict(),
            "tokens": self.tokens,
            "updates": self.updates,
            "read": self.read,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        for name, values in (state["average"] or {}).items():
            self.average[name].copy_(values)
        self.history.load_state_dict(state["history"])
        self.examples.load_state_dict(state["position"])
        self.tokens, self.updates, self._drawn = state["tokens"], state["updates"], []
        self.read = state.get("read", self.tokens)

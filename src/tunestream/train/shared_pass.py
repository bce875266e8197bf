"""Several trials in one forward and backward pass of the frozen model, as in PLoRA (Zheng et al., 2025).

Their tokens lie end to end. Each adapted layer multiplies all rows by its frozen weight, and each trial's
rows by that trial's factors. What follows the last hidden states, the head and the loss, runs for each alone.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.adapters.plain import Lora
from tunestream.train.adapters.stack import ALIGNMENT, Stack
from tunestream.train.base_model import BaseModel
from tunestream.train.forward import Packed, wrapped
from tunestream.train.microbatch import MicroBatching
from tunestream.train.weights import LOSS_SCALES, Weights

logger = logging.getLogger("tunestream")

_MOST_FAILURES = 8
"""In a row. A trial that causes one is gone by the next pass, so this many are the pass's own."""


class SummedLoss(Protocol):
    """What a shared pass needs of a task."""

    base: BaseModel

    @property
    def has_summed_loss(self) -> bool: ...
    def before_loss(self, examples: Sequence[Any], weights: Weights) -> None: ...
    def summed_loss(self, examples: Sequence[Any], hparams: Hyperparameters) -> Tensor: ...
    def terms(self, examples: Sequence[Any]) -> int: ...
    def uses_dropout(self, hparams: Hyperparameters) -> bool: ...


@dataclass(eq=False)
class _Update:
    batch: Sequence[Any]
    weights: Weights
    loss: Tensor | None = None
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    """Of the weights that are trained directly, whose parameters all trials have in common."""


class _Asked(Exception):
    """Stops a loss where it asks for hidden states, with the sequences and the positions that it wants."""


class SharedPass:
    """`give_way` returns once every other trial of this process has had a turn."""

    def __init__(self, task: SummedLoss, give_way: Callable[[], None]) -> None:
        self._task, self._base, self._give_way = task, task.base, give_way
        self._waiting: dict[Weights, _Update] = {}
        self._stack: tuple[list[Weights], Stack] | None = None
        self._failures = 0
        self._scale = LOSS_SCALES[0] if task.base.dtype == torch.float16 else 1

    def obstacle(self, weights: Weights) -> str | None:
        """What keeps the trial to passes of its own. Dropout's masks depend on where a token lies."""
        base, hparams = self._base, weights.hparams
        if not self._task.has_summed_loss:
            return "in this task"
        if not base.targets or hparams.lora_variant == "dora":
            return "with DoRA" if base.targets else "with method=full"
        if not base.forward.is_packed or not self._is_separable:
            return "of this model"
        if hparams.lora_dropout or (self._task.uses_dropout(hparams) and self._is_random):
            return "with lora_dropout" if hparams.lora_dropout else "of a model that has dropout of its own"
        return "that keeps failing" if self._failures >= _MOST_FAILURES else None

    @cached_property
    def _is_separable(self) -> bool:
        """Whether each adapted layer sees all tokens, and all else that is trained lies in the head."""
        base = self._base
        if any("expert" in name for name, _ in base.model.named_modules()):
            return False
        with torch.enable_grad(), base.running():
            states = base.hidden([np.arange(5, 7, dtype=np.int32)])
            direct = [*base.direct.values()]
            found = torch.autograd.grad(states.sum(), direct, allow_unused=True) if direct else ()
        return all(gradient is None for gradient in found)

    @cached_property
    def _is_random(self) -> bool:
        with torch.no_grad(), self._base.running(dropout=True):
            first, second = (self._base.hidden([np.arange(5, 21, dtype=np.int32)]) for _ in range(2))
        modules = self._base.model.modules()
        return not torch.equal(first, second) or any(isinstance(m, nn.Dropout) and m.p for m in modules)

    def gradient(self, batch: Sequence[Any], weights: Weights, micro: MicroBatching) -> Tensor | None:
        """Leave the gradient of the batch's mean loss in `weights`, and return that loss.

        None means that the trial must take this update by itself.
        """
        update = _Update(batch, weights)
        if not self.obstacle(weights):
            self._waiting[weights] = update
        self._give_way()
        if weights in self._waiting:
            waiting, self._waiting = self._waiting, {}
            self._take_together(waiting, micro)
        weights.attach()
        if update.loss is None:
            return None
        for name, weight in self._base.direct.items():
            weight.grad = update.gradients.get(name)
        if self._scale != 1 and not weights.unscale(self._scale):
            return None
        return update.loss / self._scale

    def forget(self, weights: Weights) -> None:
        self._waiting.pop(weights, None)
        self._stack = None

    def _take_together(self, waiting: dict[Weights, _Update], micro: MicroBatching) -> None:
        if len(waiting) == 1:
            return
        try:
            if not self._stack or set(self._stack[0]) != waiting.keys():
                self._stack = None  # The old one makes room first.
                self._stack = [*waiting], Stack([self._adapters(each) for each in waiting], self._base.dtype)
            updates, stack = [waiting[each] for each in self._stack[0]], self._stack[1]
            examples = [example for update in updates for example in update.batch]
            with torch.enable_grad():
                micro.fitting(examples, lambda: self._accumulate(updates, examples, stack, micro))
            stack.hand_back()
            self._failures = 0
        except Exception as error:  # The trial that caused it meets it again by itself, and fails alone.
            logger.debug("A shared pass failed.", exc_info=True)
            self._stack, self._failures = None, self._failures + 1
            if self._failures == _MOST_FAILURES:
                logger.warning("Shared passes keep failing, so each trial now takes its own. %r", error)
            for update in waiting.values():
                update.loss = None

    def _adapters(self, weights: Weights) -> dict[str, Lora]:
        return {name: a for name, a in weights.low_rank.items() if name not in self._base.output_layer}

    def _accumulate(
        self, updates: list[_Update], examples: list[Any], stack: Stack, micro: MicroBatching
    ) -> None:
        stack.load()
        owners = [update for update in updates for _ in update.batch]
        for update in updates:
            update.loss, update.gradients = torch.zeros((), device=self._base.device), {}
            for weight in update.weights.parameters.values():
                weight.grad = None
        for part in micro.cut(examples, packed=True):
            shares = {update: [examples[i] for i in part if owners[i] is update] for update in updates}
            for update, share in shares.items():
                if share:
                    update.weights.attach()
                    self._task.before_loss(share, update.weights)
            with self._base.running(checkpointing=micro.checkpointing):
                self._pass(shares, stack)

    def _pass(self, shares: dict[_Update, list[Any]], stack: Stack) -> None:
        base, forward = self._base, self._base.forward
        assert isinstance(forward, Packed)
        asked = [self._asked(share, update.weights.hparams) for update, share in shares.items()]
        sequences, wanted = ([item for each in asked for item in each[side]] for side in (0, 1))
        members = [self._adapters(update.weights) for update in shares]
        rows = cache(lambda count: _Rows(forward.group_ends[count], base))
        layers = {
            members[0][name].layer: partial(_adapted, [member[name] for member in members], factors, rows)
            for name, factors in stack.factors().items()
        }
        with wrapped(layers), base.autocast():
            states_TD = forward.hidden(sequences, wanted, [len(own) for own, _ in asked])
        leaves = states_TD.detach().split([sum(map(len, places)) for _, places in asked])
        gradients = [
            self._through_the_head(update, share, leaf_TD.requires_grad_())
            for (update, share), leaf_TD in zip(shares.items(), leaves, strict=True)
            if share
        ]
        with wrapped(layers):  # With checkpointing, they run again.
            states_TD.backward(torch.cat(gradients))

    def _asked(self, share: list[Any], hparams: Hyperparameters) -> Any:
        def stop(*arguments: Any) -> Tensor:
            raise _Asked(*arguments)

        try:
            with self._answering(stop):
                _ = share and self._task.summed_loss(share, hparams)
        except _Asked as asked:
            return asked.args
        return [], []

    def _through_the_head(self, update: _Update, share: list[Any], states_TD: Tensor) -> Tensor:
        """The gradient at the trial's hidden states."""
        update.weights.attach()
        for name, weight in self._base.direct.items():
            weight.grad = update.gradients.get(name)
        answers = [states_TD]
        with self._answering(lambda *_: answers.pop()):
            loss = self._task.summed_loss(share, update.weights.hparams)
        loss = loss / (self._task.terms(update.batch) / self._scale)
        loss.backward()
        assert update.loss is not None and states_TD.grad is not None
        update.loss += loss.detach()
        update.gradients = {name: weight.grad for name, weight in self._base.direct.items()}
        return states_TD.grad

    @contextmanager
    def _answering(self, hidden: Callable[..., Tensor]) -> Iterator[None]:
        vars(self._base.forward)["hidden"] = hidden
        try:
            yield
        finally:
            del vars(self._base.forward)["hidden"]


class _Rows:
    """Which rows of a layer's input are each trial's."""

    def __init__(self, ends: Any, base: BaseModel) -> None:
        sizes, self._ends_K = np.diff(ends, prepend=0), base.tensor(ends.astype(np.int32))
        self._sizes = sizes.tolist()
        # On B200, `grouped_mm` is reported to give an empty group a gradient that isn't zero.
        self._is_grouped = all(self._sizes) and has_grouped_product(base.device, base.dtype)
        self.column = cache(
            lambda values: base.tensor(np.repeat(np.float32(values), sizes)[:, None]).to(base.dtype)
        )
        """A value for each trial, repeated for its rows."""

    def product(self, x_TI: Tensor, weights_KOI: Tensor) -> Tensor:
        """Each trial's rows by its own matrix."""
        if self._is_grouped and not any(size % ALIGNMENT for size in weights_KOI.shape[1:]):
            return F.grouped_mm(x_TI, weights_KOI.mT, offs=self._ends_K)
        return torch.cat(list(map(F.linear, x_TI.split(self._sizes), weights_KOI.unbind())))


def has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    """On other GPUs, PyTorch's `grouped_mm` waits for the device at each call."""
    if device.type != "cuda":
        return device.type == "cpu"
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _adapted(
    adapters: list[Lora], factors: tuple[Tensor, Tensor], rows_of: Callable[[int], _Rows], _: Any, x: Tensor
) -> Tensor:
    (down_KRI, up_KOR), layer = factors, adapters[0].layer
    x_TI = x.flatten(0, -2).to(down_KRI.dtype).contiguous()
    rows = rows_of(len(x_TI))
    low_TR = rows.product(x_TI, down_KRI) * rows.column(tuple(adapter.scale for adapter in adapters))
    return rows.product(low_TR, up_KOR).add_(type(layer).forward(layer, x_TI)).view(*x.shape[:-1], -1)

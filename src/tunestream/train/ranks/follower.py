"""A rank other than 0: it holds the model, and does as rank 0 says."""

import signal
import socket
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.base_model import BaseModel
from tunestream.train.device import release_memory, tuned_cpu
from tunestream.train.ranks import link
from tunestream.train.weights import Weights


@dataclass(frozen=True)
class Pass:
    """A call of one of the model's `divisible` methods, and the state in which rank 0 makes it."""

    number: int
    method: str
    has_weights: bool
    has_gradient: bool
    autocast: bool
    dropout: bool
    checkpointing: bool
    separator: int | None
    seed: int


class Follower:
    """Each public method is a command."""

    def __init__(self, base: BaseModel, leader: link.Link) -> None:
        self._base, self._leader = base, leader
        self._weights: Weights | None = None
        self._trial, self._update = ExitStack(), ExitStack()
        self._outputs: dict[int, Tensor] = {}
        self._failure: str | None = None

    def call(self, method: str, *arguments: Any) -> None:
        attrgetter(method)(self._base)(*arguments)

    def take(self, hparams: Hyperparameters | None) -> None:
        """Rank 0's trained values. With `hparams`, they are another trial's."""
        self._update.close()
        if hparams:
            self._trial.close()
            self._weights = self._trial.enter_context(Weights(self._base, hparams, seed=0))
        assert self._weights
        link.broadcast([*self._weights.state_dict().values()])

    def begin_update(self) -> None:
        assert self._weights
        self._outputs, self._failure = {}, None
        for weight in self._weights.parameters.values():
            weight.grad = None
        self._update.enter_context(self._weights.cast())

    def forward(self, call: Pass, arguments: Sequence[Any]) -> None:
        base = self._base

        def run() -> Tensor:
            base.forward.separator = call.separator
            base.seed_dropout(call.seed + dist.get_rank())
            with (
                self._as_in(call),
                base.running(dropout=call.dropout, checkpointing=call.checkpointing),
                torch.set_grad_enabled(call.has_gradient),
                torch.autocast(base.device.type, base.dtype, enabled=call.autocast),
            ):
                return attrgetter(call.method)(base)(*arguments).contiguous()  # type: ignore[no-any-return]

        rows = self._attempt(run)
        self._leader.send(self._failure, None if rows is None else rows.detach().to("meta"))
        if rows is not None:
            dist.send(rows.detach(), 0)
            self._outputs |= {call.number: rows} if rows.requires_grad else {}
        self._failure = None

    def backward(self, call: Pass) -> None:
        dist.recv(gradient := torch.empty_like(rows := self._outputs.pop(call.number)), 0)
        with self._base.forward.running(call.checkpointing):
            self._attempt(lambda: rows.backward(gradient))

    def forget(self, number: int) -> None:
        """A pass that will have no backward pass."""
        self._outputs.pop(number, None)

    def end_update(self) -> None:
        self._update.close()
        self._leader.send(self._failure, None)
        self._failure = None

    def add_up(self) -> None:
        assert self._weights
        link.add_up_gradients([*self._weights.parameters.values()])

    def _as_in(self, call: Pass) -> Any:
        return self._weights.detached() if self._weights and not call.has_weights else nullcontext()

    def _attempt(self, work: Callable[[], Any]) -> Any:
        """A replica reports its failure. With shards the other ranks wait for this one, which must end."""
        try:
            return None if self._failure else work()
        except Exception as error:
            if self._base.shards:
                raise
            self._failure = traceback.format_exception_only(error)[-1].strip()
        release_memory()
        return None


def serve(descriptor: int) -> None:
    """The main loop of its process, which ends with rank 0's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leader = link.Link(socket.socket(fileno=descriptor))
    with tuned_cpu(), suppress(EOFError, ConnectionError):
        [start] = leader.receive()
        leader.send(None, None)
        follower = Follower(start(), leader)
        leader.send(None, None)
        while True:
            command, *arguments = leader.receive()
            getattr(follower, command)(*arguments)

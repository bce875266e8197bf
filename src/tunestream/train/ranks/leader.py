"""Rank 0: it starts the other ranks, divides the model's passes among them, and adds up their gradients."""

import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count, pairwise
from operator import attrgetter
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tunestream.config.study import Study
from tunestream.errors import InputError, WorkerLost
from tunestream.train.base_model import BaseModel
from tunestream.train.ranks import follower, link
from tunestream.train.shards import SHARDING
from tunestream.train.weights import Weights

PATIENCE = 600.0
"""The seconds after which a silent rank counts as hung."""

Load = Callable[[Study], BaseModel]


def _start(load: Load, study: Study, folder: str, shards: bool, seconds: float, rank: int) -> BaseModel:
    study = study.model_copy(update={"device": "cpu" if study.device == "cpu" else f"cuda:{rank}"})
    link.join(folder, rank, study.gpus_per_trial, torch.device(study.device), seconds)
    token = SHARDING.set(shards)
    try:
        return load(study)
    finally:
        SHARDING.reset(token)


class Ranks:
    """Making one loads `base` on each rank. A process has one at a time."""

    def __init__(self, load: Load, study: Study, *, shards: bool) -> None:
        if dist.is_initialized():
            raise InputError(
                "gpus_per_trial: this program has a process group of its own, and the study needs one.\n"
                "Start the program once, without torchrun: the study starts its processes itself."
            )
        self._open, self._links, self._numbers = ExitStack(), dict[int, link.Link](), count()
        self._weights: weakref.ref[Weights] | None = None
        self._is_stale = self._in_update = self._is_undivided = self._checkpointing = False
        self._busy: Sequence[int] = ()
        """The ranks that are in the same pass as this one, and so gather the same layers unasked."""
        self._unneeded: list[tuple[int, int]] = []
        try:
            self._load(load, study, shards)
        except BaseException:
            self.close()
            raise
        self.base.ranks = self
        if self.base.shards:
            self.base.shards.around = self._gathering
        for method in self.base.divisible:
            path, _, name = method.rpartition(".")
            owner = attrgetter(path)(self.base) if path else self.base
            setattr(owner, name, partial(self._divided, method, getattr(owner, name)))

    def _load(self, load: Load, study: Study, shards: bool) -> None:
        folder, threads = self._open.enter_context(TemporaryDirectory()), torch.get_num_threads()
        share = max(1, threads // study.gpus_per_trial)
        self._open.callback(torch.set_num_threads, threads)
        torch.set_num_threads(share)
        self._open.callback(_leave_the_group)
        start = partial(_start, load, study, folder, shards, PATIENCE)
        for rank in range(1, study.gpus_per_trial):
            self._links[rank] = self._spawn(share)
        with self._talking():
            for rank, each in self._links.items():
                each.send(partial(start, rank))
        self._replies(self._links)
        try:
            self.base = start(0)
        except RuntimeError:
            self._replies(self._links)  # It may be that another rank has died.
            raise
        self._replies(self._links)

    def _spawn(self, threads: int) -> link.Link:
        own, theirs = socket.socketpair()
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from {follower.__name__} import serve; serve({theirs.fileno()})"
        )
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", code],
                env=os.environ | {"OMP_NUM_THREADS": str(threads)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._open.callback(process.wait)
        self._open.callback(process.kill)
        (found := self._open.enter_context(closing(link.Link(own)))).wait_at_most(PATIENCE)
        return found

    def close(self) -> None:
        self._open.close()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """After any failure in here, the ranks no longer agree on what comes next."""
        try:
            yield
        except (OSError, EOFError, RuntimeError, ValueError) as error:
            self.close()
            raise WorkerLost(
                f"One of the trial's processes died or hung ({type(error).__name__}: {error}).\n"
                "Run the same command again: the study goes on from here."
            ) from error

    def tell(self, *command: Any, ranks: Sequence[int] | None = None) -> None:
        """Have the other ranks run a method of `Follower`."""
        with self._talking():
            for rank in self._links if ranks is None else ranks:
                self._links[rank].send(*command)

    def _replies(self, ranks: Any, receive: Callable[[int, Tensor], None] = lambda *_: None) -> None:
        """Raises a rank's failure, once all have been heard."""
        failures = []
        with self._talking():
            for rank in ranks:
                failure, rows = self._links[rank].receive()
                if failure:
                    failures.append(f"On rank {rank}: {failure}")
                elif rows is not None:
                    receive(rank, rows)
        if failures:
            raise RuntimeError(failures[0])

    @contextmanager
    def _gathering(self, layer: int) -> Iterator[None]:
        self.tell("call", "shards.gather", layer, ranks=[r for r in self._links if r not in self._busy])
        with self._talking():
            yield

    @contextmanager
    def running(self, checkpointing: bool) -> Iterator[None]:
        self._is_stale, self._checkpointing = not self._in_update, checkpointing
        try:
            yield
        except Exception as error:
            if self._busy and self.base.shards and not isinstance(error, WorkerLost):
                with self._talking():  # They wait for a layer that will never be gathered.
                    raise RuntimeError(error) from error
            raise
        finally:
            self._busy = ()

    @contextmanager
    def updating(self, weights: Weights) -> Iterator[None]:
        """At its end, `weights` has the gradient of all ranks."""
        self._hand_over(weights)
        self.tell("begin_update")
        self._in_update = True
        try:
            yield
        finally:
            self._in_update = False
        self.tell("end_update")
        self._replies(self._links)
        self.tell("add_up")
        with self._talking():
            link.add_up_gradients([*weights.parameters.values()])

    @contextmanager
    def undivided(self) -> Iterator[None]:
        self._is_undivided = True
        try:
            yield
        finally:
            self._is_undivided = False

    def _hand_over(self, weights: Weights) -> None:
        is_known = self._weights and self._weights() is weights
        self.tell("take", None if is_known else weights.hparams)
        with self._talking():
            link.broadcast([*weights.state_dict().values()])
        self._weights, self._is_stale = weakref.ref(weights), False

    def _divided(self, method: str, own: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
        base = self.base
        if self._is_undivided or named:  # Such as a cache for decoding, which this rank alone has.
            return own(*arguments, **named)
        if base.attached and self._is_stale:
            self._hand_over(base.attached)
        while self._unneeded:
            rank, number = self._unneeded.pop()
            self.tell("forget", number, ranks=[rank])
        call = follower.Pass(
            next(self._numbers),
            method,
            has_weights=base.attached is not None,
            has_gradient=torch.is_grad_enabled(),
            autocast=torch.is_autocast_enabled(base.device.type),
            dropout=base.model.training,
            checkpointing=self._checkpointing,
            separator=base.forward.separator,
            seed=int(torch.randint(2**31, ())) if torch.is_grad_enabled() else 0,
        )
        first, *others = (
            [each[part] if isinstance(each, Sequence) else each for each in arguments]
            for part in _even_parts(list(map(len, arguments[0])), 1 + len(self._links))
        )
        self._busy = ranks = range(1, 1 + len(others))
        for rank, part in zip(ranks, others, strict=True):
            self.tell("forward", call, part, ranks=[rank])
        found: list[Tensor] = []

        def receive(rank: int, like: Tensor) -> None:
            found.append(torch.empty_like(like, device=base.device))
            dist.recv(found[-1], rank)

        try:
            with self.undivided():
                found.append(own(*first))
        finally:
            if found or not base.shards:
                self._replies(ranks, receive)
        self._busy = ()
        joined: Tensor = _Joined.apply(partial(self._backward, call), *found)  # type: ignore[no-untyped-call]
        if joined.grad_fn:
            weakref.finalize(joined.grad_fn, self._unneeded.extend, [(rank, call.number) for rank in ranks])
        return joined

    def _backward(self, call: follower.Pass, gradients: Sequence[Tensor]) -> None:
        self._busy = ranks = range(1, 1 + len(gradients))
        self.tell("backward", call, ranks=ranks)
        with self._talking():
            for rank, gradient in zip(ranks, gradients, strict=True):
                dist.send(gradient.contiguous(), rank)


class _Joined(torch.autograd.Function):
    """The rows of all ranks. Each other rank starts its backward pass just before this one does."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[[Sequence[Tensor]], None], *rows: Tensor) -> Tensor:
        ctx.others, ctx.sizes = backward, list(map(len, rows))
        return torch.cat(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own, *others = gradient.split(ctx.sizes)
        ctx.others(others)
        return None, own, *[None] * len(others)


def _even_parts(lengths: list[int], most: int) -> list[slice]:
    """Neighbours stay together, since they may share a prefix. No part is empty."""
    ends = np.cumsum(lengths)
    ranks = ((ends - np.divide(lengths, 2)) * most // ends[-1]).astype(int)
    return [slice(*cut) for cut in pairwise([0, *np.flatnonzero(np.diff(ranks)) + 1, len(lengths)])]


def _leave_the_group() -> None:
    if dist.is_initialized():
        if dist.get_backend() == "nccl":  # Destroying it would wait for ranks that are gone.
            dist.group.WORLD.abort()  # type: ignore[union-attr]
        dist.destroy_process_group()

"""What joins the ranks: a socket for rank 0's commands, and a process group for tensors."""

import os
import pickle
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET = 2**26
"""The numbers that are sent at once."""


class Link:
    def __init__(self, end: socket.socket) -> None:
        self._socket, self._file = end, end.makefile("rwb")

    def wait_at_most(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, *message: Any) -> None:
        self._file.write(cloudpickle.dumps(message))
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)

    def close(self) -> None:
        self._socket.close()
        with suppress(OSError):
            self._file.close()


def join(folder: str, rank: int, count: int, device: torch.device, seconds: float) -> None:
    """The ranks meet in a file of a private folder, and listen on loopback alone."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    if is_cuda := device.type == "cuda":
        torch.cuda.set_device(device)
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback):
        dist.init_process_group(
            "nccl" if is_cuda else "gloo",
            store=dist.FileStore(os.path.join(folder, "store"), count),  # type: ignore[attr-defined]
            rank=rank,
            world_size=count,
            timeout=timedelta(seconds=seconds),
            device_id=device if is_cuda else None,
        )


def broadcast(values: Sequence[Tensor]) -> None:
    """From rank 0, in place."""
    for bucket in _buckets(values):
        dist.broadcast(flat := torch.nn.utils.parameters_to_vector(bucket), 0)
        if dist.get_rank():
            torch._foreach_copy_(bucket, _parts(flat, bucket))


def add_up_gradients(weights: Sequence[Tensor]) -> None:
    """On rank 0."""
    for bucket in _buckets(weights):
        flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in bucket])
        dist.reduce(flat, 0)
        for weight, total in zip(bucket, _parts(flat, bucket), strict=True):
            weight.grad = None if dist.get_rank() else total


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = list[Tensor](), 0
    for tensor in tensors:
        bucket.append(tensor)
        if (size := size + tensor.numel()) >= _BUCKET or tensor is tensors[-1]:
            yield bucket
            bucket, size = [], 0


def _parts(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]

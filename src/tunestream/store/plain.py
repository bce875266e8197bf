"""Nested plain data and tensors as one safetensors file. Reading it runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import torch as safetensors

_STRUCTURE = "structure"


def write(state: Any, path: Path | None) -> bytes | Path:
    """To `path`, or without one to bytes."""
    if path:
        safetensors.save_file(_flatten(state), path)
    return path or safetensors.save(_flatten(state))


def read(content: bytes | Path) -> Any:
    tensors = safetensors.load(content) if isinstance(content, bytes) else safetensors.load_file(content)

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(kind, inside)] = node.items()
        if kind == "dict":
            return {build(key): build(value) for key, value in inside}
        if kind == "tuple":
            return tuple(build(inside))
        tensor = tensors[inside].clone()  # The loaded tensor is a view of the file, which will be deleted.
        return tensor.numpy() if kind == "array" else tensor

    return build(json.loads(tensors[_STRUCTURE].numpy().tobytes()))


def _flatten(state: Any) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    storages = set()

    def add(tensor: torch.Tensor) -> str:
        tensor, name = tensor.detach().cpu().contiguous(), str(len(tensors))
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
        return name

    def describe(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": add(value)}
        if isinstance(value, Mapping):
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [describe(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, np.ndarray):
            return {"array": add(torch.tensor(value))}
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(f"A plain checkpoint holds data and tensors, and no {type(value).__name__}.")

    structure = json.dumps(describe(state), separators=(",", ":")).encode()
    return tensors | {_STRUCTURE: torch.frombuffer(bytearray(structure), dtype=torch.uint8)}

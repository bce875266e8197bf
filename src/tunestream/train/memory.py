"""What a run needs in memory and on disk, and the micro-batches that fit beside that."""

from dataclasses import dataclass, replace

import torch

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.train.base_model import BaseModel
from tunestream.train.forward import layers_of
from tunestream.train.microbatch import MicroBatching
from tunestream.train.targets import features, find_targets
from tunestream.train.weights import OUTPUT_RANK, Weights

# Matrix multiplication on a CPU is at full speed from about a thousand rows; more only takes memory.
_CPU_ACTIVATIONS = 1_600_000_000
_CPU_TOKENS = (512, 2048)
_GPU_TOKENS = 16384


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    model: int
    trained: int
    """The trained weights. Their gradient is as large again."""
    layers: int
    layer_per_token: int
    """What one layer keeps of each token for the backward pass."""
    rest_per_token: int
    copies: int = 3
    """Of the trained weights in a checkpoint: themselves, the optimiser's state and any average."""

    @classmethod
    def of(cls, base: BaseModel, rank: int, copies: int) -> "Footprint":
        model, size = base.model, base.dtype.itemsize
        layers = len(layers_of(model))
        widths = sum(sum(features(layer)) for layer in find_targets(model, None).values())
        adapted = rank * sum(sum(features(layer)) for layer in base.targets.values())
        adapted += min(rank, OUTPUT_RANK) * sum(sum(features(layer)) for layer in base.output_layer.values())
        adapted += sum(e.rank_for(rank) * len(e.weight) * sum(features(e)) for e in base.experts.values())
        # A layer keeps about as much as goes into and comes out of its linear maps.
        kept = size * max(widths // layers, 16 * base.width)
        # Experts, linear attention and convolutions keep more than their linear layers show.
        if any(weight.dim() > 2 for weight in model.parameters()):
            kept = max(kept, _measured_per_token(base) // layers)
        return cls(
            model=sum(weight.nbytes for weight in model.parameters()),
            trained=4 * (adapted + sum(weight.numel() for weight in base.direct.values())),
            layers=layers,
            layer_per_token=kept * 5 // 4,
            rest_per_token=16 * base.width + base.head_bytes_per_token,
            copies=copies,
        )

    @property
    def checkpoint(self) -> int:
        return self.copies * self.trained

    def shared_by(self, trials: int) -> "Footprint":
        """Each trial of a shared pass also has its factors and their gradient in the stack."""
        return replace(self, copies=trials * (self.copies + 3) - 1) if trials > 1 else self

    def per_token(self, checkpointing: bool) -> int:
        # With checkpointing: one whole layer at a time, and every layer's input.
        kept = 1 + self.layers / 16 if checkpointing else self.layers
        return int(kept * self.layer_per_token) + self.rest_per_token

    def peak(self, micro: MicroBatching, longest: int) -> int:
        return (
            self.model
            + (self.copies + 1) * self.trained
            + max(micro.tokens, longest) * self.per_token(micro.checkpointing)
        )

    def micro_batching(self, free: int, longest: int, on_cpu: bool) -> MicroBatching:
        """`free` is measured with the model loaded. Checkpointing repeats work, so it comes last."""
        room = int(0.7 * (free - (self.copies + 1) * self.trained))
        checkpointing = longest * self.per_token(False) > room
        per_token = self.per_token(checkpointing)
        least, most = _CPU_TOKENS
        fastest = min(most, max(least, _CPU_ACTIVATIONS // per_token)) if on_cpu else _GPU_TOKENS
        held = (min(room, _CPU_ACTIVATIONS) if on_cpu else room) // per_token
        return MicroBatching(max(64, min(fastest, room // per_token) // 64 * 64), checkpointing, held)


def _measured_per_token(base: BaseModel) -> int:
    """The difference between two lengths leaves out the weights, which the backward pass keeps too."""
    tokens = base.probe_tokens
    return (saved_bytes(base, 2 * tokens) - saved_bytes(base, tokens)) // tokens


def saved_bytes(base: BaseModel, tokens: int) -> int:
    """What a forward pass keeps for its backward pass, apart from the model's own weights."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        Weights(base, Hyperparameters(learning_rate=1.0, lora_rank=1), seed=0),
        torch.enable_grad(),
        base.running(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        base.probe(tokens)
        whole = (weight for weight in base.model.parameters() if not hasattr(weight, "to_local"))
        own = {weight.untyped_storage().data_ptr() for weight in whole}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)

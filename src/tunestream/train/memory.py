"""What a run needs in memory and on disk, and the micro-batches that fit beside that."""

from dataclasses import dataclass

from tunestream.train.base_model import BaseModel
from tunestream.train.forward import layers_of
from tunestream.train.microbatch import MicroBatching
from tunestream.train.targets import features, find_targets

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
        config, layers = model.config.get_text_config(), len(layers_of(model))
        widths = sum(sum(features(layer)) for layer in find_targets(model, None).values())
        adapted = rank * sum(sum(features(layer)) for layer in base.targets.values())
        whole_logits = 0 if base.head or base.labels else 12 * config.vocab_size
        return cls(
            model=sum(weight.nbytes for weight in model.parameters()),
            trained=4 * (adapted + sum(weight.numel() for weight in base.direct.values())),
            layers=layers,
            # A layer keeps about as much as goes into and comes out of its linear maps.
            layer_per_token=size * max(widths // layers, 16 * config.hidden_size) * 5 // 4,
            rest_per_token=16 * config.hidden_size + whole_logits,
            copies=copies,
        )

    @property
    def checkpoint(self) -> int:
        return self.copies * self.trained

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
        return MicroBatching(max(64, min(fastest, room // per_token) // 64 * 64), checkpointing)

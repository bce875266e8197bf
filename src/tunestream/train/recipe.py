"""The values that one trial trains with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    batch_size: int = 8
    weight_decay: float = 0.0
    warmup: float = 0.05
    schedule: str = "linear"
    max_grad_norm: float = 1.0
    lora_rank: int = 16
    lora_alpha: float = 32.0
    lora_dropout: float = 0.0
    beta: float = 0.1

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Recipe":
        return cls(**{field.name: params[field.name] for field in fields(cls) if field.name in params})

    def learning_rate_at(self, progress: float) -> float:
        """`progress` is the share of the run behind the middle of a batch, so the rate is never 0."""
        if progress < self.warmup:
            return self.learning_rate * progress / self.warmup
        fallen = (progress - self.warmup) / (1 - self.warmup)
        factors = {"constant": 1, "linear": 1 - fallen, "cosine": (1 + math.cos(math.pi * fallen)) / 2}
        return self.learning_rate * factors[self.schedule]

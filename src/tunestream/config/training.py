"""The `train` section: how one run goes, and the values that are fixed."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema, field_validator

from tunestream.config.model import Section
from tunestream.config.units import Length


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, but it should be a number.")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_booleans)]
Real = Annotated[float, BeforeValidator(_refuse_booleans)]
WrittenLength = Annotated[
    Length,
    PlainValidator(Length.parse),
    PlainSerializer(str),
    WithJsonSchema({"type": "string", "examples": ["2 epochs", "500k tokens"]}),
]


class Tunables(Section):
    """What a study can search. None means that the value is not fixed."""

    learning_rate: Real | None = Field(default=None, gt=0)
    """AdamW's peak learning rate."""
    batch_size: Whole | None = Field(default=None, ge=1)
    """Examples per optimiser step."""
    weight_decay: Real | None = Field(default=None, ge=0)
    """AdamW's decay, on weight matrices only."""
    warmup: Real | None = Field(default=None, ge=0, le=1)
    """The share of the run over which the learning rate rises."""
    schedule: Literal["linear", "cosine", "constant"] | None = None
    """How the learning rate falls after the warm-up."""
    max_grad_norm: Real | None = Field(default=None, ge=0)
    """Gradients are clipped to this norm; 0 turns clipping off."""
    lora_rank: Whole | None = Field(default=None, ge=1)
    """The rank of each adapter."""
    lora_alpha: Real | None = Field(default=None, gt=0)
    """Adapters are scaled by lora_alpha / lora_rank."""
    lora_dropout: Real | None = Field(default=None, ge=0, lt=1)
    """Dropout on each adapter's input."""
    beta: Real | None = Field(default=None, gt=0)
    """For dpo, how firmly the model is held to the base model."""
    mixture: dict[str, Annotated[Real, Field(ge=0)]] | None = None
    """Each source's share of tokens, by name."""


TUNABLES = tuple(Tunables.model_fields)


class Training(Tunables):
    method: Literal["lora", "qlora", "full"] = "lora"
    """Adapters, adapters on a 4-bit model, or every weight."""
    length: WrittenLength | None = None
    """One full run. Default: one epoch, shortened to fit a time budget."""
    max_length: Whole | None = Field(default=None, ge=2)
    """Tokens in the longest example. Default: 1024, or the model's limit if that is lower."""
    lora_targets: list[str] | None = Field(default=None, min_length=1)
    """Names of the linear layers to adapt. Default: all but the head."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The number type. Default: bfloat16 on a GPU that has it, otherwise float32."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _list_the_targets(cls, value: Any) -> Any:
        if value == "all-linear":
            return None
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

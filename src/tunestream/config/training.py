"""The `train` section: how one run goes, and the values that are fixed."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from tunestream.config.hyperparameters import TUNABLES, Hyperparameters
from tunestream.config.section import Section, Whole
from tunestream.config.units import Length

WrittenLength = Annotated[
    Length,
    PlainValidator(Length.parse),
    PlainSerializer(str),
    WithJsonSchema({"type": "string", "examples": ["2 epochs", "500k tokens"]}),
]


class Training(Hyperparameters):
    method: Literal["lora", "qlora", "full"] = "lora"
    """Adapters, adapters on a 4-bit model, or every weight."""
    length: WrittenLength | None = None
    """One full run. Default: the study chooses it, within `search.length`."""
    schedule_length: WrittenLength | None = None
    """What the warm-up and the schedule span, where that is not the whole of `length`."""
    keep: Literal["best", "last"] | None = None
    """Which of a trial's scored checkpoints counts, and is saved. Default: best."""
    max_length: Whole | None = Field(default=None, ge=2)
    """Tokens in the longest example. Default: 1024, or the model's limit if that is lower."""
    lora_targets: list[str] | None = Field(default=None, min_length=1)
    """Names of the linear layers to adapt. Default: all but the head."""
    leave_out: dict[str, list[Annotated[Whole, Field(ge=1)]]] = Field(default_factory=dict)
    """Rows not to train on, by source. They count from 1, as in `suspect_rows`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number type. Default: 16 bits on a GPU, if the model bears them, and otherwise float32."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _list_the_targets(cls, value: Any) -> Any:
        if value == "all-linear":
            return None
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _null_is_not_given(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in TUNABLES}

    @property
    def fixed(self) -> dict[str, Any]:
        """The tunables that the user gave. The others are the study's to choose."""
        return {name: getattr(self, name) for name in TUNABLES if name in self.model_fields_set}


class LengthRange(Section):
    """`search.length`. Written as a list or as one length, it runs from the least to the most."""

    low: WrittenLength | None = None
    """Default: 1 epoch."""
    high: WrittenLength | None = None
    """Default: 8 epochs."""

    @model_validator(mode="before")
    @classmethod
    def _from_choices(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and "choices" not in value:
            return {key: item for key, item in value.items() if key != "log"}
        given = value["choices"] if isinstance(value, Mapping) else value
        lengths = [Length.parse(item) for item in (given if isinstance(given, list | tuple) else [given])]
        if len({length.unit for length in lengths}) != 1:
            raise ValueError("give a range, such as {low: 1 epoch, high: 8 epochs}, or lengths in one unit.")
        lengths.sort(key=lambda length: length.amount)
        return {"low": lengths[0], "high": lengths[-1]}

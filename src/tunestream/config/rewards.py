"""The `reward` section: what grpo trains a model to get."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tunestream.config.functions import Function
from tunestream.config.scoring import Metric
from tunestream.config.section import Real, Section
from tunestream.config.units import parse_timeout
from tunestream.errors import suggest

BUILT_IN = ("exact_match", "valid_json")


class Reward(Section):
    name: Function
    """exact_match, valid_json, or module:function."""
    weight: Real = 1.0
    """Its factor in the sum of the rewards."""
    pattern: str | None = None
    """A regular expression that extracts the part of an answer to judge: its last match, or group."""
    timeout: Annotated[float | str, BeforeValidator(parse_timeout)] = Field(default=60.0)
    """The longest that one call may take."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"name": value}

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if not self.as_metric.is_custom and self.name not in BUILT_IN:
            raise ValueError(f'got "{self.name}". {suggest(str(self.name), [*BUILT_IN, "module:function"])}')
        return self

    @property
    def as_metric(self) -> Metric:
        return Metric.parse({"name": self.name, "pattern": self.pattern})


Rewards = Annotated[
    list[Reward], BeforeValidator(lambda v: [] if v is None else v if isinstance(v, list | tuple) else [v])
]

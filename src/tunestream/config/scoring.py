"""The `metric` and `guard` sections: what makes one trial better than another."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from tunestream.config.functions import Function
from tunestream.config.section import Section
from tunestream.config.source import Source, name_sources

Sources = Annotated[
    list[Source],
    BeforeValidator(lambda v: [] if v is None else list(v) if isinstance(v, list | tuple) else [v]),
    AfterValidator(name_sources),
]


Direction = Literal["minimize", "maximize"]

ANSWER_METRICS = ("exact_match", "chrf", "bleu", "rouge_l", "valid_json", "json_fields")
"""The built-in metrics that score a generated answer. Higher is better in each."""


class Metric(Section):
    name: Function
    """A built-in metric, or module:function that scores a generated answer against the reference."""
    pattern: str | None = None
    """A regular expression that extracts the part of an answer to compare: its last match, or group."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The longest generated answer. Default: a quarter more than the longest reference; for grpo, 256."""
    direction: Direction | None = None
    """For your own function. Default: maximize."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"name": value}

    @field_validator("name")
    @classmethod
    def _as_papers_spell_it(cls, name: Function) -> Function:
        """Such as chrF, ROUGE-L and rougeL."""
        letters = re.sub("[-_]", "", name).lower() if isinstance(name, str) else None
        return next((known for known in ANSWER_METRICS if known.replace("_", "") == letters), name)

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}.") from None
        return pattern

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if not self.generates and (self.pattern or self.max_new_tokens):
            raise ValueError(f"{self.name} generates no answers. Drop pattern and max_new_tokens.")
        return self

    def extract(self, text: str) -> str | None:
        """The part of an answer to compare. None if the pattern finds none."""
        if self.pattern is None:
            return text.strip()
        matches = list(re.finditer(self.pattern, text))
        return matches[-1][matches[-1].lastindex or 0].strip() if matches else None

    def expected(self, reference: str) -> str:
        """A reference that the pattern doesn't match is taken for the bare answer."""
        found = self.extract(reference)
        return reference.strip() if found is None else found

    @property
    def is_custom(self) -> bool:
        return not isinstance(self.name, str) or ":" in self.name

    @property
    def generates(self) -> bool:
        return self.is_custom or self.is_reward or self.name in ANSWER_METRICS

    @property
    def is_reward(self) -> bool:
        """The sum of a study's rewards, or one of them, as in reward/valid_json."""
        return not self.is_custom and self.label.partition("/")[0] == "reward"

    @property
    def label(self) -> str:
        name = self.name if isinstance(self.name, str) else getattr(self.name, "__name__", "metric")
        return name.rpartition(":")[2]


class Guard(Section):
    data: Sources = Field(min_length=1)
    """Sources on which the model must not get worse."""
    tolerance: float = Field(ge=0)
    """How far their loss may rise above the base model's."""

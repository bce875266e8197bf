"""The base of every typed section, and pydantic's errors put into plain words."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tunestream.credentials import hide
from tunestream.errors import InputError, suggest
from tunestream.urls import redact


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, but it should be a number.")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_booleans)]
Real = Annotated[float, BeforeValidator(_refuse_booleans)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, populate_by_name=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def advice_for(cls, unknown_key: str) -> str:
        return suggest(unknown_key, cls.known_keys())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.known_keys() and key not in cls.model_fields:
                    raise ValueError(f'unknown key "{key}". {cls.advice_for(str(key))}')
        return values

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A value that fits no member of a union is reported once for each member.
            lines = {_place(details): _describe(details) for details in reversed(error.errors())}
            raise InputError("\n".join(reversed(lines.values()))) from None


def _place(details: ErrorDetails) -> str:
    keys = [
        f"[{key}]" if isinstance(key, int) else f".{key}"
        for key in details["loc"]
        if isinstance(key, int) or (key.isidentifier() and key not in ("str", "callable", "int", "float"))
    ]
    return "".join(keys).lstrip(".")


def _describe(details: ErrorDetails) -> str:
    place = _place(details)
    if details["type"] == "missing":
        return f"{place} is missing. Give it in the study file, or as {place}=VALUE."
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    else:
        expected = details["msg"].replace("Input should", "it should")
        message = f"got {hide(redact(repr(details['input'])))}, but {expected[0].lower()}{expected[1:]}."
    return f"{place}: {message}" if place else message

"""A study of format 1 names its holdout by hashes of the prompts as they are spelled."""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from tunestream.data.shapes.groups import Grouping, group_of


def exact_group_of(text: str) -> int:
    return xxh3_64_intdigest(text.replace("\r\n", "\n").strip().encode())


def is_format_1(plan: Mapping[str, Any] | None) -> bool:
    """Whether a study with this plan of its splits began in that format."""
    return bool(plan and plan.get("reading", 1) < 3)


def grouping_of(plan: Mapping[str, Any] | None) -> Grouping:
    return exact_group_of if is_format_1(plan) else group_of

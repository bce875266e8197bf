"""`{name}` in a command or a configuration."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

OWN = tuple(f"trial.{name}" for name in ("folder", "number", "seed", "start", "stop", "total_steps"))
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")  # ${name} belongs to a shell or to OmegaConf.


def names_in(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def spell(value: Any, booleans: Sequence[str] = ("false", "true")) -> str:
    if isinstance(value, bool):
        return booleans[value]
    if isinstance(value, float) and -1 < value < 0:  # argparse takes -1e-05 for a flag.
        return format(Decimal(str(value)), "f")
    if isinstance(value, list):
        items = (
            json.dumps(v, ensure_ascii=False) if isinstance(v, str | float) else spell(v, booleans)
            for v in value
        )
        return f"[{', '.join(items)}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def fill(text: str, values: Mapping[str, Any]) -> str:
    return _PLACEHOLDER.sub(lambda match: spell(values[match[1]]) if match[1] in values else match[0], text)

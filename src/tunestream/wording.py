"""How numbers, parameters and paths are spelled, the same in every view."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """One line with control characters escaped, so that text from the data can't steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def score(value: float | None, digits: int = 4) -> str:
    """Trailing zeros stay, so that a column of scores lines up."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return _short_exponent(f"{value:#.{digits}g}").rstrip(".")


def number(value: float) -> str:
    """About three digits, with no trailing zeros."""
    if 0 < abs(value) < 0.01:
        return _short_exponent(re.sub(r"\.?0*e", "e", f"{value:.2e}"))
    return _short_exponent(f"{value:.{3 if abs(value) < 100 else 5}g}")


def setting(value: Any) -> str:
    """A parameter's value. A float keeps its point, since 1.0 and 1 may be two choices."""
    if isinstance(value, Mapping) and is_mixture(value):
        return ", ".join(f"{printable(name)} {share(part)}" for name, part in value.items())
    if isinstance(value, float):
        return re.sub(r"^-?\d+$", r"\g<0>.0", number(value))
    return printable(getattr(value, "__name__", None) or str(value))


def _short_exponent(text: str) -> str:
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", text)


def is_mixture(value: Mapping[Any, Any]) -> bool:
    parts = value.values()
    return all(isinstance(part, float) and part >= 0 for part in parts) and abs(sum(parts) - 1) < 1e-6


def settings(params: Mapping[str, Any]) -> str:
    spelled = {name: setting(value) for name, value in params.items()}
    return " ".join(
        f"{printable(name)}=({text})" if " " in text else f"{printable(name)}={text}"
        for name, text in spelled.items()
    )


def share(part: float) -> str:
    return f"{part:.1%}" if 0.0005 <= part < 0.01 else f"{part:.0%}"


def amount(count: float) -> str:
    """Three digits, as in 1.25M."""
    count = float(f"{count:.3g}")
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:.3g}"


def epochs(count: float) -> str:
    text = f"{float(f'{count:.3g}'):g}"
    return f"{text} epoch{'s' * (text != '1')}"


def length(tokens: float, epoch_tokens: int | None) -> str:
    """In epochs, where their size is known. `train.length` takes either form."""
    return epochs(tokens / epoch_tokens) if epoch_tokens else f"{amount(tokens)} tokens"


def duration(seconds: float) -> str:
    if 0 < seconds < 9.95:
        return f"{seconds:.1f}s" if seconds >= 0.1 else f"{max(1, round(seconds * 1000))}ms"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h {minutes % 60:02}m"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


_SPELLINGS = {
    **{name: name.replace("_", " ").replace("f1", "F1") for name in ("f1", "micro_f1", "macro_f1")},
    **{name: name.upper() for name in ("rmse", "mae", "mrr", "auc")},
    "r2": "R²",
    "ndcg": "nDCG",
    "spearman": "Spearman",
    "chrf": "chrF",
    "bleu": "BLEU",
    "rouge_l": "ROUGE-L",
    "valid_json": "valid JSON",
    "json_fields": "JSON fields",
}


def metric_name(metric: str | None) -> str:
    return _SPELLINGS.get(metric or "") or printable(metric or "value").replace("_", " ")


def error_line(cause: str | None) -> str:
    """The line of a traceback that names the error."""
    return next((line for line in reversed((cause or "").splitlines()) if line[:1].strip()), "")


def short_path(path: Path) -> str:
    """Relative to the working folder, if it lies inside."""
    here = Path(os.getcwd())
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def short_place(place: str) -> str:
    """A path as `short_path` gives it. A URL or a Hub id stays as it is."""
    return short_path(Path(place)) if os.path.isabs(place) else place


def flat(values: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Nested values by their joined names, as in "mixture.books"."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            found |= {f"{name}{separator}{key}": part for key, part in flat(value, separator).items()}
        else:
            found[name] = value
    return found

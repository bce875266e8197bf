"""A user's function as a metric, for any task."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunestream.config.functions import load_function
from tunestream.config.scoring import Metric
from tunestream.errors import InputError


def user_statistics(metric: Metric, predict: Callable[[], Sequence[Mapping[str, Any]]]) -> list[list[float]]:
    """The function's signature is checked before the slow `predict`."""
    function = load_function(metric.name)
    signature = inspect.signature(function)
    named = ["prompt"] if "prompt" in signature.parameters else []
    try:
        signature.bind("", "", **dict.fromkeys(named, ""))
    except TypeError:
        raise InputError(
            f"metric: {metric.label}{signature} must take (answer, reference), and may take `prompt` too."
        ) from None

    def judge(prediction: Mapping[str, Any]) -> float:
        said, expected = metric.extract(prediction["answer"]) or "", metric.expected(prediction["reference"])
        given = f"The answer was {_shown(said)}.\nThe reference was {_shown(expected)}."
        try:
            value = function(said, expected, **{key: prediction[key] for key in named})
        except Exception as error:
            raise InputError(
                f"metric: {metric.label} raised {type(error).__name__}: {error}\n{given}\n"
                "It must score any text, since an untrained model writes anything."
            ) from error
        with suppress(TypeError, ValueError):
            if math.isfinite(float(value)):
                return float(value)
        raise InputError(
            f"metric: {metric.label} returned {value!r}. It must return a finite number.\n{given}"
        )

    return [[judge(prediction), 1] for prediction in predict()]


def _shown(text: str) -> str:
    """Both ends, since a final answer stands last."""
    return repr(text if len(text) <= 1000 else f"{text[:500]} [...] {text[-500:]}")

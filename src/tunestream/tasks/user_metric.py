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
        try:
            value = function(said, expected, **{key: prediction[key] for key in named})
        except Exception as error:
            raise InputError(
                f"metric: {metric.label} raised {type(error).__name__}: {error}\nThe answer was "
                f"{said[:200]!r}. It must score any text, since an untrained model writes anything."
            ) from error
        with suppress(TypeError, ValueError):
            if math.isfinite(float(value)):
                return float(value)
        raise InputError(f"metric: {metric.label} returned {value!r}. It must return a finite number.")

    return [[judge(prediction), 1] for prediction in predict()]

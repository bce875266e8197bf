"""What every tracker is told, in the flat names and numbers that they all take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunestream.store.database import SegmentResult
from tunestream.store.result import Result
from tunestream.store.trial_result import HISTORY, series_of
from tunestream.tuning.events import Progress
from tunestream.wording import flat


class Entry(NamedTuple):
    """A segment that has ended."""

    segment: SegmentResult
    params: dict[str, Any]
    values: dict[str, float]
    history: dict[int, dict[str, float]]
    """Its "train/loss", "train/grad_norm" and "train/learning_rate", by the tokens trained."""

    @property
    def points(self) -> list[tuple[int, dict[str, float]]]:
        return [(self.segment.stop, self.values), *self.history.items()]


class Tracker(ABC):
    """An observer. It starts on its first update, where the driver catches its errors."""

    def __init__(self, out: Path | None, metric: str) -> None:
        self.out, self.metric = out and Path(out).expanduser().absolute(), metric
        self.name = self.out.name if self.out else "study"
        self._started = False

    def update(self, progress: Progress) -> None:
        if not self._started:
            self._started = True
            self.start()
        if segment := progress.last:
            values = numbers(segment.records | {self.metric: segment.value})
            history = {
                point["tokens"]: {f"train/{name}": point[name] for name in series_of(point)}
                for point in segment.records.get(HISTORY, ())
                if segment.start < point["step"] and segment.start < segment.stop
            }
            self.log_segment(Entry(segment, flat(progress.last_params or {}), values, history), progress)

    @abstractmethod
    def start(self) -> None:
        """Called before the first segment, when imports and questions to the user hold up no trial."""

    @abstractmethod
    def log_segment(self, entry: Entry, progress: Progress) -> None: ...

    @abstractmethod
    def log_result(self, result: Result) -> None: ...

    def close(self) -> None:  # noqa: B027 (most hold nothing open)
        pass


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in flat(values, "/").items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def final_scores(result: Result) -> dict[str, float]:
    """Named like "best/test" and "gain/low"."""
    models: dict[str, Any] = {
        name: {split: (result[name] or {}).get(split) for split in ("validation", "test")}
        for name in ("base", "default", "best")
    }
    totals = {"trials": len(result.trials), "tokens": result.tokens, "seconds": result.seconds}
    if result.best:
        models["best"] |= {"epochs": result.best.get("epochs"), "metrics": result.best.get("metrics")}
    return numbers(models | {"gain": result.gain} | totals)


def winning_params(result: Result) -> dict[str, Any]:
    return flat(result.to_dict()["best"]["params"]) if result.best else {}

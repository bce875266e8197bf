"""Calls a study's rewards: the built-in ones, and users' functions in our convention or in TRL's."""

import asyncio
import inspect
import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tunestream.config.functions import load_function
from tunestream.config.rewards import Reward
from tunestream.errors import InputError, suggest
from tunestream.tasks.language.answer_metrics import ANSWER_FORMULAS
from tunestream.train.scores import Array

_AT_ONCE = 64
_GOES_ON = "Mend it, and run the same command: the study goes on with all that it has finished."


class Answer(NamedTuple):
    text: str
    ids: list[int]
    source: str
    parts: dict[str, Any]
    """Those of its `Prompt`."""

    def __str__(self) -> str:
        return f"The row, of {self.source}: {self.parts['row']!r:.500}\nThe answer: {self.text!r:.500}"


class _Hangs(BaseException):
    """It passes a reward's own `except Exception`."""


class _Fault(Exception):
    pass


def labels_of(rewards: Sequence[Reward]) -> list[str]:
    """One that occurs twice is numbered."""
    names = [reward.as_metric.label for reward in rewards]
    return [name + f" {index + 1}" * (names.count(name) > 1) for index, name in enumerate(names)]


class Judge:
    """All rewards of a study."""

    def __init__(self, rewards: Sequence[Reward], columns: Sequence[str] = ()) -> None:
        """`columns` are those of all sources. A row has None in each that it lacks."""
        self.labels, self._weights = labels_of(rewards), np.array([reward.weight for reward in rewards])
        self.rewards = [_Caller(reward, columns) for reward in rewards]

    def each(self, answers: Sequence[Answer]) -> Array:
        """A column for each reward, which is NaN where a function in TRL's convention doesn't apply."""
        parts = [answers[start : start + _AT_ONCE] for start in range(0, len(answers), _AT_ONCE)]
        values = np.array([[v for part in parts for v in call(part)] for call in self.rewards], float).T
        for index in np.flatnonzero(np.isnan(values).all(1)).tolist():
            raise InputError(
                f"reward: {' and '.join(self.labels)} returned None, and each answer needs a number from "
                f"one reward at least.\n{answers[index]}\n{_GOES_ON}"
            )
        return values

    def total(self, each: Array) -> Array:
        return np.asarray(np.nansum(each * self._weights, axis=1))


class _Caller:
    def __init__(self, reward: Reward, columns: Sequence[str]) -> None:
        self._blank = dict.fromkeys(columns)
        self._metric, self._seconds = reward.as_metric, float(reward.timeout)
        self.function = load_function(reward.name) if self._metric.is_custom else self._built_in
        self._parameters = inspect.signature(self.function).parameters

    def _built_in(self, answer: str | None, reference: str | None = None) -> float:
        if reference is None and self._metric.name == "exact_match":
            raise _Fault('found no reference to compare with. Name its column: --completion "{COLUMN}"')
        judge = ANSWER_FORMULAS[self._metric.label].judge
        return float(judge(answer, [self._metric.expected(reference or "")])[0])

    @cached_property
    def _takes_lists(self) -> bool:
        """TRL passes everything by name, so a function of its convention may name nothing."""
        named = [name for name, each in self._parameters.items() if each.kind != each.VAR_KEYWORD]
        return not named or not {"completions", "completion_ids"}.isdisjoint(named)

    def __call__(self, answers: Sequence[Answer]) -> list[float]:
        if not self._takes_lists:
            return [self._checked(self._call_with_one, [answer])[0] for answer in answers]
        return self._checked(self._call_with_lists, answers)

    def _checked(self, call: Callable[[Sequence[Answer]], Any], answers: Sequence[Answer]) -> list[float]:
        if not isinstance(found := self._attempt(call, answers), str):
            return found
        causes = (answer for answer in answers if len(answers) == 1 or self._attempt(call, [answer]) == found)
        raise InputError(f"reward: {self._metric.label} {found}\n{next(causes, answers[0])}\n{_GOES_ON}")

    def _attempt(
        self, call: Callable[[Sequence[Answer]], Any], answers: Sequence[Answer]
    ) -> list[float] | str:
        """The rewards, or what went wrong."""
        try:
            with _within(self._seconds):
                values = call(answers)
                if not hasattr(values, "__len__") or len(values) != len(answers):
                    raise _Fault(f"returned {values!r:.200}, and must return a number for each completion.")
                return [self._number(value) for value in values]
        except _Hangs:
            return f"took longer than {self._seconds:g} s. If it needs that, give it a higher `timeout`."
        except _Fault as error:
            return str(error)
        except (Exception, SystemExit) as error:
            own = getattr(getattr(self.function, "__code__", None), "co_filename", None)
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own]
            fault = f"raised {type(error).__name__}: {error}"
            fault += "".join(f"\nIn line {frame.lineno}: {frame.line}" for frame in frames[-1:])
            if isinstance(error, TypeError) and self._takes_lists and not answers[0].parts["is_chat"]:
                fault += "\nAs in TRL, a completion is a text, unless the row's prompt is a list of messages."
            return fault

    def _number(self, value: Any) -> float:
        if value is None and self._takes_lists:
            return math.nan
        with suppress(TypeError, ValueError):
            if not isinstance(value, str | bytes) and math.isfinite(float(value)):
                return float(value)
        raise _Fault(f"returned {value!r:.200}, and must return a finite number.")

    def _text(self, answer: Answer) -> str | None:
        """A user's function gets the answer as it was written, unless a pattern picks a part."""
        if not self._metric.is_custom:
            return self._metric.extract(answer.text)
        return self._metric.extract(answer.text) or "" if self._metric.pattern else answer.text

    def _call_with_one(self, answers: Sequence[Answer]) -> list[Any]:
        [answer], first = answers, next(iter(self._parameters))
        row, messages = answer.parts["row"], answer.parts["messages"]
        given = (
            self._blank | {"reference": answer.parts["reference"]} | row | {"prompt": messages[-1]["content"]}
        )
        return [self._call(given | {"answer" if "answer" in self._parameters else first: self._text(answer)})]

    def _call_with_lists(self, answers: Sequence[Answer]) -> Any:
        """As `GRPOTrainer` does: a row with messages gives messages, and any other row text."""
        rows = [self._blank | answer.parts["row"] for answer in answers]
        given: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set[str]().union(*rows)}
        given |= {"prompts": [], "completions": [], "completion_ids": [answer.ids for answer in answers]}
        for answer in answers:
            messages, text, is_chat = answer.parts["messages"], self._text(answer), answer.parts["is_chat"]
            given["prompts"].append(messages if is_chat else messages[-1]["content"])
            given["completions"].append([{"role": "assistant", "content": text}] if is_chat else text)
        # Held-out rewards must mean the same all through a run, so the state is always that of its start.
        given["trainer_state"] = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
        return self._call(given | dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None))

    def _call(self, given: dict[str, Any]) -> Any:
        for name, each in self._parameters.items():
            if name not in given and each.default is each.empty and "*" not in str(each).partition(name)[0]:
                raise _Fault(f'takes "{name}", and the row has no such column. {suggest(name, given)}')
        if not any(each.kind == each.VAR_KEYWORD for each in self._parameters.values()):
            given = {name: value for name, value in given.items() if name in self._parameters}
        returned = self.function(**given)
        return asyncio.run(returned) if inspect.iscoroutine(returned) else returned


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """A signal also ends a regular expression, which holds the GIL. It reaches only the main thread."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Hangs

    handler, timer = (
        signal.signal(signal.SIGALRM, interrupt),
        signal.setitimer(signal.ITIMER_REAL, seconds, 1),
    )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)

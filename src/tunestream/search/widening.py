"""Whether a study can go on in another space: one that holds the whole of its own, and the same default."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunestream import wording
from tunestream.errors import InputError
from tunestream.search.dimensions import NO_PRIOR, Choice, Dimension, Range, json_key
from tunestream.search.history import Params
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space


class Widening:
    """From the stored space `old`, in which `trials` were run, to `new`.

    `implied` has the values that a trial used for parameters that it doesn't name, as far as they are known.
    """

    def __init__(
        self, old: Space, new: Space, trials: Sequence[Params], implied: Mapping[str, Any] | None = None
    ) -> None:
        self._old, self._new, self._implied = old, new, implied or {}
        self.space, self.trials = new, list(trials)
        """Without `faults`: `new` with the priors that it left out, and the trials as its configurations."""
        self.faults = list(self._lost_values())
        if not self.faults:
            self.space = Space({name: self._with_its_prior(name) for name in new.names})
            self.trials = [self._carried_over(params) for params in trials]
            self.faults = list(dict.fromkeys(self.faults)) or list(self._moved_default())

    @property
    def changes(self) -> list[str]:
        """As in "lr 1e-5 to 0.1 (was 1e-4 to 0.01)"."""
        found = []
        for name, dimension in self.space.dimensions.items():
            before = self._before(name)
            if before is None or not _same(before, dimension):
                found.append(f"{name} {spelled(dimension)} ({f'was {spelled(before)}' if before else 'new'})")
        return found

    def _before(self, name: str) -> Dimension | None:
        if name in self._old.dimensions or name not in self._implied:
            return self._old.dimensions.get(name)
        return Choice([self._implied[name]], prior=self._implied[name])

    def _lost_values(self) -> Iterator[str]:
        for name in dict.fromkeys([*self._old.names, *self._new.names]):
            before, now = self._before(name), self._new.dimensions.get(name)
            if now is None:
                yield f"{name} is no longer in the space."
            elif before is None or _same(before, now):
                continue
            elif isinstance(now, Choice) and now.has_namesakes:
                yield f"The choices of {name} changed, and those of one name cannot be told apart."
            elif not _holds(now, before):
                loss = ", which leaves out part of what was searched" if before.width else ""
                loss = ", which leaves out the value that its trials had" if now.width and not loss else loss
                yield f"{name} changed from {spelled(before)} to {spelled(now)}{loss}."

    def _with_its_prior(self, name: str) -> Dimension:
        before, now = self._before(name), self._new.dimensions[name]
        if before is None or before.prior is NO_PRIOR or now.prior is not NO_PRIOR:
            return now
        return replace(now, prior=now.check(before.prior))

    def _carried_over(self, params: Params) -> Params:
        def pick(name: str, dimension: Dimension) -> Any:
            if name in params or name in self._implied:
                return dimension.check(params[name] if name in params else self._implied[name])
            change = "now applies to more trials" if name in self._old.dimensions else "is new"
            self.faults.append(f"{name} {change}, and the value that the earlier trials had is not known.")
            return NO_PRIOR

        carried = self.space.build(pick)
        for name in params:
            if name not in carried and self._old.dimensions[name].width:
                self.faults.append(f'The "when" of {name} now leaves out trials in which it was searched.')
        return carried

    def _moved_default(self) -> Iterator[str]:
        """Trial 0 is the default, which the verdict compares with."""
        before, now = self._old.default(), self.space.default()
        if before is None:
            if now is not None:
                yield "Every parameter now has a prior, but the study began with no default configuration."
            return
        for name, value in self._carried_over(before).items():
            dimension = self.space.dimensions[name]
            if dimension.encode(value) != dimension.encode(dimension.prior):
                was, prior = (_value(dimension.to_json(item)) for item in (value, dimension.prior))
                yield (
                    f"The prior of {name} changed from {was} to {prior}, but the default trial has been run. "
                    f"Keep {was}, and list {prior} among the configurations to try first."
                )


def _same(one: Dimension, other: Dimension) -> bool:
    return json_key(one.describe()) == json_key(other.describe())


def _holds(wide: Dimension, narrow: Dimension) -> bool:
    if isinstance(narrow, Choice) and isinstance(wide, Choice) and (narrow.width or not wide.width):
        return set(map(json_key, narrow.labels)) <= set(map(json_key, wide.labels))
    if isinstance(narrow, Mixture):
        return isinstance(wide, Mixture) and set(narrow.sources) <= set(wide.sources)
    values = narrow.values
    if isinstance(narrow, Range) and values is None:
        if not isinstance(wide, Range) or (wide.step and not narrow.step):
            return False
        values = [narrow.low, narrow.low + (narrow.step or 0), narrow.nearest(narrow.high)]
    try:
        for value in values or ():
            wide.check(value)
    except InputError:
        return False
    return True


def spelled(dimension: Dimension) -> str:
    if isinstance(dimension, Mixture):
        return f"any mixture of {wording.listed(dimension.sources)}"
    if isinstance(dimension, Range):
        step = f" in steps of {dimension.step}" if dimension.step else ""
        return f"[{_value(dimension.low)} to {_value(dimension.high)}{step}{', log' * dimension.log}]"
    labels = dimension.describe()["choices"]
    return f"[{', '.join(map(_value, labels))}]" if dimension.width else _value(labels[0])


def _value(value: Any) -> str:
    """With every digit, since two values that differ must not look alike."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

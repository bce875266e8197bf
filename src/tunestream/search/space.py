"""A search space. A configuration is a dict of values, or a point: a row of numbers between 0 and 1."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any

import numpy as np

from tunestream.errors import InputError, suggest
from tunestream.search.dimensions import NO_PRIOR, Array, Dimension
from tunestream.search.entries import parse_entry
from tunestream.search.history import Params


class Space:
    def __init__(self, dimensions: dict[str, Dimension]) -> None:
        self.dimensions = dimensions
        self.names = list(dimensions)
        ends = list(accumulate((dimension.width for dimension in dimensions.values()), initial=0))
        self.columns = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(dimensions)}
        self.width = ends[-1]
        self.searched = {name for name, dimension in dimensions.items() if dimension.width}
        """The names of the parameters that are not fixed."""
        for name in dimensions:
            self._check_conditions(name)
        try:
            self._parents_first = [
                *TopologicalSorter({n: d.when for n, d in dimensions.items()}).static_order()
            ]
        except CycleError as error:
            cycle = " > ".join(error.args[1])
            raise InputError(f'These parameters depend on each other: {cycle}. Remove one "when".') from None

    @classmethod
    def parse(cls, entries: "Mapping[str, Any] | Space") -> "Space":
        if isinstance(entries, Space):
            return entries
        if not isinstance(entries, Mapping) or not all(isinstance(name, str) for name in entries):
            raise InputError(
                f"{entries!r} is no search space. Map each parameter's name to its range or choices: "
                '{"lr": {"low": 1e-5, "high": 1e-2, "log": True}, "width": [128, 256]}'
            )
        return cls({name: _with_name_in_errors(name, parse_entry, entry) for name, entry in entries.items()})

    def _check_conditions(self, name: str) -> None:
        when = self.dimensions[name].when
        for other, values in when.items():
            if other not in self.dimensions:
                raise InputError(
                    f'{name}: "when" names no parameter: "{other}". {suggest(str(other), self.names)}'
                )
            if self.dimensions[other].values is None or not values:
                raise InputError(
                    f'{name}: "when" must list values of {other}, which needs choices or a step.'
                )
            when[other] = [
                _with_name_in_errors(f"{name}: when {other}", self.dimensions[other].check, v) for v in values
            ]

    def describe(self) -> dict[str, Any]:
        """JSON data that `parse` accepts again. Choices that JSON can't hold appear as their names."""
        return {name: self._describe(dimension) for name, dimension in self.dimensions.items()}

    def _describe(self, dimension: Dimension) -> dict[str, Any]:
        entry = dimension.describe()
        if dimension.prior is not NO_PRIOR:
            entry["prior"] = dimension.to_json(dimension.prior)
        if dimension.when:
            entry["when"] = {
                other: [self.dimensions[other].to_json(value) for value in values]
                for other, values in dimension.when.items()
            }
        return entry

    def default(self) -> Params | None:
        """The configuration of the priors, where every parameter in it has one."""
        params = self.build(lambda _, dimension: dimension.prior)
        return None if any(value is NO_PRIOR for value in params.values()) else params

    def check(self, params: Mapping[str, Any]) -> Params:
        """Some or all of a configuration, as an objective gets it. InputError if it is not in the space."""
        if not isinstance(params, Mapping):
            raise InputError(f"{params!r} is no configuration. Map the names of parameters to values.")
        for name in params:
            if name not in self.dimensions:
                raise InputError(f'There is no parameter "{name}". {suggest(str(name), self.names)}')
        return {
            name: _with_name_in_errors(name, self.dimensions[name].check, value)
            for name, value in params.items()
        }

    def to_json(self, params: Params) -> dict[str, Any]:
        return {name: self.dimensions[name].to_json(value) for name, value in params.items()}

    def from_json(self, data: Mapping[str, Any]) -> Params:
        return self.check(data)

    def complete(self, params: Params) -> Params:
        """Fill in what is missing from the priors, or else from the middle of the range.

        A parameter that is given applies, so its conditions are met where the caller left them open.
        """
        params = dict(params)
        for name in reversed(self._parents_first):
            for other, values in self.dimensions[name].when.items() if name in params else ():
                parent = self.dimensions[other]
                params.setdefault(other, parent.prior if parent.is_among(parent.prior, values) else values[0])

        def pick(name: str, dimension: Dimension) -> Any:
            value = params.get(name, dimension.prior)
            return dimension.decode(self.centre[self.columns[name]]) if value is NO_PRIOR else value

        return self.build(pick)

    def build(self, pick: Callable[[str, Dimension], Any]) -> Params:
        """A configuration of the values that `pick` gives. It is asked only for parameters that apply."""
        params: Params = {}
        for name in self._parents_first:
            if self._applies(name, params):
                params[name] = pick(name, self.dimensions[name])
        return {name: params[name] for name in self.names if name in params}

    def _applies(self, name: str, params: Params) -> bool:
        when = self.dimensions[name].when
        return all(
            self.dimensions[other].is_among(params.get(other, NO_PRIOR), when[other]) for other in when
        )

    @cached_property
    def is_finite(self) -> bool:
        return all(dimension.values is not None for dimension in self.dimensions.values())

    def product(self, values: Mapping[str, Sequence[Any]] | None = None) -> Iterator[Params]:
        """Every configuration made of these values; by default, all those of a finite space."""

        def extend(params: Params, names: list[str]) -> Iterator[Params]:
            if not names:
                yield {name: params[name] for name in self.names if name in params}
            elif not self._applies(names[0], params):
                yield from extend(params, names[1:])
            else:
                for value in (values[names[0]] if values else self.dimensions[names[0]].values) or ():
                    yield from extend(params | {names[0]: value}, names[1:])

        return extend({}, self._parents_first)

    @cached_property
    def centre(self) -> Array:
        """The point of the priors, with the middle of the range where there is none."""
        point = np.empty(self.width)
        for name, dimension in self.dimensions.items():
            middle = dimension.snap(np.full((1, dimension.width), 0.5))[0]
            point[self.columns[name]] = (
                middle if dimension.prior is NO_PRIOR else dimension.encode(dimension.prior)
            )
        return point

    def encode(self, params: Params) -> Array:
        """Parameters that don't apply sit at the centre, so that equal configurations are equal points."""
        point = self.centre.copy()
        for name, value in params.items():
            point[self.columns[name]] = self.dimensions[name].encode(value)
        return point

    def decode(self, point: Array) -> Params:
        return self.build(lambda name, dimension: dimension.decode(point[self.columns[name]]))

    def snap(self, points: Array) -> Array:
        return self._joined([d.snap(points[:, self.columns[name]]) for name, d in self.dimensions.items()])

    def features(self, points: Array) -> Array:
        """What a model sees of the points."""
        return np.hstack([d.features(points[:, self.columns[n]]) for n, d in self.dimensions.items()]) - 0.5

    def spread(self, uniform: Array) -> Array:
        """Evenly spread points, from uniform random numbers of the same shape."""
        return self._joined([d.spread(uniform[:, self.columns[name]]) for name, d in self.dimensions.items()])

    def move(self, points: Array, scale: Array, rng: np.random.Generator) -> Array:
        """A random neighbour of each point. `scale` has a row for each, and a column for each parameter."""
        parts = zip(self.dimensions.values(), self.columns.values(), scale.T[..., None], strict=True)
        return self._joined([d.move(points[:, columns], reach, rng) for d, columns, reach in parts])

    def _joined(self, parts: Sequence[Array]) -> Array:
        """Points from each parameter's columns. Those that don't apply are put at the centre."""
        points = np.hstack(parts)
        absent: dict[str, Any] = {}
        for name in self._parents_first:
            for other, values in self.dimensions[name].when.items():
                allowed = np.array([self.dimensions[other].encode(value) for value in values])
                matches = (abs(points[:, None, self.columns[other]] - allowed) < 1e-9).all(2).any(1)
                absent[name] = absent.get(name, False) | absent.get(other, False) | ~matches
            if name in absent:
                points[absent[name], self.columns[name]] = self.centre[self.columns[name]]
        return points


def _with_name_in_errors(name: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None

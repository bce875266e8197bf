"""Any Optuna sampler as ours. Optuna knows no pauses, so every trial is one segment."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import optuna
from optuna.trial import TrialState

from tunestream.errors import InputError, suggest
from tunestream.search.distributions import suggest_params, to_optuna
from tunestream.search.history import Params, TrialHistory
from tunestream.search.history_table import HistoryTable, point_key
from tunestream.search.sampler import Branch, Sampler

_MAX_ASKS = 20
"""How often a sampler may repeat itself before a random configuration is taken in its place."""


def find_sampler(policy: Any, own_names: Sequence[str]) -> optuna.samplers.BaseSampler:
    """A sampler, or its name: "tpe", "TPESampler" or "optuna.samplers.TPESampler"."""
    if isinstance(policy, str):
        kinds = (name for name in optuna.samplers.__all__ if re.fullmatch(r"(?!Base)\w+Sampler", name))
        names = {name.removesuffix("Sampler").lower(): name for name in kinds}
        if not (name := names.get(policy.rpartition(".")[2].lower().removesuffix("sampler"))):
            known = dict.fromkeys([*own_names, *names])
            raise InputError(f'policy: there is no "{policy}". {suggest(policy, known)}')
        try:
            policy = getattr(optuna.samplers, name)()
        except TypeError:
            raise InputError(f"policy: {name} needs arguments. Pass an instance from Python.") from None
    if not isinstance(policy, optuna.samplers.BaseSampler):
        raise InputError(
            f"policy: {policy!r} is no policy. Give a name, or an instance of an Optuna sampler."
        )
    return policy


class OptunaSampler(Sampler):
    """Optuna stores no sampler's state, so a resumed study replays its history to a fresh copy."""

    def __init__(
        self, sampler: optuna.samplers.BaseSampler, branch: Branch, seed: int, earlier: Sequence[TrialHistory]
    ) -> None:
        super().__init__(branch, seed, earlier)
        self._sampler = sampler
        self._restart()

    def _restart(self) -> None:
        with _quiet_optuna():
            self._study = optuna.create_study(sampler=_fresh_copy(self._sampler, self.seed))
        self._asked: list[tuple[optuna.Trial, Params]] = []
        self._numbers: dict[bytes, int] = {}
        self._open: list[int] = []
        for trial in self.earlier:
            if trial.state == "finished":
                params, distributions = to_optuna(self.space, trial.params)
                value = trial.curve[-1][1]
                self._study.add_trial(
                    optuna.create_trial(params=params, distributions=distributions, value=value)
                )

    def sample(self, history: HistoryTable) -> Params | None:
        trials = history.trials
        if (fallback := self.untried(history)) is None:
            return None
        if len(self._asked) > len(trials) + 1 or any(
            params != trial.params for (_, params), trial in zip(self._asked, trials, strict=False)
        ):
            self._restart()
        try:
            with _quiet_optuna():
                for number in range(len(self._asked), len(trials) + 1):
                    self._tell_outcomes(trials)
                    self._replay(trials, number, fallback)
        except ImportError as error:
            raise InputError(f"policy: {type(self._sampler).__name__} needs a package: {error}") from None
        return self._asked[len(trials)][1]

    def _replay(self, trials: Sequence[TrialHistory], number: int, fallback: Params) -> None:
        asked, params = (None, None) if number < len(self.queue) else self._ask_for_a_new_one(trials)
        real = trials[number].params if number < len(trials) else fallback if params is None else params
        key = point_key(self.space.encode(real))
        if asked is None or params is None or point_key(self.space.encode(params)) != key:
            if asked is not None:
                self._tell(asked, None)
            self._study.enqueue_trial(to_optuna(self.space, real)[0])
            asked = self._study.ask()
            suggest_params(self.space, asked)
        self._asked.append((asked, real))
        self._numbers[key] = number
        self._open.append(number)

    def _ask_for_a_new_one(self, trials: Sequence[TrialHistory]) -> tuple[optuna.Trial | None, Params | None]:
        for _ in range(_MAX_ASKS):
            asked = self._study.ask()
            params = suggest_params(self.space, asked)
            if (same := self._numbers.get(point_key(self.space.encode(params)))) is None:
                return asked, params
            self._tell(asked, trials[same])
        return None, None

    def _tell_outcomes(self, trials: Sequence[TrialHistory]) -> None:
        for number in [n for n in self._open if trials[n].state != "paused"]:
            self._open.remove(number)
            self._tell(self._asked[number][0], trials[number])

    def _tell(self, asked: optuna.Trial, trial: TrialHistory | None) -> None:
        # Samplers that run out call study.stop(), which raises outside Optuna's own loop.
        with suppress(RuntimeError):
            if trial is None or trial.state == "paused":
                self._study.tell(asked, state=TrialState.FAIL)
            elif trial.state == "finished":
                for name, excess in trial.constraints.items():
                    asked.set_constraint(name, min(excess, sys.float_info.max))
                self._study.tell(asked, trial.curve[-1][1])
            else:  # Samplers ignore a failed trial, but learn from a pruned one.
                self._study.tell(asked, state=TrialState.PRUNED)


def _fresh_copy(sampler: optuna.samplers.BaseSampler, seed: int) -> optuna.samplers.BaseSampler:
    """Seeded, where the user gave no seed. Optuna has no public way to do that to an existing sampler."""
    locks = {id(part): part for part in _parts(sampler) if type(part).__module__ == "_thread"}
    copy = deepcopy(sampler, locks)  # Locks can't be copied, and sharing them does no harm.
    for offset, part in enumerate(_parts(copy)):
        if type(part).__name__ == "LazyRandomState" and part._rng is None:
            part.rng.seed((seed + offset) % 2**32)
    return copy


def _parts(owner: object, depth: int = 4) -> Iterator[Any]:
    for part in getattr(owner, "__dict__", {}).values() if depth else ():
        yield part
        yield from _parts(part, depth - 1)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)

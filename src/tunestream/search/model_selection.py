"""Shares a budget among base models, each with a space and a scheduler of its own.

Every model's default gets a short run and then a full one. The models that tuning could still bring to
the top are tuned, and the one that promises most gets the rest. docs/study-file.md explains it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tunestream.search.anytime import Scheduler
from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.ranking import SortKey

MODEL = "model"
"""The parameter that names a trial's model."""
_HOPE = 0.5
"""In the recorded runs, tuning and a longer run together gain up to about this share of what the default
gains between its short run and its full one."""


@dataclass(frozen=True)
class Contestant:
    name: str
    scheduler: Scheduler
    """It sees only this model's trials, without the parameter that names the model."""
    default: Params
    charge: float
    """What one of its steps costs. Under a budget in runs it is 1 or more."""
    pause_cost: float
    is_asked_for: bool = False
    """Whether the user gave configurations for it alone, so that it is tuned wherever it stands."""
    earlier_winner: Params | None = None
    """That of `start_from`, if it is of this model. It gets a short run right after the defaults'."""


@dataclass(frozen=True)
class _Standing:
    """A model's part of the history."""

    model: Contestant
    numbers: list[int]
    trials: list[TrialHistory]
    """Numbered from 0, which is its default."""
    spent: int
    """In its own steps, with those of running segments."""

    @property
    def is_running(self) -> bool:
        return any(trial.running_to for trial in self.trials)

    def is_on_its_way(self, step: int) -> bool:
        """Whether its default is running, and has yet to be scored at `step`."""
        return any(trial.running_to and trial.step < step for trial in self.trials[:1])

    def projected(self, full: int, room: float) -> SortKey:
        """Its best value. One that still falls past a `full` run is carried on for `room` steps."""
        sound = [trial for trial in self.trials if trial.curve and trial.state in ("paused", "finished")]
        if not (best := min(sound, key=lambda trial: trial.key, default=None)):
            return True, math.inf
        step, value = best.curve[-1]
        earlier = [
            (done, loss)
            for trial in ([self.trials[0], best] if best.params == self.trials[0].params else [best])
            for done, loss in trial.curve
            if full <= done <= step - full / 2 and done not in trial.breaches
        ]
        if best.stopped or not earlier or step in best.breaches:
            return best.key
        # Learning curves are nearly straight against the logarithm of the step.
        before, then = max(earlier)
        return False, value - (then - value) * math.log(1 + room / step) / math.log(step / before)

    def default_at(self, step: int) -> float:
        """Its loss by then, whatever a guard says of it: another rate may keep to that."""
        values = [value for done, value in self.trials[0].curve if done <= step] if self.trials else []
        return values[-1] if values else math.inf


_Stage = list[tuple[_Standing, Segment | None, bool]]
"""For each of its models: the next segment, and whether one of this stage is running."""


@dataclass(frozen=True)
class ModelSelection:
    models: Sequence[Contestant]
    """The first one's default is the study's."""
    stops: Sequence[int]
    """Where each default pauses. The last two are the ends of its short run and of its full one."""
    noise: float
    """As a share of a score: models this near each other can't be told apart."""
    side_by_side: bool
    """Whether a worker can hold all the models. If not, one model is tuned at a time."""

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        """A pure function of the history and the budget, as a policy's is."""
        standings = [self._standing(model, trials) for model in self.models]
        left = self._left(standings, budget)
        for stage in self._stages(standings, budget, left):
            for standing, segment, _ in stage:
                if segment:
                    number = [*standing.numbers, len(trials)][segment.trial]
                    return replace(
                        segment, trial=number, params={MODEL: standing.model.name} | segment.params
                    )
            if any(is_running for *_, is_running in stage):
                return None
        return None

    def _standing(self, model: Contestant, trials: Sequence[TrialHistory]) -> _Standing:
        own = [trial for trial in trials if trial.params[MODEL] == model.name]
        forks = sum(trial.number > 0 and trial.params == trials[0].params for trial in own)
        return _Standing(
            model,
            [trial.number for trial in own],
            [
                replace(trial, number=index, params={k: v for k, v in trial.params.items() if k != MODEL})
                for index, trial in enumerate(own)
            ],
            sum(trial.running_to or trial.step for trial in own) - forks * self.stops[-1],
        )

    def _left(self, standings: Sequence[_Standing], budget: StepBudget) -> float:
        steps = sum(standing.spent for standing in standings)
        charged = sum(standing.spent * standing.model.charge for standing in standings)
        if budget.pauses_are_charged:  # A time budget counts in steps as long as the average one so far.
            return budget.left * (charged / steps if steps else self.models[0].charge)
        return max(0.0, budget.left - (charged - steps))

    def _stages(self, standings: list[_Standing], budget: StepBudget, left: float) -> Iterator[_Stage]:
        """Each has the next segments of some models, and ends before the next stage begins."""
        short, full = self.stops[-2:]
        first, *others = standings
        total = left + sum(standing.spent * standing.model.charge for standing in standings)
        left -= self._owed(first)
        # The others need not wait for the end of the default, but they are ranked against its short run.
        yield [
            (first, self._default_run(first, full, math.inf), first.is_on_its_way(short)),
            *((s, self._default_run(s, short, left), s.is_on_its_way(short)) for s in others),
        ]
        yield [(s, self._earlier_winners_run(s, left), False) for s in standings]
        finalists = [first, *(s for s in self._finalists(standings, total) if s is not first)]
        yield [(s, self._default_run(s, full, left), s.is_on_its_way(full)) for s in finalists]
        contenders = self._contenders(finalists)
        if len(contenders) > 1:  # Equal runs, on half of what there is for tuning.
            spare = left + sum(max(0, s.spent - full) * s.model.charge for s in contenders)
            length = full + spare / 2 / sum(standing.model.charge for standing in contenders)
            for group in [contenders] if self.side_by_side else [[each] for each in contenders]:
                rooms = [(s, min(length - s.spent, left / s.model.charge)) for s in group]
                yield [
                    (s, self._tuning(s, budget, room), s.is_running and s.spent <= length + 1e-6)
                    for s, room in rooms
                ]
        for standing in sorted(contenders, key=lambda s: s.projected(full, left / s.model.charge)):
            yield [
                (standing, self._tuning(standing, budget, left / standing.model.charge), standing.is_running)
            ]

    def _hope(self, standing: _Standing) -> float:
        """What tuning may gain over its default."""
        short, full = map(standing.default_at, self.stops[-2:])
        return _HOPE * max(0, short - full) if math.isfinite(short) else 0

    def _owed(self, first: _Standing) -> float:
        """What the study's default, which is always finished, has yet to be given."""
        default = first.trials[0] if first.trials else TrialHistory(0, {})
        to_go = self.stops[-1] - (default.running_to or default.step)
        return to_go * first.model.charge if default.state == "paused" else 0

    def _default_run(self, standing: _Standing, until: int, left: float) -> Segment | None:
        trial = standing.trials[0] if standing.trials else TrialHistory(0, standing.model.default)
        if trial.state != "paused" or trial.running_to or trial.step >= until:
            return None
        start = trial.step if trial.resumable else 0
        stop = next(stop for stop in self.stops if stop > trial.step)
        stop = int(min(stop, start + left / standing.model.charge + 1e-6))
        is_worth_a_score = stop in self.stops or stop - trial.step >= self.stops[-1] / 10
        return Segment(0, trial.params, start, stop) if stop > trial.step and is_worth_a_score else None

    def _earlier_winners_run(self, standing: _Standing, left: float) -> Segment | None:
        params, short, trials = standing.model.earlier_winner, self.stops[-2], standing.trials
        if params is None or not trials or short * standing.model.charge > left + 1e-6:
            return None
        return None if any(t.params == params for t in trials) else Segment(len(trials), params, 0, short)

    def _finalists(self, standings: list[_Standing], total: float) -> list[_Standing]:
        """The best short run first. The others get a full run while they take half the budget at most."""
        short, full = self.stops[-2:]
        best, *rest = sorted(standings, key=lambda standing: standing.default_at(short))
        finalists, cost = [best], 0 if best is standings[0] else full * standings[0].model.charge
        for standing in (standing for standing in rest if standing is not standings[0]):
            if cost + full * standing.model.charge <= total / 2:
                finalists.append(standing)
                cost += full * standing.model.charge
        return finalists

    def _contenders(self, finalists: list[_Standing]) -> list[_Standing]:
        """The leader, and those that tuning might bring up to it: half of the models at most, or two."""
        full = self.stops[-1]
        ranked = sorted(finalists, key=lambda standing: standing.default_at(full))
        to_beat = ranked[0].default_at(full)

        def has_hope(standing: _Standing) -> bool:
            if not standing.trials or standing.trials[0].state == "failed":
                return False
            value, diverged = standing.default_at(full), standing.trials[0].state == "diverged"
            hope = max(self._hope(standing), self.noise * abs(to_beat))
            return diverged or value - hope <= to_beat

        hopeful = list(filter(has_hope, ranked))[: max(2, math.ceil(len(self.models) / 2))]
        asked = [s for s in ranked if s.model.is_asked_for and s.trials and s not in hopeful]
        return hopeful + asked or [standing for standing in ranked if standing.trials]

    def _tuning(self, standing: _Standing, budget: StepBudget, room: float) -> Segment | None:
        """`room` is in the model's own steps."""
        pause, is_timed = standing.model.pause_cost, budget.pauses_are_charged
        paused = pause * is_timed * sum(len(trial.curve) for trial in standing.trials)
        room = math.floor(room + 1e-6)
        own = StepBudget(standing.spent + paused + room, room, pause, is_timed, budget.workers)
        return standing.model.scheduler.decide(standing.trials, own) if room > 0 else None

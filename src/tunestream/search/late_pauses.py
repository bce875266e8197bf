"""For `keep="best"`: a run that goes to the end also pauses on the way, since any pause may be its best."""

from collections.abc import Sequence
from dataclasses import replace

from tunestream.search.history import Segment, StepBudget, TrialHistory
from tunestream.search.policy import Policy
from tunestream.search.rungs import milestones

_SHARES = (0.35, 0.5, 0.75)


class LatePauses:
    """The policy sees such a run as one segment."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._steps = policy, policy.steps
        stops = {round(share * policy.steps) for share in _SHARES} - {0, *milestones(policy.steps)}
        self._stops = [*sorted(stops), policy.steps]

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        steps, seen, owed = self._steps, list(trials), 0
        for trial in trials:
            reached = trial.running_to or trial.step
            if trial.state == "paused" and trial.resumable and reached in self._stops[:-1]:
                if trial.running_to is None and steps - reached + budget.charged_pause <= budget.left:
                    return self._cut(Segment(trial.number, trial.params, reached, steps), budget)
                if trial.running_to:
                    seen[trial.number], owed = replace(trial, running_to=steps), owed + steps - reached
        segment = self._policy.decide(seen, replace(budget, left=max(0, budget.left - owed)))
        return self._cut(segment, budget) if segment and segment.stop == steps else segment

    def _cut(self, segment: Segment, budget: StepBudget) -> Segment:
        if segment.stop - segment.start + 2 * budget.charged_pause > budget.left:
            return segment
        return replace(segment, stop=next(stop for stop in self._stops if stop > segment.start))

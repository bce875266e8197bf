"""When failed trials mean that the objective itself is broken."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

from tunestream.errors import InputError, TunestreamError
from tunestream.store.database import SegmentResult
from tunestream.store.trial_result import CURVE
from tunestream.tuning.state import StudyState
from tunestream.workers.messages import Outcome

logger = logging.getLogger(__name__)

_ALIKE = 8
"""So many first trials must fail alike. Where half of a space fails, that stops 1 sound study in 256."""


class Failures:
    def __init__(self, state: StudyState) -> None:
        self._state = state
        self._kinds: Counter[str | None] = Counter()
        self._scores: defaultdict[int, dict[int, float]] = defaultdict(dict)

    def refuse_misuse(self, outcome: Outcome) -> None:
        """Once the objective has been seen to work to the end, a slip fails only its own trial."""
        if outcome.misuse and self._state.leader is None:
            raise InputError(outcome.cause)

    def refuse_rising_scores(self, segments: Iterable[SegmentResult], steps: int) -> None:
        """Given the segments that are new to it. A loss may rise early on, or in some trials.

        Where it rose in every finished trial and in nearly all others, and never fell, it is no loss.
        """
        for done in segments:  # With keep="best", a segment's value is the best so far.
            points = done.records.get(CURVE, [(done.stop, done.value)])
            self._scores[done.trial].update((step, value) for step, value in points if value is not None)
        # A loss that is first seen later in its run may be overfitting already.
        seen_early = {n: own for n, own in self._scores.items() if len(own) > 1 and min(own) <= steps / 5}
        curves = {n: [own[step] for step in sorted(own)] for n, own in seen_early.items()}
        fell = sum(min(curve) < curve[0] for curve in curves.values())
        rose = [curve for curve in curves.values() if min(curve) == curve[0] < curve[-1]]
        finished = [curve for n, curve in curves.items() if self._state.trials[n].state == "finished"]
        if finished and all(curve in rose for curve in finished) and len(rose) >= 3 * (fell + 1):
            raise InputError(
                f"The score rises with training, as from {rose[0][0]:.4g} to {rose[0][-1]:.4g}, "
                "and tune() looks for the lowest.\n"
                'If higher is better, pass direction="maximize", and a new folder if you gave one. '
                'If lower is better, pass direction="minimize".'
            )

    def note(self, outcome: Outcome) -> None:
        if outcome.state != "failed":
            return
        self._kinds[outcome.kind] += 1
        if self._kinds[outcome.kind] == 1:
            logger.warning("Trial %d failed, and the study goes on: %s", outcome.trial, outcome.gist)
        if self._kinds[outcome.kind] >= _ALIKE and len(self._kinds) == 1 and self._nothing_worked():
            self._stop(f"The first {self._kinds[outcome.kind]} trials all failed alike", outcome.cause)

    def _nothing_worked(self) -> bool:
        latest = self._state.latest.values()
        return all(
            segment.state == "failed" and not self._state.trials[segment.trial].curve for segment in latest
        )

    def explain_no_winner(self) -> None:
        """For a study that ends without a finished trial."""
        states = self._state.states()
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        failed = [segment for segment in self._state.latest.values() if segment.state == "failed"]
        if failed:
            cause = Counter(segment.cause for segment in failed).most_common(1)[0][0]
            advice = "\n\nThe budget is spent. Mend the cause, then raise the budget or choose a new folder."
            self._stop(f"No trial finished ({counts})", f"{cause}{'' if self._nothing_worked() else advice}")
        advice = (
            "Narrow the ranges, such as the learning rate's" if states["diverged"] else "Raise the budget"
        )
        logger.warning("No trial finished (%s), so there is no best. %s.", counts or "none began", advice)

    def _stop(self, headline: str, cause: str | None) -> None:
        if self._nothing_worked():
            self._state.forget_everything()
        raise TunestreamError(f"{headline}:\n\n{cause}")

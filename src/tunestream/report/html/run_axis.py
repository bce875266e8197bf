"""How far into its run a trial is, in the unit that a reader thinks in."""

from dataclasses import dataclass

from tunestream.report.html.figure import Figure, upright_line
from tunestream.store.result import Result, description_of
from tunestream.store.trial_result import kept_step


@dataclass(frozen=True)
class RunAxis:
    title: str
    per_step: float

    @classmethod
    def of(cls, result: Result) -> "RunAxis":
        if not (described := description_of(result)):
            return cls("step", 1)
        if epoch := described.known_epoch:
            return cls("epochs", described.setup.length / epoch / result.steps)
        return cls("% of a run", 100 / result.steps)

    def at(self, step: float) -> float:
        return round(step * self.per_step, 4)

    def mark_kept(self, result: Result, plot: Figure) -> Figure:
        """Add a line at the winner's kept checkpoint."""
        if result.best and description_of(result):
            x = self.at(kept_step(result.trials[result.best.trial]))
            label = {
                "text": "kept",
                "textposition": "end",
                "textangle": 0,
                "xanchor": "right",
                "yanchor": "top",
            }
            plot["layout"]["shapes"] = [upright_line(x, "--best", "dot") | {"label": label}]
        return plot

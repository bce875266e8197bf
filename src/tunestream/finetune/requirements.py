"""`require` in fine-tuning: limits on a base model's latency and size, and on any metric of the task."""

import time
from statistics import median
from typing import TYPE_CHECKING

from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.search.ranking import Ranking, Requirement, parse_requirements
from tunestream.tasks import metric_of, task_of
from tunestream.train.scores import HeldOut

if TYPE_CHECKING:
    from tunestream.finetune.context import TrainingContext

OF_THE_MODEL = ("latency_ms", "parameters")
"""Training changes neither, once an adapter is merged."""
_TIMED_ROWS = 16


def check_names(study: Study) -> None:
    for rule in parse_requirements(study.require):
        if rule.name not in (known := [*OF_THE_MODEL, metric_of(study).label, *task_of(study).metrics]):
            raise InputError(
                f'require: there is no "{rule.name}". {suggest(rule.name, dict.fromkeys(known))}'
            )


def on_metrics(study: Study) -> tuple[Requirement, ...]:
    return tuple(rule for rule in parse_requirements(study.require) if rule.name not in OF_THE_MODEL)


def on_the_model(study: Study) -> Ranking:
    return Ranking(
        require=tuple(rule for rule in parse_requirements(study.require) if rule.name in OF_THE_MODEL)
    )


def latency_ms(context: "TrainingContext") -> float:
    """The median time to score one validation example, with no adapter."""
    from tunestream.train.outputs import Outputs

    seconds = []
    for example in context.held_out("validation").thinned(0, _TIMED_ROWS).all():
        outputs = Outputs(context.base, HeldOut({"": [example]}, {}), context.micro, None, None, None)
        began = time.perf_counter()
        context.task.statistics(outputs, Metric(name="loss"))
        seconds.append(time.perf_counter() - began)
    return round(1000 * median(seconds), 3)

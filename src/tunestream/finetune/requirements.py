"""`require` in fine-tuning: limits on a base model's latency and size, and on any metric of the task."""

from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.search.ranking import Ranking, Requirement, parse_requirements
from tunestream.tasks import metric_of, task_of

OF_THE_MODEL = ("latency_ms", "parameters")
"""Training changes neither, once an adapter is merged."""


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

"""Which task a study has: the one that it names, or the one that its model and its rows are for."""

import logging
from collections.abc import Sequence

from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks import all_tasks, possible_tasks, task_named, task_of
from tunestream.tasks.task import Task
from tunestream.text.shapes import UnknownShape
from tunestream.text.shapes.advice import listed
from tunestream.text.shapes.fields import columns_of, records_in
from tunestream.train.pretrained import model_kind

logger = logging.getLogger("tunestream")

Sample = tuple[Source, Sequence[Row]]
Tasks = Sequence[type[Task]]


def with_task(study: Study, stored: Description | None = None) -> Study:
    """A study that has begun keeps its task. For a new one, the first source and the first model decide."""
    from tunestream.data.first_rows import first_rows

    wanted, is_named = possible_tasks(study), "task" in study.model_fields_set
    if stored:
        is_same = any(task.name == stored.variant for task in wanted)
        return study.model_copy(update={"task": stored.variant}) if is_same else study
    kind, source = model_kind(study), next((s for s in study.data if s.weight != 0), study.data[0])
    able, sample = [task for task in all_tasks() if kind in task.models], (source, first_rows(source)[0])
    asked = [task for task in able if task in wanted and (is_named or task.family() == "sft")]
    own = [] if is_named else suited_tasks([task for task in able if task.was_trained_for(study)], [sample])
    found = own or [task for task in asked if not sample[1] or not _fault(task, sample)]
    if len(found) > 1:
        found = suited_tasks(found, [sample]) or found
    suited = [] if found else suited_tasks(able, [sample])
    found = found if is_named else found or suited
    if len(found) > 1 and not is_named:
        raise InputError(
            f"The rows of {source.name} could be for {' or for '.join(task.title for task in found)}.\n"
            f"Choose with {_flags(found)}."
        )
    if found and found[0].name != study.task and found[0].family() != "sft":
        logger.info(f"The model and the rows fit {found[0].title}, so the task is {found[0].name}.")
    task = found[0] if found else _refuse(study, able, asked, suited, sample)
    return study.model_copy(update={"task": task.name})


def _refuse(study: Study, able: Tasks, asked: Tasks, suited: Tasks, sample: Sample) -> type[Task]:
    """Where nothing else would fit, it gives the task that was meant, since reading names the cause best."""
    (source, rows), images, is_named = sample, task_named("images"), "task" in study.model_fields_set
    if suited:
        fault = _fault(asked[0], sample) if asked else _wrong_model(study, task_named(study.task))
        raise InputError(f"{fault}\nThese rows fit {_flags(suited)}.")
    if images not in able and suited_tasks([images], [sample]):
        raise InputError(f"{_wrong_model(study, images)}\nTry {images.suggested_model}.")
    if asked or (len(able) == 1 and not is_named):
        return (asked or able)[0]
    if is_named:
        fault = _wrong_model(study, task_named(study.task))
    elif not rows:
        fault = (
            f"{source.name} is empty, or its first rows can't be read, so they don't show the model's task."
        )
    else:
        fault = (
            f'model: "{study.model}" is an encoder, which writes no text, and none of its tasks fits the '
            f"columns {listed(columns_of(records_in(rows)).names)} of {source.name}.\n"
            'Name them, as in: --text "{COLUMN}" --label "{COLUMN}"'
        )
    raise InputError(f"{fault}\nIt can do {_flags(able)}.")


def suited_tasks(tasks: Tasks, samples: Sequence[Sample]) -> list[type[Task]]:
    return [task for task in tasks if all(not _fault(task, s) and task.suits(*s) for s in samples)]


def check_model(study: Study) -> None:
    if (kind := model_kind(study)) not in (task := task_of(study)).models:
        able = [each for each in all_tasks() if kind in each.models]
        raise InputError(f"{_wrong_model(study, task)}\nIt can do {_flags(able)}.")


def _fault(task: type[Task], sample: Sample) -> UnknownShape | None:
    try:
        task.shape(*sample)
    except UnknownShape as unknown:
        return unknown
    return None


def _wrong_model(study: Study, task: type[Task]) -> str:
    kind, *needed = (f"{'a' if k == 'decoder' else 'an'} {k}" for k in (model_kind(study), *task.models))
    return f'model: "{study.model}" is {kind}, and {task.title} takes {" or ".join(needed)}.'


def _flags(tasks: Tasks) -> str:
    return " or ".join(dict.fromkeys(f"--task {task.family()}" for task in tasks))

"""`chat`: a study's model, answering one message at a time."""

import logging
from dataclasses import replace

from tunestream import wording
from tunestream.export.prompts import prompts_of
from tunestream.inference.stored_study import StoredStudy
from tunestream.tasks.task import Session


def open_session(study: StoredStudy, system: str | None = None, history: bool | None = None) -> Session:
    """`history` says whether earlier turns count. By default they do, if the model has seen conversations."""
    prompts, left = prompts_of(study.result, study.described)
    if system is not None and "system" in study.task.saved_keys:
        prompts = replace(prompts, system=system)
        left.pop("system", None)
    notes = [f"Loading the model of {study.name}."]
    notes += [f'Each message is put into "{prompts.filled("{message}")}".'] * any(prompts.pieces)
    notes += [f'The system prompt is "{prompts.system}".'] * bool(prompts.system)
    notes += [f"The study's {key} is not added, since a message alone can't fill it." for key in left]
    logging.getLogger("tunestream").info("\n".join(map(wording.printable, notes)))
    task = study.task(study.load_best(), study.encoder(), study.facts)
    return task.session(study.described, prompts, history)

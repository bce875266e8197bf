"""`chat`: a study's model, answering one message at a time."""

from dataclasses import replace

from tunestream import wording
from tunestream.export.prompts import prompts_of
from tunestream.inference.stored_study import StoredStudy
from tunestream.tasks.task import Session


def open_session(
    study: StoredStudy, system: str | None = None, history: bool | None = None
) -> tuple[Session, list[str]]:
    """The session, and notes on what it adds to each message and what it can't.

    `history` says whether earlier turns count. By default they do, if the model has seen conversations.
    """
    prompts, left = prompts_of(study.result, study.described)
    if system is not None and "system" in study.task.saved_keys:
        prompts = replace(prompts, system=system)
        left.pop("system", None)
    template = "{message}".join(prompts.pieces)
    notes = [f'Each message is put into the study\'s template, "{template}".'] if any(prompts.pieces) else []
    notes += [
        f"The study's {key} is not added, since a message alone can't fill it: {wording.listed(texts)}"
        for key, texts in left.items()
    ]
    notes += [f'The system prompt is "{prompts.system}".'] if prompts.system else []
    task = study.task(study.load_best(), study.encoder(), study.facts)
    return task.session(study.described, prompts, history), notes

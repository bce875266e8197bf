"""For `eval` and `compare`: a folder or a Hub id that is no study, and is scored as if it were one."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tunestream import wording
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.finetune.context import TrainingContext
from tunestream.inference.reading import StudyReader, examples_of, read_rows
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.records import Description, Setup
from tunestream.tasks import metric_of, task_named
from tunestream.tasks.choice import with_task
from tunestream.train.pretrained import load_config, model_kind

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel


class AnyModel(StoredStudy):
    """It takes its task, metric, templates and holdout from the study that it is compared with, if any."""

    is_study = False
    base_settings: Study

    def __init__(
        self, name: str, sources: Sequence[Source], like: StoredStudy | None, task: str | None, trust: bool
    ) -> None:
        self.name, self.is_trusted, self.path = wording.printable(name), trust, Path(name)
        self.best = self.path
        self.base_name = os.path.abspath(name) if os.path.isdir(name) else name
        given = like.described.study if like else {}
        data = [*(sources or map(Source.parse, given.get("test") or given["data"]))]
        task = like.task.family() if like else task
        keys: dict[str, Any] = {key: given[key] for key in ("device", "reward") if key in given}
        keys |= {"task": task} if task else {}
        study = Study.parse(keys | {"model": self.base_name, "data": data, "trust_remote_code": trust})
        try:
            is_alike = like and model_kind(study) in like.task.models
            dtype = str(load_config(study).dtype or "float32").removeprefix("torch.")
        except InputError as error:
            raise InputError(f"{self.name} is no study's folder. {error}") from None
        study = study.model_copy(update={"task": like.task.name}) if like and is_alike else with_task(study)
        self.task, self.base_settings = task_named(study.task), study
        self.metric, self.held_out = (like.metric, like.held_out) if like else (metric_of(study), {})
        self.context_class = like.context_class if like else TrainingContext
        self.setup = Setup.model_construct(max_length=self.task.max_length(study), dtype=dtype, device="auto")
        self.described = like.described if like else Description.model_construct(study={}, sources=[])
        self.facts = self.task.survey(study, self._as_corpus(data))

    def _as_corpus(self, sources: Sequence[Source]) -> Any:
        """What a `survey` asks of one, with no holdout. Nothing is read unless it asks."""
        reader, shapes = StudyReader(self, self.task, self.setup.max_length), list[str]()

        def read(given: Source) -> list[Any]:
            with closing(reader.open(given)) as source:
                shapes.append(source.shape)
                return examples_of(read_rows(source, most_bytes=64 << 20))

        examples = cache(lambda: [example for given in sources for example in read(given)])
        return SimpleNamespace(
            sample=examples,
            every_example=examples,
            labels=lambda: sorted({example.label for example in examples()}),
            plan=lambda: {"text_pairs": " paired with " in str(shapes)},
            held_out=lambda split: {"": examples()},
        )

    @cached_property
    def processor(self) -> Any:
        """Alone, an export keeps the prompts that its chat template adds."""
        processor = self.task.processor(self.base_settings)
        if not self.described.sources and (file := self.path / "chat_template.jinja").is_file():
            processor.chat_template = file.read_text(encoding="utf-8")
        return processor

    def load_best(self) -> "BaseModel":
        if (model := self._load(self.base_settings, self.setup.dtype)).new_head:
            raise InputError(
                f"{self.name} has no head for {self.task.title} with these labels, so it would only guess.\n"
                "Tune it with `tunestream run`, or label the rows with the names of its own classes."
            )
        return model

    load_base = load_best


def opened(
    names: Sequence[str], sources: Sequence[Source], task: str | None, trust: bool
) -> list[StoredStudy]:
    """Each name is a study's folder, a model's, or a Hub id."""
    names = [os.path.expanduser(name) for name in names]
    found = {
        name: StoredStudy(Path(name), trust_remote_code=trust) for name in names if not _is_model(Path(name))
    }
    if not found and not sources:
        raise InputError("Only a study has test rows. Give the data to score on, as in --data test.jsonl")
    for like in found.values():
        like.check_functions()
    for name in names:
        if name not in found:
            found[name] = AnyModel(name, sources, next(iter(found.values()), None), task, trust)
    return [found[name] for name in names]


def _is_model(path: Path) -> bool:
    if path.exists():
        is_best = path.absolute().name == "best" and (path.absolute().parent / "study.db").is_file()
        return not is_best and any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path.as_posix())) and not Path(path.parts[0]).exists()

"""A fine-tuning study as its folder holds it. Opening one needs neither its data nor a model."""

import json
import logging
import os
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream import migrations, wording
from tunestream.config.functions import load_function
from tunestream.config.known_functions import unknown_functions
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.export.model import best_folder, check_trust
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.identity import model_identity
from tunestream.finetune.model_folder import database_of
from tunestream.store.database import Database
from tunestream.store.facts import StudyFacts
from tunestream.store.models import MODEL
from tunestream.store.result import description_of, load
from tunestream.tasks import task_named
from tunestream.tasks.task import Task

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel

logger = logging.getLogger("tunestream")

MOVED = "If the project has moved, run the study's command again in its new place, which trains nothing."


class StoredStudy:
    def __init__(self, folder: Path, *, trust_remote_code: bool = False, trial: int | None = None) -> None:
        """With a `trial`, the study needn't be finished, and of several base models it is that trial's."""
        is_best = folder.absolute().name == "best" and (folder.absolute().parent / "study.db").is_file()
        self.result = result = load(folder.absolute().parent if is_best else folder)
        assert result.path
        self.path, self.is_trusted, self._is_of_a_trial = result.path, trust_remote_code, trial is not None
        self.name = wording.printable(wording.short_path(result.path))
        self.best = (
            result.path / "best" if self._is_of_a_trial and description_of(result) else best_folder(result)
        )
        params = next((found.params for found in result.trials if found.number == trial), {})
        with closing(Database(result.path / "study.db")) as stored, closing(stored.copy_in_memory()) as whole:
            migrations.upgrade(whole)
            self.context_class = migrations.context_class(whole)
            database = database_of(whole, params.get(MODEL))
            facts, own = StudyFacts(database), FineTuningFacts(database)
            described, self.identity = facts.description, facts.identity
            self.splits: dict[str, Any] = own.splits or {}
            self.priors, self.facts = own.plan.priors if own.plan else {}, own.task or {}
        assert described
        self.described, self.setup, self.task = described, described.setup, task_named(described.task)

    def check_functions(self) -> None:
        """Before its data is read or its metric is used. A folder that one was sent may name any code."""
        named = self.described.study | {"metric": self.metric.name}
        if not self.is_trusted and (unknown := unknown_functions(named)):
            raise InputError(
                f"{self.name} would run {wording.printable(wording.listed(unknown))}, which no study of "
                "yours has run as it is now.\nIf you trust that code, add --trust-remote-code."
            )

    @property
    def metric(self) -> Metric:
        return Metric.parse(self.described.study.get("metric") or self.described.metric)

    @property
    def base_name(self) -> str:
        """The model or adapter that training began from."""
        return self.setup.adapter or self._adapters_base or self.setup.model

    @cached_property
    def _adapters_base(self) -> str | None:
        """The model that the adapter in best/ names, where a user may have corrected the path."""
        file = self.best / "adapter_config.json"
        if self._is_of_a_trial or not file.is_file():
            return None
        return str(json.loads(file.read_bytes())["base_model_name_or_path"])

    def sources(self, *roles: str) -> list[dict[str, Any]]:
        """As the study file gave them. One that was an object in Python has no path."""
        given = (source for role in roles for source in self.described.study.get(role, ()))
        return [source for source in given if source.get("weight") != 0]

    def _settings(self, model: str, revision: str | None, **train: Any) -> Study:
        """For loading `model` as the study loaded its own, on this machine's device."""
        check_trust(self.described, self.is_trusted)
        given = self.described.study
        return Study.parse(
            {key: given[key] for key in ("trust_remote_code", "seed") if key in given}
            | {"model": model, "revision": revision, "task": self.task.name, "data": "unread"}
            | {"device": "cpu" if given.get("device") == "cpu" else "auto"}
            | {"train": {"max_length": self.setup.max_length, **train}}
        )

    def base_settings(self, method: str, lora_targets: list[str] | None = None) -> Study | None:
        """None where the base model was in a folder that is gone."""
        name = self.base_name
        if _is_gone(name):
            return None
        commit = self.identity.get("model", {}).get("commit") if self.setup.adapter else self.setup.revision
        return self._settings(name, commit, method=method, lora_targets=lora_targets)

    @cached_property
    def _base_settings(self) -> Study | None:
        study = self.base_settings("qlora" if self.setup.method == "qlora" else "lora")
        files = self.identity.get("model", {}).get("files")
        if study and files and files != model_identity(study, None)["model"].get("files"):
            logger.warning(f"The base model in {study.model} has changed since {self.name} was trained.")
        return study

    @property
    def _best_settings(self) -> Study:
        if (base := self._adapters_base) and _is_gone(base):
            raise InputError(f"The base model of {self.name} is no longer in {base}. Put it back.\n{MOVED}")
        return self._settings(str(self.best), None, method=self.setup.method if base else "lora")

    @cached_property
    def processor(self) -> Any:
        """The tokenizer of training. The one in best/ may have another EOS, for servers to stop at."""
        study, saved = self._base_settings or self._best_settings, self.best / "chat_template.jinja"
        template = self.described.study.get("chat_template")
        template = str(saved) if template and saved.is_file() else template
        return self.task.processor(study.model_copy(update={"chat_template": template}))

    def encoder(self, task: type[Task] | None = None, max_length: int | None = None) -> Any:
        """By default for its own task and length."""
        max_length, group_of = max_length or self.setup.max_length, self.context_class.group_of
        return (task or self.task).scoring_encoder(self.processor, max_length, group_of)

    def load_base(self) -> "BaseModel | None":
        if not (study := self._base_settings):
            logger.warning(f"The base model is no longer in {self.base_name}, so it is not scored. {MOVED}")
            return None
        return self._load(study)

    def load_best(self) -> "BaseModel":
        """A whole model is stored in float32, and 16 bits would round its update away."""
        return self._load(self._best_settings, exact=not self._adapters_base)

    def _load(self, study: Study, *, exact: bool = False) -> "BaseModel":
        from tunestream.train.device import choose_device
        from tunestream.train.targets import is_quantised

        setup = self.setup
        was_on_gpu = choose_device(study.device).type == "cpu" and setup.device != "cpu"
        dtype = "float32" if was_on_gpu or exact else setup.dtype
        model = self.task.load_model(study, self.facts, dtype)
        # Elsewhere merging would round.
        if dtype == "float32" and not any(map(is_quantised, model.targets.values())):
            model.merge_given()
        return model

    def usable_metric(self) -> list[str]:
        """The name of its own, unless that is a function which can't be had."""
        try:
            return [self.metric_named(self.metric.label).label]
        except InputError as error:
            logger.warning(f"The metric of {self.name} is left out. {str(error).splitlines()[0]}")
            return []

    def metric_named(self, name: str) -> Metric:
        """With its direction. The study's own keeps its pattern, and lends the others its answers' length."""
        own, metric = self.metric, Metric.parse(name)
        if name == own.label or metric.name == own.name:
            metric = own
        elif metric.generates:
            metric = metric.model_copy(update={"max_new_tokens": own.max_new_tokens})
        if metric.is_custom:
            load_function(metric.name)
        elif metric.label not in self.task.metrics:
            advice = suggest(metric.label, self.task.metrics)
            raise InputError(f'--metric: {self.task.name} has no metric "{name}". {advice}')
        return metric.model_copy(update={"direction": self.task.formula(metric).direction})


def _is_gone(model: str) -> bool:
    return os.path.isabs(model) and not os.path.isdir(model)

"""A fine-tuning study as its folder holds it. Opening one needs neither its data nor a model."""

import logging
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream import migrations, wording
from tunestream.config.functions import load_function
from tunestream.config.known_functions import unknown_functions
from tunestream.config.models import candidate_name
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.export.model import best_folder, check_trust, missing_base
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.identity import model_identity
from tunestream.finetune.model_folder import database_of
from tunestream.store.database import Database
from tunestream.store.facts import StudyFacts
from tunestream.store.result import description_of, load
from tunestream.tasks import task_named

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel

logger = logging.getLogger("tunestream")


class StoredStudy:
    is_study = True

    def __init__(self, folder: Path, *, trust_remote_code: bool = False, trial: int | None = None) -> None:
        """With a `trial`, the study needn't be finished, and of several base models it is that trial's."""
        is_best = folder.absolute().name == "best" and (folder.absolute().parent / "study.db").is_file()
        self.result = result = load(folder.absolute().parent if is_best else folder)
        assert result.path
        self.path, self.is_trusted = result.path, trust_remote_code
        self.name = wording.printable(wording.short_path(self.path))
        is_of_a_trial = trial is not None and description_of(result)
        self.best = self.path / "best" if is_of_a_trial else best_folder(result)
        params = next((found.params for found in result.trials if found.number == trial), {})
        with closing(Database(self.path / "study.db")) as stored, closing(stored.copy_in_memory()) as whole:
            migrations.upgrade(whole)
            self.context_class = migrations.context_class(whole)
            database = database_of(whole, candidate_name(params))
            facts, own = StudyFacts(database), FineTuningFacts(database)
            described, self.identity = facts.description, facts.identity
            self.held_out: dict[str, list[int]] = (own.splits or {}).get("held_out", {})
            self.priors, self.facts = own.plan.priors if own.plan else {}, own.task or {}
        assert described
        self.described, self.setup, self.task = described, described.setup, task_named(described.variant)
        self.metric = Metric.parse(described.study.get("metric") or described.metric)
        self.base_name = self.setup.adapter or self.setup.model
        """The model or adapter that training began from."""

    def check_functions(self) -> None:
        """Call it before data is read or a metric is used: a folder that one was sent may name any code."""
        named = self.described.study | {"metric": self.metric.name}
        if not self.is_trusted and (unknown := unknown_functions(named)):
            raise InputError(
                f"{self.name} would run {wording.printable(wording.listed(unknown))}, which no study of "
                "yours has run as it is now.\nIf you trust that code, add --trust-remote-code."
            )

    def sources(self, *roles: str) -> list[dict[str, Any]]:
        """As the study file gave them. One that was an object in Python has no path."""
        given = (source for role in roles for source in self.described.study.get(role, ()))
        return [source for source in given if source.get("weight") != 0]

    def metric_named(self, name: str) -> Metric:
        """With its direction. The study's own keeps its pattern, and lends the others its answers' length."""
        metric = Metric.parse(name)
        if name == self.metric.label or metric.name == self.metric.name:
            metric = self.metric
        elif metric.generates:
            metric = metric.model_copy(update={"max_new_tokens": self.metric.max_new_tokens})
        if metric.is_custom:
            load_function(metric.name)
        elif metric.label not in {
            *self.task.metrics,
            *self.task.general().metrics,
            *self.task.reported_metrics(self.facts),
        }:
            advice = suggest(metric.label, self.task.metrics)
            raise InputError(f'--metric: {self.task.name} has no metric "{name}". {advice}')
        return metric.model_copy(update={"direction": self.task.formula(metric).direction})

    def _settings(self, model: str, revision: str | None, *, quantised: bool) -> Study:
        """The settings that load `model` as the study loaded its own, on this machine's device."""
        check_trust(self.described, self.is_trusted)
        given = self.described.study
        return Study.parse(
            {key: given[key] for key in ("trust_remote_code", "seed", "reward") if key in given}
            | {"model": model, "revision": revision, "task": self.task.name, "data": "unread"}
            | {"device": "cpu" if given.get("device") == "cpu" else "auto"}
            | {"train": {"max_length": self.setup.max_length, "method": "qlora" if quantised else "lora"}}
        )

    @cached_property
    def base_settings(self) -> Study | None:
        """None where the base model was in a folder that is gone."""
        if missing_base(self.base_name):
            return None
        known = self.identity.get("model", {})
        commit = known.get("commit") if self.setup.adapter else self.setup.revision
        study = self._settings(self.base_name, commit, quantised=self.setup.method == "qlora")
        if known.get("files") and known["files"] != model_identity(study, None)["model"].get("files"):
            logger.warning(f"The base model in {study.model} has changed since {self.name} was trained.")
        return study

    @property
    def _best_settings(self) -> Study:
        is_adapter = self.task.saves_adapter(self.described)
        if is_adapter and (fault := missing_base(self.setup.model)):
            raise InputError(fault)
        return self._settings(str(self.best), None, quantised=is_adapter and self.setup.method == "qlora")

    @cached_property
    def processor(self) -> Any:
        """The tokenizer of training. The one in best/ may have another EOS, for servers to stop at."""
        study, saved = self.base_settings or self._best_settings, self.best / "chat_template.jinja"
        template = self.described.study.get("chat_template")
        template = str(saved) if template and saved.is_file() else template
        return self.task.processor(study.model_copy(update={"chat_template": template}))

    def encoder(self) -> Any:
        return self.task.encoder(self.processor, self.setup.max_length, self.context_class.group_of)

    def prediction_encoder(self) -> Any:
        return self.task.prediction_encoder(self.base_settings or self._best_settings, self.processor)

    def load_base(self) -> "BaseModel | None":
        if not self.base_settings:
            logger.warning(f"The base model is not scored. {missing_base(self.base_name)}")
            return None
        return self._load(self.base_settings, self.setup.dtype)

    def load_best(self) -> "BaseModel":
        """A whole model is stored in float32, and 16 bits would round its update away."""
        is_adapter = self.task.saves_adapter(self.described)
        return self._load(self._best_settings, self.setup.dtype if is_adapter else "float32")

    def load_merged(self, folder: Path) -> "BaseModel":
        return self._load(self._settings(str(folder), None, quantised=False), "float32")

    def _load(self, study: Study, dtype: str) -> "BaseModel":
        from tunestream.train.device import choose_device
        from tunestream.train.targets import is_quantised

        if choose_device(study.device).type == "cpu" and self.setup.device != "cpu":
            dtype = "float32"
        model = self.task.load_model(study, self.facts, dtype)
        if dtype == "float32" and not any(map(is_quantised, model.targets.values())):
            model.merge_given()  # A merged model is faster. In another type, merging would round.
        return model

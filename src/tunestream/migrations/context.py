"""A stored study of fine-tuning goes on as it began."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.labels import listed
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.migrations.changed_rows import changed_since_release
from tunestream.migrations.corpus import EarlyFormat1Corpus, Format1Corpus, exact_group_of
from tunestream.migrations.tasks import as_in_format_1
from tunestream.store.records import Description
from tunestream.tasks.task import Facts, Task
from tunestream.urls import redact

if TYPE_CHECKING:
    from tunestream.train.weights import Weights

_ROLES = ("data", "validation", "test")
_GUESSED = ("encoding", "sheet", "field", "format")
_RENAMED = {"sep": "delimiter", "column_names": "names"}


class Format1Context(TrainingContext):
    corpus_class = Format1Corpus
    group_of = staticmethod(exact_group_of)

    @classmethod
    def completed(cls, study: Study, stored: Description | None) -> Study:
        """Its given sets inherit no templates."""
        return study

    @classmethod
    def identity(cls, study: Study, stored: dict[str, Any]) -> dict[str, Any]:
        """To name what it guessed, or to rename an option as the changelog says, doesn't change the study."""
        identity = super().identity(study, stored)
        for now, was in ((identity[role], stored.get(role, {})) for role in _ROLES):
            for name, source in now.items():
                before = was.get(name, {}).get("load", {})
                load = {
                    _RENAMED[key] if _RENAMED.get(key) in before else key: value
                    for key, value in source.pop("load", {}).items()
                    if key in before or key not in _GUESSED
                }
                source |= {"load": load} if load or "load" in was.get(name, {}) else {}
        return identity

    @classmethod
    def task_of(cls, study: Study) -> type[Task]:
        return as_in_format_1(super().task_of(study))

    def trained_groups(self, params: Mapping[str, Any], tokens: int, seed: int) -> None:
        """Its groups are not those of later studies, so its data is searched instead."""


class EarlyFormat1Context(Format1Context):
    corpus_class = EarlyFormat1Corpus
    guess = None
    """It compared with the random head."""

    @classmethod
    def completed(cls, study: Study, stored: Description | None) -> Study:
        """It left some queries in a source's name, by which it knows that source."""

        def named(sources: list[Source], before: list[dict[str, Any]]) -> list[Source]:
            names = {redact(old["path"]): old["name"] for old in before if "://" in old.get("path", "")}
            odd = {url: name for url, name in names.items() if name not in url}
            return [
                source.model_copy(update={"name": odd.get(url, source.name)})
                if source.name in url
                else source
                for source in sources
                for url in [redact(source.path or "")]
            ]

        if stored is None:
            return study
        roles: dict[str, Any] = {
            role: named(getattr(study, role), stored.study.get(role, [])) for role in _ROLES
        }
        if study.guard and (guard := stored.study.get("guard")):
            roles["guard"] = study.guard.model_copy(update={"data": named(study.guard.data, guard["data"])})
        return study.model_copy(update=roles)

    @staticmethod
    def upgraded(state: dict[str, Any], weights: "Weights") -> dict[str, Any]:
        from tunestream.migrations.flat_checkpoints import with_names

        return with_names(state, weights)

    def guard_limits(self, untrained: Assessment) -> dict[str, float]:
        """Its segments recorded the guard's loss, and not how far that had risen."""
        return {"guard": untrained["guard"] + self.study.guard.tolerance} if self.study.guard else {}

    @property
    def task_facts(self) -> Facts:
        """It kept any head of the right size, and sorted the classes."""
        facts = super().task_facts
        kept = self.task_type.survey(self.study, self.corpus).get("classes", [])
        if len(kept) == len(facts.get("labels", ())) and kept != facts.get("labels", []):
            change = f"its classes keep their order, {listed(kept)}, where they were sorted"
            raise changed_since_release("the model's head is now used in another way", [change], self.folder)
        return facts

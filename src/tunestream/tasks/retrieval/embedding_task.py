"""What the tasks of an embedding model share, whatever their rows."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunestream.config.defaults import Scale, learning_rates
from tunestream.config.study import Study
from tunestream.store.records import Description
from tunestream.tasks.retrieval.rows import PairTask, UnscoredTexts, by_row
from tunestream.tasks.task import Facts, Graph, library_code
from tunestream.train.pretrained import explained, without_adapter

if TYPE_CHECKING:
    from tunestream.tasks.retrieval.embedder import Embedder
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights


class EmbeddingTask(PairTask):
    suggested_model = "sentence-transformers/all-MiniLM-L6-v2"
    pipeline, library = "sentence-similarity", "sentence-transformers"
    unscored = UnscoredTexts
    roles: ClassVar[tuple[str | None, ...]] = "query", "document"
    export_format = "onnx"
    base: Embedder

    @classmethod
    def max_length(cls, study: Study) -> int:
        """Unless it is given, no more than the model was made for."""
        most = super().max_length(study)
        own = _settings(study, "sentence_bert_config.json").get("max_seq_length")
        own = own or _settings(study, "tokenizer_config.json").get("model_max_length") or most
        return study.train.max_length or min(most, int(own))

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        return any("Pooling" in module["type"] for module in _settings(study, "modules.json"))

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Embedder:
        from tunestream.tasks.retrieval.embedder import Embedder

        return Embedder(study, dtype, cls.max_length(study))

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """A batch's other examples are part of each one's loss, so it stays large in a short run."""
        size = scale.batch_size or (32 if scale.examples > 1000 else 16)
        return super().default_space(scale := replace(scale, batch_size=size)) | {
            "learning_rate": learning_rates(scale, 3 if scale.method == "full" else 1 / 3),
            "batch_size": {"choices": sorted({size, 16, 32, 64, 128, 256}), "prior": size},
        }

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        """The similarity of a pair, and the vector of a lone text."""
        queries, passages = ([e.values[key] for e in outputs.examples] for key in ("queries", "passages"))
        texts = ([text for each in side for text in each] for side in (queries, passages))
        sides = [side for side in zip(texts, self.roles, strict=True) if side[0]]
        found = outputs.once("vectors", lambda _: self.base.embed(sides, outputs.micro))
        if len(found) == 1:
            return by_row(outputs.examples, found[0].tolist())
        owners = [index for index, each in enumerate(passages) for _ in each]
        return by_row(outputs.examples, (found[0][owners] * found[1]).sum(1).tolist())

    def save(self, weights: Weights, folder: Path) -> None:
        self.base.save(weights, folder)

    def graph(self) -> Graph:
        return self.base.graph()

    def stand_in(self, runtime: Any) -> None:
        self.base.runtime = runtime

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        return library_code("SentenceTransformer", described, folder)


def _settings(study: Study, name: str) -> Any:
    """One of the model's JSON files, or nothing where it has none."""
    from transformers.utils.hub import cached_file

    study = without_adapter(study)
    with explained(study.model):
        file = cached_file(
            study.model, name, revision=study.revision, _raise_exceptions_for_missing_entries=False
        )
        return json.loads(Path(file).read_bytes()) if file else {}

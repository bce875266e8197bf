"""Supervised fine-tuning: predict each trained token."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tunestream.config.defaults import OUTPUT_LAYER_RATE
from tunestream.config.hyperparameters import Hyperparameters, Scale
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.language import decoding, special_tokens
from tunestream.tasks.language.answer_metrics import ANSWER_FORMULAS, AnswerFormula
from tunestream.tasks.language.json_fields import field_shares
from tunestream.tasks.language.loading import adapter_code, language_model_class
from tunestream.tasks.task import Critic, Facts, Part, Session
from tunestream.tasks.text_task import TextTask
from tunestream.text.examples import Example, ExampleKind, Tokens
from tunestream.train.pretrained import ModelKind, load_config
from tunestream.train.scores import Array, Formula
from tunestream.train.served_template import Prompts

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.tasks.language.model import LanguageModel
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights


class Supervised(TextTask):
    name, title = "sft", "supervised fine-tuning"
    reads = ExampleKind.COMPLETION
    models: ClassVar[tuple[ModelKind, ...]] = ("decoder",)
    metrics: ClassVar[Mapping[str, Formula]] = {
        "loss": Formula("minimize"),
        "perplexity": Formula("minimize", finish=np.exp),
        "bits_per_byte": Formula("minimize"),
        "token_accuracy": Formula("maximize"),
        **ANSWER_FORMULAS,
    }
    suggested_model, pipeline = "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"
    input_key, saved_keys = "prompt", ("system", "prompt")
    stand_ins: ClassVar[Mapping[str, Any]] = {"completion": "A"}
    generates = takes_guard = True
    export_format: ClassVar[str | None] = "gguf"
    base: LanguageModel

    @classmethod
    def prompt_length(cls, study: Study) -> int:
        """A decoder takes longer prompts than it was trained on. An encoder's are cut as in training."""
        config, trained = load_config(study), cls.max_length(study)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        return trained if config.is_encoder_decoder else min(positions or 2**30, 8 * max(trained, 1024))

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[Example], metric: Metric) -> None:
        if metric.generates and any(decoding.is_plain_text(example.tokens) for example in examples):
            raise InputError(
                f"metric: {metric.label} scores answers to prompts, but {name} is read as plain text.\n"
                "Name its columns with --prompt and --completion, score other data, or use the metric loss."
            )

    @classmethod
    def texts(cls, encoder: Any, example: Example) -> dict[str, str]:
        return decoding.prompt_and_reference(encoder.tokenizer, example.tokens)

    @classmethod
    def as_json(cls, encoder: Any, example: Example) -> dict[str, Any]:
        return decoding.as_json(encoder.tokenizer, example.tokens)

    @classmethod
    def as_parts(cls, encoder: Any, example: Example) -> list[Part]:
        return [("", decoding.stretches(encoder.tokenizer, example.tokens))]

    @classmethod
    def notes(cls, encoder: Any) -> dict[str, str]:
        plain = "the model has none, so a plain one is used and saved with the result"
        return {"template": plain} if encoder.has_plain_template else {}

    @classmethod
    def lengths(cls, example: Example) -> list[tuple[int, int]]:
        return [(len(side), int(side.trained.sum())) for side in (example.tokens, example.rejected) if side]

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> LanguageModel:
        from tunestream.tasks.language.model import LanguageModel

        model = LanguageModel(study, dtype, text_only=facts.get("text_only", False))
        model.train_rows_of(facts.get("trained_tokens", ()))
        return model

    def prepare(self, sample: Callable[[], list[Example]]) -> None:
        examples = sample()
        self.facts["ends_turns"] = special_tokens.ends_turns(self._encoder, examples)
        if "trained_tokens" not in self.facts and self.base.method != "full":
            is_adapted = self.base.output_layer.keys() & self.base.targets.keys()
            new = [] if is_adapted else special_tokens.untrained_tokens(self.base, self._encoder, examples)
            self.facts["trained_tokens"] = sorted(
                {*new, *(self.base.given.tokens if self.base.given else ())}
            )
            self.base.train_rows_of(self.facts["trained_tokens"])

    @property
    def _stops(self) -> list[int]:
        return special_tokens.ending_tokens(self._encoder) if self.facts.get("ends_turns") else []

    def setup(self) -> dict[str, Any]:
        return {"stop_tokens": self.base.wider_stops(self._stops)}

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """A tied output layer gained nothing from an adapter, which peft would merge into the embeddings."""
        rates = {"choices": [0.0, OUTPUT_LAYER_RATE], "prior": 0.0} if scale.has_own_output_layer else 0.0
        return super().default_space(scale) | ({} if scale.method == "full" else {"output_layer_rate": rates})

    def critic(self, sample: Sequence[Example], micro: MicroBatching) -> Critic | None:
        from tunestream.tasks.critics import of_answers

        return of_answers(sample, self.base, micro)

    def terms(self, examples: Sequence[Example]) -> int:
        return sum(trained_counts([example.tokens for example in examples]))

    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        return -self.base.log_probabilities([example.tokens for example in examples]).sum()

    @classmethod
    def reported_metrics(cls, facts: Facts) -> list[str]:
        """Each would take a pass of its own."""
        return []

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        if isinstance(formula := self.formula(metric), AnswerFormula):
            return formula.statistics(metric, outputs.examples, self.predictions(outputs))
        counts = outputs.of(self.token_accuracy if metric.name == "token_accuracy" else self.loss)
        if metric.name != "bits_per_byte":
            return counts
        sizes = decoding.trained_bytes(self._encoder.tokenizer, [e.tokens for e in outputs.examples])
        return np.column_stack([counts[:, 0] / math.log(2), sizes])

    def by_field(self, outputs: Outputs, metric: Metric) -> dict[str, float]:
        return field_shares(metric, self.predictions(outputs)) if metric.name == "json_fields" else {}

    def loss(self, examples: Sequence[Example]) -> Array:
        sequences = [example.tokens for example in examples]
        return _sums_and_sizes(-self.base.log_probabilities(sequences), sequences)

    def token_accuracy(self, examples: Sequence[Example]) -> Array:
        sequences = [example.tokens for example in examples]
        return _sums_and_sizes(self.base.hits(sequences), sequences)

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        from tunestream.tasks.language.generation import answers

        found = answers(self.base, self._encoder.tokenizer, outputs, self._stops)
        return [{"answer": each.text, "cut": each.is_cut} for each in found]

    def session(self, described: Description, prompts: Prompts, history: bool | None) -> Session:
        from tunestream.tasks.language.conversation import Conversation

        return Conversation(self.base, self._encoder, described, prompts, history)

    def save(self, weights: Weights, folder: Path) -> None:
        self.base.save(weights, self._encoder.tokenizer, folder, self._stops)

    def stand_in(self, runtime: Any) -> None:
        methods = {name: getattr(runtime, name) for name in ("log_probabilities", "hits", "generate")}
        vars(self.base).update(methods, head=None)  # Without a head, all answers come from `generate`.

    @classmethod
    def auto_class(cls, described: Description) -> str:
        return language_model_class(described.setup.multimodal)

    @classmethod
    def saves_adapter(cls, described: Description) -> bool:
        return described.setup.method != "full"

    @classmethod
    def loading_code(
        cls, described: Description, folder: str, *, merged: bool = False, base: str | None = None
    ) -> str:
        if cls.saves_adapter(described) and not merged:
            return adapter_code(cls.auto_class(described), described, folder, base)
        return super().loading_code(described, folder)


def trained_counts(sequences: Sequence[Tokens]) -> list[int]:
    return [int(np.count_nonzero(tokens.trained[1:])) for tokens in sequences]


def _sums_and_sizes(values_T: Tensor, sequences: Sequence[Tokens]) -> Array:
    sizes = trained_counts(sequences)
    sums = np.add.reduceat(values_T.cpu().double().numpy(), np.cumsum([0, *sizes[:-1]]))
    return np.column_stack([sums, sizes])


TASK = Supervised

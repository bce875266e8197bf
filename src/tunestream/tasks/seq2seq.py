"""Supervised fine-tuning of an encoder-decoder, such as T5 or BART: rows with a prompt and its answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream.config.defaults import learning_rates, weight_factor
from tunestream.config.hyperparameters import Hyperparameters, Scale
from tunestream.config.study import Study
from tunestream.data.groups import Grouping
from tunestream.store.records import Description
from tunestream.tasks.language.decoding import decode, split_at_answer
from tunestream.tasks.language.loading import language_model_class
from tunestream.tasks.sft import Supervised
from tunestream.tasks.task import Facts, Task
from tunestream.text.examples import Example
from tunestream.text.tokenising.seq2seq import Seq2SeqEncoder

if TYPE_CHECKING:
    from tunestream.tasks.language.model import LanguageModel
    from tunestream.train.weights import Weights

_KEPT_SETTINGS = [f"{name}_token_id" for name in ("decoder_start", "bos", "forced_bos", "eos", "pad")]


class Seq2Seq(Supervised):
    name, variant_of, title = "seq2seq", "sft", "sequence-to-sequence fine-tuning"
    models, sequences, suggested_model = ("encoder-decoder",), 2, "google/flan-t5-small"
    export_format = None  # llama-server runs no encoder.

    @classmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> Seq2SeqEncoder:
        return Seq2SeqEncoder(processor, cls.reads, max_length, group_of)

    @classmethod
    def texts(cls, encoder: Any, example: Example) -> dict[str, str]:
        """<unk> stays in the reference, so that no answer matches by leaving out a character."""
        tokenizer = encoder.tokenizer
        markup = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        sides = ([i for i in ids.tolist() if i not in markup] for ids in split_at_answer(example.tokens))
        return {key: decode(tokenizer, next(sides)) for key in ("prompt", "reference")}

    @classmethod
    def as_json(cls, encoder: Any, example: Example) -> dict[str, Any]:
        """`input_ids` and `labels` are as transformers takes them."""
        prompt, answer = (ids.tolist() for ids in split_at_answer(example.tokens))
        text, trained = (decode(encoder.tokenizer, ids) for ids in (prompt, answer))
        return {"input_ids": prompt, "labels": answer, "text": text, "trained": [trained]}

    @classmethod
    def lengths(cls, example: Example) -> list[tuple[int, int]]:
        prompt, answer = map(len, split_at_answer(example.tokens))
        return [(prompt, 0), (answer, answer)]

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> LanguageModel:
        """Beams, a least length and a ban on repeats were chosen for the base model's job, so they go."""
        from tunestream.train.targets import find_targets, typical_weight

        own = (base := super().load_model(study, facts, dtype)).model.generation_config
        base.model.generation_config = type(own)(**{key: getattr(own, key) for key in _KEPT_SETTINGS})
        base.weight_rms = base.weight_rms or typical_weight(find_targets(base.model, None))
        return base

    def prepare(self, sample: Callable[[], list[Example]]) -> None:
        metric = self.base.study.metric
        self.facts["max_new_tokens"] = (metric and metric.max_new_tokens) or self._encoder.max_length

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """T5's weights are ten times the usual size, so in full too the rate grows with them.

        An adapter on Flan-T5's own output layer gained nothing.
        """
        factor = weight_factor(scale) if scale.method == "full" else 1
        space = super().default_space(replace(scale, has_own_output_layer=False))
        return space | {"learning_rate": learning_rates(scale, factor)}

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """Without it, the recorded runs reached a lower loss, and sooner."""
        return False

    def save(self, weights: Weights, folder: Path) -> None:
        """Whole, since beside an adapter transformers would take the base model's generation settings."""
        self._encoder.tokenizer.model_max_length = self._encoder.max_length
        Task.save(self, weights, folder)
        settings = self.base.model.generation_config
        settings.max_new_tokens = min(self.facts["max_new_tokens"], self.base.positions or 2**20)
        settings.save_pretrained(folder)

    @classmethod
    def auto_class(cls, described: Description) -> str:
        return language_model_class(multimodal=False, has_encoder=True)

    @classmethod
    def saves_adapter(cls, described: Description) -> bool:
        return False

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        """The chat template adds the study's prompts, which a plain call of the tokenizer would not."""
        return (
            f"{super().loading_code(described, folder)}\n"
            'messages = [{"role": "user", "content": "..."}]\n'
            'inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")\n'
            "print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))"
        )


TASK = Seq2Seq

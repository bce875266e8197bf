"""A model with transformers' own head for classifying a sequence."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from tunestream.config.study import Study
from tunestream.train.base_model import BaseModel
from tunestream.train.prefix_tree import Ids
from tunestream.train.quantisation import stored_method


class Classifier(BaseModel):
    has_sequence_head, divisible = True, (*BaseModel.divisible, "forward.sequence_logits")
    auto_class: ClassVar[Any] = AutoModelForSequenceClassification

    def __init__(
        self,
        study: Study,
        dtype: str,
        classes: Sequence[str],
        *,
        keeps_head: bool = False,
        renews_head: bool = True,
        text_only: bool = False,
        problem_type: str | None = "single_label_classification",
    ) -> None:
        """With `keeps_head`, `classes` are those of the model's own head, in its order. Otherwise, with
        `renews_head`, a head for as many other classes starts afresh."""
        self.classes, self.numbers = list(classes), {name: number for number, name in enumerate(classes)}
        self._keeps_head, self._renews_head, self._problem_type = keeps_head, renews_head, problem_type
        super().__init__(study, dtype, text_only=text_only)

    def _load(self, config: Any) -> tuple[Any, set[str]]:
        has_head = any(name.endswith("Classification") for name in config.architectures or ())
        is_renewed = has_head and not self._keeps_head and self._renews_head
        if not self._keeps_head:
            config.id2label, config.label2id = dict(enumerate(self.classes)), dict(self.numbers)
        config.problem_type = self._problem_type
        unquantised = self._head_parts(config) if self.method == "qlora" or stored_method(config) else None
        model, missing = self._from_pretrained(
            self.auto_class, config, unquantised, ignore_mismatched_sizes=True
        )
        inside = {*model.base_model.modules(), *model.base_model.parameters()}
        heads = [
            (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear)
            and layer.out_features == len(self.classes)
            and layer not in inside
        ]
        self.last_layer: Any = heads[-1][1] if heads else None
        if heads and f"{heads[-1][0]}.weight" in missing:
            self.new_head = heads[-1][1]
        elif heads and is_renewed:
            self.new_head = self._renewed(heads[-1][1])
        return model, missing | {name for name, weight in model.named_parameters() if weight not in inside}

    def _head_parts(self, config: Any) -> list[str]:
        """They are trained, so they can't be quantised."""
        trust = self.study.trust_remote_code
        with torch.device("meta"):
            model = self.auto_class.from_config(config, trust_remote_code=trust)
        return [name for name, part in model.named_children() if part is not model.base_model] + ["pooler"]

    def _renewed(self, layer: nn.Linear) -> nn.Linear:
        with self._seeded():
            layer.weight.data = (0.02 * torch.randn(layer.weight.shape)).to(layer.weight)
        if layer.bias is not None:
            layer.bias.data = torch.zeros_like(layer.bias)
        return layer

    def logits(self, sequences: Sequence[Ids]) -> Tensor:
        self._check_known(sequences)
        with self.autocast():
            return self.forward.sequence_logits(sequences).float()

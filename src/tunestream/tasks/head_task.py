"""A task whose model ends in a linear layer of its own: a head, which is trained beside the adapters."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.defaults import Scale, batch_sizes, learning_rates
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.data.examples import E
from tunestream.store.records import Description
from tunestream.tasks.task import Facts, Graph, Task
from tunestream.train.tokenizer import pair_separator

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.tasks.classifier.model import Classifier
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.weights import Weights


class HeadTask(Task[E]):
    """Its `calibration`, if it has one, is added to the head's bias."""

    pipeline, export_format = "text-classification", "onnx"
    rate_factors: ClassVar[tuple[float, float]] = 1, 1
    """Of the usual rate, for adapters and for `full`."""
    penalties: ClassVar[tuple[float, ...]] = 1e-1, 1e-2, 1e-3, 1e-4
    """Those that the probe tries."""
    base: Classifier

    def __init__(
        self, base: Classifier, encoder: Any = None, facts: Facts | None = None, folder: Path | None = None
    ) -> None:
        super().__init__(base, encoder, facts)
        self._featured: tuple[list[int], Any] = [], None
        if self.facts.get("text_pairs") and not base.forward.causal:
            base.forward.separator = pair_separator(encoder.tokenizer)

    @abstractmethod
    def logits(self, examples: Sequence[E]) -> Tensor:
        """The head's outputs, a row for each target."""

    @abstractmethod
    def targets(self, examples: Sequence[E]) -> NDArray[Any]: ...

    def criterion(self, logits_NC: Tensor, targets: Tensor) -> Tensor:
        """The mean over the rows."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits_NC, targets)

    def summed_loss(self, examples: Sequence[E], hparams: Hyperparameters) -> Tensor:
        targets = self.base.tensor(self.targets(examples))
        return len(targets) * self.criterion(self.logits(examples), targets)

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return super().default_space(scale) | {
            "learning_rate": learning_rates(scale, cls.rate_factors[scale.method == "full"]),
            "batch_size": batch_sizes(scale, usual=16),
            "head_init": "probe",
        }

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """A fitted head magnifies small differences between features, and so dropout's noise too."""
        return hparams.head_init != "probe" or self.base.new_head is None

    def fit_head(self, examples: Sequence[E], micro: MicroBatching) -> Sequence[Tensor]:
        import torch

        from tunestream.tasks.classifier.linear_probe import fit_head

        features_ND, targets = self.features(examples, micro), torch.from_numpy(self.targets(examples))
        sizes = list(map(len, self.split(targets, examples)))
        return fit_head(self.base.new_head, features_ND, targets, sizes, self.criterion, self.penalties)

    def features(self, examples: Sequence[E], micro: MicroBatching) -> Tensor:
        """What the last layer is given. The critic and the default's head share one pass."""
        import torch

        from tunestream.train.outputs import in_batches

        if self._featured[0] != (digests := [example.digest for example in examples]):
            seen: list[Tensor] = []

            def forward(batch: Sequence[E]) -> list[Tensor]:
                self.logits(batch)
                return self.split(seen.pop().flatten(0, -2).float(), batch)

            hook = self.base.last_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
            with hook, self.base.undivided():
                rows = in_batches(self.base, micro, examples, forward)
            self._featured = digests, torch.cat(list(map(torch.from_numpy, rows)))
        found: Tensor = self._featured[1]
        return found

    def split(self, rows: Tensor, examples: Sequence[E]) -> list[Tensor]:
        """The rows of each example."""
        return list(rows.split(1))

    def folded(self, weight_CD: Tensor, bias_C: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer as it is saved."""
        return weight_CD, bias_C + bias_C.new_tensor(self.calibration or 0)

    def save(self, weights: Weights, folder: Path) -> None:
        """Whole, since the names of its classes lie in its config.json."""
        from tunestream.train.saving import merged_model

        tokenizer, settings = self._encoder.tokenizer, {}
        # A decoder classifies by its last token that isn't padding, and can't take a batch without one.
        if self.base.forward.causal:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            settings["pad_token_id"] = tokenizer.pad_token_id
        whole = merged_model(weights, **settings)
        for name in (name for name, part in self.base.model.named_modules() if part is self.base.last_layer):
            layer = whole.get_submodule(name)
            bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
            layer.weight.data, bias.data = self.folded(layer.weight.data, bias.data)
        whole.save_pretrained(folder)
        tokenizer.model_max_length = self._encoder.max_length
        tokenizer.save_pretrained(folder)

    def _units(self) -> tuple[Tensor, Tensor]:
        """The saved head's outputs are the loaded one's times the first, plus the second."""
        return self.folded(*self.base.tensor(np.array([1, 0], np.float32)))

    def graph(self) -> Graph:
        model, (scale, shift), processor = self.base.model, self._units(), self._encoder.tokenizer
        if self.base.forward.causal:
            processor.pad_token = processor.pad_token or processor.eos_token
        note = "`id2label` in `config.json` names its outputs."
        return Graph(
            model, processor, lambda **inputs: model(**inputs).logits * scale + shift, "logits", note
        )

    def stand_in(self, runtime: Any) -> None:
        from tunestream.train.forward import Padded

        (scale, shift), self.base.forward = self._units(), Padded(self.base.model, causal=False)
        self.base.model.forward = lambda **inputs: SimpleNamespace(logits=(runtime(**inputs) - shift) / scale)

    @classmethod
    def auto_class(cls, described: Description) -> str:
        return "AutoModelForSequenceClassification"


def best_shift(score: Callable[[float], float]) -> float:
    """Of a logit, for the highest score. That is averaged over near shifts, since one example may decide."""
    shifts = [quarter / 4 for quarter in range(-17, 18)]
    scores = list(map(score, shifts))
    return max((sum(scores[i - 1 : i + 2]), -abs(shifts[i]), shifts[i]) for i in range(1, len(shifts) - 1))[2]

"""A model with transformers' own head for classifying tokens."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor
from transformers import AutoModelForTokenClassification
from transformers.modeling_outputs import BaseModelOutputWithPast

from tunestream.tasks.classifier.model import Classifier
from tunestream.train.forward import wrapped
from tunestream.train.prefix_tree import Ids, Places


class Tagger(Classifier):
    has_sequence_head, auto_class = False, AutoModelForTokenClassification

    def token_logits(self, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        """Heads differ between architectures, so the model runs its own on states that were packed."""
        if not self.forward.is_packed:
            self._check_known(sequences)
            with self.autocast():
                return self.forward.logits(sequences, wanted).float()
        states = BaseModelOutputWithPast(last_hidden_state=self.hidden(sequences, wanted)[None])
        with self.autocast(), wrapped({self.model.base_model: lambda *_, **__: states}):
            return cast(Tensor, self.model().logits[0].float())

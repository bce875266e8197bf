"""`chat` with a classifier: the likeliest classes of each message."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tunestream import wording
from tunestream.tasks.classifier.model import Classifier
from tunestream.tasks.task import Session
from tunestream.tasks.text_task import encode_one
from tunestream.text.shapes.items import Labelled, Unusable
from tunestream.text.tokenising import Encoder
from tunestream.train.served_template import Prompts

logger = logging.getLogger("tunestream")

_CLASSES_SHOWN = 3


class Classifying(Session):
    def __init__(self, model: Classifier, encoder: Encoder, prompts: Prompts, *, takes_pairs: bool) -> None:
        self._model, self._encoder, self._prompts, self._takes_pairs = model, encoder, prompts, takes_pairs
        text = "two texts with a tab between them" if takes_pairs else "a text"
        self.usage = f"Type {text} to see the likeliest classes. Ctrl-D leaves."

    def reply(self, message: str, write: Callable[[str], None]) -> dict[str, Any]:
        text, _, second = message.partition("\t") if self._takes_pairs else (message, "", "")
        if self._takes_pairs and not second:
            raise Unusable("this model classifies pairs, so put a tab between two texts")
        [example], is_cut = encode_one(self._encoder, Labelled(self._prompts.filled(text), "", second))
        if is_cut:
            logger.warning(f"Only the first {self._encoder.max_length:,} tokens are classified.")
        with torch.no_grad(), self._model.running():
            shares_C = self._model.logits([np.array(example.ids, np.int32)])[0].softmax(0)
        ranked = sorted(zip(self._model.classes, shares_C.tolist(), strict=True), key=lambda pair: -pair[1])
        write("   ".join(f"{wording.printable(name)} {share:.1%}" for name, share in ranked[:_CLASSES_SHOWN]))
        return {"answer": ranked[0][0], "classes": dict(ranked)}

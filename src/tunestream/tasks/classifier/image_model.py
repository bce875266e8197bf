"""A model with transformers' own head for classifying an image, and the augmentation of its input."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForImageClassification

from tunestream.tasks.classifier.image_rows import LabelledImages
from tunestream.tasks.classifier.model import Classifier
from tunestream.train.forward import Padded
from tunestream.train.tokenizer import load_image_processor

_ZOOM, _SHIFT, _TURN = 0.15, 0.08, np.radians(10)
"""The most, each way. A shift is a share of the side."""


class ImageClassifier(Classifier):
    auto_class, adapts_convolutions = AutoModelForImageClassification, True

    def _from_pretrained(self, *arguments: Any, **options: Any) -> tuple[Any, set[str]]:
        model, missing = super()._from_pretrained(*arguments, **options)
        if model.base_model is model:  # CLIP and SigLIP don't name their trunk.
            model.base_model_prefix = "vision_model"
        return model, missing

    def _choose_forward(self) -> Padded:
        self._rows = LabelledImages(load_image_processor(self.study))
        self.probe_tokens = self._rows.max_length
        if self.method != "full":
            self.model.to(memory_format=torch.channels_last)
        return Padded(self.model, causal=False)

    @property
    def width(self) -> int:
        return int(self.last_layer.in_features)

    def probe(self, tokens: int) -> None:
        self.image_logits(torch.zeros(tokens // self.probe_tokens, 3, *self._rows.size, device=self.device))

    def image_logits(self, pixels_BCHW: Tensor) -> Tensor:
        with self.autocast():
            pixels_BCHW = pixels_BCHW.contiguous(memory_format=torch.channels_last)
            logits_BC: Tensor = self.model(pixel_values=pixels_BCHW).logits
        return logits_BC.float()


def augmented(pixels_BCHW: Tensor, digests: list[int], *, flips: bool) -> Tensor:
    """An image's draw follows from the update's seed and its digest, however the batch is cut or paused."""
    draws = [np.random.default_rng([torch.initial_seed(), digest]).uniform(-1, 1, 5) for digest in digests]
    zoom, turn, right, down, side = np.transpose(draws)
    cos, sin = (np.exp(_ZOOM * zoom) * part(_TURN * turn) for part in (np.cos, np.sin))
    sign = np.sign(side) if flips else 1
    maps_23B = np.array([[sign * cos, -sin, 2 * _SHIFT * right], [sign * sin, cos, 2 * _SHIFT * down]])
    grid_BHW2 = F.affine_grid(pixels_BCHW.new_tensor(maps_23B).permute(2, 0, 1), [*pixels_BCHW.shape], False)
    return F.grid_sample(pixels_BCHW, grid_BHW2, padding_mode="reflection", align_corners=False)

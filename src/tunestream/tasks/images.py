"""Image classification, with a convolutional network or a vision transformer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tunestream.config.defaults import batch_sizes
from tunestream.config.hyperparameters import Hyperparameters, Scale
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.examples import RowExample
from tunestream.data.groups import Grouping
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.classifier.confusion import class_report
from tunestream.tasks.classifier.head_classes import head_classes
from tunestream.tasks.classify import SingleLabel
from tunestream.tasks.task import Task, pipeline_code
from tunestream.train.pretrained import load_config
from tunestream.train.tokenizer import load_image_processor

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.tasks.classifier.image_model import ImageClassifier
    from tunestream.tasks.classifier.image_rows import LabelledImages
    from tunestream.train.outputs import Outputs


class ImageClassification(SingleLabel[RowExample]):
    name, variant_of, title, models = "images", "classify", "image classification", ("image model",)
    suggested_model, pipeline = "facebook/dinov2-small", "image-classification"
    processor, save = staticmethod(load_image_processor), Task.save
    base: ImageClassifier

    @classmethod
    def max_length(cls, study: Study) -> int:
        if study.train.max_length not in (None, own := _rows()(cls.processor(study)).max_length):
            raise InputError("train.max_length: the model's image processor decides the size. Remove it.")
        return own

    @classmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> LabelledImages:
        return _rows()(processor)

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        return _rows().shape_of(source, rows)

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        return True

    @classmethod
    def texts(cls, encoder: Any, example: RowExample) -> dict[str, str]:
        return {"prompt": example.values["name"], "reference": str(example.label)}

    @classmethod
    def own_classes(cls, study: Study, labels: Sequence[str]) -> list[str]:
        """Folders named 0 to 9 don't mean the first ten of ImageNet's thousand classes."""
        classes = head_classes(load_config(study), of="Image")
        return classes if len(classes) <= 2 * len(labels) else []

    @classmethod
    def model_class(cls) -> type[ImageClassifier]:
        from tunestream.tasks.classifier.image_model import ImageClassifier

        return ImageClassifier

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        """An update of two images costs much of what one of eight does.

        "none" is no choice: it can lead a short run, and so take the budget, but ended no better.
        """
        batches = batch_sizes(replace(scale, examples=max(scale.examples, 800)), usual=16)
        space = super().default_space(
            replace(scale, batch_size=scale.batch_size or batches["prior"], affordable_rank=16)
        )
        augmentation = {"choices": ["crop", "crop_and_flip"], "prior": "crop"}
        return space | {"batch_size": batches, "augmentation": augmentation}

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """In training mode BatchNorm would mix a micro-batch's images, and write to the shared model."""
        return False

    def logits(self, examples: Sequence[RowExample], augmentation: str = "none") -> Tensor:
        from tunestream.tasks.classifier.image_model import augmented

        pixels_BCHW = self.base.tensor(np.array([*map(self._encoder.pixel_values, examples)], np.float32))
        if augmentation != "none":
            digests = [example.digest for example in examples]
            pixels_BCHW = augmented(pixels_BCHW, digests, flips=augmentation == "crop_and_flip")
        return self.base.image_logits(pixels_BCHW)

    def summed_loss(self, examples: Sequence[RowExample], hparams: Hyperparameters) -> Tensor:
        logits_NC = self.logits(examples, hparams.augmentation)
        return len(examples) * self.criterion(logits_NC, self.base.tensor(self.targets(examples)))

    def errors(self, outputs: Outputs, split: str) -> dict[str, Any]:
        def thumbnail(index: int) -> str:
            return _rows().thumbnail(outputs.examples[index])

        return {"classes": class_report(self.base.classes, self.predictions(outputs), split, thumbnail)}

    @classmethod
    def auto_class(cls, described: Description) -> str:
        return "AutoModelForImageClassification"

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        return pipeline_code(cls.pipeline, described, folder, "top_k=3")


def _rows() -> type[LabelledImages]:
    """They import `datasets`, which a refusal should not have to wait for."""
    from tunestream.tasks.classifier.image_rows import LabelledImages

    return LabelledImages


TASK = ImageClassification

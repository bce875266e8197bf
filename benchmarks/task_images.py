"""The image jobs of tasks.py, and transformers' `Trainer` as their peer. Both sides see 64 x 64 pixels."""

import io
import random
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from task_jobs import SPLITS, Job
from task_peers import Peer

SIDE = 64


def at_small_size(name):
    """A folder with links to the model's files, and a processor of its own."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoImageProcessor

    if not (folder := Path(tempfile.gettempdir(), f"{name.replace('/', '-')}-{SIDE}")).exists():
        processor = AutoImageProcessor.from_pretrained(name, size={"shortest_edge": SIDE}, crop_size=SIDE)
        processor.save_pretrained(folder)
        for file in ("config.json", "model.safetensors"):
            (folder / file).symlink_to(hf_hub_download(name, file))
    return str(folder)


@dataclass
class ImageJob(Job):
    max_length: int = 0

    def __getattribute__(self, key):
        """The model's folder is made when a job is run, and not when this file is imported."""
        value = super().__getattribute__(key)
        return at_small_size(value) if key == "model" else value

    def write(self, rows, split, scratch):
        with zipfile.ZipFile(path := Path(scratch) / f"{split}.zip", "w") as archive:
            for row in rows:
                archive.writestr(row["name"], row["bytes"])
        return str(path)


def oracle(sizes, seed, folder):
    def read(name, count):
        with zipfile.ZipFile(folder / "oracle-mnist" / name) as archive:
            names = random.Random(seed).sample(archive.namelist(), count)
            return [{"name": name, "bytes": archive.read(name), "label": int(name[0])} for name in names]

    pool = read("train.zip", sizes[0] + sizes[1])
    return dict(zip(SPLITS, (pool[: sizes[0]], pool[sizes[0] :], read("test.zip", sizes[2])), strict=True))


def opened(row):
    from PIL import Image

    return Image.open(io.BytesIO(row["bytes"])).convert("RGB")


class Images(Peer):
    """It processes each image once, and does not augment."""

    @cached_property
    def processor(self):
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.name)

    @cached_property
    def examples(self):
        return [
            {"pixel_values": self.processor(opened(row))["pixel_values"][0], "labels": row["label"]}
            for row in self.rows["train"]
        ]

    def load(self, folder=None):
        from transformers import AutoModelForImageClassification

        head = {"id2label": {number: str(number) for number in range(10)}, "ignore_mismatched_sizes": True}
        return AutoModelForImageClassification.from_pretrained(folder or self.name, **{} if folder else head)

    def trainer(self, model, **settings):
        from transformers import Trainer, TrainingArguments

        return Trainer(model, TrainingArguments(**self.arguments(**settings)), train_dataset=self.examples)

    def score(self, model, split):
        from transformers import pipeline

        classifier = pipeline("image-classification", model.eval(), image_processor=self.processor)
        found = classifier([opened(row) for row in self.rows[split]], batch_size=16, top_k=1)
        pairs = zip(found, self.rows[split], strict=True)
        return sum(said[0]["label"] == str(row["label"]) for said, row in pairs) / len(found)


def job(model, sizes, seed):
    return ImageJob("classify", model, partial(oracle, sizes, seed), Images, "accuracy")


JOBS = {
    "images-dev": job("microsoft/resnet-50", (200, 150, 10), 0),
    "images-vit-dev": job("facebook/dinov2-small", (200, 150, 10), 0),
    "images": job("microsoft/resnet-18", (300, 100, 600), 1),
}

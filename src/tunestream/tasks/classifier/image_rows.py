"""Rows of an image and its class. An image is decoded when its shard is first used, and then cached."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.encoder import Encoding, RowEncoder, RowsOfSource
from tunestream.data.examples import RowExample
from tunestream.data.plain import images
from tunestream.data.plain.columns import undecodable
from tunestream.data.rows import Row
from tunestream.data.shards import Reader
from tunestream.data.shards.windows import Window
from tunestream.errors import InputError
from tunestream.tasks.fields import FieldEncoder, Role, text_in
from tunestream.text.shapes import UnknownShape
from tunestream.text.shapes.fields import Field, Record, columns_of, peek, records_in

PATCH = 16
"""An image counts as a token for each square of this side, as in a vision transformer."""
_IMAGES_PER_MB, _READ_AT_ONCE = 200, 64
_SIZING = {"do_rescale": False, "do_normalize": False}
_SCALING = {"do_resize": False, "do_center_crop": False}


class _ImageReader(Reader):
    """It counts images and not bytes, or a survey of photographs would hold out only a few."""

    def bulk(self, windows: Sequence[Window]) -> float:
        return sum(window.rows for window in windows) / _IMAGES_PER_MB

    def in_order(self, rows: int) -> Iterator[pa.Table]:
        return super().in_order(min(rows, _READ_AT_ONCE))


class _ImagesOfSource(RowsOfSource):
    def labels(self, rows: Sequence[Row]) -> Iterator[str]:
        """No image is decoded for them."""
        for row in records_in(rows):
            with suppress(ValueError):
                yield text_in(self._prepare(row)["label"]).strip()


class LabelledImages(FieldEncoder):
    roles: ClassVar[Mapping[str, Role]] = {
        "image": Role(("prompt",), ("image", "img", "picture", "photo", "jpg", "png")),
        "label": Role(("label",), (*usual.ANY_LABEL, "fine_label", "cls")),
    }
    reader_class, has_labels, unit = _ImageReader, True, "picture"

    def __init__(self, processor: Any, max_length: int = 0) -> None:
        """The processor alone decides the size."""
        RowEncoder.__init__(self, processor.to_json_string())
        self.tokenizer, self._shape = processor, self.shape_of
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))
        whole_CHW = self._processed(noise)
        if whole_CHW.ndim != 3 or whole_CHW.shape != self._processed(noise.resize((48, 64))).shape:
            raise InputError("model: its image processor gives no fixed size. Give it a height and a width.")
        self.size = height, width = whole_CHW.shape[1:]
        self.max_length = max(1, height * width // PATCH**2)
        # Some processors do a step in both halves, such as reversing the colours.
        self._splits = np.array_equal(self._processed(self._sized(noise), **_SCALING), whole_CHW)

    def about(self) -> dict[str, Any]:
        return {"tokenizer": type(self.tokenizer).__name__, "max_length": self.max_length}

    def _processed(self, image: Image.Image, **steps: bool) -> NDArray[Any]:
        return np.asarray(self.tokenizer(image, **steps)["pixel_values"][0])

    def _sized(self, image: Image.Image) -> Image.Image:
        return Image.fromarray(self._processed(image, **_SIZING).astype(np.uint8).transpose(1, 2, 0))

    @classmethod
    def fields(cls, source: Source, sample: Sequence[Row]) -> dict[str, Field]:
        if columns_of(rows := records_in(sample)).names == ["image"] and source.label is None:
            raise UnknownShape(source, "its images have no labels. Give each class a folder of its own.")
        found = super().fields(source, sample)
        cells = (peek(row, path) for row in rows for path in found["image"].paths)
        if not any(isinstance(cell, Mapping | bytes | Image.Image) for cell in cells):
            fix = "Give a folder for each class, or a `transform` that opens each file with Pillow."
            raise UnknownShape(source, f"its column {found['image']} holds no images.\n{fix}")
        return found

    def for_source(self, source: Source, sample: Sequence[Row]) -> RowsOfSource:
        read, (height, width) = super().for_source(source, sample), self.size
        shape = f"{read.shape}, at {width} x {height} pixels, which count as {self.max_length} tokens"
        return _ImagesOfSource(self, source, shape, read._prepare)

    def encode_row(self, row: Record) -> Encoding:
        """A large image is kept at the model's size. Equal pixels share a split, whatever their format."""
        cell, label = row["image"], text_in(row["label"], "label").strip()
        try:
            image = images.decoded(cell)
            is_deep, image = image.mode.startswith(("I", "F")), image.convert("RGB")
        except Exception as error:  # Pillow's decoders raise errors of every kind.
            raise ValueError(undecodable("image", error)) from None
        if is_deep:
            raise ValueError("its image has over 8 bits a pixel, which would be clipped. Save it with 8")
        digest, file = xxh3_64_intdigest(image.tobytes()) >> 1, cell if isinstance(cell, Mapping) else {}
        name = "/".join(PurePath(file.get("path") or f"image {digest:016x}").parts[-2:])
        is_sized = self._splits and bool(np.prod(image.size) >= np.prod(self.size))
        kept = images.stored(self._sized(image)) if is_sized else images.stored(image, file.get("bytes"))
        values = {"image": kept, "is_sized": is_sized, "name": name, "digest": digest}
        return Encoding(values, str(digest), self.max_length, label)

    def pixel_values(self, example: RowExample) -> NDArray[Any]:
        """What transformers' pipeline gives the model for the original."""
        return self._processed(_picture(example), **_SCALING if example.values["is_sized"] else {})

    @staticmethod
    def thumbnail(example: RowExample) -> str:
        (image := _picture(example)).thumbnail((96, 96))
        image.save(file := BytesIO(), "JPEG")
        return b64encode(file.getvalue()).decode()


def _picture(example: RowExample) -> Image.Image:
    return images.decoded(example.values["image"]).convert("RGB")

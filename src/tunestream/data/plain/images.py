"""Images in the cache. Most are Netpbm files, which hold bare pixels and which Pillow opens too."""

import re
from typing import Any

import datasets
import numpy as np
from datasets.features.image import image_to_bytes
from numpy.typing import NDArray
from PIL import Image

_MOST_PIXELS = 256 * 256
"""A larger image stays compressed, unless a transform made it."""
_HEADER = re.compile(rb"P[56]\n(\d+) (\d+)\n255\n")
_FEATURE = datasets.Image()


def decoded(cell: Any) -> Image.Image:
    """`cell` is a path, a file's bytes, or a dict of both as `datasets` stores it."""
    if isinstance(cell, Image.Image):
        return cell
    image: Image.Image = _FEATURE.decode_example(_FEATURE.encode_example(cell))
    return image


def stored(image: Image.Image, original: bytes | None = None) -> bytes:
    if image.mode in ("P", "CMYK"):  # A palette's indices are no colours.
        image, original = image.convert("RGBA" if "transparency" in image.info else "RGB"), None
    if image.mode in ("L", "RGB") and not (original and image.width * image.height > _MOST_PIXELS):
        return b"P%d\n%d %d\n255\n" % (5 if image.mode == "L" else 6, *image.size) + image.tobytes()
    return original or image_to_bytes(image.copy())  # A copy has no format, so it is saved without loss.


def bare_pixels(data: bytes) -> NDArray[np.uint8] | None:
    """Channels first, as `pixels_of` gives them. None for a compressed image."""
    if not (header := _HEADER.match(data)):
        return None
    pixels_HWC = np.frombuffer(data, np.uint8, offset=header.end()).reshape(
        int(header[2]), int(header[1]), -1
    )
    return pixels_HWC.transpose(2, 0, 1)


def pixels_of(image: Image.Image) -> NDArray[Any]:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

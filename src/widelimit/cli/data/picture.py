"""One image file, as a viewer shows it."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.reading import reading

if TYPE_CHECKING:
    from PIL.Image import Image

_WHITE_IN_8_BITS, _WHITE_IN_16_BITS = 2**8 - 1, 2**16 - 1
_PGM = "I", "PPM"  # its mode and format, when Pillow has scaled it to 16 bits


class Picture(NamedTuple):
    path: Path
    values: Array  # (height, width, 1 or 3)
    white: int | None  # None for floats and signed or 32-bit integers, which have no fixed range
    on_black: bool
    has_more_pages: bool


def read_picture(path: Path) -> Picture:
    """The first page, upright, and laid on white where it is transparent."""
    from PIL import Image, ImageOps  # every command would wait for it

    try:
        # Given a name, Pillow maps a raw TIFF with its upright size, which scrambles the rows.
        with reading(path, "a whole image"), path.open("rb") as file, Image.open(file) as opened:
            # The further frames of a camera's JPEG are previews and depth maps.
            more = getattr(opened, "is_animated", False) and opened.format != "MPO"
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # grey, of more than 8 bits
                has_16_bits = image.mode.startswith("I;16") or (image.mode, opened.format) == _PGM
                white = _WHITE_IN_16_BITS if has_16_bits else None
                values = _deep(image)
                on_black = False
            else:
                white = _WHITE_IN_8_BITS
                values, on_black = _opaque(image)
            return Picture(path, np.atleast_3d(values), white, on_black, more)
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large: {error}") from None


def _deep(image: "Image") -> Array:
    values = np.array(image)
    if "transparency" in image.info:  # a PNG may name one transparent value
        values[values == image.info["transparency"]] = _WHITE_IN_16_BITS
    return values


def _opaque(image: "Image") -> tuple[Array, bool]:
    """And whether it is laid on black, because on white nothing would be left of it."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image.convert(mode)), False
    layers = np.asarray(image.convert(mode + "A"), np.float32)
    colour = layers[..., :-1]
    cover = layers[..., -1:] / _WHITE_IN_8_BITS
    values = np.rint(colour * cover + _WHITE_IN_8_BITS * (1 - cover))
    on_black = bool(values.min() == _WHITE_IN_8_BITS and cover.min() < cover.max())
    return np.rint(colour * cover if on_black else values).astype(np.uint8), on_black

"""A folder of images, or of folders of images that are named for their class."""

import re
import unicodedata
import warnings
from pathlib import Path

import numpy as np

from widelimit.cli.data.dataset import Dataset, reading
from widelimit.kernels import machine
from widelimit.kernels.errors import InputError, by
from widelimit.kernels.inputs import Array
from widelimit.kernels.progress import Progress
from widelimit.verify import datasets

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def entries(folder: Path) -> list[Path]:
    """In the order 2, 10. What a system hides there is left out."""

    def natural(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda number: number[0].zfill(30), path.name), path.name]

    with reading(folder, "a folder"):
        return sorted(
            (p for p in folder.iterdir() if not p.name.startswith((".", "__"))), key=natural
        )


def _images(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in _SUFFIXES]


def read_images(folder: Path, pixels: tuple[int, ...] | None) -> Dataset:
    """With `pixels`, each is downsampled as it is read, so they may differ in size."""
    classes = {path.name: _images(path) for path in entries(folder) if path.is_dir()}
    loose, paths = _images(folder), [path for found in classes.values() for path in found]
    if loose and paths:
        raise InputError(f"{loose[0]} is in no class's folder, as the other images are; move it")
    if not (loose or paths):
        raise InputError(
            f"{folder} holds no data: no IDX files or CIFAR binary batches, and no images "
            f"({' '.join(_SUFFIXES)}) in it or in a folder for each class"
        )
    if paths and (empty := [name for name, found in classes.items() if not found]):
        warnings.warn(f"{folder / empty[0]} holds no images, so it is no class", stacklevel=1)
    labels = (
        np.array([unicodedata.normalize("NFC", p.parent.name) for p in paths]) if paths else None
    )
    paths, images = paths or loose, list[Array]()
    with Progress("images", len(paths), show=True) as bar:
        for path in paths:
            image = _read(path)
            image = datasets.bilinear(image[None], pixels)[0] if pixels else image
            if not images:
                what = f"{len(paths):,} images like {path}"
                machine.require_memory(2 * len(paths) * image.nbytes, what, "Use --downsample")
            elif image.shape[:2] != images[0].shape[:2]:
                raise InputError(
                    f"{path} is {by(image.shape[:2])} and {paths[0]} is {by(images[0].shape[:2])}. "
                    "Bring them to one size with --downsample"
                )
            images.append(image)
            bar.advance(1)
    shape = max(image.shape for image in images)  # grey ones among coloured ones get three channels
    return Dataset(np.stack([np.broadcast_to(image, shape) for image in images]), labels, True)


def _read(path: Path) -> Array:
    """Upright, as a viewer shows it, and without transparency."""
    from PIL import Image, ImageOps  # every command would wait for it

    try:
        with reading(path, "a whole image"), Image.open(path) as file:
            image = ImageOps.exif_transpose(file) or file
            if not image.mode.startswith(("I", "F")):  # grey, of more than 8 bits
                image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
            return np.atleast_3d(np.asarray(image))
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large: {error}") from None

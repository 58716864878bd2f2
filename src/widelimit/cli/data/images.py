"""A folder of images, or of folders of images that are named for their class."""

import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.picture import Picture, read_picture
from widelimit.kernels.support import hardware
from widelimit.kernels.support.errors import InputError, by
from widelimit.kernels.support.progress import Progress
from widelimit.kernels.support.reading import reading
from widelimit.verify import datasets

_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".pbm", ".pgm", ".ppm", ".pnm"),
)
_NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".npy", ".npz")  # and labels
_LEFT_BY_SYSTEMS = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    """In the order 2, 10. What a system hides there is left out."""

    def natural(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda number: number[0].zfill(30), path.name), path.name]

    with reading(folder, "a folder"):
        visible = (path for path in folder.iterdir() if not path.name.startswith("."))
        return sorted((p for p in visible if p.name.lower() not in _LEFT_BY_SYSTEMS), key=natural)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def _warn(paths: Sequence[Path], fault: str) -> None:
    """Once, however many files have it."""
    if paths:
        others = f" (and {len(paths) - 1:,} more)" if paths[1:] else ""
        warnings.warn(f"{paths[0]}{others} {fault}", stacklevel=1)


def _listed(folder: Path) -> tuple[list[Path], bool]:
    """The images, and whether they are in a folder for each class."""
    found = entries(folder)
    classes = {path: entries(path) for path in found if path.is_dir()}
    within = [path for each in classes.values() for path in each]
    loose = [*filter(_is_image, found)]
    paths = [*filter(_is_image, within)]
    if loose and paths:
        raise InputError(f"{loose[0]} is in no class's folder, as the other images are; move it")
    if not (loose or paths):
        raise InputError(
            f"{folder} holds no data: no IDX files or CIFAR binary batches, and no images "
            f"({' '.join(_SUFFIXES)}) in it or in a folder for each class"
        )
    if paths:
        empty = [path for path, each in classes.items() if not any(map(_is_image, each))]
        _warn(empty, "holds no images, so it is no class")
    others = (path for path in found + within if not (path in classes or _is_image(path)))
    _warn(
        [path for path in others if path.suffix.lower() not in _NOTES],
        f"is left out. Images are read from {' '.join(_SUFFIXES)}, at most one folder down",
    )
    return paths or loose, bool(paths)


def read_images(folder: Path, pixels: tuple[int, ...] | None, like: Dataset | None) -> Dataset:
    """With `pixels`, each is downsampled as it is read, so they may differ in size.

    They get the range of values that the images of `like` have.
    """
    paths, labelled = _listed(folder)
    pictures: list[Picture] = []
    with Progress("images", len(paths), show=True) as bar:
        for path in paths:
            picture = read_picture(path)
            if pixels:
                picture = picture._replace(
                    values=datasets.bilinear(picture.values[None], pixels)[0]
                )
            size = picture.values.shape[:2]
            if not pictures:
                needed = 2 * len(paths) * picture.values.nbytes
                what = f"{len(paths):,} images like {path}"
                hardware.require_memory(needed, what, "Use --downsample")
            elif size != pictures[0].values.shape[:2]:
                raise InputError(
                    f"{path} is {by(size)} and {paths[0]} is {by(pictures[0].values.shape[:2])}. "
                    "Bring them to one size with --downsample"
                )
            pictures.append(picture)
            bar.advance(1)
    _warn(
        [each.path for each in pictures if each.has_more_pages],
        "has further pages or frames, which are left out. Save each as a file of its own",
    )
    _warn(
        [each.path for each in pictures if each.on_black],
        "is white on transparent, so it is laid on black. Other images are laid on white",
    )
    labels = [unicodedata.normalize("NFC", path.parent.name) for path in paths]
    data = _stacked(pictures, like.white if like else None)
    return data._replace(y=np.array(labels)) if labelled else data


def _stacked(pictures: Sequence[Picture], white: int | None) -> Dataset:
    """On one scale: that which is given, or else the coarsest."""
    ranged = [each for each in pictures if each.white]
    free = [each for each in pictures if not each.white]
    if free and (ranged or white):
        other = ranged[0].path if ranged else "the training images"
        raise InputError(
            f"{free[0].path} holds numbers with no fixed range, unlike {other}, so they cannot be "
            "brought to one scale. Save all of them with one bit depth"
        )
    white = white or min((each.white or 0 for each in ranged), default=None)
    rescaled = [each.path for each in ranged if each.white != white]
    _warn(rescaled, f"has another bit depth than other images, and is rescaled to 0..{white}")
    shape = max(each.values.shape for each in pictures)  # grey ones may get three channels
    dtype = np.dtype(float) if rescaled else np.result_type(*{e.values.dtype for e in pictures})
    size = len(pictures) * math.prod(shape) * dtype.itemsize
    hardware.require_memory(size, f"{len(pictures):,} images of {by(shape)}", "Use --downsample")
    x = np.empty((len(pictures), *shape), dtype)
    for image, each in zip(x, pictures, strict=True):
        image[...] = each.values
        if each.white != white:
            image *= white
            image /= each.white
    return Dataset(x, images=True, white=white)

"""Decode images to one size and one number of channels."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from . import limits
from .imageset import Contents, DataError, Labels, Pixels
from .progress import notice

# Named so that no content, whatever its extension, reaches Pillow's rarer decoders.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_MAX_SIDE = 256
_SIZE_SAMPLE = 1000

Encoded = Callable[[slice], Iterator[tuple[str, bytes]]]
"""Yields some of a set's images, training ones first: where each is, and its file's bytes."""


def decoded(
    classes: tuple[str, ...], train_labels: Labels, test_labels: Labels, encoded: Encoded
) -> Contents:
    step = -(-len(train_labels) // _SIZE_SAMPLE)
    with _naming_all_faults(encoded):
        width, height = _common_size(encoded(slice(0, len(train_labels), step)))
        # Only headers are parsed, and only as far as the first colour image.
        channels = 3 if any(_has_colour(*image) for image in encoded(slice(None))) else 1
        bits = _bits_in_use(encoded(slice(None)))
    shape = (channels, height, width)

    def pixels() -> Iterator[Pixels]:
        with _naming_all_faults(encoded):
            yield from _pixels(encoded(slice(None)), shape, bits)

    return Contents(classes, train_labels, test_labels, shape, pixels())


class _BadImage(DataError):
    pass


@contextmanager
def _naming_all_faults(encoded: Encoded) -> Iterator[None]:
    """After one bad image it looks at every other, so that all can be mended in one go."""
    try:
        yield
    except _BadImage as first:
        faults = []
        for where, data in encoded(slice(None)):
            try:
                with _open_image(where, data) as image:
                    _as_displayed(image, 16).load()
            except _BadImage as error:
                faults.append(str(error))
        if len(faults) < 2:
            raise
        raise DataError("\n  ".join([f"{len(faults):,} images can't be used:", *faults])) from first


def _bits_in_use(images: Iterator[tuple[str, bytes]]) -> int:
    """Cameras and scanners put 10 or 12 bits into 16-bit files. One range serves the whole set."""
    largest = 0
    for where, data in images:
        with _open_image(where, data) as image:
            if not image.mode.startswith("I") or largest >> 15:
                return 16
            largest = max(largest, int(np.asarray(image).max()))
    if (bits := min(16, max(8, largest.bit_length()))) < 16:
        notice(f"The 16-bit images use {bits} bits, so {(1 << bits) - 1:,} is taken as white.")
    return bits


def _pixels(
    images: Iterator[tuple[str, bytes]], shape: tuple[int, int, int], bits: int
) -> Iterator[Pixels]:
    _, height, width = shape
    count = resized = 0
    for where, data in images:
        with _open_image(where, data) as stored:
            image = _as_displayed(stored, bits)
            if image.size != (width, height):
                image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
                resized += 1
            array = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        yield np.broadcast_to(array, (1, *shape))  # A grey image fills all three channels.
        count += 1
    if resized:
        notice(f"Scaled and cropped {resized:,} of {count:,} images to {width}×{height}.")


def _has_colour(where: str, data: bytes) -> bool:
    with _open_image(where, data) as image:
        return Image.getmodebase(image.mode) != "L"


def _common_size(sample: Iterator[tuple[str, bytes]]) -> tuple[int, int]:
    """The commonest (width, height), scaled down if it is large."""
    sizes: Counter[tuple[int, int]] = Counter()
    for where, data in sample:
        with _open_image(where, data) as image:
            if image.format == "TIFF":
                image.load()  # Pillow turns a TIFF itself, and drops the tag once it has.
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[(image.height, image.width) if is_turned else image.size] += 1
    width, height = sizes.most_common(1)[0][0]
    scale = min(1.0, _MAX_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@contextmanager
def _open_image(where: str, data: bytes) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so a failure in the caller's block is also the file's."""
    try:
        # Pillow warns of sizes past our own limit, and of damaged metadata that it reads past.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise _BadImage(
            f"{where} has more than {limits.MAX_IMAGE_PIXELS:,} pixels, "
            "which is the limit. Scale it down, or remove it."
        ) from error
    except Exception as error:  # Pillow's decoders share no exception type.
        cause = "no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise _BadImage(
            f"{where} is a corrupt image ({cause}). Replace it, or remove it."
        ) from error


def _as_displayed(image: Image.Image, bits: int) -> Image.Image:
    """The image as a viewer shows it on a white page, in 8-bit grey or RGB."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values where it should scale them.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> bits - 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert(mode)

"""Decode folders of images to one size and one number of channels."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from . import limits
from .files import Files
from .imageset import DataError, ImageSet, split_of
from .layout import find_layout
from .progress import notice, progress

# Named so that no content, whatever its extension, reaches Pillow's rarer decoders.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA")
_MAX_SIDE = 256
_SIZE_SAMPLE = 1000


def read_folders(files: Files, name: str) -> ImageSet | None:
    """The set of image folders among `files`, or None if there is no sign of one."""
    if (layout := find_layout(files)) is None:
        return None
    names, labels = zip(*layout.train, *layout.test, strict=True)
    cut = len(layout.train)
    with warnings.catch_warnings():
        # Our own limit is lower than the one that Pillow warns of.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        width, height = size = _common_size(files, names[:cut])
        limits.check_bytes(len(names) * 3 * height * width, f"Decoded, {files.path}")
        pixels = np.empty((len(names), 3, height, width), np.uint8)
        channels, resized = 1, 0
        with progress(f"Decoding {name}", len(names), "images") as advance:
            for index, file_name in enumerate(names):
                with _open_image(files, file_name) as stored:
                    image = _as_displayed(stored)
                    if image.size != size:
                        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC)
                        resized += 1
                    array = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
                pixels[index] = array  # A grey image fills all three channels.
                channels = max(channels, len(array))
                advance(1)
    if resized:
        notice(f"Scaled and cropped {resized:,} of {len(names):,} images to {width}×{height}.")
    train = split_of(pixels[:cut, :channels], labels[:cut])
    test = split_of(pixels[cut:, :channels], labels[cut:])
    # A name that isn't valid UTF-8 could not be printed.
    classes = tuple(key.encode(errors="replace").decode() for key in layout.classes)
    return ImageSet(name, classes, train, test)


def _common_size(files: Files, names: tuple[str, ...]) -> tuple[int, int]:
    """The commonest (width, height) of a sample, so that most files are opened only once."""
    sizes: Counter[tuple[int, int]] = Counter()
    for name in names[:: -(-len(names) // _SIZE_SAMPLE)]:
        with _open_image(files, name) as image:
            if image.format == "TIFF":
                image.load()  # Pillow turns a TIFF itself, and drops the tag once it has.
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[(image.height, image.width) if is_turned else image.size] += 1
    width, height = sizes.most_common(1)[0][0]
    scale = min(1.0, _MAX_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@contextmanager
def _open_image(files: Files, name: str) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so a failure in the caller's block is also the file's."""
    data = files.read(name)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{files.where(name)} has more than {limits.MAX_IMAGE_PIXELS:,} pixels, "
            "which is the limit. Scale it down, or remove it."
        ) from error
    except Exception as error:  # Pillow's decoders share no exception type.
        cause = "no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(
            f"{files.where(name)} is a corrupt image ({cause}). Replace it, or remove it."
        ) from error


def _as_displayed(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it on a white page, in 8-bit grey or RGB."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values where it should scale them.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

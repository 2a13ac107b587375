"""Image files as upright RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from nibbletune.data.media import Media
from nibbletune.errors import NibbletuneError

MOST_PIXELS = 120_000_000

# Pillow knows more, and hands one of those to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")


def read_picture(media: Media) -> Image.Image:
    """What is transparent becomes white."""
    with _opened(media) as stored:
        if stored.mode in ("F", "I"):  # nothing says which value is white
            raise NibbletuneError(f"{media.name} has 32 bits for each pixel. Save it with 8 or 16.")
        return _as_rgb(ImageOps.exif_transpose(stored))


def longest_side(media: Media) -> int:
    """By its header. 0 if that is damaged, which reading its row will report."""
    with suppress(NibbletuneError), _opened(media) as stored:
        return max(stored.size)
    return 0


def within(picture: Image.Image, side: int | None) -> Image.Image:
    if not side or max(picture.size) <= side:
        return picture
    width, height = (max(round(length * side / max(picture.size)), 1) for length in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def as_png(picture: Image.Image) -> bytes:
    _as_rgb(ImageOps.exif_transpose(picture)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to 8
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


@contextmanager
def _opened(media: Media) -> Iterator[Image.Image]:
    too_large = NibbletuneError(
        f"{media.name} is over the limit of {MOST_PIXELS:,} pixels. Make it smaller."
    )
    try:
        with media.opened() as file, warnings.catch_warnings(action="ignore"):
            picture = Image.open(file, formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise too_large
            yield picture
    except (NibbletuneError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise NibbletuneError(
            f"{media.name} is damaged, or is no image in JPEG, PNG, WebP, AVIF, BMP, GIF or TIFF. "
            "Save it as one of those."
        ) from None
    except Exception as error:  # a damaged file can raise any kind
        raise NibbletuneError(f"{media.name} is damaged or cut short ({error}).") from None

"""From an image file of any mode to the 8-bit RGB that a viewer would show.

Pillow is imported where it is used, since a model of tables must load without it.
"""

import io
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff"),
    *(".bmp", ".webp", ".gif", ".pgm", ".ppm"),
)
MOST_PIXELS = 80_000_000
KEPT_BYTES = 3 * 2**28  # of decoded images; any others are decoded again when they are needed

# Threads that overlap in `catch_warnings` would leave every warning of the process silenced.
_WARNING_FILTERS = threading.Lock()
_UPRIGHT = {  # by EXIF orientation
    **{2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"},
    **{6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"},
}


class UnreadableImageError(Exception):
    """Says what is wrong with an image, in words that follow its name."""


def is_image(path: Path) -> bool:
    """Whether its suffix is that of a format which we read."""
    return path.suffix.lower() in SUFFIXES


def read(opener: Callable[[], bytes], size: tuple[int, int]) -> np.ndarray:
    """`decode` of what `opener` gives."""
    try:
        content = opener()
    except OSError as error:
        raise UnreadableImageError(f"cannot be opened ({error.strerror})") from error
    return decode(content, size)


def decode(content: bytes, size: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width, 3]: upright, over white where transparent, stretched to `size`."""
    from PIL import Image

    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes far faster when shrunk
        return np.asarray(_to_rgb(_upright(image)).resize(size[::-1], Image.Resampling.BICUBIC))
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"has more than {MOST_PIXELS:,} pixels") from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise nearly every kind
        raise UnreadableImageError("is damaged or not an image") from error


def encode(pixels: np.ndarray) -> bytes:
    """A PNG, which loses nothing."""
    from PIL import Image

    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", compress_level=1)
    return content.getvalue()


def _upright(image: "Picture") -> "Picture":
    """Unlike `ImageOps.exif_transpose`, this rewrites no tags, so an odd one cannot fail it."""
    from PIL import ExifTags, Image

    image.load()  # which turns a TIFF, and drops its tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _to_rgb(image: "Picture") -> "Picture":
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these at 255 where it should scale them.
        white = 1 if image.mode == "F" else 2**16 - 1
        values = np.asarray(image, np.float32) / white
        if not (values.min() >= 0 and values.max() <= 1):
            raise UnreadableImageError(f"has values outside 0 to {white}")
        image = Image.fromarray(np.rint(255 * values).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def list_problems(problems: list[str]) -> str:
    """The first few of some images' problems, for a message."""
    more = f"; and {len(problems) - 3:,} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more

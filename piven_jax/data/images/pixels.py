"""From an image file of any mode to the 8-bit RGB that a viewer would show."""

import io
import warnings
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
MOST_PIXELS = 80_000_000


class UnreadableImageError(Exception):
    """Says what is wrong with an image, in words that follow its name."""


def read(opener: Callable[[], bytes], size: tuple[int, int]) -> np.ndarray:
    """`decode` of what `opener` gives."""
    try:
        content = opener()
    except OSError as error:
        raise UnreadableImageError(f"cannot be opened ({error.strerror})") from error
    return decode(content, size)


def decode(content: bytes, size: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width, 3]: upright, over white where transparent, stretched to `size`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes far faster when shrunk
        upright = ImageOps.exif_transpose(image)
        return np.asarray(_to_rgb(upright).resize(size[::-1], Image.Resampling.BICUBIC))
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"has more than {MOST_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError("is damaged or not an image") from error


def encode(pixels: np.ndarray) -> bytes:
    """A PNG, which loses nothing."""
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", compress_level=1)
    return content.getvalue()


def _to_rgb(image: Image.Image) -> Image.Image:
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

"""Images in a request: their formats and limits, checked from the header alone."""

import base64
import io
import re
import struct
import warnings
from contextlib import suppress

import PIL.ExifTags
import PIL.Image

from slackwater.protocol.reading import MB, Path, refusal

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * MB
MAX_PIXELS = 50_000_000
MAX_SIDE = 65_535
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SIDEWAYS = range(5, 9)  # EXIF orientations
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # Our own limit is lower.


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_url(data: bytes) -> str:
    return f"data:image/{_opened(data, ('image',)).format};base64,".lower() + base64.b64encode(data).decode()


def data_of(url: str, at: Path) -> bytes:
    try:
        if head := _DATA_URL.match(url):
            return base64.b64decode(url[head.end() :])
    except ValueError:
        pass
    raise refusal(at, "must be a data URL in base64, such as data:image/png;base64,iVBOR...")


def size_of(data: bytes, at: Path) -> tuple[int, int]:
    """Width and height, once it is turned upright."""
    image = _opened(data, at)
    with suppress(SyntaxError, struct.error):  # Damaged EXIF turns nothing.
        # For a PNG, `getexif` would decode every pixel.
        if image.format != "PNG" and image.getexif().get(PIL.ExifTags.Base.Orientation) in _SIDEWAYS:
            return image.height, image.width
    return image.size


def _opened(data: bytes, at: Path) -> PIL.Image.Image:
    limits = f"{MAX_PIXELS:,} pixels, {MAX_SIDE:,} on a side, or {MAX_IMAGE_BYTES // MB} MB"
    too_large = refusal(at, f"is past the limit of {limits}; scale it down")
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise refusal(at, "is not an image that can be read; send a PNG, JPEG, WebP or GIF") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE or len(data) > MAX_IMAGE_BYTES:
        raise too_large
    return image

"""Images in a request: their formats and limits, checked from the header alone."""

import base64
import io
import re
import struct
import time
import warnings
from contextlib import suppress

import PIL.ExifTags
import PIL.Image

from slackwater.protocol.common.field_errors import FieldPath, field_error
from slackwater.protocol.common.limits import MB

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * MB
MAX_PIXELS = 50_000_000
MAX_SIDE = 65_535
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ROTATED_90 = range(5, 9)  # EXIF orientations
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # Our own limit is lower.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # It warns of each damaged EXIF tag, up to 65,535.
_FREE_READS, _HEADER_CPU_S = 256, 0.05


class _SlowHeader(Exception):
    pass


class _HeaderFile(io.BytesIO):
    """Stops Pillow in a header of thousands of blocks, on which its time can be quadratic.

    An ordinary header takes a few dozen reads and is never timed.
    """

    _reads, _deadline = 0, 0.0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads == _FREE_READS:
            self._deadline = time.thread_time() + _HEADER_CPU_S
        elif self._reads > _FREE_READS and time.thread_time() > self._deadline:
            raise _SlowHeader
        return super().read(size)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_url(data: bytes) -> str:
    return f"data:image/{_open(data, ('image',)).format};base64,".lower() + base64.b64encode(data).decode()


def data_of(url: str, at: FieldPath) -> bytes:
    try:
        if head := _DATA_URL.match(url):
            return base64.b64decode(url[head.end() :])
    except ValueError:
        pass
    raise field_error(at, "must be a data URL in base64, such as data:image/png;base64,iVBOR...")


def size_of(data: bytes, at: FieldPath) -> tuple[int, int]:
    """The image's width and height after its EXIF orientation is applied."""
    image = _open(data, at)
    with suppress(SyntaxError, struct.error):  # Damaged EXIF data is ignored.
        # For a PNG, `getexif` would decode every pixel.
        if image.format != "PNG" and image.getexif().get(PIL.ExifTags.Base.Orientation) in _ROTATED_90:
            return image.height, image.width
    return image.size


def _open(data: bytes, at: FieldPath) -> PIL.Image.Image:
    limits = f"{MAX_PIXELS:,} pixels, {MAX_SIDE:,} on a side, or {MAX_IMAGE_BYTES // MB} MB"
    too_large = field_error(at, f"is past the limit of {limits}; scale it down")
    try:
        image = PIL.Image.open(_HeaderFile(data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except _SlowHeader:
        raise field_error(at, "has too many blocks of metadata; save the image without them") from None
    except (OSError, ValueError):
        raise field_error(at, "is not an image that can be read; send a PNG, JPEG, WebP or GIF") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE or len(data) > MAX_IMAGE_BYTES:
        raise too_large
    return image

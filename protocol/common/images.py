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
MAX_PIXELS = 65_000_000  # A phone's photo of 64 megapixels has 9248 x 6944.
MAX_SIDE = 65_535
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ROTATED_90 = range(5, 9)  # EXIF orientations
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # Our own limit is lower.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # It warns of each damaged EXIF tag, up to 65,535.
_FREE_READS, _HEADER_CPU_S = 256, 0.05
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # The kinds of chunk that can hold an orientation.
_MAX_PNG_CHUNKS = 1 << 16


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


def format_of(data: bytes, at: FieldPath = ("image",)) -> str:
    """One of `FORMATS`. Pillow's MPO is a JPEG with more images after it, such as a phone's gain map."""
    return str(_open(data, at).format).replace("MPO", "JPEG")


def data_url(data: bytes) -> str:
    return f"data:image/{format_of(data).lower()};base64," + base64.b64encode(data).decode()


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
    return (image.height, image.width) if _orientation(image, data, at) in _ROTATED_90 else image.size


def is_upright(data: bytes, at: FieldPath) -> bool:
    """Whether the pixels are stored as they are meant to be seen."""
    return _orientation(_open(data, at), data, at) not in range(2, 9)


def _orientation(image: PIL.Image.Image, data: bytes, at: FieldPath) -> object:
    if image.format == "PNG" and (header := _png_header_with_trailing_metadata(data)):
        image = _open(header, at)
    with suppress(SyntaxError, ValueError, struct.error):  # Damaged EXIF data is ignored.
        # A PNG's own `getexif` would decode every pixel, to reach the chunks after them.
        return PIL.Image.Image.getexif(image).get(PIL.ExifTags.Base.Orientation)
    return None


def _png_header_with_trailing_metadata(data: bytes) -> bytes | None:
    """The header, with the metadata that follows the pixels moved into it. None if there is no such metadata."""
    start, first_pixels, trailing = 8, 0, []
    for _ in range(_MAX_PNG_CHUNKS):
        kind, stop = data[start + 4 : start + 8], start + 12 + int.from_bytes(data[start : start + 4])
        if stop > len(data) or kind == b"IEND" or (first_pixels and kind == b"fcTL"):  # fcTL starts the next frame.
            break
        if kind == b"IDAT":
            first_pixels = first_pixels or start
        elif first_pixels and kind in _PNG_METADATA:
            trailing.append(data[start:stop])
        start = stop
    # Pillow stops reading at the length and the kind of the first chunk of pixels.
    return b"".join([data[:first_pixels], *trailing, data[first_pixels : first_pixels + 8]]) if trailing else None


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

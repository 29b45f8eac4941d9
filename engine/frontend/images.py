"""Decodes an image for a model: upright, in RGB, and in bounded memory."""

import io
import struct
import threading
from contextlib import nullcontext, suppress

import PIL.ExifTags
import PIL.Image
from PIL.Image import Image, Transpose

from slackwater.core.errors import Kind, RequestError

LARGE_PIXELS = 1 << 24
"""A larger image is halved on each side as it is decoded. That leaves 4 million pixels or more."""

_TO_UPRIGHT = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# A large image takes hundreds of MB, so a process decodes one at a time for sync requests, and one for queued ones.
_LARGE_LOCKS = {sync: threading.Lock() for sync in (True, False)}


def decode_image(data: bytes, *, sync: bool) -> Image:
    """What is transparent becomes white. The file's header must have passed the limits of `protocol`."""
    try:
        header = PIL.Image.open(io.BytesIO(data))
        large = header.width * header.height > LARGE_PIXELS
        with _LARGE_LOCKS[sync] if large else nullcontext():
            return _decode(data, halve=large)
    except Exception:  # Pillow's decoders raise errors of many kinds.
        message = "An image is damaged or cut short; send it again."
        raise RequestError(Kind.INVALID_REQUEST, message, "messages") from None


def _decode(data: bytes, *, halve: bool) -> Image:
    image: Image = PIL.Image.open(io.BytesIO(data))
    # JPEG's decoder halves by itself, and so never holds all the pixels.
    if halve and image.draft(None, (image.width // 2, image.height // 2)):
        halve = False
    image.load()
    turn = None
    with suppress(SyntaxError, ValueError, struct.error):  # With damaged EXIF data, the image is left unturned.
        turn = _TO_UPRIGHT.get(image.getexif().get(PIL.ExifTags.Base.Orientation, 1))
    if image.mode == "I;16":  # Pillow would clip its values, not scale them.
        image = image.point(lambda value: value / 256).convert("L")
    if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
        image = image.convert(mode)
    if halve:
        image = image.reduce(2)
    if mode == "RGBA":
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image if turn is None else image.transpose(turn)

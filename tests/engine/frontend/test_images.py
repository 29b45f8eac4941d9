"""An image's orientation and size: in the header check, in the engine, and on the way to an attached server."""

import asyncio
import io
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from slackwater.core.errors import RequestError
from slackwater.core.requests import Image, Tier
from slackwater.core.settings import Settings
from slackwater.engine.frontend import images
from slackwater.engine.frontend.images import decode_image
from slackwater.protocol.common.images import data_of, data_url, size_of
from slackwater.workers.backends.images import ImageFetcher

PHONE = 8160, 6144


def corners(size=(64, 32)):
    """Four colours, so that every flip and turn looks different."""
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    return PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST)


def exif(orientation):
    tags = PIL.Image.Exif()
    tags[PIL.ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def after_pixels(kind, body):
    png, chunk = saved(corners(), "PNG"), kind + body
    return png[:-12] + len(body).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[-12:]


FILES = {
    "JPEG": lambda tags: saved(corners(), "JPEG", exif=tags),
    "JPEG with a second image": lambda tags: saved(
        corners(), "MPO", exif=tags, save_all=True, append_images=[corners()]
    ),
    "WebP": lambda tags: saved(corners(), "WEBP", exif=tags),
    "PNG": lambda tags: saved(corners(), "PNG", exif=tags),
    "PNG, after the pixels": lambda tags: after_pixels(b"eXIf", tags.removeprefix(b"Exif\0\0")),
    "PNG, as ImageMagick's text": lambda tags: after_pixels(
        b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(f"\nexif\n{len(tags)}\n{tags.hex()}\n".encode())
    ),
}


def for_attached_server(url):
    return asyncio.run(ImageFetcher(Settings()).upright_url(Image(url, 0, 0), Tier.SYNC, "account"))


@pytest.mark.parametrize("kind", FILES)
def test_every_orientation_is_read_upright(kind):
    seen = set()
    for orientation in range(1, 9):
        data = FILES[kind](exif(orientation))
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        seen.add(upright.tobytes())
        assert size_of(data, ()) == upright.size
        np.testing.assert_array_equal(decode_image(data, sync=True), upright)

        url = for_attached_server(given := data_url(data))
        assert (url == given) == (orientation == 1)
        assert url.startswith(("data:image/jpeg;", "data:image/png;", "data:image/webp;"))
        sent = PIL.Image.open(io.BytesIO(data_of(url, ())))
        assert sent.getexif().get(PIL.ExifTags.Base.Orientation, 1) == 1
        assert np.abs(np.array(sent, int) - np.array(upright)).mean() < (1e-9 if "PNG" in kind else 4)
    assert len(seen) == 8


@pytest.mark.parametrize("kind", FILES)
def test_damaged_exif_data_leaves_an_image_as_it_is(kind):
    data = FILES[kind](b"Exif\0\0not a TIFF header")
    assert size_of(data, ()) == decode_image(data, sync=True).size == (64, 32)


def test_a_pngs_orientation_is_read_without_its_pixels():
    data = bytearray(FILES["PNG, after the pixels"](exif(6)))
    data[data.index(b"IDAT") + 4] ^= 0xFF
    assert size_of(bytes(data), ()) == (32, 64)
    with pytest.raises(RequestError, match="damaged"):
        decode_image(bytes(data), sync=True)


def test_a_phones_photo_is_taken_and_is_never_held_whole(monkeypatch):
    data = saved(corners(PHONE), "JPEG", exif=exif(6))
    monkeypatch.setattr(PIL.Image.Image, "reduce", None)
    image = decode_image(data, sync=False)
    assert (size_of(data, ()), image.size) == (PHONE[::-1], (3072, 4080))
    np.testing.assert_allclose([image.getpixel((9, 9)), image.getpixel((3000, 9))], [(0, 0, 255), (255, 0, 0)], atol=3)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "LA"])
def test_a_large_image_of_any_mode_is_halved(monkeypatch, mode):
    monkeypatch.setattr(images, "LARGE_PIXELS", 2000)
    image = decode_image(saved(PIL.Image.new("RGB", (64, 33), "white").convert(mode), "PNG", exif=exif(8)), sync=True)
    assert (image.mode, image.size, image.getcolors()) == ("RGB", (17, 32), [(17 * 32, (255, 255, 255))])


def test_a_large_queued_image_holds_up_only_other_large_queued_images(monkeypatch):
    large, small, decode = saved(corners(), "PNG"), saved(corners((4, 4)), "PNG"), images._decode
    started, finish = threading.Event(), threading.Event()

    def slow(data, *, halve):
        if not started.is_set():
            started.set()
            finish.wait()
        return decode(data, halve=halve)

    monkeypatch.setattr(images, "LARGE_PIXELS", 2000)
    monkeypatch.setattr(images, "_decode", slow)
    with ThreadPoolExecutor(4) as pool:
        try:
            pool.submit(decode_image, large, sync=False)
            assert started.wait(30)
            second = pool.submit(decode_image, large, sync=False)
            assert pool.submit(decode_image, large, sync=True).result(30).size == (32, 16)
            assert pool.submit(decode_image, small, sync=False).result(30).size == (4, 4)
            assert not second.done()
        finally:
            finish.set()
    assert second.result().size == (32, 16)

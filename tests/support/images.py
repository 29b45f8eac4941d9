import base64
import io

import PIL.Image
import PIL.ImageDraw


def image_file(colour="red", size=(96, 40), format="PNG", **options):
    """A disc on white."""
    image, file = PIL.Image.new("RGB", size, "white"), io.BytesIO()
    PIL.ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 2.5, colour)
    image.save(file, format, **options)
    return file.getvalue()


def image_part(data, **options):
    url = data if isinstance(data, str) else "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, **options}}

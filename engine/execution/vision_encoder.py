"""A vision model's encoder: it cuts images into tiles, and turns each tile into embeddings for the decoder."""

import io
import struct
from contextlib import suppress

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.execution.forward_pass import BoundSegment
from slackwater.engine.execution.module_segments import ModuleSegments
from slackwater.engine.execution.request_state import TileState
from slackwater.engine.inputs import GenerationRequest, ImageFile
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.loader import WeightLoader


class VisionEncoder:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> None:
        assert checkpoint.vision is not None, "This model has no vision encoder."
        self._vision, self._device = checkpoint.vision(checkpoint.folder), device
        weights = WeightLoader(checkpoint.folder)
        self._module = self._vision.encoder(lambda name: weights[name][:].to(device, dtype, copy=True)).eval()
        self._segments = ModuleSegments(self._module)

    def preprocess(self, request: GenerationRequest) -> list[TileState]:
        """Decode the request's images, and cut them into the tiles that its prompt has tokens for."""
        pixels = [tile for image in request.images for tile in self._vision.tiles(_open(image), image.low_detail)]
        return [TileState(tile.start, tile.stop, each) for tile, each in zip(request.tiles, pixels, strict=True)]

    def dummy_tile(self) -> TileState:
        """For measuring the memory that encoding takes at most."""
        return TileState(0, 0, np.zeros((*self._vision.largest_tile, 3), np.uint8))

    def segments(self, tile: TileState) -> list[BoundSegment]:
        """Once all of them have run, the tile has its embeddings."""

        def encode() -> None:
            pixels = torch.from_numpy(tile.pixels).to(self._device).float()
            tile.embeddings, tile.pixels = self._module(pixels), None

        *to_each_layer, to_the_end = self._segments.of(encode)
        return [*to_each_layer * self._vision.calls_per_layer(tile.pixels), to_the_end]


def _open(given: ImageFile) -> PIL.Image.Image:
    """The image in RGB, turned upright, with white where it is transparent."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(given.path.read_bytes()))
        if image.format != "PNG":
            with suppress(SyntaxError, struct.error):  # With damaged EXIF data, the image is left unturned.
                image = PIL.ImageOps.exif_transpose(image)
        if image.mode == "I;16":  # Pillow would clip its values, not scale them.
            image = image.point(lambda value: value / 256).convert("L")
        if image.size != given.size:
            raise ValueError
        if not image.has_transparency_data:
            return image.convert("RGB")
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    except Exception:  # Pillow's decoders raise errors of many kinds.
        raise RequestError(
            Kind.INVALID_REQUEST, "An image is damaged or cut short; send it again.", "messages"
        ) from None

"""The engine's side of vision: pictures to tiles, and tiles to embeddings."""

import io
import struct
from collections.abc import Generator
from contextlib import suppress
from functools import partial

import PIL.Image
import PIL.ImageOps
import torch

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.execution.segments import in_pieces, make_pausable
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.scheduling.scheduler import Chunk
from slackwater.engine.scheduling.sequence import ImageInput, Sequence

Patches = list[tuple[int, torch.Tensor]]
"""Rows of a step, each with the embeddings that start there."""


class VisionEncoder:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> None:
        assert checkpoint.family is not None, "only a vision model has eyes"
        self._family, self._device = checkpoint.family(checkpoint.folder), device
        self._encoder = self._family.encoder(WeightLoader(checkpoint.folder, device)).to(dtype).eval()
        make_pausable(self._encoder)

    def cut(self, sequence: Sequence) -> None:
        """Give each of its tiles its pixels."""
        pixels = [
            tile for picture in sequence.pictures for tile in self._family.tiles(_open(picture), picture.low_detail)
        ]
        for tile, each in zip(sequence.tiles, pixels, strict=True):
            tile.pixels = each
        sequence.pictures = ()

    def patches(self, chunks: list[Chunk]) -> Generator[None, None, Patches]:
        """A tile is encoded when a step first reaches it, so one in a cached prefix never is."""
        patches, row = [], 0
        for sequence, rows in chunks:
            start, stop = sequence.computed, sequence.computed + rows
            for tile in sequence.tiles_in(start, stop):
                if tile.embeddings is None:
                    pixels = torch.from_numpy(tile.pixels).to(self._device).float()
                    tile.embeddings, tile.pixels = (yield from in_pieces(partial(self._encoder, pixels))), None
                first = max(start, tile.start)
                patches.append((row + first - start, tile.embeddings[first - tile.start : stop - tile.start]))
            row += rows
        return patches


def _open(picture: ImageInput) -> PIL.Image.Image:
    """Upright, and on white where it is transparent."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(picture.data))
        if image.format != "PNG":
            with suppress(SyntaxError, struct.error):  # Damaged EXIF turns nothing.
                image = PIL.ImageOps.exif_transpose(image)
        if image.mode == "I;16":  # Pillow would clip its values, not scale them.
            image = image.point(lambda value: value / 256).convert("L")
        if image.size != picture.size:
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

"""A vision model's encoder: it cuts images into tiles, and turns each tile into embeddings for the decoder."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Tier
from slackwater.engine.execution.forward_pass import BoundSegment
from slackwater.engine.execution.module_segments import ModuleSegments
from slackwater.engine.execution.request_state import TileState
from slackwater.engine.frontend.images import decode_image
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
        pixels = [tile for image in request.images for tile in self._tiles(image, request.tier)]
        return [TileState(tile.start, tile.stop, each) for tile, each in zip(request.tiles, pixels, strict=True)]

    def _tiles(self, image: ImageFile, tier: Tier) -> list[NDArray[Any]]:
        try:
            data = image.path.read_bytes()
        except OSError as error:
            raise RequestError(Kind.UNAVAILABLE, f"The engine cannot read an image: {error.strerror}.") from None
        return self._vision.tiles(decode_image(data, sync=tier is Tier.SYNC), image.size, image.low_detail)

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

"""Kimi K2.5. An image is one tile of its own shape and resolution, shrunk only if it has too many patches."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from slackwater.engine.models.errors import unsupported

_LOW_DETAIL_PATCHES = 1024
_BLOCK_PATCHES = 2048  # how many the encoder takes through a layer at once, which bounds the time of a segment
_ONLY = {
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


class KimiK25:
    decoder_prefix = "language_model."
    placeholder = "<|media_pad|>"

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self._config: dict[str, Any] = config["vision_config"]
        self._processor = json.loads((folder / "preprocessor_config.json").read_bytes())["media_proc_cfg"]
        self._patch: int = self._config["patch_size"]
        self._token_side: int = self._patch * self._config["merge_kernel_size"][0]
        self._max_patches: int = self._processor["in_patch_limit"]
        self._max_side: int = self._processor["patch_limit_on_one_side"] * self._patch
        self.tile_token_id: int = config["media_placeholder_token_id"]
        # Part of a patch and the padding do not count toward the limit. They add under two rows of tokens.
        rows = math.ceil(self._max_patches * self._patch**2 / self._max_side / self._token_side) + 2
        self.largest_tile = rows * self._token_side, self._max_side

    @staticmethod
    def decoder_config(raw: dict[str, Any]) -> dict[str, Any]:
        outer = {name: raw[name] for name in ("dtype", "torch_dtype", "quantization_config") if raw.get(name)}
        decoder: dict[str, Any] = raw["text_config"] | outer | {"architectures": ["DeepseekV3ForCausalLM"]}
        return decoder

    @staticmethod
    def encoder_parameters(name: str, raw: dict[str, Any]) -> int:
        config = raw["vision_config"]
        for option, only in _ONLY.items():
            if config.get(option, only) != only:
                raise unsupported(name, f"sets {option} to {config[option]}", f"choose one with {only}")
        width = config["vt_hidden_size"]
        merged = width * math.prod(config["merge_kernel_size"])
        embeddings = 3 * config["patch_size"] ** 2 + config["init_pos_emb_height"] * config["init_pos_emb_width"]
        layers = config["vt_num_hidden_layers"] * (4 * width + 2 * config["vt_intermediate_size"])
        return int(width * (embeddings + layers) + merged * (merged + raw["text_config"]["hidden_size"]))

    def _scaled(self, size: tuple[int, int], low_detail: bool) -> tuple[int, int]:
        limit = min(self._max_patches, _LOW_DETAIL_PATCHES) if low_detail else self._max_patches
        patches = math.prod(max(side // self._patch, 1) for side in size)
        scale = min(1, math.sqrt(limit / patches), self._max_side / max(size))
        width, height = (max(int(side * scale), 1) for side in size)
        return width, height

    def _grid(self, size: tuple[int, int], low_detail: bool) -> tuple[int, int]:
        """How many columns and rows of tokens the image becomes."""
        columns, rows = (-(-side // self._token_side) for side in self._scaled(size, low_detail))
        return columns, rows

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str:
        return self.placeholder * math.prod(self._grid(size, low_detail))

    def tiles(self, image: Image, size: tuple[int, int], low_detail: bool) -> list[NDArray[Any]]:
        width, height = (count * self._token_side for count in self._grid(size, low_detail))
        scaled = image.resize(self._scaled(size, low_detail), Resampling.BICUBIC)
        return [np.array(scaled.crop((0, 0, width, height)))]  # What lies outside the image is black.

    def calls_per_layer(self, pixels: NDArray[Any]) -> int:
        return math.ceil(int(pixels.shape[0] * pixels.shape[1]) / self._patch**2 / _BLOCK_PATCHES)

    def encoder(self, read_tensor: Callable[[str], Any]) -> Any:
        from slackwater.engine.models.vision.moonvit import MoonViT

        return MoonViT(self._config, self._processor, _BLOCK_PATCHES, read_tensor)

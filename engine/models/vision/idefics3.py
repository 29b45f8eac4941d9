"""SmolVLM. An image is stretched over a grid of square tiles, and a last tile shows all of it."""

import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

_AROUND = "<fake_token_around_image>"
_DEFAULT_SIZES = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


class Idefics3:
    decoder_prefix = "text_model."
    placeholder = "<image>"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = json.loads((folder / "config.json").read_bytes())
        older = folder / "preprocessor_config.json"
        self._processor = (
            json.loads(older.read_bytes())
            if older.exists()
            else json.loads((folder / "processor_config.json").read_bytes())["image_processor"]
        )
        self._side: int = self._processor["max_image_size"]["longest_edge"]
        self._tile_tokens: int = (self._side // config["vision_config"]["patch_size"] // config["scale_factor"]) ** 2
        self.tile_token_id: int = config["image_token_id"]
        self.largest_tile = self._side, self._side

    @staticmethod
    def decoder_config(raw: dict[str, Any]) -> dict[str, Any]:
        outer = {name: raw[name] for name in ("dtype", "torch_dtype", "tie_word_embeddings") if raw.get(name)}
        decoder: dict[str, Any] = raw["text_config"] | outer | {"architectures": ["LlamaForCausalLM"]}
        return decoder

    @staticmethod
    def encoder_parameters(name: str, raw: dict[str, Any]) -> int:
        config = _DEFAULT_SIZES | raw["vision_config"]
        embeddings = 3 * config["patch_size"] ** 2 + (config["image_size"] // config["patch_size"]) ** 2
        layers = config["num_hidden_layers"] * (4 * config["hidden_size"] + 2 * config["intermediate_size"])
        connector = raw["scale_factor"] ** 2 * raw["text_config"]["hidden_size"]
        return int(config["hidden_size"] * (embeddings + layers + connector))

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size with the longer side scaled to the model's `longest_edge`, and the shorter side made even."""
        longest, ratio = self._processor["size"]["longest_edge"], size[0] / size[1]
        shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
        shorter = max(shorter + shorter % 2, 1)
        return (longest, shorter) if ratio >= 1 else (shorter, longest)

    def _grid(self, size: tuple[int, int], low_detail: bool) -> tuple[int, int]:
        """How many columns and rows of tiles the image is cut into."""
        if low_detail or not self._processor["do_image_splitting"]:
            return 1, 1
        width, height = self._scaled(size)
        along, ratio = -(-max(width, height) // self._side), width / height
        across = max(-(-int(along * self._side / ratio if ratio >= 1 else along * self._side * ratio) // self._side), 1)
        return (along, across) if ratio >= 1 else (across, along)

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str:
        (columns, rows), tile = self._grid(size, low_detail), self.placeholder * self._tile_tokens
        whole = f"{_AROUND}<global-img>{tile}{_AROUND}"
        if (columns, rows) == (1, 1):
            return whole
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join([*lines, "", whole])

    def tiles(self, image: Image, size: tuple[int, int], low_detail: bool) -> list[NDArray[Any]]:
        (columns, rows), side = self._grid(size, low_detail), self._side
        resample = Resampling(self._processor["resample"])
        image = image.resize(self._scaled(size), resample).resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row, column in product(range(rows), range(columns))]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        if len(tiles) > 1:
            tiles.append(image.resize((side, side), resample))
        return [np.array(tile) for tile in tiles]

    def calls_per_layer(self, pixels: NDArray[Any]) -> int:
        return 1

    def encoder(self, read_tensor: Callable[[str], Any]) -> Any:
        import torch
        from transformers.models.idefics3 import Idefics3Config, modeling_idefics3

        config: Any = Idefics3Config.from_pretrained(self._folder)
        processor = self._processor
        config.vision_config._attn_implementation = "sdpa"

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.vision_model = modeling_idefics3.Idefics3VisionTransformer(config.vision_config)
                self.connector = modeling_idefics3.Idefics3Connector(config)

            def forward(self, pixels: torch.Tensor) -> Any:
                mean, deviation = pixels.new_tensor(processor["image_mean"]), pixels.new_tensor(processor["image_std"])
                scaled = ((pixels * processor["rescale_factor"] - mean) / deviation).permute(2, 0, 1)
                return self.connector(self.vision_model(scaled[None].to(self.vision_model.dtype)).last_hidden_state)[0]

        with torch.device("meta"):
            encoder = Encoder()
        encoder.load_state_dict({name: read_tensor(f"model.{name}") for name in encoder.state_dict()}, assign=True)
        return encoder

"""MoonViT, the vision tower of Kimi K2.5, with its projector.

Every patch attends to all of the image, which can have over 16,000 of them. So each layer takes the patches a block at
a time, and a step can be preempted between two blocks.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ReadTensor = Callable[[str], Tensor]

_ROPE_THETA = 10_000
_NORM_EPS = 1e-5


class MoonViT(torch.nn.Module):
    def __init__(self, config: dict[str, Any], processor: dict[str, Any], block_patches: int, read: ReadTensor) -> None:
        super().__init__()
        self._patch, self._merge = config["patch_size"], config["merge_kernel_size"][0]
        self._head_size = config["vt_hidden_size"] // config["vt_num_attention_heads"]
        self._mean, self._deviation = processor["image_mean"], processor["image_std"]
        self._block_patches = block_patches
        self.patch_embed = _linear(read, "vision_tower.patch_embed.proj")
        self.pos_emb = read("vision_tower.patch_embed.pos_emb.weight")  # [rows, columns, width]
        self.layers = torch.nn.ModuleList(
            _Layer(read, f"vision_tower.encoder.blocks.{index}", self._head_size)
            for index in range(config["vt_num_hidden_layers"])
        )
        self.final_layernorm = _layer_norm(read, "vision_tower.encoder.final_layernorm")
        self.pre_norm = _layer_norm(read, "mm_projector.pre_norm", config.get("projector_ln_eps", _NORM_EPS))
        self.projector = torch.nn.Sequential(
            _linear(read, "mm_projector.proj.0"), torch.nn.GELU(), _linear(read, "mm_projector.proj.2")
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] in 0 to 255, to [tokens, the decoder's hidden size]."""
        rows, columns = (side // self._patch for side in pixels.shape[:2])
        scaled = (pixels / 255 - pixels.new_tensor(self._mean)) / pixels.new_tensor(self._deviation)
        patches = _squares(scaled.to(self.pos_emb.dtype), self._patch).transpose(1, 2).flatten(1)  # channel first
        learned = F.interpolate(self.pos_emb.permute(2, 0, 1)[None].float(), (rows, columns), mode="bicubic")
        positions = learned.flatten(2)[0].T.to(patches.dtype)

        size = self._block_patches
        blocks = [self.patch_embed(x) + at for x, at in zip(patches.split(size), positions.split(size), strict=True)]
        rotations = self._rotations(rows, columns, pixels.device).split(size)
        for layer in self.layers:
            blocks = layer(blocks, rotations)
        grid = self.pre_norm(self.final_layernorm(torch.cat(blocks))).unflatten(0, (rows, columns))
        merged = _squares(grid, self._merge).flatten(1)
        return torch.cat([self.projector(block) for block in merged.split(size // self._merge**2)])

    def _rotations(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """[patches, 1, 1, head size / 2], complex. A head's pairs turn by the patch's column and its row in turn."""
        frequencies = _ROPE_THETA ** -(torch.arange(0, self._head_size, 4, device=device) / self._head_size)
        index = torch.arange(rows * columns, device=device)
        angles = torch.stack([(index % columns)[:, None] * frequencies, (index // columns)[:, None] * frequencies], -1)
        return torch.polar(torch.ones_like(angles), angles).flatten(1)[:, None, None]


class _Layer(torch.nn.Module):
    def __init__(self, read: ReadTensor, name: str, head_size: int) -> None:
        super().__init__()
        self._head_size = head_size
        self.norm0, self.norm1 = (_layer_norm(read, f"{name}.{each}") for each in ("norm0", "norm1"))
        self.wqkv, self.wo, self.fc0, self.fc1 = (
            _linear(read, f"{name}.{each}") for each in ("wqkv", "wo", "mlp.fc0", "mlp.fc1")
        )

    def forward(self, blocks: list[Tensor], rotations: list[Tensor]) -> list[Tensor]:
        projected = torch.cat([self._project(*each) for each in zip(blocks, rotations, strict=True)])
        queries, keys, values = projected.permute(1, 2, 0, 3)[:, None]  # each [1, heads, patches, head size]
        outputs = []
        for x, query in zip(blocks, queries.split(len(blocks[0]), 2), strict=True):
            x = x + self.wo(F.scaled_dot_product_attention(query, keys, values)[0].transpose(0, 1).flatten(1))
            outputs.append(x + self.fc1(F.gelu(self.fc0(self.norm1(x)), approximate="tanh")))
        return outputs

    def _project(self, x: Tensor, rotations: Tensor) -> Tensor:
        """[patches, 3, heads, head size]: the rotated queries and keys, and the values."""
        qkv: Tensor = self.wqkv(self.norm0(x)).unflatten(1, (3, -1, self._head_size))
        pairs = torch.view_as_complex(qkv[:, :2].float().unflatten(3, (-1, 2)))
        qkv[:, :2] = torch.view_as_real(pairs * rotations).flatten(3)
        return qkv


def _squares(grid: Tensor, side: int) -> Tensor:
    """Cut [rows, columns, values] into [squares, side * side, values], both in reading order."""
    cut: Tensor = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side))
    return cut.transpose(1, 2).flatten(2, 3).flatten(0, 1)


def _linear(read: ReadTensor, name: str) -> torch.nn.Module:
    """The patch embedding is stored as a convolution whose stride is its size, which is one matrix product too."""
    weight = read(f"{name}.weight").flatten(1)
    return _with(torch.nn.Linear(weight.shape[1], len(weight), device="meta"), weight, read(f"{name}.bias"))


def _layer_norm(read: ReadTensor, name: str, eps: float = _NORM_EPS) -> torch.nn.Module:
    weight = read(f"{name}.weight")
    return _with(torch.nn.LayerNorm(len(weight), eps, device="meta"), weight, read(f"{name}.bias"))


def _with(module: torch.nn.Module, weight: Tensor, bias: Tensor) -> torch.nn.Module:
    module.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return module.requires_grad_(False)

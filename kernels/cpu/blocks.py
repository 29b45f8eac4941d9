"""Copies KV blocks out of the cache and into it. The copies go token by token, whatever this CPU's panel width is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu.tile import PANEL
from slackwater.kernels.interface import Floats


def read(keys: Floats, values: Floats, size: int, blocks: list[int]) -> Tensor:
    """[blocks, KV heads, 2 * BLOCK_TOKENS * size]"""
    by_token = torch.from_numpy(keys[blocks]).mT.flatten(2, 3)
    return torch.stack([by_token, _from_panels(values[blocks], size)], 2).flatten(2)


def write(keys: Floats, values: Floats, size: int, blocks: list[int], copied: Tensor) -> None:
    new_keys, new_values = copied.unflatten(2, (2, BLOCK_TOKENS, size)).unbind(2)
    keys[blocks] = new_keys.unflatten(2, (-1, PANEL)).mT.numpy()
    values[blocks] = _to_panels(new_values)


def read_latent(cache: Floats, size: int, blocks: list[int]) -> Tensor:
    """[blocks, 1, BLOCK_TOKENS * size]"""
    return _from_panels(cache[blocks], size).flatten(1)[:, None]


def write_latent(cache: Floats, size: int, blocks: list[int], copied: Tensor) -> None:
    cache[blocks] = _to_panels(copied[:, 0].unflatten(1, (BLOCK_TOKENS, size)))


def _from_panels(panels: Floats, size: int) -> Tensor:
    """From [..., panels, BLOCK_TOKENS, PANEL] to [..., BLOCK_TOKENS, size]."""
    return torch.from_numpy(panels).transpose(-3, -2).flatten(-2)[..., :size]


def _to_panels(rows: Tensor) -> Floats:
    padded = F.pad(rows, (0, -rows.shape[-1] % PANEL))
    panels: Floats = padded.unflatten(-1, (-1, PANEL)).transpose(-3, -2).numpy()
    return panels

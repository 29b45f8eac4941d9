"""The shapes of attention's tiles, for a model's heads and a GPU's shared memory."""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from slackwater.kernels.gpu.hardware import Hardware
from slackwater.kernels.interface import Heads, LatentHeads

_TALL_LANES = 128


@dataclass(frozen=True, slots=True)
class Tiling:
    tokens: int
    """The most in one tile."""
    programs: int
    """That share a tile, each with some of its heads."""
    lanes: int
    """The pairs of a token and a query head in one program."""
    keys: int
    """That a program reads at a time."""
    warps: int
    stages: int
    enough_programs: int
    """To keep the device busy. Contexts are split only to get this many."""
    least_span: int
    """The fewest keys in a split. Fewer would cost more to merge than they save."""

    @property
    def enough_tiles(self) -> int:
        return -(-self.enough_programs // self.programs)


def padded_size(size: int) -> int:
    return max(16, next_power_of_2(size))  # `tl.dot` takes no fewer


def short_and_tall(heads: Heads, hardware: Hardware, *, fp8_cache: bool = False) -> tuple[Tiling, Tiling]:
    """Short tiles are for decodes, whose time is that of reading the cache. Tall ones are for prefill."""
    group, size = heads.query // heads.kv, padded_size(heads.size)
    few = padded_size(group)
    if isinstance(heads, LatentHeads):
        return _latent(group, few, hardware, fp8_cache), _latent(group, max(few, _TALL_LANES), hardware, fp8_cache)
    # The block table's load takes half of the stages, so it takes five to load keys during a product. A tall tile then
    # holds three times 32 KB of keys and values beside up to 64 KB of queries, and consumer cards have 99 KB.
    keys, roomy = min(64, 8192 // size), hardware.shared_kb >= 163
    many = max(few, min(_TALL_LANES, (32768 if roomy else 16384) // size))
    # A multiprocessor runs about three short programs at once, or one tall one.
    short = Tiling(few // group, heads.kv, few, keys, 4, 5, 8 * hardware.multiprocessors, 128)
    warps, stages = 8 if many >= 128 else 4, 5 if roomy else 3
    return short, Tiling(many // group, heads.kv, many, keys, warps, stages, 2 * hardware.multiprocessors, 512)


def wide(heads: Heads, hardware: Hardware) -> Tiling | None:
    """Tall tiles of twice the lanes, which halve the reads of a long prefill. Only Hopper was measured with them."""
    if hardware.capability != (9, 0) or heads.size > 128 or isinstance(heads, LatentHeads):
        return None
    tall = short_and_tall(heads, hardware)[1]
    return replace(tall, tokens=2 * tall.lanes // (heads.query // heads.kv), lanes=2 * tall.lanes)


def _latent(heads: int, pairs: int, hardware: Hardware, fp8_cache: bool) -> Tiling:
    """At a rank of 512, 64 keys or queries are 72 KB of shared memory. Hopper has 227 KB, and consumer cards 99.

    The stages are enough to load one tile of keys while another is multiplied, wherever two tiles fit.
    """
    keys = 64 if hardware.shared_kb >= 227 else 32
    lanes = min(pairs, keys)
    warps, stages = 4 if lanes == 16 else 8, 3 if lanes == keys else 5
    if fp8_cache:  # Latents are widened in registers, which hold no more than 32 of them for eight warps.
        keys, warps, stages = 32, 8, 5 if keys == 64 else stages
    return Tiling(pairs // heads, cdiv(pairs, lanes), lanes, keys, warps, stages, 2 * hardware.multiprocessors, 256)

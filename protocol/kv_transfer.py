"""The wire between a decode replica and a prefill replica. Every call is a POST with the internal token.

    /prefill   A `Call` whose request has only `token_ids`, answered with frames as in `internal`. Each delta's usage
               says how many of the tokens are computed so far, and how many of those were cached already.
    /blocks    A `BlocksCall`. The answer is the bytes of the leading blocks that the replica has, or a `NixlLease`.
    /release   The id of a lease. 200 says that it still held, so what was read under it is valid.

Each call carries `FORMAT_HEADER`, and gets `INCOMPATIBLE` unless both replicas have the same value.
"""

from typing import Annotated

import msgspec

PREFILL_PATH, BLOCKS_PATH, RELEASE_PATH = "/prefill", "/blocks", "/release"
PATHS = (PREFILL_PATH, BLOCKS_PATH, RELEASE_PATH)
FORMAT_HEADER = "slackwater-kv-format"
"""A digest of the model's weights and of the layout of its blocks."""
BYTES_TYPE = "application/octet-stream"
INCOMPATIBLE, GONE = 409, 410


class BlocksCall(msgspec.Struct, frozen=True):
    account: str
    hashes: Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1)]
    nixl: bool = False
    """The caller would rather read the blocks with NIXL."""


class NixlLease(msgspec.Struct, frozen=True):
    """Blocks that wait in the prefill replica's memory until they are released, or for a few seconds."""

    id: bytes
    agent_metadata: bytes
    address: int
    size: int

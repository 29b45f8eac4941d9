"""The order in which a batch's items are claimed: those that share a prefix go together, to hit the prefix cache."""

import zlib
from array import array
from collections.abc import Sequence

_DEPTHS = (128, 256, 512, 1024, 4096, 16384)


class PrefixOrder:
    """Keeps a checksum of each payload's first bytes at a few depths, and never the payload."""

    def __init__(self) -> None:
        self._checksums = {depth: array("I") for depth in _DEPTHS}
        self._longest = 0

    def __len__(self) -> int:
        return len(self._checksums[_DEPTHS[0]])

    def add(self, payload: bytes) -> None:
        self._longest = max(self._longest, len(payload))
        checksum, start = 0, 0
        for depth, checksums in self._checksums.items():
            checksum = zlib.crc32(payload[start:depth], checksum)
            checksums.append(checksum)
            start = depth

    def numbers(self) -> Sequence[int]:
        """Item numbers in claim order. A group takes its first member's place, so unrelated items keep their order."""
        import numpy as np  # Only a process that takes submits pays for this import.

        order = np.arange(len(self), dtype=np.int32)
        # Stable sorts from the deepest prefix to the shallowest leave the deep groups nested in the shallow ones.
        for depth in reversed(_DEPTHS):
            if depth <= self._longest:
                _, first, group = np.unique(self._checksums[depth], return_index=True, return_inverse=True)
                order = order[first[group[order]].argsort(kind="stable")]
        return array("i", order.tobytes())

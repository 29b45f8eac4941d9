"""The bytes of a token that is not whole characters, read from how its vocabulary spells it."""

import re

# Byte-level BPE spells a byte as itself if Latin-1 prints it, and otherwise as the next free character from U+0100.
_UNPRINTED = [*range(33), *range(127, 161), 173]
BYTE_LEVEL_SPELLING = {byte: 256 + index for index, byte in enumerate(_UNPRINTED)}
"""For `str.translate`, on bytes that were decoded as Latin-1."""

_BYTES = {chr(BYTE_LEVEL_SPELLING.get(byte, byte)): byte for byte in range(256)}
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


def bytes_of(spelling: str) -> bytes | None:
    """For a token that decodes with a U+FFFD. None if its spelling is text, which then really has that character."""
    if fallback := _BYTE_FALLBACK.fullmatch(spelling):  # SentencePiece's
        return bytes.fromhex(fallback[1])
    return bytes(_BYTES[each] for each in spelling) if _BYTES.keys() >= set(spelling) else None

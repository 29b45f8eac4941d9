"""Seeded damage to valid inputs. Most of an input stays valid, so a case reaches deep into its parser."""

import copy
import math
from itertools import pairwise

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 17, 2**31, 2**63, 2**64 - 1, -(2**63), 0.5, -0.0, 1e308, 5e-324),
    *("", " ", "\0", "é😀\u2028", "7", "a" * 300, "text", "assistant", "function", "json_schema", "data:;base64,A"),
    *([], [[]], [None], [0], [""], [{}], {}, {"": None}, {"type": None}, {"name": {}}, {"schema": 1}),
]
NOT_JSON = [math.nan, math.inf, -math.inf, 2**70, "\ud800"]
ODD_BYTES = [
    *(b"\0", b"\xff", b"\xc1", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\r", b"\n", b"\n\n", b'"', b"\\", b"\\ud800"),
    *(b"{", b"}", b"[", b"]", b",", b":", b"null", b"NaN", b"+Inf", b"1e999", b"9" * 5000, b"[" * 3000, b"\x91" * 3000),
]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def mutated_value(rng, value, odd=ODD_VALUES + NOT_JSON):
    """A copy of a JSON value with up to three parts replaced, removed, or copied from elsewhere in it."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        if not (places := list(_places(value))):
            break
        (holder, key), (other, other_key), roll = rng.choice(places), rng.choice(places), rng.random()
        if roll < 0.2:
            del holder[key]
        elif roll < 0.35:
            holder[other_key if type(holder) is type(other) is dict else key] = copy.deepcopy(other[other_key])
        else:
            holder[key] = copy.deepcopy(rng.choice(odd))
    return value


def mutated_bytes(rng, data):
    """The bytes with up to three spans changed, removed or repeated, or with their end cut off."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        span = slice(start, start + rng.choice([0, 1, 1, 2, 8, 40]))
        if rng.random() < 0.1:
            del data[start:]
        else:
            data[span] = rng.choice([rng.choice(ODD_BYTES), rng.randbytes(len(data[span])), data[span] * 2, b""])
    return bytes(data)


def sometimes_mutated(rng, data):
    return mutated_bytes(rng, data) if rng.random() < 0.25 else data


def in_pieces(rng, data):
    cuts = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.choice([0, 1, 5, 30])))})
    return [data[start:end] for start, end in pairwise(cuts)]

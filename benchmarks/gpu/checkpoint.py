"""Writes a Llama checkpoint with random weights and a generated tokenizer, about as fast as the disk takes it."""

import itertools
import json
import math
import random
import string
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_POOL_VALUES = (1 << 24) + 1
"""Every matrix is cut from one repeating run of random values. Its length is odd, so that no two rows are alike."""
_FILES = 8
_END = "<|end_of_text|>"
_SPACE = "Ġ"  # A byte-level vocabulary's spelling of a space.


def write_checkpoint(folder: Path, shape: dict[str, Any], words: Iterable[str]) -> None:
    """Each of `words` is one token when it follows a space."""
    end = shape["vocab_size"] - 1
    config = transformers.LlamaConfig(
        **shape, max_position_embeddings=8192, architectures=["LlamaForCausalLM"], bos_token_id=end, eos_token_id=end
    )
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"dtype": "bfloat16"}, default=str))
    _tokenizer(shape["vocab_size"], words).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))

    pool = torch.empty(_POOL_VALUES).normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
    values = _bytes_of(pool)

    def write(index: int) -> None:
        _write_file(folder / f"model-{index}.safetensors", dict(shapes[index::_FILES]), values)

    with ThreadPoolExecutor(_FILES) as threads:
        list(threads.map(write, range(_FILES)))


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.bfloat16().view(torch.uint8).numpy().data


def _write_file(path: Path, shapes: dict[str, tuple[int, ...]], pool: memoryview) -> None:
    """In the safetensors format. Its own library would need every tensor in memory."""
    sizes = [2 * math.prod(shape) for shape in shapes.values()]
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    entries = {name: {"dtype": "BF16", "shape": shapes[name], "data_offsets": next(spans)} for name in shapes}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, left in zip(shapes, sizes, strict=True):
            source = _bytes_of(torch.ones(shapes[name])) if "norm" in name else pool
            start = 2 * random.Random(name).randrange(len(source) // 2)
            while left:
                left -= file.write(source[start : start + left])
                start = 0


def _tokenizer(size: int, words: Iterable[str]) -> Tokenizer:
    """Byte-level, like Llama 3's. A grammar's mask walks the vocabulary, so its tokens have a real one's lengths."""
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *(_SPACE + word for word in words)])
    draw = random.Random(0)
    while len(tokens) < size - 1:
        letters = string.ascii_lowercase if draw.random() < 0.95 else string.digits + string.punctuation
        tokens[draw.choice(("", _SPACE)) + "".join(draw.choices(letters, k=draw.randint(2, 9)))] = None
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer

"""Checks a checkpoint's weight files by their index and their headers, without reading a tensor."""

import json
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slackwater.core.errors import StartupError
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.errors import unsupported

WEIGHT_FILES = "model*.safetensors"  # Mistral's repositories hold a second copy, as consolidated.safetensors
ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def no_weights(name: str) -> StartupError:
    return StartupError(f"The model {name} has no {WEIGHT_FILES}: choose a checkpoint that transformers saved.")


def read_index(name: str, folder: Path) -> dict[str, str]:
    """Each tensor's file, if the checkpoint is in shards. Like transformers, it ignores an index beside one file."""
    if (folder / ONE_FILE).exists() or not (folder / _INDEX).exists():
        return {}
    try:
        return dict(json.loads((folder / _INDEX).read_bytes())["weight_map"])
    except (OSError, ValueError, TypeError, KeyError):
        raise _damaged(name, _INDEX) from None


def tensor_names(name: str, folder: Path) -> set[str]:
    """Refuses a file that is missing or cut short."""
    paths = {*folder.glob(WEIGHT_FILES)}
    if not paths:
        raise no_weights(name)
    names: set[str] = set()
    for path in sorted(paths | {folder / file for file in read_index(name, folder).values()}):
        try:
            with safe_open(path, "numpy") as file:  # It checks the header against the file's size.
                names.update(file.keys())
        except (OSError, SafetensorError):
            raise _damaged(name, path.name) from None
    return names


def require_decoder_tensors(name: str, config: ModelConfig, tensors: Collection[str], prefix: str) -> None:
    """Checks for the modules that every family has. `prefix` is left out of the names that have it."""
    modules = {tensor.replace(prefix, "", 1).rpartition(".")[0] for tensor in tensors}
    if "embed_tokens" in modules:
        what = "holds a decoder without its output layer, as an embedding model does"
        instead = "for embeddings, choose an encoder such as BERT, or Qwen3-Embedding with its modules.json"
        raise unsupported(name, what, instead)
    norms = (f"model.layers.{index}.input_layernorm" for index in range(len(config.kv_cache)))
    for module in ("model.embed_tokens", *norms, "model.norm", *config.matrices.keys() & {"lm_head"}):
        if module not in modules:
            raise StartupError(f"The weights of {name} lack {module}: download the model again.")


def _damaged(name: str, file: str) -> StartupError:
    return StartupError(f"The {file} of {name} is missing or damaged: download the model again.")

"""Find a model by folder or hub name. What cannot run is refused before its weights are downloaded."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.engine.config import ModelConfig, parse_config
from slackwater.engine.memory import free_host_bytes

WEIGHT_FILES = "model*.safetensors"  # Mistral's repositories hold a second copy, as consolidated.safetensors
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    eos_token_ids: frozenset[int]


def fetch(name: str, *, device: str = "auto") -> Checkpoint:
    local = Path(name).expanduser()
    folder = local if local.is_dir() else _download(name, ["config.json"])
    raw = _read_json(name, folder / "config.json")
    config = parse_config(name, raw)
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):
        require_memory(name, config, free_host_bytes())
    if not local.is_dir():
        folder = _download(name, [WEIGHT_FILES, *_SMALL_FILES])
    for pattern in (WEIGHT_FILES, "tokenizer.json"):
        if not any(folder.glob(pattern)):
            raise StartupError(f"The model {name} has no {pattern}: choose a checkpoint that transformers saved.")

    generation = folder / "generation_config.json"
    sources = [raw, _read_json(name, generation) if generation.exists() else {}]
    named = [source.get("eos_token_id") for source in sources]
    eos = [token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    return Checkpoint(name, folder, config, frozenset(eos))


def require_memory(name: str, config: ModelConfig, free_bytes: int) -> None:
    if config.weight_bytes > free_bytes:
        raise StartupError(
            f"The model {name} needs {config.weight_bytes / 1e9:.1f} GB for its weights, but only "
            f"{free_bytes / 1e9:.1f} GB of memory is free: choose a smaller model."
        )


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise StartupError(f"The model {name} has no readable {path.name}: check its name or folder.") from None


def _download(name: str, patterns: list[str]) -> Path:
    # Imported here because the engine process, which unpickles a Checkpoint, never needs them.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if patterns == ["config.json"]:
            with disable_progress_bars():
                return Path(snapshot_download(name, allow_patterns=patterns))
        return Path(snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise StartupError(f"The model {name} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from None
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
        raise StartupError(
            f"The model {name} is not a folder and could not be fetched from Hugging Face: "
            "check its name, the network, and HF_TOKEN if it is private."
        ) from None

"""Finds a model by folder or hub name. What cannot run is refused before its weights are downloaded."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.encoder_checkpoint import ENCODERS, EncoderCheckpoint, read_encoder
from slackwater.engine.models.registry import parse_config, vision_class
from slackwater.engine.models.vision.interface import VisionModel

WEIGHT_FILES = "model*.safetensors"  # Mistral's repositories hold a second copy, as consolidated.safetensors
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    eos_token_ids: frozenset[int]
    vision: type[VisionModel] | None = None
    reasoning: bool = False

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            self.name, self.config.context_length, Capabilities("generate", bool(self.vision), self.reasoning)
        )

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def decoder_prefix(self) -> str:
        return self.vision.decoder_prefix if self.vision else "model."


def fetch_any(name: str, *, device: str = "auto") -> Checkpoint | EncoderCheckpoint:
    raw = _read_json(name, _folder(name, ["config.json"]) / "config.json")
    if raw.get("model_type") not in ENCODERS:
        return fetch(name, device=device)
    checkpoint = read_encoder(name, _folder(name, _SMALL_FILES), raw)
    _with_weights(name)
    return checkpoint


def fetch(name: str, *, device: str = "auto") -> Checkpoint:
    """Like `fetch_any`, for a model that must be a decoder."""
    raw = _read_json(name, _folder(name, ["config.json"]) / "config.json")
    vision = vision_class(raw)
    config = parse_config(name, vision.decoder_config(raw) if vision else raw)
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):
        require_memory(name, config, free_host_bytes())
    folder = _with_weights(name)

    def optional(file: str) -> dict[str, Any]:
        return _read_json(name, folder / file) if (folder / file).exists() else {}

    named = [source.get("eos_token_id") for source in (raw, optional("generation_config.json"))]
    eos = {token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
    tokenizer = optional("tokenizer_config.json")
    eos |= {each["id"] for each in _added_tokens(name, folder, tokenizer) if each["content"] == _eos_text(tokenizer)}
    templates = [str(tokenizer.get("chat_template")), *(path.read_text() for path in folder.glob("*.jinja"))]
    return Checkpoint(name, folder, config, frozenset(eos), vision, any("</think>" in each for each in templates))


def _eos_text(tokenizer: dict[str, Any]) -> object:
    eos = tokenizer.get("eos_token")
    return eos["content"] if isinstance(eos, dict) else eos


def _added_tokens(name: str, folder: Path, tokenizer: dict[str, Any]) -> list[dict[str, Any]]:
    return list(_read_json(name, folder / "tokenizer.json").get("added_tokens", ())) if tokenizer else []


def _folder(name: str, patterns: list[str]) -> Path:
    local = Path(name).expanduser()
    return local if local.is_dir() else _download(name, patterns)


def _with_weights(name: str) -> Path:
    folder = _folder(name, [WEIGHT_FILES, *_SMALL_FILES])
    for pattern in (WEIGHT_FILES, "tokenizer.json"):
        if not any(folder.glob(pattern)):
            raise StartupError(f"The model {name} has no {pattern}: choose a checkpoint that transformers saved.")
    return folder


def free_host_bytes() -> int:
    import psutil  # A host that only runs the GPU report need not have it.

    return int(psutil.virtual_memory().available)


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
        if WEIGHT_FILES not in patterns:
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

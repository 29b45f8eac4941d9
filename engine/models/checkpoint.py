"""Finds a model by folder or hub name. What cannot run is refused before its weights are downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.encoder_checkpoint import ENCODERS, EncoderCheckpoint, read_encoder
from slackwater.engine.models.fit import available_bytes, require_memory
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


def read_config(name: str, quantize: str | None = None) -> ModelConfig | None:
    """A decoder's config, or None for an encoder. Nothing else is downloaded."""
    if (raw := _raw_config(name)).get("model_type") in ENCODERS:
        return None
    vision = vision_class(raw)
    return parse_config(name, vision.decoder_config(raw) if vision else raw, quantize)


def fetch_any(name: str, *, device: str = "auto", quantize: str | None = None) -> Checkpoint | EncoderCheckpoint:
    """`quantize` applies to decoders alone."""
    if (raw := _raw_config(name)).get("model_type") not in ENCODERS:
        return fetch(name, device=device, quantize=quantize)
    checkpoint = read_encoder(name, _folder(name, _SMALL_FILES), raw)
    _with_weights(name)
    return checkpoint


def fetch(name: str, *, device: str = "auto", quantize: str | None = None) -> Checkpoint:
    """Like `fetch_any`, for a model that must be a decoder."""
    vision = vision_class(raw := _raw_config(name))
    config = parse_config(name, vision.decoder_config(raw) if vision else raw, quantize)
    require_memory(name, config, available_bytes(device))
    folder = _with_weights(name)

    def optional(file: str) -> dict[str, Any]:
        return _read_json(name, folder / file) if (folder / file).exists() else {}

    named = [source.get("eos_token_id") for source in (raw, optional("generation_config.json"))]
    eos = {token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
    tokenizer = optional("tokenizer_config.json")
    eos |= {each["id"] for each in _added_tokens(name, folder, tokenizer) if each["content"] == _eos_text(tokenizer)}
    templates = [str(tokenizer.get("chat_template")), *(path.read_text() for path in folder.glob("*.jinja"))]
    return Checkpoint(name, folder, config, frozenset(eos), vision, any("</think>" in each for each in templates))


def _raw_config(name: str) -> dict[str, Any]:
    return _read_json(name, _folder(name, ["config.json"]) / "config.json")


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

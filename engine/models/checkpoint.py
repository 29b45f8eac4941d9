"""Finds a model by folder or hub name. What cannot run is refused before its weights are downloaded."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.encoder_checkpoint import DECODER_EMBEDDERS, EncoderCheckpoint, is_encoder, read_encoder
from slackwater.engine.models.errors import unsupported
from slackwater.engine.models.fit import require_fit, require_float32_fit
from slackwater.engine.models.generation_config import sampling_defaults
from slackwater.engine.models.parallel import ONE_RANK, Parallelism
from slackwater.engine.models.registry import parse_config, vision_class
from slackwater.engine.models.vision.interface import VisionModel
from slackwater.engine.models.weight_files import (
    ONE_FILE,
    WEIGHT_FILES,
    no_weights,
    read_index,
    require_decoder_tensors,
    tensor_names,
)

__all__ = ["WEIGHT_FILES", "Checkpoint", "check_files", "fetch", "fetch_any", "read_config"]

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_TIKTOKEN = "tiktoken.model"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", _TIKTOKEN]
_KIMI_END_OF_TURN = "<|im_end|>"  # Its config.json names only the token that ends a document.


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    eos_token_ids: frozenset[int]
    vision: type[VisionModel] | None = None
    reasoning: bool = False
    sampling_defaults: tuple[tuple[str, int | float], ...] = ()

    @property
    def info(self) -> ModelInfo:
        can = Capabilities("generate", bool(self.vision), self.reasoning, sampling_defaults=self.sampling_defaults)
        return ModelInfo(self.name, self.config.context_length, can)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def tokenizer_file(self) -> Path:
        return _tokenizer_file(self.folder)

    @property
    def decoder_prefix(self) -> str:
        return self.vision.decoder_prefix if self.vision else ""

    def digest(self) -> str:
        """Tells two revisions of a model apart. It samples each weight file, as reading them all could take minutes."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes() + repr(self.config.quantization).encode())
        for path in sorted(self.folder.glob(WEIGHT_FILES)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def read_config(name: str, quantize: str | None = None) -> ModelConfig | None:
    """A decoder's config, or None for an encoder that can run. No weights are downloaded."""
    if _is_encoder(name, raw := _raw_config(name)):
        read_encoder(name, _folder(name, _SMALL_FILES), raw)
        return None
    return _decoder_config(name, raw, quantize)


def check_files(name: str, device: str) -> None:
    """Refuses what `fetch_any` would for the model's files. Of weights on the hub, only a header is read."""
    raw = _raw_config(name)
    config = None if _is_encoder(name, raw) else _decoder_config(name, raw, None)
    folder = _check_before_download(name, raw, config, device)
    shards = {*read_index(name, folder).values()}
    if _is_local(name) or all((folder / file).exists() for file in shards or [ONE_FILE]):
        _require_tensors(name, raw, config, tensor_names(name, folder))
    elif not shards:
        _require_tensors(name, raw, config, _tensor_names_on_hub(name))


def fetch_any(
    name: str, *, device: str = "auto", quantize: str | None = None, parallelism: Parallelism = ONE_RANK
) -> Checkpoint | EncoderCheckpoint:
    """`quantize` and `parallelism` apply to decoders alone."""
    if not _is_encoder(name, raw := _raw_config(name)):
        return fetch(name, device=device, quantize=quantize, parallelism=parallelism)
    checkpoint = read_encoder(name, _folder(name, _SMALL_FILES), raw)
    _with_weights(name, raw, None, device)
    return checkpoint


def fetch(
    name: str, *, device: str = "auto", quantize: str | None = None, parallelism: Parallelism = ONE_RANK
) -> Checkpoint:
    """Like `fetch_any`, for a model that must be a decoder."""
    vision = vision_class(raw := _raw_config(name))
    config = _decoder_config(name, raw, quantize)
    require_fit(name, config, device, parallelism)
    folder = _with_weights(name, raw, config, device)

    def optional(file: str) -> dict[str, Any]:
        return _read_json(name, folder / file) if (folder / file).exists() else {}

    generation = optional("generation_config.json")
    named = [source.get("eos_token_id") for source in (raw, generation)]
    eos = {token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
    tokenizer = optional("tokenizer_config.json")
    eos |= _tokenizer_eos(name, folder, tokenizer)
    templates = [str(tokenizer.get("chat_template")), *(path.read_text() for path in folder.glob("*.jinja"))]
    reasoning = any("</think>" in each for each in templates)
    return Checkpoint(name, folder, config, frozenset(eos), vision, reasoning, sampling_defaults(generation))


def _raw_config(name: str) -> dict[str, Any]:
    return _read_json(name, _folder(name, ["config.json"]) / "config.json")


def _is_encoder(name: str, raw: dict[str, Any]) -> bool:
    return is_encoder(name, _folder(name, ["config.json", "modules.json"]), raw)


def _with_weights(name: str, raw: dict[str, Any], config: ModelConfig | None, device: str) -> Path:
    """`config` is None for an encoder."""
    _check_before_download(name, raw, config, device)
    folder = _folder(name, [WEIGHT_FILES, *_SMALL_FILES])
    _require_tensors(name, raw, config, tensor_names(name, folder))
    return folder


def _check_before_download(name: str, raw: dict[str, Any], config: ModelConfig | None, device: str) -> Path:
    folder = _folder(name, _SMALL_FILES)
    if config is None and raw["model_type"] in DECODER_EMBEDDERS:
        as_decoder = raw | {"architectures": [DECODER_EMBEDDERS[raw["model_type"]]], "tie_word_embeddings": True}
        require_float32_fit(name, parse_config(name, as_decoder).parameters, device)
    if config and _tokenizer_file(folder).name == _TIKTOKEN:
        _require_kimi_tokenizer(name, folder)
    if vision := vision_class(raw):
        _require_image_settings(name, folder, vision)
    if _is_local(name) and not any(folder.glob(WEIGHT_FILES)):
        raise no_weights(name)
    if config is None or _tokenizer_file(folder).name != _TIKTOKEN:
        _require_tokenizer_json(name, folder)
    for path in folder.glob("generation_config.json") if config else ():
        _read_json(name, path)
    if index := read_index(name, folder):
        _require_tensors(name, raw, config, index)
    return folder


def _require_tensors(name: str, raw: dict[str, Any], config: ModelConfig | None, tensors: Collection[str]) -> None:
    if config:
        vision = vision_class(raw)
        require_decoder_tensors(name, config, tensors, vision.decoder_prefix if vision else "")


def _require_tokenizer_json(name: str, folder: Path) -> None:
    if not (folder / "tokenizer.json").exists():
        others = [file for file in ("tekken.json", "tokenizer.model", _TIKTOKEN) if (folder / file).exists()]
        what = f"has only a {others[0]} and no tokenizer.json" if others else "has no tokenizer.json"
        instead = "choose a copy of it that has one, or serve it with another engine and --attach that"
        raise unsupported(name, what, instead)
    for path in (folder / "tokenizer.json", *folder.glob("tokenizer_config.json")):
        _read_json(name, path)


def _decoder_config(name: str, raw: dict[str, Any], quantize: str | None) -> ModelConfig:
    if (vision := vision_class(raw)) is None:
        return parse_config(name, raw, quantize)
    try:
        decoder, parameters = vision.decoder_config(raw), vision.encoder_parameters(name, raw)
    except KeyError as missing:
        raise StartupError(f"The config.json of {name} has no {missing}: download the model again.") from None
    return replace(parse_config(name, decoder, quantize), vision_parameters=parameters)


def _require_image_settings(name: str, folder: Path, vision: type[VisionModel]) -> None:
    try:
        vision(folder)
    except (OSError, ValueError, KeyError) as error:
        raise StartupError(f"The model {name} lacks a setting for images ({error}): download it again.") from None


def _tokenizer_file(folder: Path) -> Path:
    usual, tiktoken = folder / "tokenizer.json", folder / _TIKTOKEN
    return tiktoken if tiktoken.exists() and not usual.exists() else usual


def _require_kimi_tokenizer(name: str, folder: Path) -> None:
    """A tiktoken file does not say how text is split, and we know that only for Kimi's tokenizer."""
    config = _read_json(name, folder / "tokenizer_config.json")
    if config.get("tokenizer_class") != "TikTokenTokenizer" or "added_tokens_decoder" not in config:
        raise unsupported(name, f"has a {_TIKTOKEN} that is not Kimi's", "choose a checkpoint with a tokenizer.json")


def _tokenizer_eos(name: str, folder: Path, tokenizer: dict[str, Any]) -> set[int]:
    """`tokenizer` is the `tokenizer_config.json`."""
    eos = tokenizer.get("eos_token")
    eos = eos["content"] if isinstance(eos, dict) else eos
    if (file := _tokenizer_file(folder)).name == _TIKTOKEN:
        named = tokenizer["added_tokens_decoder"]
        return {int(id) for id, each in named.items() if each["content"] in (eos, _KIMI_END_OF_TURN)}
    added = _read_json(name, file).get("added_tokens", ()) if tokenizer else ()
    return {each["id"] for each in added if each["content"] == eos}


def _is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _folder(name: str, patterns: list[str]) -> Path:
    return Path(name).expanduser() if _is_local(name) else _download(name, patterns)


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise StartupError(f"The model {name} has no readable {path.name}: check its name or folder.") from None


def _download(name: str, patterns: list[str]) -> Path:
    # Imported here because the engine process, which unpickles a Checkpoint, never needs them.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _explain_hub_errors(name):
        if WEIGHT_FILES not in patterns:
            with disable_progress_bars():
                return Path(snapshot_download(name, allow_patterns=patterns))
        return Path(snapshot_download(name, allow_patterns=patterns))


def _tensor_names_on_hub(name: str) -> Collection[str]:
    from huggingface_hub import file_exists, parse_safetensors_file_metadata

    with _explain_hub_errors(name):
        if not file_exists(name, ONE_FILE):
            raise no_weights(name)
        return parse_safetensors_file_metadata(name, ONE_FILE).tensors


@contextmanager
def _explain_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    # HTTPError is the base class of whichever HTTP library this version of huggingface_hub uses.
    unreachable = errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled  # type: ignore[attr-defined]
    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(f"The model {name} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from None
    except (errors.HFValidationError, *unreachable):
        raise StartupError(
            f"The model {name} is not a folder and could not be fetched from Hugging Face: "
            "check its name, the network, and HF_TOKEN if it is private."
        ) from None

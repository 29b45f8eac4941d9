"""An encoder's checkpoint, with what sentence-transformers saved beside it about pooling, prompts and length."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.core.requests import Pooling
from slackwater.engine.models.errors import unsupported

# By `model_type`, each with the number of position embeddings that no token can use.
ENCODERS = {"bert": 0, "distilbert": 0, "electra": 0, "modernbert": 0, "mpnet": 2, "roberta": 2, "xlm-roberta": 2}
DECODER_EMBEDDERS = {"qwen3": "Qwen3ForCausalLM"}
"""By `model_type`, the decoders that run as encoders if sentence-transformers saved them with a pooling module."""
_DECODER_CONTEXT = 8192  # A text's attention in one layer cannot be preempted, and its time is quadratic.
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


@dataclass(frozen=True, slots=True)
class EncoderCheckpoint:
    name: str
    folder: Path
    context_length: int
    scores: bool
    """Whether it is a cross-encoder, which reads a query and a text together and gives one score."""
    pooling: Pooling | None
    """None for a decoder, whose embedding is that of its last token."""
    normalizes: bool
    sigmoid: bool
    lower_case: bool
    prompts: tuple[tuple[str, str], ...] = ()
    """Each one's name and text."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """Whether a prompt's tokens count in the pooling."""

    @property
    def info(self) -> ModelInfo:
        can = Capabilities("rerank" if self.scores else "embed", prompt_names=tuple(name for name, _ in self.prompts))
        return ModelInfo(self.name, self.context_length, can)


def is_encoder(name: str, folder: Path, raw: dict[str, Any]) -> bool:
    if raw.get("model_type") in DECODER_EMBEDDERS:
        return "Pooling" in _modules(name, folder)
    return raw.get("model_type") in ENCODERS


def read_encoder(name: str, folder: Path, raw: dict[str, Any]) -> EncoderCheckpoint:
    def read(file: str) -> Any:
        return _read(name, folder, file)

    def refuse(what: str) -> StartupError:
        return unsupported(name, what, "choose another")

    scores = any(each.endswith("ForSequenceClassification") for each in raw.get("architectures") or ())
    if scores and len(raw.get("id2label", "ab")) != 1:
        raise refuse("is a classifier with several labels")
    if "auto_map" in raw:
        raise refuse("brings code of its own")
    modules = _modules(name, folder)
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise refuse(f"has a {others.pop()} module")
    pooling = read(f"{modules.get('Pooling', '1_Pooling')}/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = str(pooling.get("pooling_mode") or " and ".join(modes) or "mean")
    is_decoder = raw["model_type"] in DECODER_EMBEDDERS
    if mode not in (["lasttoken"] if is_decoder else _POOLINGS):
        raise refuse(f"pools by {mode}")
    if is_decoder and (scores or raw.get("quantization_config") or raw.get("is_causal") is False):
        raise refuse("embeds with a decoder that is quantized, bidirectional or has a classification head")

    saved = read("config_sentence_transformers.json")
    prompts = {key: text or "" for key, text in (saved.get("prompts") or {}).items()}
    if (default := saved.get("default_prompt_name")) not in (None, *prompts):
        raise StartupError(f"The default_prompt_name of {name}, {default}, is not one of its prompts: correct that.")

    rules, positions = read("sentence_bert_config.json"), raw["max_position_embeddings"]
    positions = min(positions, _DECODER_CONTEXT) if is_decoder else positions - ENCODERS[raw["model_type"]]
    longest = rules.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length") or positions
    activation = (
        saved.get("activation_fn")
        or raw.get("sentence_transformers", {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    return EncoderCheckpoint(
        name=name,
        folder=folder,
        context_length=int(min(longest, positions)),
        scores=scores,
        pooling=_POOLINGS.get(mode),
        normalizes="Normalize" in modules,
        sigmoid=activation.endswith("Sigmoid"),
        lower_case=bool(rules.get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt_name=default,
        pools_prompt=is_decoder or bool(pooling.get("include_prompt", True)),
    )


def _modules(name: str, folder: Path) -> dict[str, str]:
    """The folder of each of sentence-transformers' modules, by its class."""
    return {module["type"].rpartition(".")[2]: module["path"] for module in _read(name, folder, "modules.json")}


def _read(name: str, folder: Path, file: str) -> Any:
    try:
        return json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}
    except (OSError, ValueError):
        raise StartupError(f"The {file} of {name} is damaged: download the model again.") from None

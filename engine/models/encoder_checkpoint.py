"""An encoder's checkpoint, with what sentence-transformers saved beside it about pooling and length."""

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
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


@dataclass(frozen=True, slots=True)
class EncoderCheckpoint:
    name: str
    folder: Path
    context_length: int
    scores: bool
    """Whether it is a cross-encoder, which reads a query and a text together and gives one score."""
    pooling: Pooling
    normalizes: bool
    sigmoid: bool
    lower_case: bool

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.name, self.context_length, Capabilities("rerank" if self.scores else "embed"))


def read_encoder(name: str, folder: Path, raw: dict[str, Any]) -> EncoderCheckpoint:
    def read(file: str) -> Any:
        return json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}

    def refuse(what: str) -> StartupError:
        return unsupported(name, what, "choose another")

    scores = any(each.endswith("ForSequenceClassification") for each in raw.get("architectures") or ())
    if scores and len(raw.get("id2label", "ab")) != 1:
        raise refuse("is a classifier with several labels")
    if "auto_map" in raw:
        raise refuse("brings code of its own")
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise refuse(f"has a {others.pop()} module")
    pooling = read(f"{modules.get('Pooling', '1_Pooling')}/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = str(pooling.get("pooling_mode") or " and ".join(modes) or "mean")
    if mode not in _POOLINGS:
        raise refuse(f"pools by {mode}")

    rules, positions = read("sentence_bert_config.json"), raw["max_position_embeddings"] - ENCODERS[raw["model_type"]]
    longest = rules.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length") or positions
    activation = (
        read("config_sentence_transformers.json").get("activation_fn")
        or raw.get("sentence_transformers", {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    return EncoderCheckpoint(
        name=name,
        folder=folder,
        context_length=int(min(longest, positions)),
        scores=scores,
        pooling=_POOLINGS[mode],
        normalizes="Normalize" in modules,
        sigmoid=activation.endswith("Sigmoid"),
        lower_case=bool(rules.get("do_lower_case")),
    )

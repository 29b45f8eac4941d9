"""What is known of an attached server: its kind, its model, and what it supports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import quote

from slackwater.core.models import Capabilities
from slackwater.core.requests import Tier


class ServerKind(StrEnum):
    VLLM = "vLLM"
    SGLANG = "SGLang"
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "Ollama"
    OTHER = "an OpenAI-compatible server"


@dataclass(frozen=True, slots=True)
class ServerInfo:
    kind: ServerKind
    model: str
    context_length: int
    """0 where the server does not say."""
    capabilities: Capabilities
    slots: int | None = None
    has_metrics: bool = False
    priorities: Mapping[Tier, int] = field(default_factory=dict)
    """For flex and batch, the `priority` value that ranks a request below those that name none."""
    advice: tuple[str, ...] = ()

    @property
    def can_resume(self) -> bool:
        return self.kind in (ServerKind.VLLM, ServerKind.SGLANG, ServerKind.LLAMA_CPP)

    @property
    def gauge_lag_s(self) -> float:
        return 3.0 if self.kind is ServerKind.SGLANG else 1.0

    @property
    def takes_cache_salt(self) -> bool:
        return self.kind in (ServerKind.VLLM, ServerKind.SGLANG)

    def routed(self, path: str) -> str:
        """llama.cpp's router mode needs the model's name on paths that have no body."""
        return f"{path}?model={quote(self.model, safe='')}" if self.kind is ServerKind.LLAMA_CPP else path

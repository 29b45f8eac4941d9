"""Everything an operator can set. Each field is a flag, a `SLACKWATER_<NAME>` variable and a key in the TOML file."""

from dataclasses import dataclass, field
from pathlib import Path

FIRST_RUN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SLOTS = 64


@dataclass(frozen=True, slots=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8480
    data_dir: Path = field(default_factory=lambda: Path.home() / ".slackwater")
    database_url: str | None = field(default=None, repr=False)
    redis_url: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    log_format: str = "text"

    model: tuple[str, ...] = (FIRST_RUN_MODEL,)
    on_demand: tuple[str, ...] = ()
    on_demand_idle_s: float = 300.0
    on_demand_turn_s: float = 300.0
    on_demand_wait_s: float = 120.0
    alias: tuple[str, ...] = ()
    """Each is NAME=MODEL, or NAME=MODEL?pooling=cls."""
    stream_choices: tuple[str, ...] = ("@cf/moonshotai/*",)
    """Patterns of model names whose `ai/run` streams carry text in `choices`; the others use `response`."""
    sampling_defaults: str = "api"

    device: str = "auto"
    devices: tuple[str, ...] = ()
    """Each of these devices gets one replica of every model. It overrides `device`."""
    memory_share: tuple[str, ...] = ()
    """Each is MODEL=SHARE."""
    threads: int | None = None
    kv_cache_mb: int | None = None
    context_length: int | None = None
    slots: int | None = None
    """None leaves it to a GPU's engine, and otherwise means `DEFAULT_SLOTS`."""
    max_step_tokens: int | None = None
    max_graph_tokens: int | None = None
    max_sync_requests: int = 128
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    worker_host: str | None = None
    worker_port: int = 0
    advertise_host: str | None = None
    drain_s: float = 120.0
    hang_s: float = 60.0

    max_body_mb: int = 64
    max_request_mb: int = 8
    """The size of one request: a sync body, or one item of a batch."""
    max_batch_requests: int = 100_000
    max_json_depth: int = 64
    max_json_values: int = 250_000
    buffer_mb: int = 320
    client_timeout_s: float = 30.0
    cors_origin: tuple[str, ...] = ()

    lease_s: float = 30.0
    retention_days: float = 30.0
    min_free_mb: int = 256
    webhook_allow: tuple[str, ...] = ()
    webhook_timeout_s: float = 15.0

    gpu_kernels: str = "graphs"
    cpu_dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantize: str | None = None
    image_urls: str = "data"
    attach: tuple[str, ...] = ()
    """Each is NAME=URL."""
    attach_key: tuple[str, ...] = field(default=(), repr=False)

    tensor_parallel: int = 1
    expert_parallel: bool = False
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int = 29500

    role: str = "both"
    prefill_min_tokens: int = 256
    prefill_timeout_s: float = 10.0

    @property
    def served(self) -> list[str]:
        return [*self.always_on, *self.on_demand]

    @property
    def always_on(self) -> list[str]:
        return list(dict.fromkeys([*self.model, *(entry.partition("=")[0] for entry in self.attach)]))

    @property
    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self.data_dir / 'slackwater.db'}"

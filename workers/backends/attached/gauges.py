"""Reads an attached server's load from its Prometheus gauges."""

from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from slackwater.core.errors import RequestError
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream

# Running requests, waiting ones, and the share of the KV cache in use.
GAUGES = {
    ServerKind.VLLM: ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"),
    ServerKind.SGLANG: ("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"),
    ServerKind.LLAMA_CPP: (
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
        "llamacpp:kv_cache_usage_ratio",
    ),
}


class Load(NamedTuple):
    requests: int
    """Running and waiting requests, ours included."""
    kv_share: float | None


async def read_load(upstream: Upstream, info: ServerInfo, timeout_s: float = 30.0) -> Load | None:
    names = GAUGES[info.kind]
    try:
        text = (await upstream.read(info.routed("/metrics"), None, timeout_s)).decode(errors="replace")
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(names))  # Parsing it all is slow.
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (RequestError, ServerError, ValueError):
        return None
    except ServerUnavailable as error:
        if error.status in (401, 403):  # A proxy may keep that path to itself.
            return None
        raise
    # SGLang has a series for each priority beside the total, and may have one for each rank of a tensor-parallel group.
    running, waiting, kv = (
        [
            float(str(s.value))  # An integer too large for a float becomes infinity this way.
            for s in samples
            if s.name == name and not s.labels.get("priority") and s.labels.get("tp_rank", "0") == "0"
        ]
        for name in names
    )
    if not running and f"# TYPE {names[0]}" not in text:  # A gauge has no series until it is first set.
        return None
    requests = sum(running) + sum(waiting)
    return Load(round(requests), max(kv, default=None)) if 0 <= requests < 1 << 31 else None

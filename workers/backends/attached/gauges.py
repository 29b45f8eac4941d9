"""Reads an attached server's load from its Prometheus gauges."""

from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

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
_FINISHED = "vllm:request_success_total"
_SHARING_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank")


class Load(NamedTuple):
    requests: int
    """Running and waiting requests, ours included."""
    kv_share: float | None
    finished: int | None = None
    """How many requests it has answered to their end, where it says."""


async def read_load(upstream: Upstream, info: ServerInfo, timeout_s: float = 30.0) -> Load | None:
    names = GAUGES[info.kind]
    try:
        text = (await upstream.read(info.routed("/metrics"), None, timeout_s)).decode(errors="replace")
        # Parsing it all is slow.
        wanted = "\n".join(line for line in text.splitlines() if line.startswith((*names, _FINISHED)))
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (RequestError, ServerError, ValueError):
        return None
    except ServerUnavailable as error:
        if error.status in (401, 403):  # A proxy may keep that path to itself.
            return None
        raise
    running, waiting, kv = (_one_for_each_scheduler([each for each in samples if each.name == name]) for name in names)
    if not running and f"# TYPE {names[0]}" not in text:  # A gauge has no series until it is first set.
        return None
    requests = sum(running) + sum(waiting)
    if not 0 <= requests < 1 << 31:
        return None
    ends = [each for each in samples if each.name == _FINISHED and each.labels.get("finished_reason") != "abort"]
    finished = sum(_one_for_each_scheduler(ends))
    return Load(round(requests), max(kv, default=None), round(finished) if ends and 0 <= finished < 1 << 53 else None)


def _one_for_each_scheduler(samples: list[Sample]) -> list[float]:
    """Each data-parallel rank has requests of its own. SGLang may repeat them for each other rank that shares them,
    and has a series for each priority beside the total.
    """
    values: dict[frozenset[tuple[str, str]], float] = {}
    for sample in samples:
        if not sample.labels.get("priority"):
            scheduler = frozenset(each for each in sample.labels.items() if each[0] not in _SHARING_RANKS)
            value = float(str(sample.value))  # An integer too large for a float becomes infinity this way.
            values[scheduler] = max(value, values.get(scheduler, value))
    return list(values.values())

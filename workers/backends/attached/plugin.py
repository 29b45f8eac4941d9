"""The worker's end of our scheduler plug-in for vLLM: finds it, gives it the controls, and reads its status."""

from slackwater.core import vllm_plugin as protocol
from slackwater.core.activity import TargetEstimate
from slackwater.core.errors import RequestError
from slackwater.core.models import Controls
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream

_MAX_RANKS = 256


class Plugin:
    """vLLM has one scheduler for each data-parallel rank, and a control request reaches only one."""

    def __init__(self, upstream: Upstream, info: ServerInfo, ranks: list[protocol.PluginStatus]) -> None:
        self._upstream, self._info, self._ranks = upstream, info, ranks
        self.controls: Controls | None = None
        """The controls that it was last given."""
        self.was_busy = False
        """Whether it ran any step between the last two exchanges."""
        self.queued_share = 1.0
        """The queue's share of the time that its steps took then."""

    @classmethod
    async def find(cls, upstream: Upstream, info: ServerInfo, timeout_s: float) -> "Plugin | None":
        """A vLLM that does not have the plug-in answers the control request as a completion of one token."""
        ranks: list[protocol.PluginStatus] = []
        if info.kind is ServerKind.VLLM and info.capabilities.task == "generate":
            for rank in range(_MAX_RANKS):
                if (status := await _ask(upstream, info, rank, None, timeout_s)) is None:
                    break
                ranks.append(status)
        return cls(upstream, info, ranks) if ranks else None

    @property
    def slots(self) -> int:
        return sum(int(rank.slots) for rank in self._ranks)

    @property
    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        """The first rank stands for all."""
        estimates, ranks = self._ranks[0].target_estimates, len(self._ranks)
        return tuple(TargetEstimate(token_ms, ranks * rate) for token_ms, rate in estimates)

    async def exchange(self, controls: Controls, timeout_s: float) -> None:
        """Raises `ServerUnavailable` unless every rank answers, which a hung or a restarted vLLM may not."""
        sync_s = queued_s = 0.0
        for rank, before in enumerate(self._ranks):
            try:
                status = await _ask(self._upstream, self._info, rank, controls, timeout_s)
            except ServerUnavailable as error:
                if error.status == 503:  # vLLM's limit on waiting requests. The next exchange tries again.
                    return
                raise
            if status is None:
                raise ServerUnavailable("its scheduler plug-in is gone")
            sync_s += max(status.sync_s - before.sync_s, 0)
            queued_s += max(status.queued_s - before.queued_s, 0)
            self._ranks[rank] = status
        self.controls, self.was_busy = controls, sync_s + queued_s > 0
        self.queued_share = queued_s / (sync_s + queued_s) if self.was_busy else 1.0


async def _ask(
    upstream: Upstream, info: ServerInfo, rank: int, controls: Controls | None, timeout_s: float
) -> protocol.PluginStatus | None:
    body: dict[str, object] = {"model": info.model, "prompt": [0], "max_tokens": 1}
    body["priority"] = protocol.CONTROL_PRIORITY
    if controls:
        body["vllm_xargs"] = {protocol.CONTROLS_FIELD: protocol.encode(controls)}
    try:
        answer = await upstream.json("/v1/completions", body, timeout_s, headers={"x-data-parallel-rank": str(rank)})
        return protocol.decode_status(answer["choices"][0]["stop_reason"])
    except (RequestError, ServerError, LookupError, TypeError, ValueError):
        return None

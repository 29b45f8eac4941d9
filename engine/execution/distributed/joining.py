"""Joins this process to the other ranks of its replica."""

import socket
from pathlib import Path

import torch

from slackwater.core.models import Device
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.execution.distributed.group import GlooGroup, NcclGroup, rendezvous
from slackwater.engine.execution.distributed.heartbeat import RankMonitor, start_heartbeat
from slackwater.engine.execution.distributed.ranks import ParallelRanks
from slackwater.engine.execution.limits import CPU_LIMITS, MAX_GPU_STEP_TOKENS
from slackwater.engine.shared_state import SharedDeviceState

_PROTOCOL = 2  # Raise it when what ranks send each other changes, or how a step is cut into segments.


def join(
    config: EngineConfig, parallel: ParallelConfig, device: Device, dtype: torch.dtype, monitor: RankMonitor | None
) -> ParallelRanks:
    """`dtype` is that of the activations. Without a `monitor` there is no heartbeat."""
    host_name = "" if isinstance(parallel.rendezvous, Path) else f" of {socket.gethostname()}"
    store, labels = rendezvous(parallel, _identity(config, parallel, device, dtype), device.label + host_name)
    beats, commands, host = (GlooGroup(store, name, parallel) for name in ("beats", "commands", "host"))
    if monitor:
        shared_state = SharedDeviceState(config.shared_state_dir, device)
        start_heartbeat(beats, monitor, device, lambda: shared_state.busy_s, parallel.hang_s)
    activations = NcclGroup(store, parallel) if device.kind == "cuda" else host
    model = config.checkpoint.config
    most_tokens = config.max_step_tokens or (MAX_GPU_STEP_TOKENS if device.kind == "cuda" else CPU_LIMITS.step_tokens)
    spare = torch.empty(most_tokens, model.hidden_size, dtype=dtype, device=device.kind)
    ranks = ParallelRanks(model, parallel, commands, host, activations, spare)
    ranks.labels = labels
    return ranks


def _identity(config: EngineConfig, parallel: ParallelConfig, device: Device, dtype: torch.dtype) -> str:
    """All that must be equal on every rank. The model's name need not be, since it may be a folder."""
    experts = " with --expert-parallel" * parallel.expert_parallel
    flags = f", --max-step-tokens {config.max_step_tokens or 'unset'}"
    flags += f", --gpu-kernels {config.gpu_kernels}, --kv-cache-dtype {config.kv_cache_dtype}" * (device.kind == "cuda")
    ranks = f"{parallel.ranks} {device.kind} ranks{experts} (protocol {_PROTOCOL})"
    return f"the weights {config.checkpoint.digest()[:8]} on {ranks}, in {dtype}{flags}"

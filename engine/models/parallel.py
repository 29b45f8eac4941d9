"""Divides a model's config among ranks, or says which numbers of ranks would divide it."""

from dataclasses import replace
from typing import NamedTuple

from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.shard import Shard

_ON_EVERY_RANK = ("q_a_proj", "kv_a_proj_with_mqa")
_BY_KV_HEAD = ("k_proj", "v_proj")


class Parallelism(NamedTuple):
    ranks: int = 1
    expert_parallel: bool = False
    hosts: int = 1

    @classmethod
    def of(cls, settings: Settings) -> "Parallelism":
        return cls(settings.tensor_parallel, settings.expert_parallel, settings.nnodes)


ONE_RANK = Parallelism()


def require_divisible(name: str, config: ModelConfig, ranks: int, expert_parallel: bool) -> None:
    if expert_parallel and config.experts is None:
        raise StartupError(f"The model {name} has no experts: leave out --expert-parallel.")
    if obstacle := _obstacle(config, ranks, expert_parallel):
        *others, last = map(str, possible_ranks(config, expert_parallel))
        choices = f"{', '.join(others)} or {last}" if others else last
        raise StartupError(
            f"The model {name} has {obstacle}, which {ranks} ranks cannot share: set --tensor-parallel to {choices}."
        )


def possible_ranks(config: ModelConfig, expert_parallel: bool) -> list[int]:
    return [ranks for ranks in range(1, config.heads.query + 1) if not _obstacle(config, ranks, expert_parallel)]


def for_rank(config: ModelConfig, rank: int, ranks: int, expert_parallel: bool) -> ModelConfig:
    """The config with one rank's heads, KV cache and parameters. Its other sizes stay the whole model's."""
    if ranks == 1:
        return config
    shard = _shard(config, rank, ranks, expert_parallel)
    heads = replace(config.heads, query=config.heads.query // ranks, kv=config.heads.kv // shard.kv_heads.of)

    def holders(matrix: str) -> int:
        return 1 if matrix.endswith(_ON_EVERY_RANK) else shard.kv_heads.of if matrix.endswith(_BY_KV_HEAD) else ranks

    return replace(
        config,
        shard=shard,
        heads=heads,
        kv_cache=tuple(spec.with_heads(heads) for spec in config.kv_cache),
        matrices={matrix: count // holders(matrix) for matrix, count in config.matrices.items()},
    )


def _shard(config: ModelConfig, rank: int, ranks: int, expert_parallel: bool) -> Shard:
    grouped_scales = config.quantization is not None and not config.quantization.on_load
    return Shard(rank, ranks, expert_parallel, max(ranks // config.heads.kv, 1), grouped_scales)


def _obstacle(config: ModelConfig, ranks: int, expert_parallel: bool) -> str | None:
    heads, experts, first = config.heads, config.experts, _shard(config, 0, ranks, expert_parallel)
    if heads.query % ranks:
        return f"{heads.query} attention heads"
    if heads.kv % ranks and ranks % heads.kv:
        return f"{heads.kv} KV heads"
    if experts and expert_parallel and experts.count % ranks:
        return f"{experts.count} experts"
    widths = [config.intermediate_size]
    if experts:
        widths += [experts.intermediate_size * count for count in (experts.shared, not expert_parallel) if count]
    if not first.mlp_width.within(min(widths)):
        return f"a feed-forward network that is {min(widths)} wide"
    return None

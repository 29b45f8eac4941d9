import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.models import registry
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.layers.rope import Rope
from slackwater.engine.models.llama import LlamaForCausalLM
from tests.engine.harness import Rig, request
from tests.engine.tiny import TINY, save_tiny

ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class LatentSpec:
    values_per_token: int

    def allocate(self, kernels, blocks):
        return torch.zeros(blocks, BLOCK_TOKENS, self.values_per_token)


class Successor:
    """A family with a cache of its own kind and no layer of Llama's. It answers each token with the next id."""

    def __init__(self, config, weights, kernels):
        self.config, self.rope = config, Rope(config.rope, config.heads.size)

    @classmethod
    def parse_config(cls, name, raw):
        return replace(LlamaForCausalLM.parse_config(name, raw), kv_cache=(LatentSpec(48), LatentSpec(16)))

    def segments(self, needs_logits):
        def compute_logits(batch):
            batch.logits = torch.eye(self.config.vocab_size).numpy()[batch.token_ids[batch.sampled] + 1]

        return [compute_logits]


def test_a_family_needs_only_a_registry_line_and_its_cache_sizes_the_blocks(tmp_path, monkeypatch):
    config = Path(save_tiny(tmp_path, *TINY["llama-llama3"])) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["Successor"]}))
    monkeypatch.setattr("slackwater.engine.models.llama.Successor", Successor, raising=False)
    monkeypatch.setitem(registry.DECODERS, "Successor", "llama:Successor")

    runner = load_runner(EngineConfig(fetch(str(tmp_path)), tmp_path, "cpu", kv_cache_mb=1))
    assert sum(cache.nbytes for cache in runner.kv_caches) == 1 << 20
    rig = Rig(runner, blocks=runner.blocks)
    rig.post(request(0, [5, 9], 3))
    rig.drain()
    assert rig.tokens[0] == [10, 11, 12]


def test_the_manual_shows_a_family_as_it_is_written():
    family, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engine.md").read_text(), re.DOTALL)
    assert (ROOT / "engine/models/qwen3.py").read_text().endswith(family)
    assert line in (ROOT / "engine/models/registry.py").read_text()

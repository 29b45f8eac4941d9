"""A real `llama-server` on loopback, with the first-run model converted for it."""

import json
from pathlib import Path

import gguf
import httpx
from safetensors.torch import load_file

from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.models.checkpoint import fetch
from tests.support.services import PLAIN_HTTP, TOOLS, Server, program


def converted() -> Path:
    if (path := TOOLS / "first-run.gguf").exists():
        return path
    checkpoint = fetch(FIRST_RUN_MODEL)
    config, folder, layers = checkpoint.config, checkpoint.folder, len(checkpoint.config.kv_cache)
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads.query)
    writer.add_head_count_kv(config.heads.kv)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring values, not the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.heads.size // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(path)


class LlamaServer(Server):
    key = "upstream-key"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def command(self) -> list:
        flags = f"--host 127.0.0.1 --port {self.port} --api-key {self.key} --metrics -t 1 -np 4 -c 2048 --offline"
        return [program("llama-server"), "-m", converted(), *flags.split()]

    def answers(self) -> bool:
        try:
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False, verify=PLAIN_HTTP).is_success
        except httpx.TransportError:
            return False

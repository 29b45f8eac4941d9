"""Converts a checkpoint to a GGUF file in float32, which llama.cpp and Ollama read."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
from safetensors.torch import load_file

from tests.support.services import TOOLS


def llama_file(folder: Path, name: str) -> Path:
    """A Llama model with SmolLM's tokenizer, as .tools/`name`.gguf."""
    return _convert_once(folder, name, "llama", _add_llama)


def bert_file(folder: Path, name: str) -> Path:
    """A BERT embedding model with mean pooling, as .tools/`name`.gguf."""
    return _convert_once(folder, name, "bert", _add_bert)


def _convert_once(folder: Path, name: str, architecture: str, add: Callable[..., None]) -> Path:
    if (path := TOOLS / f"{name}.gguf").exists():
        return path
    config, tokenizer = (json.loads((folder / file).read_bytes()) for file in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {
        token["content"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    writer.add_token_types([added.get(token, gguf.TokenType.NORMAL) for token in tokens])
    add(writer, folder, config, tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(path)


def _add_llama(writer: gguf.GGUFWriter, folder: Path, config: dict, tokens: list[str]) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    head_size = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring values, not the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.float().numpy())


def _add_bert(writer: gguf.GGUFWriter, folder: Path, config: dict, tokens: list[str]) -> None:
    def respelled(token: str) -> str:
        """WordPiece marks the pieces that continue a word. llama.cpp marks those that start one."""
        if token.startswith("[") and token.endswith("]"):
            return token
        return token[2:] if token.startswith("##") else "\N{LOWER ONE EIGHTH BLOCK}" + token

    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_token_list([respelled(token) for token in tokens])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), weight.float().numpy())

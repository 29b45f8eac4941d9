"""Kimi K2.5's files as Moonshot lays them out: at the real sizes by name only, and as a tiny random checkpoint."""

import base64
import json
from collections import Counter
from itertools import pairwise

import torch
from safetensors.torch import save_file

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
YARN = {"type": "yarn", "factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
TEXT = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "dtype": "bfloat16",
    "vocab_size": 163_840,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262_144,
    "rope_theta": 50_000.0,
    "rope_scaling": YARN | {"original_max_position_embeddings": 4096},
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
}
VISION = {
    "patch_size": 14,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "projector_ln_eps": 1e-5,
    "vt_hidden_size": 1152,
    "vt_intermediate_size": 4304,
    "vt_num_attention_heads": 16,
    "vt_num_hidden_layers": 27,
}
PROCESSOR = {"in_patch_limit": 16_384, "patch_limit_on_one_side": 512, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

TINY_TEXT = {"vocab_size": 768, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
TINY_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
TINY_TEXT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
TINY_TEXT |= {"moe_intermediate_size": 64, "n_routed_experts": 6, "num_experts_per_tok": 2}
TINY_VISION = {"vt_hidden_size": 32, "vt_intermediate_size": 40, "vt_num_attention_heads": 2, "vt_num_hidden_layers": 2}
TINY_VISION |= {"init_pos_emb_height": 6, "init_pos_emb_width": 6}

SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 10: "<|im_system|>"}
SPECIAL |= {17: "<|im_middle|>", 18: "<|media_begin|>", 19: "<|media_content|>", 20: "<|media_end|>"}
SPECIAL |= {21: "<|media_pad|>", 254: "[UNK]", 255: "[PAD]"}
NOT_SPECIAL = {11: "<|tool_calls_section_begin|>", 12: "<|tool_calls_section_end|>", 13: "<|tool_call_begin|>"}
NOT_SPECIAL |= {14: "<|tool_call_argument_begin|>", 15: "<|tool_call_end|>", 22: "<think>", 23: "</think>"}
"""Each by its distance from the first reserved id."""
FIRST_RESERVED = TINY_TEXT["vocab_size"] - 256
IDS = {text: FIRST_RESERVED + offset for offset, text in (SPECIAL | NOT_SPECIAL).items()}

WORDS = [
    *["the", "tide", "Turns", "SLACK", "McWater", "it's", "WE'LL", "aaaa", "naïve", "e\u0301b", "Ǆǅ", "潮水", "平潮时"],
    *[
        "みず",
        "물",
        "々",
        "1234567",
        "½",
        "🌊",
        " ",
        "   ",
        "\n",
        "\r\n",
        " \n\n",
        "\t",
        "\u3000",
        "...",
        "/",
        '{"a": ',
        "\0",
    ],
]
# It writes the turns that Kimi K2.5's template writes.
TEMPLATE = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
    {{- '<|im_' ~ (m.role if m.role in ('user', 'assistant') else 'system') ~ '|>' ~ m.role }}<|im_middle|>
    {%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {%- if m.role == 'tool' %}## Return of {{ m.tool_call_id ~ '\\n' }}{% endif %}
    {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
        {{- part.text if part.type != 'image' else '<|media_begin|>image<|media_content|><|media_pad|><|media_end|>' }}
        {{- '\\n' if part.type == 'image' }}
    {%- endfor %}
    {%- for call in m.tool_calls %}
        {{- '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>
        {{- call.function.arguments | tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}
    {%- endfor %}<|im_end|>
{%- endfor %}<|im_assistant|>assistant<|im_middle|><think>{{ '</think>' if thinking is false }}"""


def config_of(text=TEXT, vision=VISION):
    first_reserved = text["vocab_size"] - 256
    return {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "dtype": "bfloat16",
        "eos_token_id": first_reserved + 1,
        "media_placeholder_token_id": first_reserved + 21,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision,
    }


TINY_CONFIG = config_of(TEXT | TINY_TEXT, VISION | TINY_VISION)


def save_configs(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": PROCESSOR}))


def shapes_of(config):
    """Every tensor's name and shape, with the routed experts not yet packed."""
    text, vision = config["text_config"], config["vision_config"]
    hidden, heads, q_rank, kv_rank = (
        text[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, rotary, value = (text[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))

    def mlp(name, width):
        outward = {f"{name}.{each}_proj.weight": (width, hidden) for each in ("gate", "up")}
        return outward | {f"{name}.down_proj.weight": (hidden, width)}

    common = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (q_rank, hidden),
        "self_attn.q_a_layernorm.weight": (q_rank,),
        "self_attn.q_b_proj.weight": (heads * (plain + rotary), q_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_rank + rotary, hidden),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
        "self_attn.kv_b_proj.weight": (heads * (plain + value), kv_rank),
        "self_attn.o_proj.weight": (hidden, heads * value),
    }
    count = text["n_routed_experts"]
    sparse = {"mlp.gate.weight": (count, hidden), "mlp.gate.e_score_correction_bias": (count,)}
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(count))):
        sparse |= mlp(f"mlp.{expert}", text["moe_intermediate_size"])
    shapes = dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"], (text["vocab_size"], hidden))
    shapes["model.norm.weight"] = (hidden,)
    for index in range(text["num_hidden_layers"]):
        layer = common | (sparse if index else mlp("mlp", text["intermediate_size"]))
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}

    width, inner, patch = vision["vt_hidden_size"], vision["vt_intermediate_size"], vision["patch_size"]
    block = {"norm0": (width,), "norm1": (width,), "wqkv": (3 * width, width), "wo": (width, width)}
    block |= {"mlp.fc0": (inner, width), "mlp.fc1": (width, inner)}
    with_bias = {
        "vision_tower.patch_embed.proj": (width, 3, patch, patch),
        "vision_tower.encoder.final_layernorm": (width,),
        "mm_projector.pre_norm": (width,),
        "mm_projector.proj.0": (4 * width, 4 * width),
        "mm_projector.proj.2": (hidden, 4 * width),
    }
    for index in range(vision["vt_num_hidden_layers"]):
        with_bias |= {f"vision_tower.encoder.blocks.{index}.{name}": shape for name, shape in block.items()}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    side = vision["init_pos_emb_height"]
    return shapes | {"vision_tower.patch_embed.pos_emb.weight": (side, side, width)}


def save_tokenizer(folder):
    """The tokens are learned across the bounds between words, so that splitting text wrongly gives other ids."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    texts = [[bytes([byte]) for byte in (word + after).encode()] for word in WORDS for after in WORDS[::3]]
    while len(ranks) < FIRST_RESERVED:
        ((left, right), _), *_ = Counter(pair for text in texts for pair in pairwise(text)).most_common(1)
        ranks.setdefault(left + right, len(ranks))
        for text in texts:
            while left in text and (left, right) in (pairs := list(pairwise(text))):
                at = pairs.index((left, right))
                text[at : at + 2] = [left + right]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {id: {"content": text, "special": text in SPECIAL.values()} for text, id in IDS.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return ranks


def save_weights(folder):
    """Returns the same weights in float32, with the routed experts dequantized."""
    torch.manual_seed(0)
    stored, plain = {}, {}
    for name, shape in shapes_of(TINY_CONFIG).items():
        if ".experts." in name:
            values, scales = torch.randint(-8, 8, shape), (torch.rand(shape[0], shape[1] // 32) / 20).bfloat16()
            words = ((values + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
            stored |= {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(shape).int()}
            plain[name] = values * scales.float().repeat_interleave(32, 1)
        else:
            weight = torch.randn(shape) * 0.2 + ("norm" in name and name.endswith("weight"))
            stored[name] = weight if name.endswith("correction_bias") else weight.bfloat16()
            plain[name] = stored[name].float()
    names = list(stored)
    for shard in range(2):
        save_file(
            {name: stored[name] for name in names[shard::2]}, folder / f"model-0000{shard + 1}-of-000002.safetensors"
        )
    return plain


def save_tiny_kimi(folder):
    save_configs(folder, TINY_CONFIG)
    save_tokenizer(folder)
    return save_weights(folder)

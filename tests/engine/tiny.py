"""Tiny models with random weights, one for each family."""

import torch
import transformers

TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
EXPERTS = {"moe_intermediate_size": 40, "num_experts_per_tok": 3}
SIGMOID_ROUTING = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
LATENT = {"kv_lora_rank": 40, "qk_nope_head_dim": 20, "qk_rope_head_dim": 16, "v_head_dim": 24}
MLA = {**EXPERTS, **SIGMOID_ROUTING, **LATENT, "num_key_value_heads": 4, "rms_norm_eps": 0.01}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, **TRAINED}
TINY = {
    "llama-llama3": ("Llama", torch.bfloat16, {"rope_parameters": {"rope_theta": 500.0, **LLAMA3}}),
    "llama-linear-bias": (
        "Llama",
        torch.float32,
        {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral-window": ("Mistral", torch.float16, {"sliding_window": 45, "head_dim": 32}),
    "qwen2-window-tied": (
        "Qwen2",
        torch.bfloat16,
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1, "tie_word_embeddings": True},
    ),
    "qwen3-yarn": ("Qwen3", torch.bfloat16, {"head_dim": 48, "rope_parameters": YARN}),
    "granite": ("Granite", torch.bfloat16, GRANITE),
    "granite-moe": ("GraniteMoe", torch.bfloat16, {**GRANITE, "num_local_experts": 8, "num_experts_per_tok": 3}),
    "mixtral": ("Mixtral", torch.float16, {"num_local_experts": 4, "sliding_window": 45}),
    "qwen3-moe": ("Qwen3Moe", torch.bfloat16, {**EXPERTS, "num_experts": 8, "mlp_only_layers": [1]}),
    "glm4-moe": (
        "Glm4Moe",
        torch.bfloat16,
        {**EXPERTS, **SIGMOID_ROUTING, "head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "deepseek-v3": (
        "DeepseekV3",
        torch.bfloat16,
        {
            **MLA,
            "q_lora_rank": 28,
            "first_k_dense_replace": 1,
            "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.2},
        },
    ),
    "glm4-moe-lite": (
        "Glm4MoeLite",
        torch.float16,
        {
            **MLA,
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "mlp_layer_types": ["sparse", "dense", "sparse"],
        },
    ),
}


def save_tiny(folder, family, dtype, options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 203, "hidden_size": 72, "intermediate_size": 100, "max_position_embeddings": 256}
    heads = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**sizes | heads | options)
    )
    for name, parameter in model.named_parameters():  # the default zeros and ones would hide a dropped bias or norm
        torch.nn.init.normal_(parameter, mean=1.0 if "norm" in name else 0.0, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)

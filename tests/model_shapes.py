"""The config.json of a model of each architecture, as far as it bears on the KV cache."""


def _model(architecture, model_type, layers, hidden, heads, kv_heads, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | more


def _multimodal(architecture, model_type, text, **vision):
    """The vision tower has dimensions of its own, which must not be taken for the model's."""
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "text_config": {k: v for k, v in text.items() if k != "architectures" and v is not None},
        "vision_config": {"hidden_size": 1152, "num_hidden_layers": 2} | vision,
    }


def _block(heads_in_group=None):
    attention = {
        "n_heads_in_group": heads_in_group,
        "no_op": heads_in_group is None,
        "replace_with_linear": False,
        "window_length": None,
    }
    return {"attention": attention, "ffn": {"ffn_mult": 1.0, "no_op": False}}


_QWEN3 = {"head_dim": 128, "sliding_window": None, "use_sliding_window": False}
_LINEAR = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "full_attention_interval": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

# Experts hold no KV, so there are fewer here than in the published models.
MODELS = {
    "qwen3-8b": _model("Qwen3ForCausalLM", "qwen3", 36, 4096, 32, 8, **_QWEN3),
    "qwen3-32b": _model("Qwen3ForCausalLM", "qwen3", 64, 5120, 64, 8, **_QWEN3),
    "llama-70b": _model("LlamaForCausalLM", "llama", 80, 8192, 64, 8),
    "mla": _model(
        *("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128),
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        q_lora_rank=1536,
        n_routed_experts=16,
    ),
    "all-sliding": _model("MistralForCausalLM", "mistral", 32, 4096, 32, 8, sliding_window=4096),
    "sliding-by-rule": _model(
        "Gemma2ForCausalLM", "gemma2", 42, 3584, 16, 8, head_dim=256, sliding_window=4096
    ),
    # Gemma 3 4B leaves its heads to the defaults of its class.
    "multimodal": _multimodal(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        _model(None, "gemma3_text", 34, 2560, None, None, sliding_window=1024),
        num_attention_heads=16,
        image_size=896,
        patch_size=14,
    ),
    "uneven-heads": _model(
        *("Gemma4ForCausalLM", "gemma4_text", 60, 5376, 32, 16),
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10,
        sliding_window=1024,
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
    ),
    "shared-kv": _model(
        *("Gemma4ForCausalLM", "gemma4_text", 42, 2560, 8, 2),
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 7,
        sliding_window=512,
        head_dim=256,
        global_head_dim=512,
        num_kv_shared_layers=18,
        hidden_size_per_layer_input=0,
    ),
    "linear-attention": _model("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 16, 2, **_LINEAR),
    "multimodal-linear": _multimodal(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        _model(None, "qwen3_5_moe_text", 40, 2048, 16, 2, mamba_ssm_dtype="float32", **_LINEAR),
    ),
    "mamba": _model(
        *("NemotronHForCausalLM", "nemotron_h", 52, 4096, 32, 8),
        hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
        head_dim=128,
        mamba_num_heads=128,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        conv_kernel=4,
    ),
    "per-layer": _model(
        *("DeciLMForCausalLM", "nemotron-nas", 12, 16384, 128, None),
        block_configs=[_block(16), _block(), _block(16), _block(32), _block(), _block()] * 2,
    ),
}

"""A tiny model of each architecture, with seeded random weights, and adapters for it."""

import dataclasses
import json
import random

import safetensors.torch
import torch
import transformers

VOCABULARY = 512

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_WINDOWED = ["sliding_attention", "sliding_attention", "full_attention"]
_RECURRENT = ["linear_attention", "full_attention"] * 2


@dataclasses.dataclass(frozen=True)
class Architecture:
    model_type: str
    config: dict
    options: dict = dataclasses.field(default_factory=dict)  # What its engine needs.


def _without_amx():
    """vLLM's AMX attention over FP8 KV gives logprobs that depend on a block's unwritten slots."""
    torch.cpu._is_amx_tile_supported = lambda: False


_GQA = Architecture("qwen3", {"num_hidden_layers": 4, "head_dim": 32})

ARCHITECTURES = {
    "gqa": _GQA,
    # Both of two ranks hold the one head.
    "one_kv_head": Architecture("qwen3", _GQA.config | {"num_key_value_heads": 1}),
    "fp8": dataclasses.replace(
        _GQA, options={"dtype": "bfloat16", "kv_cache_dtype": "fp8", "prepare": _without_amx}
    ),
    # The CPU kernel takes only the latent of DeepSeek's own size, in blocks of 16 tokens.
    "mla": Architecture(
        "deepseek_v2",
        {
            "num_hidden_layers": 2,
            "first_k_dense_replace": 2,
            "num_key_value_heads": 4,
            "num_experts_per_tok": 2,
            "q_lora_rank": None,
        },
        # With the CPU's custom ops, vLLM's logprobs differ by rank count and from Transformers'.
        {
            "block_size": 16,
            "compilation_config": {"custom_ops": ["none"]},
            "attention_backend": "CPU_MLA",  # The one for CPUs with AMX takes no float32.
        },
    ),
    # The window is no whole number of blocks.
    "sliding_window": Architecture(
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "layer_types": _WINDOWED,
            "sliding_window": 80,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "tie_word_embeddings": True,
        },
    ),
    # Heads of two sizes, and two layers that read the KV of others.
    "uneven_layers": Architecture(
        "gemma4_text",
        {
            "num_hidden_layers": 5,
            "layer_types": _WINDOWED + _WINDOWED[1:],
            "num_kv_shared_layers": 2,
            "sliding_window": 80,
            "head_dim": 32,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "mamba": Architecture(
        "granitemoehybrid",
        {
            "num_hidden_layers": 4,
            "layer_types": _RECURRENT,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "attention_multiplier": 0.2,
            "mamba_n_heads": 8,
            "mamba_n_groups": 2,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
        },
    ),
    # The CPU kernel takes only bfloat16.
    "linear_attention": Architecture(
        "qwen3_next",
        {
            "num_hidden_layers": 4,
            "layer_types": _RECURRENT,
            "head_dim": 256,
            "mlp_only_layers": [0, 1, 2],
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
        {"dtype": "bfloat16"},
    ),
}


def random_tokens(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def write_tiny_model(folder, architecture, seed=0):
    """The weights are large enough for the KV of every layer to move the logprobs."""
    described = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(described.model_type, **_COMMON | described.config)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-5)  # A recurrent state then remembers hundreds of tokens.
        elif weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return folder


def write_adapter(folder, seed):
    """A LoRA adapter for "gqa" that changes the keys and values of every layer."""
    rank, projections = 8, ["k_proj", "v_proj"]
    kv_size = _COMMON["num_key_value_heads"] * _GQA.config["head_dim"]
    shapes = {"lora_A": (rank, _COMMON["hidden_size"]), "lora_B": (kv_size, rank)}
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{projection}.{half}.weight": (
            torch.randn(shape) * shape[1] ** -0.5
        )
        for layer in range(_GQA.config["num_hidden_layers"])
        for projection in projections
        for half, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": projections}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder

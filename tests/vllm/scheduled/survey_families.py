"""Models that the survey makes from the configuration classes that vLLM reads them with.

Where a class has no default, the size here is made up, so these are no published checkpoints.
"""

import transformers
from vllm.models.hy_v4_flash.configs import HYV4FlashConfig
from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config
from vllm.transformers_utils.configs.step5 import Step5Config


def _deepseek_v41():
    text = {
        "vocab_size": 129280,
        "hidden_size": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 65536,
        "num_hidden_layers": 12,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096},
        "sliding_window": 128,
        "compress_ratios": [0] * 2 + [2] * 6 + [1] * 4,
        "kv_source_layer_ids": [2, 5, 8],
        "index_source_layer_ids": [2, 5, 8, 10],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": 10.0,
        "expert_dtype": "fp4",
    }
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    }
    return DeepseekV41Config(text, quantization_config=quantization)


def _glm5next():
    return transformers.Glm5NextTextConfig(
        mhc=True,
        mla_use_nope=True,
        indexer_rope_interleave=True,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        num_nextn_predict_layers=0,
    )


def _qwen4_exp():
    return transformers.Qwen4ExpTextConfig(
        indexer_n_heads=8,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        ple_layer_ids=[2],
        ngram_vocab_size_base=20_000,  # The table is allocated in host memory.
        output_gate_type="sigmoid",
        eos_token_id=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )


def _step5():
    return Step5Config(
        num_attention_heads=64,
        num_attention_groups=4,
        head_dim=192,
        max_seq_len=65536,
        layer_types=(["sliding_attention"] * 3 + ["full_attention"]) * 12,
        sliding_window=512,
        use_moe_router_bias=True,
        need_fp32_gate=True,
        use_head_wise_attn_gate=True,
        sparse_config={"enabled": True},
    )


def _hy_v4_flash():
    layers = HYV4FlashConfig().num_hidden_layers
    kinds = ["sliding_attention", "indexed_attention"] * layers
    return HYV4FlashConfig(layer_types=kinds[:layers])


def _qwen3(**fields):
    return transformers.Qwen3Config(num_key_value_heads=8, **fields)


def _dflash_draft():
    return _qwen3(
        num_hidden_layers=5,
        layer_types=["sliding_attention"] * 4 + ["full_attention"],
        use_sliding_window=True,
        sliding_window=2048,
        num_target_layers=32,
        block_size=16,
        dflash_config={"mask_token_id": 151669, "target_layer_ids": [1, 8, 15, 22, 29]},
    )


# By name: the architecture and the configuration, of the model and of its DFlash drafter if any.
FAMILIES = {
    "deepseek_v41": [("DeepseekV41ForCausalLM", _deepseek_v41)],
    "glm5next": [("Glm5NextForCausalLM", _glm5next)],
    "hy_v4_flash": [("HYV4FlashForCausalLM", _hy_v4_flash)],
    "qwen4_exp": [("Qwen4ExpForCausalLM", _qwen4_exp)],
    "step5": [("Step5ForCausalLM", _step5)],
    "qwen3 with a DFlash draft": [
        ("Qwen3ForCausalLM", _qwen3),
        ("DFlashDraftModel", _dflash_draft),
    ],
}


def write_family(name, folder):
    """Returns the model's folder, and then the drafter's if it has one."""
    folders = []
    for index, (architecture, make) in enumerate(FAMILIES[name]):
        config = make()
        config.architectures, config.dtype = [architecture], "bfloat16"
        folders.append(folder / f"{name.split()[0]}-{index}")
        config.save_pretrained(folders[-1])
    return folders

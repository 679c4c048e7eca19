"""KV sizes. tests/vllm/test_vllm_plan.py compares the same models with vLLM's own specs."""

import json
import math

import pytest

from model_shapes import MODELS
from planner import plan, run, write_model

KIB, MIB = 1 << 10, 1 << 20
QWEN = MODELS["qwen3-8b"]


@pytest.mark.parametrize(
    ("name", "flags", "bytes_per_token", "block_bytes"),
    [
        ("qwen3-8b", "", 144 * KIB, 2.25 * MIB),
        ("qwen3-32b", "", 256 * KIB, 4 * MIB),
        ("llama-70b", "", 320 * KIB, 5 * MIB),
        ("llama-70b", "--tp 4", 320 * KIB, 1.25 * MIB),
        ("llama-70b", "--tp 16", 320 * KIB, 5 * MIB / 8),  # Two ranks hold each head.
        ("llama-70b", "--tp 2 --pp 3", 320 * KIB, 27 * 32 * KIB),
        ("llama-70b", "--kv-dtype fp8 --block-tokens 256", 160 * KIB, 40 * MIB),
        ("mla", "--tp 8", 61 * 576 * 2, 16 * 61 * 576 * 2),
        ("multimodal", "", 34 * 4 * KIB, 16 * 34 * 4 * KIB),
        ("uneven-heads", "--tp 8", 880 * KIB, 16 * (50 * 2 + 10 * 2) * KIB),
        ("shared-kv", "", (20 * 2 + 4 * 4) * KIB, 16 * 56 * KIB),
        ("multimodal-linear", "", 20 * KIB, 320 * KIB),
        ("mamba", "", 16 * KIB, 256 * KIB),
        ("per-layer", "--tp 8", (4 * 4 + 2 * 2) * KIB, 16 * 6 * 512),
    ],
)
def test_sizes_are_exact(tmp_path, name, flags, bytes_per_token, block_bytes):
    sized = plan(write_model(tmp_path, MODELS[name]) / "config.json", *flags.split())
    assert (sized["bytes_per_token"], sized["block_bytes"]) == (bytes_per_token, block_bytes)


@pytest.mark.parametrize(
    ("config", "bytes_per_token"),
    [
        ({"model_type": "gpt_bigcode", "n_layer": 40, "n_head": 48, "n_embd": 6144}, 40 * 512),
        ({"model_type": "falcon", "n_layer": 32, "n_head": 71, "hidden_size": 4544}, 32 * 256),
        (
            {"model_type": "longcat_flash", "num_layers": 28, "num_attention_heads": 64}
            | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
            56 * 576 * 2,
        ),
    ],
)
def test_what_a_type_implies_is_counted_and_flagged(tmp_path, config, bytes_per_token):
    sized = plan(write_model(tmp_path, config))
    assert sized["bytes_per_token"] == bytes_per_token
    assert "has not been compared with vLLM" in sized["notes"][0]


@pytest.mark.parametrize("name", MODELS)
def test_a_type_that_is_compared_with_vllm_is_not_flagged(tmp_path, name):
    assert plan(write_model(tmp_path, MODELS[name]))["notes"] == []


def test_windows_and_states_are_told_apart(tmp_path):
    sliding = plan(write_model(tmp_path, MODELS["uneven-heads"]))
    assert sliding["windows"] == [{"tokens": 1024, "bytes_per_token": 800 * KIB}]
    linear = plan(write_model(tmp_path, MODELS["multimodal-linear"]))
    assert linear["state_bytes"] == 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)


@pytest.mark.parametrize(
    ("change", "element_bytes"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, 2),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, 2),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}, 1),
        ({"quantization_config": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, 1),
        ({"torch_dtype": "float32"}, 2),
        ({"sliding_window": 4096, "time_step_limit": [0.0, math.inf]}, 2),
    ],
)
def test_only_a_quantised_cache_changes_the_dtype(tmp_path, change, element_bytes):
    sized = plan(write_model(tmp_path, QWEN | change))
    assert (sized["bytes_per_token"], sized["windows"]) == (72 * KIB * element_bytes, [])


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (QWEN | {"num_hidden_layers": None}, "", "num_hidden_layers is missing"),
        (QWEN | {"num_hidden_layers": "36"}, "", 'num_hidden_layers is "36"'),
        (QWEN | {"num_hidden_layers": 1 << 20}, "", "num_hidden_layers is more than"),
        (QWEN | {"head_dim": -128}, "", "head_dim is -128"),
        (QWEN | {"num_key_value_heads": [8] * 36}, "", "num_key_value_heads is an array"),
        (QWEN | {"num_key_value_heads": 5}, "", "num_key_value_heads does not divide"),
        (QWEN | {"num_key_value_heads": 0}, "", "num_key_value_heads is missing or 0"),
        (QWEN | {"layer_types": ["full_attention"]}, "", "layer_types must be a list"),
        (QWEN | {"layer_types": ["psychic"] * 36}, "", 'layer_types[0] is "psychic"'),
        (QWEN | {"layer_types": ["sliding_attention"] * 36}, "", "sliding_window is missing"),
        (MODELS["linear-attention"] | {"linear_num_value_heads": None}, "", "linear_num_value"),
        (QWEN | {"swa_head_dim": 64}, "", "swa_head_dim is a field"),
        (QWEN | {"attn_layer_period": 8}, "", "attn_layer_period is a field"),
        (QWEN | {"mamba_d_state": 16}, "", "mamba_d_state is a field"),
        (QWEN | {"is_encoder_decoder": True}, "", "is_encoder_decoder is true"),
        (QWEN | {"torch_dtype": "int4"}, "", 'torch_dtype is "int4"'),
        (QWEN | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "", "kv_cache_quant"),
        (MODELS["mla"] | {"index_head_dim": 128}, "", "index_head_dim is a field"),
        (MODELS["mla"] | {"qk_rope_head_dim": None}, "", "qk_rope_head_dim is missing"),
        ({"text_config": QWEN | {"num_attention_heads": 0}}, "", "text_config.num_attention_heads"),
        (
            MODELS["per-layer"] | {"block_configs": [{"attention": {"no_op": False}}] * 12},
            "",
            "block_configs[0].attention.n_heads_in_group is missing",
        ),
        ([], "", "it is an array"),
        (QWEN, "--tp 3", "--tp 3 does not divide num_attention_heads"),
        (QWEN, "--pp 37", "--pp 37 is more than num_hidden_layers"),
        (QWEN, "--tp 0", "--tp: '0' is no whole number"),
        (QWEN, "--users 8", "--users with --context"),
        (QWEN, "--users 8 --context 8k --prefill 8k=1s", "needs --gpu-kv"),
        (QWEN, "--users 8 --context 8k --gpu-kv 1GiB", "needs the cost of prefill"),
        (QWEN, "--prefill 8k", "'8k' is not TOKENS=TIME"),
        (QWEN, "--tier disk", "--tier: 'disk' in"),
        (QWEN, "--tier type=disk,p99=14ms", "no bandwidth"),
        (QWEN, "--tier type=disk,bandwidth=25Gb/s", "no speed in bytes"),
        (QWEN, "--tier type=disk,bandwidth=1GB/s,sise=1TB", "did you mean 'size'"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, config, flags, message):
    result = run("kvloft", "plan", "--model", write_model(tmp_path, config), *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_model_is_found_in_the_local_cache(tmp_path):
    entry, env = tmp_path / "models--Qwen--Qwen3-8B", {"HF_HUB_CACHE": str(tmp_path)}
    write_model(entry / "snapshots" / "aaa", MODELS["qwen3-32b"])
    assert plan("Qwen/Qwen3-8B", env=env)["bytes_per_token"] == 256 * KIB
    write_model(entry / "snapshots" / "bbb", QWEN)
    assert "several revisions" in run("kvloft", "plan", "--model", "Qwen/Qwen3-8B", env=env).stderr
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text("bbb")
    assert plan("Qwen/Qwen3-8B", env=env)["bytes_per_token"] == 144 * KIB
    assert "no model in" in run("kvloft", "plan", "--model", "Qwen/Other", env=env).stderr


def test_a_file_saved_on_windows_gives_the_same(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(QWEN, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert plan(path)["bytes_per_token"] == 144 * KIB

"""Settings that choose kernels separate engines, and default settings leave no trace."""

import json

import pytest
from scheduled_engine import HIT_TOKENS, new_prompt
from vllm import envs

from kvloft.vllm import _kernel_variables
from kvloft.vllm._fingerprint import fingerprint


def kernels(engine):
    return json.loads(fingerprint(engine.config, "1").get("kernels", "{}"))


def shares(first, second):
    prompt = new_prompt()
    first.ask(prompt)
    return second.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize(
    "options",
    [{}, {"tp": 2, "pp": 2}, {"enforce_eager": False}, {"enable_lora": True}],
    ids=str,
)
def test_default_settings_keep_the_fingerprint_under_which_chunks_are_stored(start_engine, options):
    """Any change to these values loses every chunk that a fleet has stored."""
    assert fingerprint(start_engine(**options).config, "1") == {
        "weights": "id 1",
        "load_format": "auto",
        "config": "03a5f24612da425e9504200304c8b573b7e297162bb4d6977ef7881e281bbe1a",
        "dtype": "torch.bfloat16",
        "kv_dtype": "auto",
        "quantization": "None",
        "device": "cpu",
        "keys": "kvloft.key.v1, with a lookahead of 0",
    }


def test_a_batch_invariant_engine_shares_only_with_its_like(start_engine, monkeypatch):
    ordinary = start_engine()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    invariant = start_engine()
    assert not shares(ordinary, invariant)
    assert not shares(invariant, ordinary)
    assert shares(invariant, start_engine())


def test_an_engine_with_another_backend_for_its_experts_misses(start_engine):
    assert not shares(start_engine(), start_engine(moe_backend="triton"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"attention_config": {"flash_attn_version": 2}}, "attention_config.flash_attn_version"),
        ({"kernel_config": {"linear_backend": "triton"}}, "kernel_config.linear_backend"),
        ({"mamba_backend": "flashinfer"}, "mamba_config.backend"),
        ({"gdn_prefill_backend": "triton"}, "additional_config"),
        ({"compilation_config": {"custom_ops": ["-rms_norm"]}}, "custom_ops"),
        ({"ir_op_priority": {"rms_norm": ["oink"]}}, "ir_op_priority"),
        (
            {"compilation_config": {"pass_config": {"fuse_attn_quant": True}}},
            "compilation_config.pass_config.fuse_attn_quant",
        ),
        ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "lora_config.target_modules"),
    ],
    ids=str,
)
def test_a_setting_that_chooses_kernels_is_named(start_engine, options, expected):
    assert list(kernels(start_engine(**options))) == [expected]


@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        ("VLLM_USE_DEEP_GEMM", "0", True),
        ("VLLM_FLOAT32_MATMUL_PRECISION", "high", True),
        ("VLLM_DISABLED_KERNELS", "MarlinLinearKernel", True),
        ("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "INT4", True),
        ("ONEDNN_DEFAULT_FPMATH_MODE", "bf16", True),
        ("VLLM_USE_DEEP_GEMM", "1", False),
        ("VLLM_BATCH_INVARIANT", "0", False),
        ("VLLM_DEEP_GEMM_WARMUP", "skip", False),
        ("VLLM_USE_NCCL_SYMM_MEM", "1", False),
        ("VLLM_API_KEY", "secret", False),
        ("VLLM_SERVICE_HOST", "from Kubernetes", False),
    ],
)
def test_a_variable_counts_if_it_changes_kernels(start_engine, monkeypatch, name, value, counts):
    engine = start_engine()
    monkeypatch.setenv(name, value)
    assert list(kernels(engine)) == [name] * counts


def test_a_variable_of_a_later_vllm_counts(start_engine, monkeypatch):
    engine, name = start_engine(), "VLLM_QUICKER_SOFTMAX"
    monkeypatch.setitem(envs.environment_variables, name, lambda: envs.os.getenv(name))
    monkeypatch.setenv(name, "1")
    assert kernels(engine) == {name: "1"}


def test_what_vllm_chooses_for_a_model_does_not_count(start_engine):
    engine = start_engine()
    engine.config.attention_config.flash_attn_version = 4
    assert kernels(engine)
    engine.config.model_config._architecture = "Gemma4ForCausalLM"
    assert not kernels(engine)


def test_every_variable_is_classified():
    patterns = _kernel_variables.CHOOSES_KERNELS, _kernel_variables.LEAVES_KV_ALONE
    names = [name.removeprefix("VLLM_") for name in envs.environment_variables]
    assert [name for name in names if not any(each.fullmatch(name) for each in patterns)] == []

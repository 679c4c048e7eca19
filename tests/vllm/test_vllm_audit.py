"""The audit of hits on real vLLM: it catches planted bugs, and takes no rounding for one."""

import statistics

import audited_engines as engines
import pytest
import torch
from audited_engines import CHUNK_TOKENS, start_real_model
from daemon import wait_until
from forked_engine import ForkedEngine
from tiny_models import ARCHITECTURES, VOCABULARY, Architecture, write_tiny_model

QUIET_AUDITS = 334  # For each of three kinds of engine.
DOCUMENT_CHUNKS = 24
EXPERTS = Architecture(
    "qwen3_moe",
    ARCHITECTURES["gqa"].config
    | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
)


@pytest.fixture(scope="module")
def text():
    return engines.prose()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(memory="256MiB")


def chunks(text, first, count):
    return text[first * CHUNK_TOKENS : (first + count) * CHUNK_TOKENS]


def assert_is_stopped_by(engine, daemon, prompts, record_property, bug):
    for prompt in prompts:
        engine.forget()
        assert engine.ask(prompt, max_tokens=1).cached_tokens > 0
    found = engine.call(engines.differences)
    record_property("audit", f"{bug}: {min(found):.2f} to {max(found):.2f}")
    wait_until(lambda: daemon.metrics()["kvloft_stopped_engines"] == 1, "the engine to stop")
    assert "no longer uses the cache" in engine.log()
    assert engine.ask(prompts[-1], max_tokens=1).cached_tokens == 0


@pytest.mark.parametrize("bug", [engines.swap_k_and_v, engines.swap_two_layers])
def test_it_catches_a_writer_with_a_wrong_layout(daemon, text, record_property, bug):
    prompts = [[*chunks(text, 10 * number, 4), 0] for number in range(3)]
    with start_real_model(daemon, bug) as writer:
        for prompt in prompts:
            writer.ask(prompt, max_tokens=1)
    with start_real_model(daemon, engines.record_differences) as reader:
        assert_is_stopped_by(reader, daemon, prompts, record_property, bug.__name__)


def test_it_catches_a_key_that_ignores_the_prefix(daemon, text, record_property):
    heads = [chunks(text, 100 * number, 3) for number in range(4)]
    tails = [chunks(text, 100 * number + 3, 1) for number in range(4)]
    with start_real_model(daemon, engines.ignore_the_prefix) as engine:
        for head, tail in zip(heads, tails, strict=True):
            engine.ask([*head, *tail, 0], max_tokens=1)
        mixed = [[*head, *tail, 0] for head, tail in zip(heads, tails[1:], strict=False)]
        assert_is_stopped_by(engine, daemon, mixed, record_property, "ignore_the_prefix")


@pytest.mark.parametrize("kind", ["mixture of experts", "fp8", "bf16"])
def test_it_raises_no_alarm_over_rounding(
    daemon, text, tmp_path, monkeypatch, record_property, kind
):
    """Each chunk was computed in a long step, and is computed again in a short one."""
    if kind == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM's CPU backend needs AVX-512 for FP8 KV")
    if kind == "mixture of experts":
        text = [token % VOCABULARY for token in text]
        settings = {"audit": True, "chunk_tokens": CHUNK_TOKENS, "restore": "always"}
        monkeypatch.setitem(ARCHITECTURES, "experts", EXPERTS)
        model = write_tiny_model(tmp_path / "model", "experts")
        engine = ForkedEngine(model, daemon, settings, engines.audit_every_hit, dtype="bfloat16")
    elif kind == "fp8":
        engine = start_real_model(daemon, engines.audit_every_hit_without_amx, kv_cache_dtype="fp8")
    else:
        engine = start_real_model(daemon, engines.audit_every_hit)
    with engine:
        for number in range(QUIET_AUDITS):
            document, turn = divmod(number, DOCUMENT_CHUNKS - 1)
            tokens = [*chunks(text, document * DOCUMENT_CHUNKS, DOCUMENT_CHUNKS), 0]
            if not turn:
                engine.ask(tokens, max_tokens=1)
            engine.forget()
            hit = engine.ask(tokens[: (turn + 2) * CHUNK_TOKENS + 1], max_tokens=1)
            assert hit.cached_tokens == (turn + 1) * CHUNK_TOKENS
        found = engine.call(engines.differences)
        record_property(
            "audit", f"{kind}: median {statistics.median(found):.4f}, largest {max(found):.4f}"
        )
        passed = 'kvloft_audits_total{result="passed"}'
        wait_until(lambda: daemon.metrics()[passed] == QUIET_AUDITS, "every audit to pass")
        assert len(found) == QUIET_AUDITS

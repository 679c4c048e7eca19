"""Each architecture and parallelism on a real engine: a hit in kvloft equals one in vLLM's cache.

Hits of the same length run the same arithmetic, so their logprobs are compared exactly.
"""

import shutil

import pytest
import torch
from daemon import wait_until
from forked_engine import ForkedEngine
from tiny_models import ARCHITECTURES, random_tokens, write_adapter, write_tiny_model
from vllm.lora.request import LoRARequest

TP2 = {"tensor_parallel_size": 2}
PP2 = {"pipeline_parallel_size": 2}
ASYNC = {"async_scheduling": True}
STAGED = {"settings": {"copy_path": "staged"}}

PROMPT = random_tokens(0, 512 + 9)


@pytest.fixture
def start_engine(daemon, tmp_path):
    def start(architecture, **options):
        described = ARCHITECTURES[architecture]
        if "kv_cache_dtype" in described.options and not torch.cpu._is_avx512_supported():
            pytest.skip("vLLM's CPU backend needs AVX-512 for FP8 KV")
        model = write_tiny_model(tmp_path / architecture, architecture)
        return ForkedEngine(model, daemon, **described.options | options)

    return start


def ask(engine, daemon, tokens, loaded_tokens, **options):
    """Checks that the daemon delivered exactly that many tokens."""
    before = daemon.status()["hit_tokens"]
    answer = engine.ask(tokens, **options)
    assert daemon.status()["hit_tokens"] - before == loaded_tokens
    return answer


def own_hit(engine, daemon, tokens, **options):
    """Computes and stores a prompt that kvloft lacks, and answers it again from vLLM's cache."""
    assert ask(engine, daemon, tokens, 0, **options).cached_tokens == 0
    answer = ask(engine, daemon, tokens, 0, **options)
    assert answer.cached_tokens > 0
    return answer


def chunk_tokens(daemon):
    (namespace,) = daemon.status()["namespaces"]
    return namespace["chunk_tokens"]


def check_two_turns(engine, daemon):
    """Returns the first turn, and its answer on a hit."""
    turn_tokens = 512 // chunk_tokens(daemon) * chunk_tokens(daemon)
    second = random_tokens(1, 2 * turn_tokens + 9)
    first = second[: turn_tokens + 9]

    first_hit = own_hit(engine, daemon, first)
    assert first_hit.cached_tokens == turn_tokens
    second_after_first = ask(engine, daemon, second, 0)
    second_hit = ask(engine, daemon, second, 0)
    assert second_hit.cached_tokens == 2 * turn_tokens
    assert second_after_first.cached_tokens == turn_tokens

    engine.forget()
    assert ask(engine, daemon, second, 2 * turn_tokens) == second_hit
    engine.forget()
    assert ask(engine, daemon, first, turn_tokens) == first_hit
    assert ask(engine, daemon, second, turn_tokens) == second_hit  # A load behind a local hit.
    wait_until(lambda: daemon.status()["leases"] == 0, "every lease to end")
    return first, first_hit


CASES = {
    **{f"{name}-1 rank": (name, {}) for name in ARCHITECTURES if name != "one_kv_head"},
    **{f"{name}-tp 2": (name, TP2) for name in ARCHITECTURES},
    **{f"{name}-pp 2": (name, PP2) for name in ("gqa", "sliding_window", "mamba")},
    **{f"{name}-async": (name, ASYNC) for name in ("gqa", "sliding_window", "mamba")},
    "gqa-staged": ("gqa", STAGED),
    "mamba-staged, tp 2": ("mamba", STAGED | TP2),
}


@pytest.mark.parametrize(("architecture", "options"), CASES.values(), ids=CASES)
def test_a_hit_equals_vllm_s_own(start_engine, daemon, architecture, options):
    with start_engine(architecture, **options) as engine:
        assert (engine.scheduler_name() == "AsyncScheduler") == ("async_scheduling" in options)
        tokens, answer = check_two_turns(engine, daemon)
        paths = [each["copy_path"] for each in daemon.status()["engines"] if each["copy_path"]]
        assert {"staged" in path for path in paths} == {"settings" in options}

        # The comparison would have noticed wrong bytes in any layer of any rank.
        for kv_tensor in engine.kv_tensors():
            engine.forget()
            assert engine.ask(tokens, max_tokens=1).logprobs == answer.logprobs[:1]
            engine.spoil(kv_tensor)
            assert engine.ask(tokens, max_tokens=1).logprobs != answer.logprobs[:1], kv_tensor


def test_a_real_model_s_hit_equals_vllm_s_own_at_two_ranks(start_daemon):
    """SmolLM2's nine heads do not split in two."""
    daemon = start_daemon(memory="256MiB")
    options = {"revision": "607a30d783dfa663caf39e06633721c8d4cfcd7e", "max_model_len": 1024}
    with ForkedEngine("openai-community/gpt2", daemon, **TP2, **options) as engine:
        expected = own_hit(engine, daemon, PROMPT)
        engine.forget()
        assert ask(engine, daemon, PROMPT, 512) == expected


def assert_close(answer, expected):
    """To within the rounding of sums that are split over other ranks."""
    assert (answer.cached_tokens, answer.tokens) == (expected.cached_tokens, expected.tokens)
    for step, expected_step in zip(answer.logprobs, expected.logprobs, strict=True):
        assert step == pytest.approx(expected_step, abs=1e-3)


PORTABLE = ["gqa-tp 2", "gqa-pp 2", "one_kv_head-tp 2", "mla-tp 2", "sliding_window-tp 2"]


@pytest.mark.parametrize(("architecture", "options"), [CASES[n] for n in PORTABLE], ids=PORTABLE)
def test_one_rank_and_two_load_each_other_s_chunks(start_engine, daemon, architecture, options):
    with start_engine(architecture) as one, start_engine(architecture, **options) as two:
        written = []
        for seed, (writer, reader) in enumerate([(one, two), (two, one)]):
            tokens, before = random_tokens(seed, len(PROMPT)), daemon.tier("memory")["used_bytes"]
            expected = own_hit(writer, daemon, tokens)
            written.append(daemon.tier("memory")["used_bytes"] - before)
            assert_close(ask(reader, daemon, tokens, 512), expected)
        assert written[0] == written[1]  # What both ranks hold is stored once.


def test_a_recurrent_state_of_one_rank_is_a_miss_for_two(start_engine, daemon):
    with start_engine("mamba") as one, start_engine("mamba", **TP2) as two:
        for engine in (one, two):
            expected = own_hit(engine, daemon, PROMPT)
            engine.forget()
            assert ask(engine, daemon, PROMPT, expected.cached_tokens) == expected


def test_two_engines_share_a_prefix(daemon, tmp_path):
    model = write_tiny_model(tmp_path / "model", "gqa")
    copy = shutil.copytree(model, tmp_path / "copy")
    with ForkedEngine(model, daemon) as first, ForkedEngine(copy, daemon) as second:
        for seed, (writer, reader) in enumerate([(first, second), (second, first)]):
            tokens = random_tokens(seed, len(PROMPT))
            own_hit(writer, daemon, tokens)
            forked = tokens[:512] + random_tokens(9, 20)
            expected = ask(writer, daemon, forked, 0)
            assert ask(reader, daemon, forked, 512) == expected


def test_two_checkpoints_served_from_one_path_share_nothing(daemon, tmp_path):
    with ForkedEngine(write_tiny_model(tmp_path, "gqa", seed=1), daemon) as engine:
        old = own_hit(engine, daemon, PROMPT)
    with ForkedEngine(write_tiny_model(tmp_path, "gqa", seed=2), daemon) as engine:
        new = own_hit(engine, daemon, PROMPT)
        engine.forget()
        assert ask(engine, daemon, PROMPT, 512) == new != old
    with ForkedEngine(write_tiny_model(tmp_path, "gqa", seed=1), daemon) as engine:
        assert ask(engine, daemon, PROMPT, 512) == old


def test_an_adapter_hits_only_what_the_same_weights_stored(start_engine, daemon, tmp_path):
    def adapter(name, number, seed):
        return LoRARequest(name, number, str(write_adapter(tmp_path / name, seed)))

    options = {"enable_lora": True, "dtype": "bfloat16"}  # vLLM's LoRA takes no float32.
    adapters = [None, adapter("a", 1, seed=1), adapter("b", 2, seed=2)]
    with start_engine("gqa", **options) as engine:
        answers = [own_hit(engine, daemon, PROMPT, lora=lora) for lora in adapters]
        assert answers[0] != answers[1] != answers[2]
        engine.forget()
        assert [ask(engine, daemon, PROMPT, 512, lora=lora) for lora in adapters] == answers

    replaced, renamed = adapter("a", 1, seed=3), adapter("c", 3, seed=2)
    with start_engine("gqa", **options) as engine:
        assert own_hit(engine, daemon, PROMPT, lora=replaced) not in answers
        assert ask(engine, daemon, PROMPT, 512, lora=renamed) == answers[2]

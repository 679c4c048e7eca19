"""Indexers, ring buffers, replayed windows and DFlash drafters, beyond a plain round trip."""

import pytest
from scheduled_engine import CHUNK_TOKENS, DRAFT_TOKENS, HIT_TOKENS, new_prompt
from simulated_models import LATENT, MODELS, REPLAYED, Model, indexer
from simulated_platform import VERSION

import kvloft
from kvloft.vllm import KvloftConnector

pytestmark = pytest.mark.skipif(VERSION < (0, 35), reason="an older vLLM has no such layers")

LATENT_BYTES = 2 * LATENT.head_size


def chunk_bytes(client):
    (namespace,) = client.status()["namespaces"]
    return [group["chunk_bytes"] for group in namespace["groups"]]


@pytest.mark.parametrize(
    ("model", "token_bytes"),
    [
        ("indexer", LATENT_BYTES + 132),
        ("compressed", LATENT_BYTES + 132 // 4),
        ("ring", LATENT_BYTES + 1024 // 4),
        ("replay", LATENT_BYTES),
        ("rank_indexer", 128 + 4 * 256 // 4),
    ],
)
def test_a_chunk_has_no_ring_and_each_replica_once(start_engine, client, model, token_bytes):
    start_engine(model, tp=4).ask(new_prompt())
    assert sum(chunk_bytes(client)) == 2 * CHUNK_TOKENS * token_bytes


@pytest.mark.parametrize(
    ("model", "hit_tokens"),
    [("indexer", HIT_TOKENS), ("ring", HIT_TOKENS), ("rank_indexer", 0)],
)
def test_only_a_replicated_indexer_loads_at_another_parallelism(start_engine, model, hit_tokens):
    prompt = new_prompt()
    start_engine(model, tp=2).ask(prompt)
    assert start_engine(model, tp=4).loaded(prompt) == hit_tokens


def test_kernel_blocks_that_reach_into_the_padding_of_a_page_load(start_engine):
    keys = indexer(4, 128, kernel_blocks=[32], page_size_padded=4096, block_stride_alignment=4096)
    engine = start_engine(Model((LATENT, keys) * 2), tp=2, layout="BLHNC", block_size=64)
    prompt = new_prompt()
    engine.ask(prompt)
    assert engine.loaded(prompt) == HIT_TOKENS


def test_a_hit_is_replayed_as_one_in_vllm_s_own_cache_is(start_engine, client):
    engine, prompt = start_engine("replay", tp=2, async_scheduling=True), new_prompt()
    engine.ask(prompt)
    own_hit = engine.ask(prompt)
    engine.forget()
    assert engine.ask(prompt) == own_hit == HIT_TOKENS - REPLAYED.reach
    assert client.status()["hit_tokens"] == HIT_TOKENS


def test_what_is_computed_after_a_replay_is_stored(start_engine):
    engine, prompt = start_engine("replay"), new_prompt(133)
    engine.ask(prompt)
    for stored in (128, 384, 640):
        prompt += new_prompt(256)
        engine.forget()
        assert engine.ask(prompt) == stored - REPLAYED.reach


def test_a_hit_that_would_be_replayed_whole_is_not_loaded(start_engine):
    engine, prompt = start_engine("replay", settings={"chunk_tokens": 32}), new_prompt(37)
    engine.ask(prompt)
    assert engine.loaded(prompt) == 0


@pytest.fixture
def start_dflash(start_engine, tmp_path):
    """Under the method "dflash". The drafter of `MODELS` otherwise runs as EAGLE's does."""
    from simulated_layers import SimulatedForCausalLM
    from vllm.model_executor.models import ModelRegistry

    ModelRegistry.register_model("DFlashSimulatedForCausalLM", SimulatedForCausalLM)

    def start(**options):
        speculation = {
            "method": "dflash",
            "model": MODELS["dflash"].write(tmp_path / "draft", draft=True),
            "num_speculative_tokens": DRAFT_TOKENS,
        }
        return start_engine("dflash", speculative_config=speculation, **options)

    return start


@pytest.mark.parametrize("tokens_past_hit", [1, CHUNK_TOKENS - 1])
@pytest.mark.parametrize("step_tokens", [144, 1024])
def test_a_drafter_s_window_loads_wherever_the_prompt_ends(
    start_dflash, tokens_past_hit, step_tokens
):
    engine = start_dflash(tp=2, max_num_batched_tokens=step_tokens)
    prompt = new_prompt(HIT_TOKENS + tokens_past_hit)
    engine.ask(prompt)
    assert engine.loaded(prompt) == engine.loaded(prompt[: HIT_TOKENS + 1]) == HIT_TOKENS


def test_a_drafter_s_window_is_stored_where_prompts_have_been_seen_to_part(start_dflash):
    engine, shared = start_dflash(max_num_batched_tokens=1024), new_prompt(330)
    assert [engine.loaded(shared + new_prompt(300)) for _ in range(3)] == [0, 0, 320]


def test_a_cache_too_small_for_a_drafter_s_whole_window_is_refused(start_dflash):
    with pytest.raises(kvloft.InvalidArgument, match=r"DFlash drafter.*--max-model-len"):
        start_dflash(max_num_batched_tokens=1024, num_gpu_blocks_override=90)


@pytest.mark.skipif(VERSION < (0, 36), reason="the hooks are new in vLLM 0.36")
def test_vllm_keeps_its_fast_paths_and_exact_windows(start_engine):
    from vllm.distributed.kv_transfer.kv_connector.utils import kv_connector_may_load_foreign_kv

    config = start_engine().config
    assert not kv_connector_may_load_foreign_kv(config)
    assert not KvloftConnector.requests_sliding_window_replay(config.kv_transfer_config)
    assert not KvloftConnector.supports_checkpoint(config)

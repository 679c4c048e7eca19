"""A chunk lies in few pieces of a rank's memory, and holds no more than a hit needs."""

import dataclasses
from unittest import mock

import pytest
import recorded_shapes
from scheduled_engine import HIT_TOKENS, new_prompt
from simulated_models import FULL, STATE, Layer, Model, declare
from simulated_platform import VERSION

from kvloft.vllm import _chunk_blocks, _geometry
from kvloft.vllm._jobs import Jobs
from kvloft.vllm._messages import SetUp

pytestmark = pytest.mark.skipif(VERSION < (0, 36), reason="they follow vLLM 0.36's planner")

SHAPES = recorded_shapes.read()
V4 = "deepseek-ai/DeepSeek-V4-Flash"
BLOCK_BYTES = 16 * 4 * 128  # Of one layer with the default heads.


@pytest.fixture
def set_ups():
    """Gives what the connector has made of each engine so far."""
    with mock.patch.object(_geometry, "SetUp", wraps=SetUp) as made:
        yield lambda: [SetUp(*call.args) for call in made.call_args_list]


def start_recorded(start_engine, name, ranks, **options):
    recorded = SHAPES[name][str(ranks)]
    return start_engine(
        recorded_shapes.model_of(SHAPES[name], ranks),
        ranks,
        settings={"chunk_tokens": None, "audit": False},
        layout=recorded["layout"],
        block_size=recorded["block_size"],
        max_num_batched_tokens=200,  # So that steps end inside chunks.
        **options,
    )


def used_bytes(client):
    return client.status()["tiers"][0]["used_bytes"]


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-V3.2", V4])
def test_a_block_of_alternating_or_padded_layers_is_one_piece(start_engine, set_ups, name):
    start_recorded(start_engine, name, 1)
    assert {len(layout.pieces) for layout in set_ups()[0].layouts[0]} == {1}


def test_ranks_store_equal_stretches_of_what_they_all_hold(start_engine, set_ups):
    latent, keys = Layer("latent", heads=1, head_size=128), Layer("latent", heads=1, head_size=16)
    start_engine(Model((latent, keys) * 8), tp=2, layout="BLHNC")
    stored = [
        [piece.size_bytes for piece in layout.pieces if not piece.load_only]
        for (layout,) in set_ups()[0].layouts
    ]
    (first,), (second,) = stored
    assert abs(first - second) <= 16 * 128 * 2  # One layer's block.


def test_alternating_layers_load_in_other_stages_ranks_and_layouts(start_engine):
    prompt = new_prompt()
    start_engine("indexer", layout="BLHNC").ask(prompt)
    assert start_engine("indexer", tp=2, pp=2, layout="LBHNC").loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize(
    ("model", "digest"),
    [
        ("grouped", "e973e974d21b9e57"),
        ("latent", "4885d5273e192c2e"),
        ("sliding", "a272d68aac860813"),
    ],
)
def test_chunks_that_earlier_releases_stored_keep_their_layout(
    start_engine, set_ups, model, digest
):
    start_engine(model, tp=2, layout="BLHNC")
    assert set_ups()[0].spec.fingerprint["layout"].startswith(digest)


@pytest.mark.parametrize(("reach", "blocks"), [(8, 1), (17, 1), (18, 2), (49, 3), (50, 4)])
def test_a_window_stores_only_the_blocks_that_it_reaches(start_engine, client, reach, blocks):
    engine = start_engine(Model((Layer("sliding", reach=reach), FULL)), tp=2)
    prompt = new_prompt()
    engine.ask(prompt)
    assert used_bytes(client) == (HIT_TOKENS // 16 + 2 * blocks) * BLOCK_BYTES
    assert engine.loaded(prompt) == HIT_TOKENS
    assert engine.loaded(prompt[:500]) == HIT_TOKENS - 64


def test_a_window_whose_blocks_are_too_small_for_a_chunk_is_stored_whole(start_engine):
    tiny = Layer(heads=1)
    engine = start_engine(Model((dataclasses.replace(tiny, kind="sliding", reach=8), tiny)))
    prompt = new_prompt()
    engine.ask(prompt)
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.fixture
def deepseek_v4(start_engine, monkeypatch):
    monkeypatch.setattr(_chunk_blocks, "_SPARE_BYTES", 0)  # This model has a tenth of the layers.
    return start_recorded(start_engine, V4, 1, max_model_len=2048, num_gpu_blocks_override=800)


@pytest.mark.parametrize("tokens", [300, 768, 768 + 8, 900])
def test_deepseek_v4_stores_little_more_than_a_hit_needs(deepseek_v4, client, tokens):
    from needed_bytes import layer_bytes, needed_bytes  # An older vLLM cannot import it.

    engine, prompt = deepseek_v4, new_prompt(tokens)
    engine.ask(prompt)
    assert used_bytes(client) < 1.1 * needed_bytes(engine, tokens, layer_bytes(engine))
    assert engine.loaded(prompt) == (256 if tokens == 300 else 512)


@pytest.mark.parametrize(("tokens", "replaced"), [(768 + 15, 16), (900, 0), (800, 256)])
def test_one_point_serves_a_next_turn_and_a_second_question(deepseek_v4, tokens, replaced):
    prompt = new_prompt(tokens)
    deepseek_v4.ask(prompt)
    assert deepseek_v4.loaded(prompt[: tokens - replaced] + new_prompt(300)) == 512


def test_each_turn_of_a_conversation_adds_one_point(deepseek_v4, client):
    prompt = new_prompt(900)
    deepseek_v4.ask(prompt)
    first_bytes = used_bytes(client)
    assert deepseek_v4.loaded(prompt + new_prompt(768)) == 512
    assert used_bytes(client) == 2 * first_bytes


def test_a_hit_in_the_engine_leaves_a_point_in_an_empty_daemon(deepseek_v4):
    prompt = new_prompt(900)
    with mock.patch.object(Jobs, "store"):
        deepseek_v4.ask(prompt)
    deepseek_v4.ask(prompt)
    assert deepseek_v4.loaded(prompt) == 768


def test_heads_are_stored_once_where_the_layers_differ_in_their_count(start_engine, client):
    wide = {"head_dim": 64, "num_key_value_heads": 2}
    layers = Layer(heads=8), Layer(heads=2, head_size=64)
    model, prompt = Model(layers, config={"per_layer_config": {"1": wide}}), new_prompt()
    start_engine(model, tp=4).ask(prompt)
    assert used_bytes(client) == HIT_TOKENS * (8 * 128 + 2 * 256)
    assert start_engine(model, tp=1).loaded(prompt) == HIT_TOKENS
    assert start_engine(model, tp=8).loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("reach", [8, 30])
def test_a_hit_that_ends_inside_a_chunk_has_its_whole_window(start_engine, reach):
    spec = {"head_size": 128, "max_tp_shards": 1, "block_size": 16}
    declared = declare("SlidingWindowManager", "MLAAttentionSpec", spec, sliding_window=reach)
    window = Layer("sliding", heads=1, reach=reach, declaration=declared)
    engine = start_engine(Model((STATE, FULL, window)), layout="BLHNC")
    unit, block_tokens = engine.scheduler.hash_block_size, engine.scheduler.block_size
    assert engine.scheduler.mamba_partial_cache_hit
    tokens = 4 * block_tokens + unit
    prompt = new_prompt(tokens + 1)
    engine.ask(prompt)
    assert engine.loaded(prompt + new_prompt(5)) == tokens  # The ranks check what they read.

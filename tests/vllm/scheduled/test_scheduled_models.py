"""Each kind of model, layout and parallelism gets back exactly the bytes that it stored."""

import pytest
from scheduled_engine import CHUNK_TOKENS, HIT_TOKENS, new_prompt
from simulated_models import LATENT, MODELS
from simulated_platform import VERSION

from kvloft.vllm import KvloftConnector

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
# A replay spares the model fewer tokens than were loaded, and has tests of its own.
UNREPLAYED = [name for name, model in MODELS.items() if not model.replay_tokens]


def round_trip(writer, reader):
    prompt = new_prompt()
    assert writer.loaded(prompt) == 0
    return reader.loaded(prompt)


@pytest.mark.parametrize(("tp", "async_scheduling"), [(1, False), (2, True)])
@pytest.mark.parametrize("model", UNREPLAYED)
def test_a_stored_prompt_loads(start_engine, model, tp, async_scheduling):
    engine = start_engine(model, tp, async_scheduling=async_scheduling)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "eagle"])
def test_every_layout_loads(start_engine, model, layout):
    engine = start_engine(model, tp=2, layout=layout)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC", "BLNHC"])
@pytest.mark.parametrize("model", ["uneven", "uneven_sliding", "state", "latent_state"])
def test_pages_of_mixed_shapes_load_in_every_layout_that_allows_them(start_engine, model, layout):
    engine = start_engine(model, tp=2, layout=layout)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
def test_blocks_that_the_kernels_split_load(start_engine, model, layout):
    engine = start_engine(model, tp=2, layout=layout, block_size=64, kernel_block_tokens=16)
    split = max(len(tensor) for tensor in engine.ranks[0].tensors.values())
    assert split == 4 * len(engine.pool.blocks)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "latent", "state"])
def test_staged_and_direct_copies_share_their_chunks(start_engine, client, model):
    staged, direct = (
        start_engine(model, 2, settings={"copy_path": "staged"}),
        start_engine(model, 2),
    )
    assert round_trip(staged, direct) == round_trip(direct, staged) == HIT_TOKENS
    assert [each["copy_path"] for each in client.status()["engines"]].count("staged") == 2


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "state", "eagle"])
def test_the_layout_wished_for_on_a_gpu_is_one_that_vllm_has(start_engine, model):
    config = start_engine(model).config
    config.device_config.device_type = "cuda"
    wish = KvloftConnector.get_required_kvcache_layout(config)
    if VERSION < (0, 29):
        assert wish == (None if model == "latent" else "HND")
    else:
        engine = start_engine(model, layout=wish)
        assert round_trip(engine, engine) == HIT_TOKENS


def test_padded_pages_load(start_engine):
    engine = start_engine("state", tp=2)
    state = engine.ranks[0].tensors["model.layers.0.attn"]
    assert state.stride(0) > state[0].numel()
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "state"])
def test_fp8_loads(start_engine, model):
    engine = start_engine(model, tp=2, kv_cache_dtype="fp8")
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "sliding", "eagle"])
def test_an_engine_without_a_prefix_cache_of_its_own_loads(start_engine, model):
    engine = start_engine(model, enable_prefix_caching=False)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize(
    ("model", "token_bytes"),
    [("latent", 4 * LATENT.head_size * 2), ("one_head", 4 * 128), ("two_heads", 4 * 2 * 128)],
)
def test_what_ranks_share_is_stored_once(start_engine, client, model, token_bytes, tp):
    engine = start_engine(model, tp)
    assert round_trip(engine, engine) == HIT_TOKENS
    assert client.status()["tiers"][0]["used_bytes"] == HIT_TOKENS * token_bytes


@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC", "BHLNC"])
@pytest.mark.parametrize(
    "model", ["grouped", "two_heads", "one_head", "latent", "sliding", "eagle"]
)
def test_two_ranks_and_four_load_what_the_other_stored(start_engine, model, layout):
    two, four = start_engine(model, 2, layout=layout), start_engine(model, 4, layout=layout)
    assert round_trip(two, four) == HIT_TOKENS
    assert round_trip(four, two) == HIT_TOKENS


@pytest.mark.parametrize("model", UNREPLAYED)
def test_an_engine_of_another_shape_gets_exact_bytes_or_a_miss(start_engine, model):
    prompt = new_prompt()
    for shape in (
        {"tp": 2},
        {"tp": 4},
        {"pp": 2},
        {"tp": 2, "layout": "LBNHC"},
        {"tp": 2, "block_size": 32},
        {"tp": 2, "block_size": 32, "kernel_block_tokens": 16},
    ):
        engine = start_engine(model, async_scheduling=True, **shape)
        engine.loaded(prompt)
        assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "state", "eagle"])
def test_pipeline_stages_of_several_ranks_load(start_engine, model):
    engine = start_engine(model, tp=2, pp=2, async_scheduling=True)
    assert round_trip(engine, engine) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
def test_pipeline_stages_load_when_one_has_no_layer_of_a_group(start_engine, model):
    engine = start_engine(model, pp=4)
    assert round_trip(engine, engine) == HIT_TOKENS


def test_data_parallel_engines_share_what_they_store(start_engine):
    first, second = (start_engine(tp=2, data_parallel_rank=index) for index in range(2))
    assert round_trip(first, second) == HIT_TOKENS
    assert round_trip(second, first) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "chunked", "all_sliding"])
def test_a_prompt_that_parts_from_a_stored_one_loads_no_further(start_engine, model):
    engine = start_engine(model)
    prompt = new_prompt()
    engine.ask(prompt)
    for shared in (CHUNK_TOKENS - 2, CHUNK_TOKENS, 200, 320):
        whole_chunks = shared // CHUNK_TOKENS * CHUNK_TOKENS
        fork = [*prompt[:shared], prompt[shared] ^ 1]
        loaded = engine.loaded(fork + new_prompt(200))
        # Beside full attention, a window is stored at a fork only once that has been seen.
        assert loaded == whole_chunks or (model in ("sliding", "chunked") and loaded < shared)
        assert engine.loaded(fork + new_prompt(200)) == whole_chunks


def test_a_state_is_stored_where_prompts_have_been_seen_to_part(start_engine):
    engine, shared = start_engine("state", max_num_batched_tokens=1024), new_prompt(330)
    hits = [engine.loaded(shared + new_prompt(200)) for _ in range(3)]
    assert hits == [0, 0, 320]


@pytest.mark.parametrize("model", ["grouped", "sliding", "eagle"])
@pytest.mark.parametrize("wanted", [False, True])
def test_generated_tokens_are_stored_only_if_asked(start_engine, model, wanted):
    engine = start_engine(
        model, tp=2, async_scheduling=True, settings={"store_generated_tokens": wanted}
    )
    turn = engine.add(new_prompt(133), max_tokens=200)
    engine.finish(turn)
    assert engine.loaded(turn.tokens + new_prompt(10)) == (320 if wanted else 128)


@pytest.mark.parametrize("model", UNREPLAYED)
def test_a_conversation_loads_each_earlier_prompt(start_engine, model):
    engine = start_engine(model, tp=2)
    prompt = new_prompt(133)
    engine.ask(prompt)
    for stored in (128, 384, 640):
        prompt += new_prompt(256)
        assert engine.loaded(prompt) == stored


@pytest.mark.parametrize("model", UNREPLAYED)
def test_a_load_continues_a_local_hit(start_engine, client, model):
    engine = start_engine(model, tp=2)
    prompt = new_prompt()
    engine.ask(prompt)
    engine.forget()
    engine.ask(prompt[:150])
    before = client.status()["hit_tokens"]
    assert engine.ask(prompt) == HIT_TOKENS
    assert 0 < client.status()["hit_tokens"] - before < HIT_TOKENS


@pytest.mark.parametrize("model", UNREPLAYED)
def test_the_last_token_is_always_computed(start_engine, model):
    engine = start_engine(model)
    prompt = new_prompt()
    engine.ask(prompt[:133])
    engine.ask(prompt)
    assert 128 <= engine.loaded(prompt[:HIT_TOKENS]) < HIT_TOKENS


def test_a_sliding_window_loads_only_its_last_chunks(start_engine, client):
    engine = start_engine("all_sliding")
    assert round_trip(engine, engine) == HIT_TOKENS
    assert 0 < client.status()["tiers"][0]["read_bytes"] <= 2 * CHUNK_TOKENS * 4 * 4 * 128


def test_a_hybrid_hit_ends_where_there_is_a_state(start_engine):
    engine = start_engine("state", max_num_batched_tokens=1024)
    prompt = new_prompt()
    engine.ask(prompt[:133])
    engine.ask(prompt)  # In one pass up to the end, which leaves no state in between.
    assert engine.loaded(prompt[:400] + new_prompt(100)) == 128


@pytest.mark.parametrize("model", ["eagle", "state_eagle"])
def test_a_drafter_s_kv_is_not_loaded_before_another_next_token(start_engine, model):
    engine = start_engine(model)
    prompt = new_prompt()
    engine.ask(prompt[:133])
    engine.ask(prompt)
    other = [*prompt[:HIT_TOKENS], prompt[HIT_TOKENS] ^ 1, *new_prompt(20)]
    assert 128 <= engine.loaded(other) < HIT_TOKENS


def test_a_drafter_s_kv_of_a_prompt_s_last_token_is_not_taken_for_another_s(start_engine):
    engine = start_engine("eagle")
    prompt = new_prompt()
    engine.ask(prompt[:HIT_TOKENS])  # Its last KV follows from the sampled token.
    assert engine.loaded(prompt) == HIT_TOKENS - CHUNK_TOKENS


@pytest.mark.skipif(not (0, 30) <= VERSION < (0, 35), reason="only these keep the state early")
def test_a_drafter_makes_an_older_vllm_keep_the_state_a_block_earlier(start_engine):
    engine = start_engine(MODELS["state_eagle"], tp=2, async_scheduling=True)
    assert round_trip(engine, engine) == HIT_TOKENS - engine.config.cache_config.block_size

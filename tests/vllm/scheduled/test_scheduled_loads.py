"""A hit is never worse than a miss: room, shared prefixes, slow tiers and points to resume from."""

import pytest
from daemon import wait_until
from scheduled_engine import CHUNK_TOKENS, HIT_TOKENS, new_prompt
from simulated_models import FULL, SLIDING, Model
from simulated_platform import VERSION
from test_scheduled_faults import (
    is_loading,
    look_up_but_do_not_load,
    reuse_every_free_block,
    stored,
)
from tier_speeds import SlowTier, quick_tier

from kvloft.vllm import _engine, _loads

needs_hybrids = pytest.mark.skipif(VERSION < (0, 30), reason="this vLLM takes plain models only")


def return_together(engine):
    """Eight users: the first with a long new part, and the others with a short one."""
    histories = [new_prompt(520) for _ in range(8)]
    for history in histories:
        engine.ask(history)
    engine.forget()
    with quick_tier(engine):
        turns = [
            engine.add(each + new_prompt(10 if n else 300)) for n, each in enumerate(histories)
        ]
        engine.finish(*turns)
    return turns


@pytest.mark.parametrize("blocks", [120, 160, 200, 240, 280])
def test_users_who_return_together_to_a_window_model_all_hit(start_engine, monkeypatch, blocks):
    engine = start_engine("mostly_sliding", num_gpu_blocks_override=blocks)
    monkeypatch.delattr(_engine.Engine, "unload")  # The room alone must be enough.
    turns = return_together(engine)
    assert [turn.starts[0] for turn in turns] == [HIT_TOKENS] * 8


@pytest.mark.parametrize("blocks", [160, 200, 240])
def test_loads_that_block_the_queue_all_the_same_are_taken_back(start_engine, monkeypatch, blocks):
    monkeypatch.setattr(_loads, "blocks_to_leave", lambda *_: 0)
    return_together(start_engine("mostly_sliding", num_gpu_blocks_override=blocks))


def test_loads_beyond_the_engine_s_slots_preempt_no_running_request(start_engine):
    engine = start_engine(max_num_seqs=2, num_gpu_blocks_override=134)
    prompts = [stored(engine) for _ in range(4)]
    with quick_tier(engine):
        turns = [engine.add(prompt, max_tokens=60) for prompt in prompts]
        engine.finish(*turns)
    assert [turn.starts for turn in turns] == [[HIT_TOKENS]] * 4


@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
@pytest.mark.parametrize("steps_apart", [0, 3])
def test_a_burst_on_one_prefix_loads_it_once(start_engine, client, model, steps_apart):
    engine = start_engine(model, tp=2)
    document = stored(engine)[:HIT_TOKENS]
    turns = []
    with quick_tier(engine):
        for _ in range(12):
            turns.append(engine.add(document + new_prompt(20), max_tokens=60))
            for _ in range(steps_apart):
                engine.step()
        engine.step_until(lambda: all(turn.starts for turn in turns))
    assert [turn.starts for turn in turns] == [[HIT_TOKENS]] * 12
    assert client.status()["hit_tokens"] == HIT_TOKENS
    engine.finish(*turns)


def test_users_with_histories_of_their_own_share_one_copy_of_their_system_prompt(
    start_engine, client
):
    engine, system = start_engine(), new_prompt(2 * CHUNK_TOKENS)
    prompts = [system + new_prompt(6 * CHUNK_TOKENS + 5) for _ in range(4)]
    for prompt in prompts:
        engine.ask(prompt)
    engine.forget()
    with quick_tier(engine):
        engine.finish(*[engine.add(prompt) for prompt in prompts])
    assert client.status()["hit_tokens"] == (2 + 4 * 6) * CHUNK_TOKENS


def test_a_short_hit_is_computed_only_while_others_run(start_engine):
    engine, prompt = start_engine(settings={"restore": "auto"}), new_prompt(CHUNK_TOKENS + 5)
    engine.ask(prompt)
    assert engine.loaded(prompt) == CHUNK_TOKENS
    engine.forget()
    running = engine.add(new_prompt(10), max_tokens=900)
    engine.step_until(lambda: running.starts)
    engine.finish(short := engine.add(prompt))
    assert short.starts == [0]
    engine.abort(running)


def test_requests_that_wait_for_a_load_go_on_when_its_request_is_aborted(
    start_engine, start_daemon, tmp_path
):
    tier = SlowTier(start_daemon, tmp_path, memory="16MiB")
    engine = start_engine(settings={"address": tier.daemon.address})
    prompt = stored(engine)
    tier.empty_the_pool()
    engine.wait_until_caching()
    engine.forget()
    tier.delay(500)
    first, second = engine.add(prompt), engine.add(prompt)
    engine.step_until(lambda: is_loading(first) or is_loading(second))
    leader, follower = (first, second) if is_loading(first) else (second, first)
    engine.abort(leader)
    engine.finish(follower)
    assert follower.starts == [HIT_TOKENS]
    engine.close()


@pytest.mark.parametrize("model", ["grouped", "state"])
@pytest.mark.parametrize("moment", ["loading", "loaded"])
def test_a_reset_that_preempts_succeeds_during_a_load(start_engine, client, daemon, model, moment):
    engine = start_engine(model, tp=2)
    turn, make_room = look_up_but_do_not_load(engine, client, stored(engine))
    make_room()
    if moment == "loading":
        daemon.freeze()
        engine.step_until(lambda: is_loading(turn))
    else:
        engine.step_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    reuse_every_free_block(engine)
    daemon.thaw()
    engine.finish(turn)
    assert turn.starts == [HIT_TOKENS]


def test_a_load_that_starts_again_is_not_blocked_by_its_own_reservation(start_engine):
    engine = start_engine(num_gpu_blocks_override=50, max_model_len=640)
    turn = engine.add(stored(engine))
    engine.step_until(lambda: is_loading(turn))
    assert engine.scheduler.reset_prefix_cache()
    engine.finish(turn)
    assert turn.starts == [HIT_TOKENS]


LONG_TOKENS = 4096


def long_prompt_on_a_slow_tier(start_engine, start_daemon, tmp_path, layers):
    """Its pool is so small that a load takes many rounds of reads, as a large one does."""
    tier = SlowTier(start_daemon, tmp_path, memory="2MiB")
    engine = start_engine(
        Model(layers * 2, config={"max_position_embeddings": 8192}),
        settings={"address": tier.daemon.address, "timeout_seconds": 4},
        max_model_len=LONG_TOKENS + 64,
        num_gpu_blocks_override=700,
    )
    prompt = new_prompt(LONG_TOKENS + 5)
    for end in range(256, LONG_TOKENS + 1, 256):  # A conversation, with windows at each turn.
        engine.ask(prompt[: end + 5], max_tokens=1)
        assert tier.daemon.run("drain").returncode == 0
    tier.empty_the_pool()
    engine.wait_until_caching()
    engine.forget()
    return tier, engine, prompt


KINDS_OF_LAYERS = [
    pytest.param((FULL, FULL), id="plain"),
    pytest.param((SLIDING, FULL), id="sliding", marks=needs_hybrids),
]


@pytest.mark.parametrize("layers", KINDS_OF_LAYERS)
def test_a_load_that_makes_progress_outlasts_the_timeout(
    start_engine, start_daemon, tmp_path, layers
):
    tier, engine, prompt = long_prompt_on_a_slow_tier(start_engine, start_daemon, tmp_path, layers)
    tier.delay(800)
    turn = engine.add(prompt, transfer={"kvloft": {"store": False}})
    engine.finish(turn)
    assert turn.starts == [LONG_TOKENS]
    assert tier.daemon.metrics()["kvloft_load_duration_seconds_sum"] > 4
    engine.close()


@pytest.mark.parametrize("layers", KINDS_OF_LAYERS)
def test_a_load_whose_tier_stops_keeps_what_it_can_and_waits_once(
    start_engine, start_daemon, tmp_path, layers
):
    tier, engine, prompt = long_prompt_on_a_slow_tier(start_engine, start_daemon, tmp_path, layers)
    tier.delay(200)
    before = tier.daemon.tier("memory")["read_bytes"]
    loads = tier.daemon.metrics()["kvloft_load_duration_seconds_count"]
    turn = engine.add(prompt, transfer={"kvloft": {"store": False}})
    engine.step_until(lambda: tier.daemon.tier("memory")["read_bytes"] > before + (1 << 20))
    tier.delay(16000)
    engine.finish(turn)
    # The earlier windows are in the tier that has stopped, and so no use to a window model.
    assert (256 if layers == (FULL, FULL) else 0) <= turn.starts[0] < LONG_TOKENS
    assert tier.daemon.metrics()["kvloft_load_duration_seconds_count"] == loads + 1
    engine.close()


@pytest.mark.parametrize("model", ["grouped", "sliding", "mostly_sliding", "chunked", "state"])
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_a_request_that_is_aborted_in_mid_prefill_resumes_where_it_was(
    start_engine, model, async_scheduling
):
    engine = start_engine(
        model, tp=2, max_num_batched_tokens=128, async_scheduling=async_scheduling
    )
    prompt = new_prompt(1000)
    turn = engine.add(prompt)
    engine.step_until(lambda: turn.request.num_computed_tokens >= 768)
    engine.abort(turn)
    assert engine.loaded(prompt) == 768


@pytest.mark.skipif(VERSION < (0, 35), reason="only newer versions hand over states inside blocks")
@pytest.mark.parametrize("model", ["state", "latent_state", "state_eagle"])
@pytest.mark.parametrize("tokens", [20, 117, 130, 500])
def test_a_fine_match_unit_gives_what_vllm_s_own_cache_does(start_engine, model, tokens):
    engine = start_engine(model, tp=2, prefix_match_unit=16, async_scheduling=True)
    first, second = new_prompt(tokens), new_prompt(tokens)
    engine.ask(first), engine.ask(second)
    own = engine.ask(first + new_prompt(70))
    assert own >= tokens - 17
    next_turn = second + new_prompt(70)
    assert engine.loaded(next_turn) == own
    # The later turn's chunks are held now, and another answer to the first still finds its tail.
    assert engine.loaded(next_turn[: tokens + 40] + new_prompt(5)) >= own


@pytest.mark.skipif(VERSION < (0, 36), reason="this vLLM does not count hits by source")
def test_vllm_s_metrics_say_which_tier_supplied_a_hit(start_engine, start_daemon):
    daemon = start_daemon(disk="64MiB")
    engine = start_engine(settings={"address": daemon.address})
    prompt = stored(engine)
    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    daemon.start()
    engine.wait_until_caching()

    def sources(tokens):
        engine.forget()
        turn = engine.add(prompt[: tokens + 1])
        counted = []
        make_stats = engine.scheduler.make_stats
        engine.scheduler.make_stats = lambda *args, **options: counted.append(
            make_stats(*args, **options).connector_prefix_cache_stats.hits_by_source
        )
        engine.finish(turn)
        del engine.scheduler.make_stats
        return {source.value: count for each in counted for source, count in each.items()}

    assert sources(192) == {"disk": 192}
    wait_until(lambda: not daemon.status()["leases"])
    assert sources(HIT_TOKENS) == {"host": 192, "disk": 320}
    engine.close()

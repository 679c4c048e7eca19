"""The namespace follows the weights in the ranks. The ranks check every byte that they read."""

import types

import pytest
from scheduled_engine import HIT_TOKENS, new_prompt
from simulated_platform import VERSION
from test_scheduled_faults import is_loading, look_up_but_do_not_load, stored
from tier_speeds import quick_tier


@pytest.mark.parametrize("model", ["grouped", "state"])
@pytest.mark.parametrize("reset", [None, {}, {"reset_connector": True}], ids=str)
def test_an_update_leaves_the_old_chunks_to_the_replicas_with_the_old_weights(
    start_engine, model, reset
):
    engine, replica = start_engine(model, tp=2), start_engine(model, tp=2)
    old, new = new_prompt(), new_prompt()
    engine.ask(old)
    engine.update_weights("second")
    if reset is not None:
        assert engine.scheduler.reset_prefix_cache(**reset)
    assert (engine.ask(old), engine.ask(new)) == (0, 0)
    assert (engine.loaded(old), engine.loaded(new)) == (HIT_TOKENS, HIT_TOKENS)
    assert (replica.loaded(old), replica.loaded(new)) == (HIT_TOKENS, 0)


def test_replicas_that_arrive_at_the_same_weights_share_again(start_engine):
    first, second, prompt = start_engine(tp=2, pp=2), start_engine(tp=2, pp=2), new_prompt()
    first.ask(prompt)
    first.update_weights("second")
    assert first.ask(prompt) == 0
    second.update_weights("another")
    assert second.ask(prompt) == 0
    second.update_weights("second")
    assert second.loaded(prompt) == HIT_TOKENS
    second.update_weights("first")
    assert second.loaded(prompt) == HIT_TOKENS


def test_an_update_of_one_rank_is_an_update(start_engine):
    engine = start_engine(pp=2)
    prompt = stored(engine)
    engine.ranks[1].load_weights("second")
    assert engine.loaded(prompt) == 0


def test_weights_that_are_written_directly_are_noticed_at_the_next_reset(start_engine):
    engine = start_engine()
    prompt = stored(engine)
    engine.ranks[0].model_runner.model.weight.data[3] += 1
    assert engine.loaded(prompt) == 0


@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
@pytest.mark.parametrize(("passes", "async_scheduling"), [(1, True), (3, False), (8, True)])
def test_nothing_that_a_request_computes_across_an_update_is_hit_or_stored(
    start_engine, model, async_scheduling, passes
):
    options = {
        "tp": 2,
        "async_scheduling": async_scheduling,
        "max_num_batched_tokens": 128,
        "settings": {"store_generated_tokens": True},
    }
    engine, prompt = start_engine(model, **options), new_prompt()
    across = engine.add(prompt, max_tokens=150)
    with quick_tier(engine):
        engine.step_until(lambda: engine.passes == passes)
    computed_before = across.request.num_computed_tokens
    engine.update_weights("second")
    engine.step_until(lambda: across.request.num_output_tokens > 20)
    # These fill vLLM's own cache with the blocks that the later ones of `across` would follow.
    beside = [engine.add(prompt[:300]), engine.add(across.tokens)]
    engine.finish(across, *beside)
    assert beside[0].starts == [0]
    engine.ask(across.tokens)
    assert engine.loaded(across.tokens) >= HIT_TOKENS
    assert start_engine(model, **options).loaded(across.tokens) <= computed_before
    engine.close()  # Which ends a store that the update has left without one of its ranks.


@pytest.mark.parametrize("model", ["grouped", "state"])
@pytest.mark.parametrize("moment", ["leased", "loading"])
def test_a_hit_of_the_old_weights_is_not_served_after_an_update(
    start_engine, client, daemon, model, moment
):
    engine = start_engine(model, tp=2)
    prompt = stored(engine)
    turn, make_room = look_up_but_do_not_load(engine, client, prompt)
    make_room()
    if moment == "loading":
        daemon.freeze()
        engine.step_until(lambda: is_loading(turn))
    engine.update_weights("second")
    engine.step()
    daemon.thaw()
    engine.finish(turn)
    assert turn.starts == [0]
    assert engine.loaded(prompt) == HIT_TOKENS


def test_requests_that_a_pause_preempted_store_under_the_new_weights(start_engine):
    engine, prompt = start_engine(tp=2, max_num_batched_tokens=128), new_prompt()
    turn = engine.add(prompt)
    with quick_tier(engine):
        engine.step_until(lambda: engine.passes == 2)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    turn.starts.clear()
    engine.update_weights("second")
    engine.finish(turn)
    assert turn.starts == [0]
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "state"])
def test_a_reset_or_a_reload_that_changes_no_weight_keeps_the_hits(start_engine, model):
    engine = start_engine(model, tp=2)
    prompt = stored(engine)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert engine.loaded(prompt) == HIT_TOKENS
    engine.update_weights(engine.weights)
    assert engine.loaded(prompt) == HIT_TOKENS


def test_a_rank_whose_weights_cannot_be_seen_takes_a_reset_for_an_update(start_engine):
    def hide_the_model(rank):
        rank.model_runner = types.SimpleNamespace(model=None)

    engine = start_engine(prepare_rank=hide_the_model)
    prompt = stored(engine)
    assert engine.loaded(prompt) == HIT_TOKENS
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert (engine.loaded(prompt), engine.loaded(prompt)) == (0, HIT_TOKENS)


@pytest.mark.skipif(VERSION < (0, 33), reason="this vLLM does not tell connectors that it sleeps")
def test_a_store_that_was_planned_before_a_sleep_does_not_run_after_it(start_engine):
    engine, prompt = start_engine("sliding", max_num_batched_tokens=128), new_prompt()
    turn = engine.add(prompt)
    with quick_tier(engine):
        engine.step_until(lambda: engine.passes == 3)
    engine.abort(turn)  # Which plans the store of its window.
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    (rank,) = engine.ranks
    rank.connector.unregister_kv_caches()
    rank.fill(range(len(engine.pool.blocks)), 0)
    rank.connector.restore_kv_caches()
    engine.wait_until_caching()
    assert engine.loaded(prompt) == 0

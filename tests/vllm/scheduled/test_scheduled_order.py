"""A load starts as early as is safe: before others' prefill, and after its blocks' users."""

import contextlib
import random

import pytest
from daemon import wait_until
from lagging_gpu import LaggingGpu
from scheduled_engine import HIT_TOKENS, kvloft_connector, new_prompt
from simulated_models import MODELS
from simulated_platform import VERSION
from test_scheduled_faults import is_loading, stored
from test_scheduled_random import SEEDS, random_request
from tier_speeds import quick_tier

from kvloft.vllm._worker import WorkerSide

NOT_STORED = {"kvloft": {"store": False, "restore": "never"}}
OVERTAKES_STEPS_IN_FLIGHT = VERSION >= (0, 36)


def start_long_prefill(engine):
    """It takes 15 steps of 64 tokens."""
    turn = engine.add(new_prompt(960), transfer=NOT_STORED)
    engine.step_until(lambda: turn.starts)
    return turn


def caught(is_too_early):
    return (
        pytest.raises(AssertionError, match="wrong") if is_too_early else contextlib.nullcontext()
    )


def test_the_daemon_has_a_load_before_the_model_s_thread_begins_the_pass(start_engine, client):
    engine = start_engine(max_num_batched_tokens=128, long_prefill_token_threshold=64)
    prompt, other, seen = stored(engine), start_long_prefill(engine), []

    def wait_for_the_load(rank, layer):
        if is_loading(turn):
            wait_until(lambda: client.status()["hit_tokens"] == HIT_TOKENS, "the load", 60)
            seen.append(layer)

    turn, engine.before_write = engine.add(prompt), wait_for_the_load
    with quick_tier(engine):
        engine.finish(turn, other)
    assert seen and turn.starts == [HIT_TOKENS]


@pytest.mark.parametrize(
    ("model", "options", "steps"),
    [
        ("grouped", {}, 1),
        ("grouped", {"async_scheduling": True}, 1 + OVERTAKES_STEPS_IN_FLIGHT),
        ("grouped", {"pp": 2}, 1 + OVERTAKES_STEPS_IN_FLIGHT),
        ("eagle", {"async_scheduling": True, "tp": 2}, 1 + OVERTAKES_STEPS_IN_FLIGHT),
        ("state", {"async_scheduling": True}, 1 + OVERTAKES_STEPS_IN_FLIGHT),
        ("state", {"pp": 2}, 1),
    ],
    ids=str,
)
def test_a_load_overtakes_other_requests_prefill(start_engine, monkeypatch, model, options, steps):
    engine = start_engine(model, long_prefill_token_threshold=64, **options)
    prompt, gpu = stored(engine), LaggingGpu(engine, monkeypatch)
    other, turn = start_long_prefill(engine), engine.add(prompt)
    engine.finish(turn, other)
    assert turn.starts[0] >= HIT_TOKENS - 64
    assert set(gpu.overtaken) == {steps}


def test_beside_another_connector_a_load_follows_the_steps_in_flight(
    start_engine, daemon, monkeypatch
):
    connectors = [kvloft_connector(MODELS["grouped"], daemon.address)]
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": connectors},
    }
    engine = start_engine(connector=multi, async_scheduling=True, long_prefill_token_threshold=64)
    engine.wait_until_caching()
    prompt, gpu = stored(engine), LaggingGpu(engine, monkeypatch)
    engine.finish(start_long_prefill(engine), engine.add(prompt))
    assert gpu.overtaken == [1]


@pytest.mark.parametrize("is_too_early", [False, True])
@pytest.mark.parametrize("step", ["its own", "the previous"])
@pytest.mark.parametrize("work", ["zeroing", "copying"])
def test_a_load_follows_the_preparation_of_its_blocks(
    start_engine, monkeypatch, work, step, is_too_early
):
    """vLLM does this to few blocks, so the test adds the load's blocks to the step's lists."""
    if work == "copying" and VERSION < (0, 30):
        pytest.skip("this vLLM copies no blocks")
    engine = start_engine(async_scheduling=True)
    prompt = stored(engine)
    LaggingGpu(engine, monkeypatch)
    if is_too_early:
        monkeypatch.setattr(WorkerSide, "_record_event", lambda _: None)
    connector, turn, prepared = engine.scheduler.connector, engine.add(prompt), []
    build = connector.build_connector_meta

    def prepare_and_build(output):
        if step == "its own":
            blocks = engine.blocks_of(turn) if is_loading(turn) and not prepared else ()
        else:
            blocks = () if engine.used_blocks() else range(1, len(engine.pool.blocks))
        prepared.extend(blocks)
        if blocks and work == "zeroing":
            output.new_block_ids_to_zero = list(blocks)
        elif blocks:
            output.kv_cache_block_copies = [(0, block) for block in blocks]
        return build(output)

    connector.build_connector_meta = prepare_and_build
    with caught(is_too_early):
        engine.finish(turn)
        assert prepared and turn.starts == [HIT_TOKENS]


@pytest.mark.parametrize("is_too_early", [False, True])
def test_a_load_follows_the_pass_of_its_blocks_last_owner(start_engine, monkeypatch, is_too_early):
    engine = start_engine(async_scheduling=True, num_gpu_blocks_override=66)
    prompt = stored(engine)
    LaggingGpu(engine, monkeypatch)
    if is_too_early:  # The blocks are freed at once, and the load does not wait for the GPU.
        engine.scheduler.defer_block_free = False
        monkeypatch.setattr(WorkerSide, "_record_event", lambda _: None)
    other = engine.add(new_prompt(900), max_tokens=100, transfer=NOT_STORED)
    engine.step_until(lambda: other.request.num_output_tokens)
    turn = engine.add(prompt)
    for _ in range(4):  # Its hit is known, and it waits for blocks.
        engine.step()
    assert not is_loading(turn)
    engine.abort(other)
    with caught(is_too_early):
        engine.finish(turn)
        assert turn.starts == [HIT_TOKENS]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("model", ["grouped", "mostly_sliding", "state_eagle", "ring_state"])
def test_early_loads_are_exact_among_aborts_and_preemptions(start_engine, monkeypatch, model, seed):
    chance = random.Random(f"{model} {seed}")
    engine = start_engine(
        model,
        pp=chance.choice([1, 1, 2]),
        async_scheduling=True,
        num_gpu_blocks_override=200 if model == "mostly_sliding" else 130,
        **{"prefix_match_unit": 16} if model == "state_eagle" else {},
    )
    gpu, history = LaggingGpu(engine, monkeypatch), []
    for _ in range(4):
        turns = []
        for _ in range(6):
            prompt, options = random_request(chance, history)
            turns.append(engine.add(prompt, max_tokens=chance.randint(1, 30), **options))
            history.append((turns[-1], options))
            for _ in range(chance.randint(0, 4)):
                engine.step()
            if chance.random() < 0.3:
                engine.abort(turns.pop(chance.randrange(len(turns))))
        engine.finish(*turns)
        engine.forget()
    assert gpu.overtaken

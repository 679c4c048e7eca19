"""What becomes of requests and their blocks, on an engine that the test steps."""

import copy
import dataclasses
import functools
import shutil
import types
from unittest import mock

import pytest
import torch
import vllm
from daemon import Daemon, wait_until
from stepped_engine import (
    BLOCK_BYTES,
    BLOCK_COUNT,
    BLOCK_TOKENS,
    OPTIONS,
    SteppedEngine,
    new_prompt,
    transfer_config,
    write_model,
)
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

import kvloft
from kvloft.vllm import KvloftConnector


@pytest.fixture(scope="module")
def daemon():
    with Daemon(memory="256MiB", disk="512MiB") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def running_engine(daemon, tmp_path_factory):
    engine = SteppedEngine(write_model(tmp_path_factory.mktemp("model")), daemon)
    yield engine
    engine.engine.engine_core.shutdown()


@pytest.fixture
def engine(running_engine, daemon):
    running_engine.wait_until_attached()
    yield running_engine
    daemon.thaw()
    running_engine.forget()
    wait_until(lambda: daemon.status()["leases"] == 0, "every lease to end")


def assert_same(output, expected):
    """To within the rounding that splitting a prompt elsewhere causes."""
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert logprobs(output) == pytest.approx(logprobs(expected), abs=1e-3)


def logprobs(output):
    return [each.logprob for step in output.outputs[0].logprobs for each in step.values()]


def stored_prompt(engine, blocks):
    """A prompt that only kvloft holds, and its cold answer."""
    tokens = new_prompt(blocks)
    cold = engine.ask(tokens)
    engine.forget()
    return tokens, cold


def test_a_prompt_prefilled_in_several_steps_loads_after_a_local_hit(engine, daemon):
    tokens, cold = stored_prompt(engine, 20)
    engine.ask(tokens[: 3 * BLOCK_TOKENS + 1])
    before = daemon.status()
    output = engine.ask(tokens)
    assert output.num_cached_tokens == 20 * BLOCK_TOKENS
    assert_same(output, cold)
    for counter in ("lookup_tokens", "hit_tokens"):
        assert daemon.status()[counter] - before[counter] == 17 * BLOCK_TOKENS


def test_a_prompt_of_whole_blocks_computes_its_last_one(engine):
    tokens = new_prompt(4)[:-1]
    cold = engine.ask(tokens)
    engine.forget()
    output = engine.ask(tokens)
    assert output.num_cached_tokens == 3 * BLOCK_TOKENS
    assert_same(output, cold)


def test_a_cache_salt_hits_only_itself(engine):
    tokens, _ = stored_prompt(engine, 2)
    for salt, blocks in (("a", 0), ("b", 0), ("a", 2), (None, 2)):
        assert engine.ask(tokens, cache_salt=salt).num_cached_tokens == blocks * BLOCK_TOKENS
        engine.forget()


def test_prompt_logprobs_get_no_hit_and_no_lookup(engine, daemon):
    tokens, _ = stored_prompt(engine, 2)
    before = daemon.status()["lookup_tokens"]
    output = engine.ask(tokens, prompt_logprobs=0)
    assert (output.num_cached_tokens, len(output.prompt_logprobs)) == (0, len(tokens))
    assert daemon.status()["lookup_tokens"] == before


@pytest.mark.parametrize(
    ("field", "value", "looked_up"),
    [
        ("priority", 1, True),
        ("lora_request", LoRARequest("adapter", 1, "/adapter"), False),
        ("mm_features", [types.SimpleNamespace(identifier="", data=None)], False),
        ("prompt_embeds", torch.zeros(65, 64), False),
    ],
)
def test_a_request_whose_inputs_cannot_be_identified_bypasses_the_cache(
    engine, field, value, looked_up
):
    tokens, _ = stored_prompt(engine, 2)
    request = Request("unscheduled", tokens, vllm.SamplingParams(), None)
    setattr(request, field, value)
    running = engine.add(new_prompt(1), max_tokens=500)  # An idle engine would first want a step.
    engine.step_until(lambda: engine.scheduler.running)
    connector = engine.scheduler.connector
    connector.on_new_request(request)
    wait_until(lambda: connector.get_num_new_matched_tokens(request, 0)[0] is not None)
    assert connector.get_num_new_matched_tokens(request, 0)[0] == looked_up * 2 * BLOCK_TOKENS
    connector.request_finished(request, [])
    engine.engine.abort_request([running])


def test_a_reset_of_the_connector_keeps_the_hits(engine):
    tokens, cold = stored_prompt(engine, 2)
    engine.forget(also_kvloft=True)
    output = engine.ask(tokens)
    assert output.num_cached_tokens == 2 * BLOCK_TOKENS
    assert_same(output, cold)


def test_a_reset_that_vllm_refuses_keeps_the_hits_and_storing_goes_on(engine):
    tokens, _ = stored_prompt(engine, 3)
    block = next(each for each in engine.pool.blocks if not each.is_null)
    engine.pool.touch([block])  # As a running request does.
    assert not engine.llm.reset_prefix_cache(reset_connector=True)
    engine.pool.free_blocks([block])
    later, _ = stored_prompt(engine, 3)
    for each in tokens, later:
        assert engine.ask(each).num_cached_tokens == 3 * BLOCK_TOKENS


def test_a_finished_request_s_blocks_stay_referenced_until_its_store_ends(engine, daemon):
    tokens = new_prompt(3)
    daemon.freeze()
    cold = engine.finish(engine.add(tokens, prompt_logprobs=0))  # Which makes no lookup.
    assert len(engine.used_blocks()) == 3
    daemon.thaw()
    engine.forget()
    output = engine.ask(tokens)
    assert output.num_cached_tokens == 3 * BLOCK_TOKENS
    assert_same(output, cold)


def test_requests_aborted_during_a_lookup_or_a_load_leave_nothing_behind(engine, daemon):
    tokens, cold = stored_prompt(engine, 30)
    for phase in (lambda: daemon.status()["leases"], engine.used_blocks):
        request_id = engine.add(tokens)
        engine.step_until(phase)
        engine.engine.abort_request([request_id])
        engine.forget()
        wait_until(lambda: daemon.status()["leases"] == 0)
    assert_same(engine.ask(tokens), cold)


def test_preempted_requests_give_the_same_answers_and_store_the_right_bytes(engine):
    prompts = [new_prompt(BLOCK_COUNT // 2 - 2) for _ in range(2)]
    options = {"max_tokens": 2 * BLOCK_TOKENS + 8}
    alone = [engine.ask(tokens, cache_salt="alone", **options) for tokens in prompts]
    engine.forget()

    ids = [engine.add(tokens, **options) for tokens in prompts]
    engine.step_until(lambda: any(r.num_preemptions for r in engine.scheduler.requests.values()))
    for request_id, expected in zip(ids, alone, strict=True):
        assert_same(engine.finish(request_id), expected)
    for tokens, expected in zip(prompts, alone, strict=True):
        engine.forget()
        output = engine.ask(tokens, **options)
        assert output.num_cached_tokens == len(tokens) - 1
        assert_same(output, expected)


def test_a_load_that_fails_half_way_recomputes_only_the_rest(engine, daemon):
    daemon.kill()
    daemon.wipe_pool()
    shutil.rmtree(daemon.disk_path)
    daemon.start()
    tokens, cold = stored_prompt(engine, 8)
    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    data = max(daemon.disk_path.rglob("*"), key=lambda path: path.stat().st_size)
    with data.open("r+b") as file:  # The eight chunks fill the start of a new tier.
        file.seek(4 * BLOCK_BYTES + BLOCK_BYTES // 2)
        file.write(b"damage")
    daemon.start()

    request_id = engine.add(tokens)
    engine.step_until(engine.transfers)
    (request,) = engine.scheduler.requests.values()
    engine.step_until(lambda: not engine.transfers())
    disk = daemon.tier("disk")
    assert 0 < disk["hit_tokens"] < 8 * BLOCK_TOKENS and disk["checksum_failures"] == 1
    assert request.num_computed_tokens == disk["hit_tokens"]
    assert_same(engine.finish(request_id), cold)


def freeze_in_the_middle_of_a_load(engine, daemon, tokens, local_tokens):
    """Claims the load on the fence page, as a daemon does that freezes in its first batch.

    The scheduled tests catch a real one there. Also returns a function that ends the claim.
    """
    engine.ask(tokens[: local_tokens + 1])
    request_id, begin = engine.add(tokens), engine.worker._begin
    with mock.patch.object(engine.worker, "_begin", lambda job: daemon.freeze() or begin(job)):
        engine.step_until(engine.transfers)
    (load,) = engine.transfers()
    page, slot = wait_until(lambda: load.transfer._slot)
    page._words[2 * slot + 1] = 1
    end_claim = functools.partial(page._words.__setitem__, 2 * slot + 1, 0)
    return request_id, set(load.job.blocks[0]), end_claim


@pytest.mark.parametrize("local_blocks", [0, 2])
def test_a_load_claimed_by_a_frozen_daemon_is_recomputed_in_other_blocks(
    engine, daemon, local_blocks
):
    tokens, cold = stored_prompt(engine, 20)
    request_id, claimed, end_claim = freeze_in_the_middle_of_a_load(
        engine, daemon, tokens, local_blocks * BLOCK_TOKENS
    )
    engine.step_until(lambda: engine.scheduler.running)
    (request,) = engine.scheduler.running
    assert claimed.isdisjoint(
        engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]
    )
    assert_same(engine.finish(request_id), cold)
    engine.settle()
    assert engine.used_blocks() == claimed

    end_claim()
    daemon.thaw()
    wait_until(lambda: daemon.status()["transfers_in_flight"] == 0)
    assert_same(engine.ask(tokens), cold)  # An idle engine takes the blocks back at its next step.
    assert engine.used_blocks() == set()


def construct(engine, cache_config=None, settings=None, **options):
    """A connector for the running engine's model, under other options."""
    arguments = vllm.EngineArgs(
        engine.engine.model_config.model,
        kv_transfer_config=transfer_config(address="unix:///unused.sock", **settings or {}),
        **OPTIONS | options,
    )
    cache_config = cache_config or engine.scheduler.kv_cache_config
    return KvloftConnector(
        arguments.create_engine_config(), KVConnectorRole.SCHEDULER, cache_config
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {"copy_path": "fast"}}, "must be auto, direct or staged"),
        ({"runner": "pooling"}, "pooling models"),
        ({"settings": {"adress": "x"}}, "no setting 'adress'; did you mean address"),
        ({"settings": {"timeout_seconds": "5"}}, "timeout_seconds must be a positive number"),
    ],
)
def test_unsupported_options_are_refused_with_the_reason(engine, options, reason):
    # vLLM reads the settings as it validates its configuration, and wraps their errors.
    with pytest.raises(ValueError, match=reason):
        construct(engine, **options)


def test_layers_whose_blocks_follow_other_rules_are_refused_with_the_reason(engine):
    class OtherManager(FullAttentionManager):
        pass

    cache_config = copy.deepcopy(engine.scheduler.kv_cache_config)
    group = cache_config.kv_cache_groups[0]
    group.manager_config = dataclasses.replace(group.manager_config, manager_cls=OtherManager)
    with pytest.raises(kvloft.InvalidArgument, match="the layers of vLLM's OtherManager"):
        construct(engine, cache_config)

"""Races, a daemon that fails, and ranks that fail. The ranks check every byte that they read."""

import threading
import time
import types

import pytest
from daemon import Daemon, wait_until
from scheduled_engine import CHUNK_TOKENS, HIT_TOKENS, PROMPT_TOKENS, new_prompt
from simulated_models import Layer, Model
from simulated_platform import VERSION
from simulated_rank import STALE
from vllm.v1.request import RequestStatus

from kvloft.vllm._worker import WorkerSide

KINDS = ["grouped", "sliding", "state", "eagle"]
IMPATIENT = {"timeout_seconds": 4, "lookup_timeout_seconds": 4}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(disk="128MiB")


def stored(engine):
    prompt = new_prompt()
    engine.ask(prompt)
    engine.forget()
    return prompt


def is_loading(turn):
    return turn.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def look_up_but_do_not_load(engine, client, prompt):
    """Returns a request whose hit is leased, and a function that frees the blocks it waits for."""
    taken = engine.pool.get_new_blocks(engine.pool.get_num_free_blocks())
    turn = engine.add(prompt)
    engine.step_until(lambda: client.status()["leases"] == 1)
    for _ in range(20):
        engine.step()
    return turn, lambda: engine.pool.free_blocks(taken)


def reuse_every_free_block(engine):
    blocks = engine.pool.get_new_blocks(engine.pool.get_num_free_blocks())
    for rank in engine.ranks:
        rank.fill([block.block_id for block in blocks], STALE)
    engine.pool.free_blocks(blocks)


@pytest.mark.parametrize("model", KINDS)
def test_a_store_waits_for_every_layer_of_the_pass(start_engine, client, model):
    engine, prompt = start_engine(model), new_prompt()

    def let_early_stores_finish(rank, layer):
        for _ in range(3):  # Each round trip gives a store's call the time to overtake the pass.
            wait_until(lambda: not client.status()["transfers_in_flight"])

    engine.before_write = let_early_stores_finish
    engine.ask(prompt)
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("job", ["store", "load"])
def test_a_transfer_waits_for_the_work_queued_on_the_gpu(start_engine, client, monkeypatch, job):
    """The GPU lags behind the hooks: with the forward pass for a store, with zeroing for a load."""
    engine = start_engine(tp=2, max_num_batched_tokens=1024)
    prompt = stored(engine) if job == "load" else new_prompt()
    caught_up = threading.Event()
    event = types.SimpleNamespace(query=caught_up.is_set)
    monkeypatch.setattr(WorkerSide, "_record_event", lambda self: event)
    blocks = range(len(engine.pool.blocks))

    def lag():
        for _ in range(50):
            engine.step()
            client.status()

    turn = engine.add(prompt, max_tokens=1)
    if job == "store":
        engine.step_until(lambda: turn.starts)
        results = [{name: each.clone() for name, each in r.tensors.items()} for r in engine.ranks]
        for rank in engine.ranks:
            rank.fill(blocks, STALE)
        lag()
        for rank, tensors in zip(engine.ranks, results, strict=True):
            for name, tensor in tensors.items():
                rank.tensors[name].copy_(tensor)
    else:
        engine.step_until(lambda: is_loading(turn))
        lag()
        assert not turn.starts
        for rank in engine.ranks:
            rank.fill(blocks, 0)
    caught_up.set()
    engine.finish(turn)
    assert turn.starts == [HIT_TOKENS if job == "load" else 0]
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("model", KINDS)
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_blocks_of_an_aborted_request_are_not_reused_under_its_store(
    start_engine, client, daemon, model, async_scheduling
):
    engine = start_engine(model, tp=2, async_scheduling=async_scheduling)
    prompt = new_prompt()
    turn = engine.add(prompt, max_tokens=100)
    engine.step_until(lambda: turn.starts)
    daemon.freeze()
    engine.step_until(lambda: turn.request.num_output_tokens)
    engine.abort(turn)
    for _ in range(3):
        engine.step()
    reuse_every_free_block(engine)
    daemon.thaw()
    assert engine.loaded(prompt) == HIT_TOKENS


def test_a_store_that_is_given_up_publishes_nothing_from_reused_blocks(start_engine, daemon):
    engine, prompt = start_engine(tp=2, settings=IMPATIENT), new_prompt()
    turn = engine.add(prompt)
    engine.step_until(lambda: turn.starts)
    daemon.freeze()
    engine.finish(turn)
    engine.step_until(lambda: not engine.used_blocks())
    reuse_every_free_block(engine)
    daemon.thaw()
    engine.wait_until_caching()
    assert engine.loaded(prompt) < HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "sliding", "chunked"])
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_preempted_requests_resume_from_the_cache(start_engine, client, model, async_scheduling):
    engine = start_engine(
        model,
        tp=2,
        num_gpu_blocks_override=100,
        max_model_len=512,
        async_scheduling=async_scheduling,
    )
    prompts = [new_prompt(261) for _ in range(5)]
    turns = [engine.add(prompt, max_tokens=200) for prompt in prompts]
    engine.finish(*turns)
    engine.settle()
    assert any(turn.request.num_preemptions for turn in turns)
    assert client.status()["hit_tokens"] > 0
    for prompt in prompts:
        assert engine.loaded(prompt) > 0


@pytest.mark.parametrize("model", ["grouped", "state"])
def test_a_reset_that_preempts_succeeds_while_stores_hold_blocks(start_engine, daemon, model):
    engine, prompt = start_engine(model, tp=2), new_prompt()
    turn = engine.add(prompt, max_tokens=20)
    engine.step_until(lambda: turn.starts)
    daemon.freeze()
    engine.step_until(lambda: turn.request.num_output_tokens)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    reuse_every_free_block(engine)
    daemon.thaw()
    engine.finish(turn)
    assert engine.loaded(prompt) == HIT_TOKENS


def test_a_load_is_not_undone_by_the_zeroing_of_its_blocks(start_engine):
    engine = start_engine("state", tp=2)
    assert engine.scheduler.needs_kv_cache_zeroing
    prompts = [stored(engine) for _ in range(4)]
    running = engine.add(new_prompt(), max_tokens=60)
    engine.step_until(lambda: running.starts)
    turns = [engine.add(prompt) for prompt in prompts]
    engine.finish(running, *turns)
    assert [turn.starts for turn in turns] == [[HIT_TOKENS]] * 4


def damage_on_disk(engine, daemon, needle):
    """Leaves the chunks on the disk tier alone, with the one that holds `needle` damaged."""
    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    data = max(daemon.disk_path.rglob("*"), key=lambda path: path.stat().st_size)
    with data.open("r+b") as file:
        file.seek(file.read(32 << 20).index(needle))
        file.write(bytes(len(needle)))
    daemon.start()
    engine.wait_until_caching()
    engine.forget()


def store_and_damage(engine, daemon, layer, position):
    turn = engine.add(new_prompt())
    engine.finish(turn)
    engine.settle()
    needle = turn.sequence.kv(position, position + 1, f"model.layers.{layer}.attn", [0], 32)
    damage_on_disk(engine, daemon, needle.tobytes())
    return turn.request.prompt_token_ids


@pytest.mark.parametrize("local_tokens", [0, 80, 128, 256, 272])
def test_a_load_that_fails_half_way_recomputes_only_the_rest(start_engine, daemon, local_tokens):
    engine = start_engine(tp=2)
    prompt = store_and_damage(engine, daemon, layer=0, position=300)
    if local_tokens:  # Without asking the daemon, which would find the damage.
        engine.ask(prompt[: local_tokens + 1], prompt_logprobs=1)
    assert engine.ask(prompt) == max(4 * CHUNK_TOKENS, local_tokens)
    assert daemon.tier("disk")["checksum_failures"] == 1
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize(("model", "layer"), [("sliding", 1), ("state", 2)])
@pytest.mark.parametrize("local", [False, True], ids=["cold", "after a local hit"])
def test_a_load_of_several_groups_with_no_earlier_point_to_resume_from_fails_whole(
    start_engine, daemon, model, layer, local
):
    engine = start_engine(model, tp=2)
    prompt = store_and_damage(engine, daemon, layer, position=300)
    if local:
        engine.ask(prompt[:133], prompt_logprobs=1)
    assert engine.ask(prompt) == 128 * local
    assert daemon.tier("disk")["checksum_failures"] == 1
    assert engine.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize(("model", "layer"), [("sliding", 1), ("state", 2)])
def test_a_load_of_several_groups_falls_back_to_the_last_turn_that_arrived(
    start_engine, daemon, model, layer
):
    engine, prompt = start_engine(model, tp=2), new_prompt()
    engine.ask(prompt[:261])
    turn = engine.add(prompt)
    engine.finish(turn)
    engine.settle()
    needle = turn.sequence.kv(400, 401, f"model.layers.{layer}.attn", [0], 32)
    damage_on_disk(engine, daemon, needle.tobytes())
    assert engine.ask(prompt) == 256


def test_a_failed_load_leaves_alone_a_request_that_shares_its_local_hit(
    start_engine, client, daemon
):
    engine = start_engine(tp=2)
    prompt = stored(engine)
    running = engine.add(prompt[:150], max_tokens=300)
    engine.step_until(lambda: running.request.num_output_tokens)
    turn, make_room = look_up_but_do_not_load(engine, client, prompt)
    daemon.kill()
    make_room()
    engine.finish(turn, running)
    assert turn.starts == [144]


@pytest.mark.parametrize("model", ["grouped", "state"])
@pytest.mark.parametrize("fault", ["kill", "freeze", "restart"])
@pytest.mark.parametrize("moment", ["before the lookup", "before the load"])
def test_requests_are_recomputed_without_the_daemon_and_hit_when_it_is_back(
    start_engine, client, daemon, model, fault, moment
):
    engine = start_engine(model, tp=2, settings=IMPATIENT, async_scheduling=True)
    engine.wait_until_caching()
    prompt = stored(engine)
    assert daemon.run("drain").returncode == 0
    if moment == "before the load":
        turn, make_room = look_up_but_do_not_load(engine, client, prompt)
        getattr(daemon, fault)()
        make_room()
    else:
        getattr(daemon, fault)()
        turn = engine.add(prompt)
    engine.finish(turn)
    assert turn.starts == [0] or fault == "restart"
    daemon.thaw() if daemon.running else daemon.start()
    engine.wait_until_caching()
    assert engine.loaded(prompt) == HIT_TOKENS


def test_an_engine_starts_without_the_daemon_and_attaches_when_it_appears(start_engine, daemon):
    daemon.kill()
    engine = start_engine(tp=2)
    assert engine.ask(new_prompt()) == 0
    daemon.start()
    engine.wait_until_caching()


def test_a_rank_attaches_after_an_error_that_is_not_kvloft_s(start_engine, client, monkeypatch):
    register, errors = WorkerSide._register, [OSError("too many open files")]

    def fail_once(worker, cache):
        if errors:
            raise errors.pop()
        return register(worker, cache)

    monkeypatch.setattr(WorkerSide, "_register", fail_once)
    monkeypatch.setattr("kvloft.vllm._reconnecting_client._REFUSED_RETRY_INTERVAL_S", 0.1)
    engine = start_engine()
    engine.ask(new_prompt())
    wait_until(lambda: any(each["registered_bytes"] for each in client.status()["engines"]))
    assert not errors
    engine.wait_until_caching()


def freeze_in_the_middle_of_a_load(engine, daemon, prompt, local_tokens):
    """Returns the request, or None if the daemon was too fast."""
    rank = engine.ranks[0]
    engine.forget()
    engine.ask(prompt[: local_tokens + 1])
    turn = engine.add(prompt, max_tokens=10)
    engine.step_until(lambda: is_loading(turn) or turn.starts)
    table = engine.scheduler.kv_cache_manager.get_block_ids(turn.request.request_id)[0]
    deadline = time.monotonic() + 1
    while rank.first_byte(table[local_tokens // 16]) == STALE and time.monotonic() < deadline:
        time.sleep(0.0001)  # A thread that has slept runs before the daemon's.
    daemon.freeze()
    if rank.first_byte(table[-1]) == STALE:
        return turn
    daemon.thaw()
    engine.finish(turn)
    return None


@pytest.mark.parametrize("local_tokens", [0, 128])
def test_a_daemon_that_wakes_in_the_middle_of_a_copy_writes_to_no_block_in_use(
    start_engine, client, daemon, local_tokens
):
    large = Model((Layer(heads=8, head_size=256),) * 8)  # So that a load takes a while.
    engine = start_engine(large, settings={"timeout_seconds": 3}, num_gpu_blocks_override=80)
    prompt = stored(engine)
    for _ in range(100):
        if turn := freeze_in_the_middle_of_a_load(engine, daemon, prompt, local_tokens):
            engine.step_until(lambda turn=turn: turn.starts)
            (kept_tokens,) = turn.starts  # With the chunks that had arrived.
            assert local_tokens <= kept_tokens < HIT_TOKENS
            in_use = engine.blocks_of(turn)
            engine.finish(turn)
            engine.settle()  # An idle engine does not spin for a frozen daemon.
            held, before = engine.used_blocks(), engine.ranks[0].checksums()
            daemon.thaw()
            wait_until(lambda: not client.status()["transfers_in_flight"])
            late = {block for block, _ in engine.ranks[0].checksums() - before}
            assert late <= held - in_use
            engine.wait_until_caching()
            if late:
                return
    raise AssertionError("the daemon was never stopped in the middle of a copy")


def test_no_hook_waits_for_a_stopped_daemon(start_engine, client, daemon):
    patience_s = 60
    settings = {"timeout_seconds": patience_s, "lookup_timeout_seconds": patience_s}
    engine = start_engine(tp=2, settings=settings)
    loading, make_room = look_up_but_do_not_load(engine, client, stored(engine))
    daemon.freeze()
    deadline = time.monotonic() + patience_s / 2
    make_room()
    storing = engine.add(new_prompt(), max_tokens=50, prompt_logprobs=1)
    looking, aborted = engine.add(new_prompt()), engine.add(new_prompt())
    engine.step_until(lambda: storing.starts)
    engine.abort(aborted)
    engine.finish(storing)
    assert is_loading(loading) and not looking.starts
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.step()
    assert time.monotonic() < deadline
    daemon.thaw()
    engine.finish(loading, looking)
    engine.forget()
    engine.close()  # Which ends the stores that the reset left without a rank.


@pytest.mark.skipif(
    VERSION < (0, 33), reason="this vLLM does not tell the connector that it sleeps"
)
def test_ranks_let_go_of_their_memory_to_sleep_and_load_again_after(start_engine, client):
    engine = start_engine(tp=2)
    prompt = stored(engine)
    for rank in engine.ranks:
        rank.connector.unregister_kv_caches()
    assert not any(each["registered_bytes"] for each in client.status()["engines"])
    for rank in engine.ranks:
        rank.connector.restore_kv_caches()
    engine.wait_until_caching()
    assert engine.loaded(prompt) == HIT_TOKENS


def test_ranks_stay_attached_through_an_idle_hour(start_engine, client, monkeypatch):
    engine = start_engine(tp=2)
    prompt = stored(engine)
    engines, monotonic = client.status()["engines"], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
    assert engine.loaded(prompt) == HIT_TOKENS
    assert client.status()["engines"] == engines


def with_rank_1_at(address):
    def prepare_rank(rank):
        if rank.index == 1:
            rank.vllm_config.kv_transfer_config.kv_connector_extra_config["address"] = address

    return {"prepare_rank": prepare_rank}


@pytest.mark.parametrize("model", ["grouped", "latent", "state"])
def test_a_load_that_fails_on_one_rank_fails_on_all(start_engine, daemon, model):
    prompt = stored(start_engine(model, tp=2))
    with Daemon() as other:  # It knows nothing of the lease.
        engine = start_engine(model, tp=2, **with_rank_1_at(other.address))
        assert engine.ask(prompt) == 0
        wait_until(lambda: not daemon.status()["leases"], "the lease to end", timeout_s=10)
        engine.close()  # Which ends the stores that rank 0 began alone.


@pytest.mark.parametrize("model", ["grouped", "state"])
def test_a_store_that_fails_on_one_rank_is_never_served_and_does_not_block_the_key(
    start_engine, daemon, client, monkeypatch, model
):
    broken = start_engine(model, tp=2, **with_rank_1_at(f"unix://{daemon.folder}/nobody.sock"))
    whole, prompt = start_engine(model, tp=2), new_prompt()
    with monkeypatch.context() as patch:
        patch.setattr("kvloft.vllm._worker._ATTACH_WAIT_S", 2)
        broken.ask(prompt)
    assert whole.loaded(prompt) == 0
    assert whole.loaded(prompt) == HIT_TOKENS
    broken.close()
    wait_until(lambda: not client.status()["transfers_in_flight"], "the half-filled chunks to go")
    one_prompt_bytes = daemon.tier("memory")["used_bytes"]
    whole.ask(new_prompt())
    assert daemon.tier("memory")["used_bytes"] == 2 * one_prompt_bytes


def test_an_engine_that_goes_away_leaves_no_lease_or_attachment(start_engine, client):
    attachments = client.status()["attachments"]
    engine = start_engine(tp=2)
    look_up_but_do_not_load(engine, client, stored(engine))
    engine.close()
    wait_until(lambda: client.status()["attachments"] == attachments)
    assert client.status()["leases"] == 0


@pytest.mark.parametrize("model", ["grouped", "state"])
@pytest.mark.parametrize("moment", ["looking up", "leased", "loading", "loaded"])
def test_an_aborted_request_leaves_no_lease(start_engine, client, daemon, model, moment):
    engine = start_engine(model, tp=2, async_scheduling=True)
    prompt = stored(engine)
    if moment == "looking up":
        daemon.freeze()
        turn = engine.add(prompt)
        engine.step()
    else:
        turn, make_room = look_up_but_do_not_load(engine, client, prompt)
        make_room()
    if moment == "loading":
        daemon.freeze()
        engine.step_until(lambda: is_loading(turn))
    elif moment == "loaded":
        engine.step_until(lambda: engine.scheduler.finished_recving_kv_req_ids or turn.starts)
    engine.abort(turn)
    reuse_every_free_block(engine)
    daemon.thaw()
    engine.settle()
    wait_until(lambda: not client.status()["leases"], "the lease to end", timeout_s=10)
    assert engine.loaded(prompt) == HIT_TOKENS


def test_a_request_that_is_asked_about_many_times_counts_once(start_engine, client):
    engine = start_engine(tp=2)
    prompt = stored(engine)
    before = client.status()
    turn, make_room = look_up_but_do_not_load(engine, client, prompt)
    waiting = client.status()
    assert (waiting["leases"], waiting["hit_tokens"]) == (1, before["hit_tokens"])
    make_room()
    engine.finish(turn)
    wait_until(lambda: not client.status()["leases"])
    after = client.status()
    assert after["lookup_tokens"] - before["lookup_tokens"] == HIT_TOKENS
    assert after["hit_tokens"] - before["hit_tokens"] == HIT_TOKENS


@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
def test_a_prefix_that_keeps_hitting_in_the_engine_is_kept_warm(start_engine, start_daemon, model):
    small = start_daemon(memory="8MiB")
    engine = start_engine(model, settings={"address": small.address})
    popular, idle = new_prompt(), new_prompt()
    engine.ask(popular)
    engine.ask(idle)
    while small.tier("memory")["written_bytes"] < 12 << 20:
        engine.ask(new_prompt())
        assert engine.ask(popular) == PROMPT_TOKENS // 16 * 16
    assert small.status()["hit_tokens"] == 0
    engine.forget()
    assert (engine.ask(popular), engine.ask(idle)) == (HIT_TOKENS, 0)

"""The cost of prefill, restoring or computing, prefetching for the queue, and hints."""

import functools
import threading
import time

import pytest
from daemon import wait_until
from scheduled_engine import HIT_TOKENS, new_prompt
from tier_speeds import quick_tier

import kvloft
from kvloft.vllm import _media, _scheduler
from kvloft.vllm._prefill_meter import PrefillMeter
from kvloft.vllm._settings import parse_settings

AUTO = {"restore": "auto"}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(disk="128MiB")


class Gpu:
    """The connector's clock, which only the engine's steps move."""

    def __init__(self):
        self.now = self.step_s = self.token_s = self.pair_s = 0.0

    def drive(self, engine):
        execute = engine.execute

        def timed(plan, aggregator):
            self.now += self.step_s if plan.num_scheduled_tokens else 0
            for request_id, tokens in plan.num_scheduled_tokens.items():
                end = engine.scheduler.requests[request_id].num_computed_tokens
                if tokens > 1:
                    self.now += tokens * (self.token_s + self.pair_s * (end - tokens / 2))
            return execute(plan, aggregator)

        engine.execute = timed
        return engine


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    meter = functools.partial(PrefillMeter, clock=lambda: gpu.now)
    monkeypatch.setattr(_scheduler, "PrefillMeter", meter)
    return gpu


def reported_prefill(client):
    return next((each["prefill"] for each in client.status()["engines"] if each["prefill"]), None)


def leave_on_disk(engine, daemon, count):
    """Returns prompts that only the disk has. It has been read, so its speed is known."""
    prompts = [new_prompt() for _ in range(count + 1)]
    for prompt in prompts:
        engine.ask(prompt)
    engine.forget()
    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    daemon.start()
    engine.wait_until_caching()
    assert engine.loaded(prompts.pop()) == HIT_TOKENS
    return prompts


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_prefill_is_measured_in_chunks_beside_decodes_and_after_a_slow_start(
    start_engine, client, gpu, async_scheduling
):
    engine = gpu.drive(start_engine(settings=AUTO, async_scheduling=async_scheduling))
    engine.computes = False
    gpu.step_s, gpu.token_s = 0.02, 1.0
    engine.ask(new_prompt(250))
    assert reported_prefill(client) is None

    gpu.token_s, gpu.pair_s = 1e-3, 1e-6
    decoding = engine.add(new_prompt(10), max_tokens=1000)
    with quick_tier(engine):  # Or the machine's load would decide how the steps fall.
        engine.step_until(lambda: decoding.request.num_output_tokens > 100)
        for tokens in [200, 1000, 400, 900] * 3:
            engine.finish(engine.add(new_prompt(tokens)))
    engine.abort(decoding)

    prefill = reported_prefill(client)
    thousand_s = 1000 * (prefill["seconds_per_token"] + 500 * prefill["seconds_per_token_pair"])
    assert thousand_s == pytest.approx(1.5, rel=0.1)
    assert prefill["seconds_per_token_pair"] == pytest.approx(1e-6, rel=0.2)


def test_an_engine_is_saturated_only_while_requests_wait_for_one_another(start_engine, client, gpu):
    engine = gpu.drive(start_engine(settings=AUTO))
    engine.computes, gpu.token_s = False, 1e-2

    def ask(requests):
        gpu.now += 5  # Longer than the request takes to reach the scheduler.
        turns = [engine.add(new_prompt(200)) for _ in range(requests)]
        engine.finish(*turns)
        return reported_prefill(client)

    for _ in range(10):
        prefill = ask(1)
    assert (prefill["waiting_requests"], prefill["busy_share"]) == (0, 0)
    ask(16)
    prefill = ask(5)
    assert prefill["waiting_requests"] == 4 and prefill["busy_share"] > 0.5
    gpu.now += 100
    assert ask(1)["busy_share"] < 0.01


@pytest.mark.parametrize("model", ["grouped", "state"])
def test_a_quick_engine_computes_what_a_slow_one_restores(start_engine, daemon, gpu, model):
    engine = gpu.drive(start_engine(model, settings=AUTO))
    gpu.token_s = 1.0
    first, second = leave_on_disk(engine, daemon, 2)

    gpu.token_s = 1e-12
    for _ in range(12):
        engine.ask(new_prompt(), transfer={"kvloft": {"store": False}})
    written_bytes = daemon.tier("disk")["written_bytes"]
    assert engine.loaded(first) == 0
    assert daemon.status()["missed_tokens"]["too_slow"] == HIT_TOKENS
    assert daemon.tier("disk")["written_bytes"] == written_bytes
    assert engine.loaded(second, transfer={"kvloft": {"restore": "always"}}) == HIT_TOKENS


def test_never_restores_nothing_and_still_stores(start_engine, client):
    engine, prompt = start_engine(settings={"restore": "never"}), new_prompt()
    engine.ask(prompt)
    assert engine.loaded(prompt) == 0
    assert client.status()["lookup_tokens"] == 0
    assert engine.loaded(prompt, transfer={"kvloft": {"restore": "auto"}}) == HIT_TOKENS
    with pytest.raises(kvloft.InvalidArgument, match="auto, always or never"):
        parse_settings({"restore": True})


def test_the_head_of_the_queue_is_promoted_while_it_waits(start_engine, daemon):
    # Half of its blocks take a little less than two prompts.
    engine = start_engine(max_num_seqs=1, num_gpu_blocks_override=120)
    prompts = leave_on_disk(engine, daemon, 3)
    prompt_bytes = daemon.tier("disk")["read_bytes"]
    running = engine.add(new_prompt(10), max_tokens=900)
    engine.step_until(lambda: running.starts)

    waiting = [engine.add(prompt) for prompt in prompts]
    engine.step()
    wait_until(lambda: daemon.tier("disk")["read_bytes"] >= 3 * prompt_bytes, "two promotions")
    for _ in range(20):
        engine.step()
    assert daemon.tier("disk")["read_bytes"] == 3 * prompt_bytes
    assert not any(turn.starts for turn in waiting)

    engine.abort(running)
    engine.finish(*waiting)
    assert [turn.starts for turn in waiting] == [[HIT_TOKENS]] * 3


def test_a_router_prefetches_a_prompt_as_the_manual_shows(start_engine, daemon, client):
    engine = start_engine()
    (prompt,) = leave_on_disk(engine, daemon, 1)
    before = daemon.tier("disk")
    (space,) = client.status()["namespaces"]
    groups = [kvloft.Group(**group) for group in space["groups"]]
    shape = {"chunk_tokens": space["chunk_tokens"], "fingerprint": space["fingerprint"]}
    cache = client.open(space["name"], groups=groups, **shape)
    chunks = daemon.tier("memory")["chunks"] + cache.prefetch(cache.keys(prompt)).wait().count
    wait_until(lambda: daemon.tier("memory")["chunks"] == chunks, "the promotion")
    assert engine.loaded(prompt) == HIT_TOKENS
    assert daemon.tier("disk")["hit_tokens"] == before["hit_tokens"]


def test_what_the_engine_holds_itself_is_not_prefetched(start_engine, monkeypatch):
    engine, prompt, asked = start_engine(max_num_seqs=1), new_prompt(), []
    engine.ask(prompt[:200])
    running = engine.add(new_prompt(10), max_tokens=900)
    engine.step_until(lambda: running.starts)
    monkeypatch.setattr(kvloft.Cache, "prefetch", lambda _, keys, start, **__: asked.append(start))
    engine.add(prompt)
    engine.step()
    assert asked == [3]
    engine.abort(running)


def test_a_waiting_request_is_prefetched_once_its_image_is_hashed(start_engine, monkeypatch):
    engine, asked, resume = start_engine(max_num_seqs=1), [], threading.Event()
    running = engine.add(new_prompt(10), max_tokens=900)
    engine.step_until(lambda: running.starts)
    monkeypatch.setattr(kvloft.Cache, "prefetch", lambda _, keys, start, **__: asked.append(start))
    monkeypatch.setattr(_media, "_content_digest", lambda _: str(resume.wait(60)))
    engine.add(new_prompt(), images=[("cat", 140, 100)])
    engine.step()
    resume.set()
    engine.step_until(lambda: asked or running.request.is_finished())
    assert asked == [0]
    engine.abort(running)


@pytest.mark.parametrize("model", ["grouped", "state"])
def test_a_request_that_says_so_or_says_nonsense_is_not_stored_but_hits(start_engine, model):
    engine, prompt = start_engine(model), new_prompt()
    for hints in ({"store": False}, {"store": "no"}, {"stor": False}, {"keep_seconds": -1}, 7):
        assert engine.loaded(prompt, transfer={"kvloft": hints}) == 0
    assert engine.loaded(prompt, transfer={"of_another_connector": 1}) == 0
    assert engine.loaded(prompt, transfer={"kvloft": {"store": False}}) == HIT_TOKENS


def test_a_request_is_kept_for_as_long_as_it_asks(start_engine, daemon):
    engine = start_engine(tp=2)
    began = time.monotonic()
    engine.ask(new_prompt(), transfer={"kvloft": {"keep_seconds": 4}})
    pool = daemon.tier("memory")
    assert pool["kept_bytes"] == pool["written_bytes"] > 0 or time.monotonic() - began > 4
    wait_until(lambda: daemon.tier("memory")["kept_bytes"] == 0, "its time to pass")
    assert time.monotonic() - began > 4

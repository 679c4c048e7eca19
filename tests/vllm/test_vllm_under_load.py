"""`vllm serve` with too few blocks for its conversations, while the daemon comes and goes."""

import concurrent.futures
import itertools
import threading
import time

import pytest
from daemon import Daemon, wait_until
from tiny_models import random_tokens, write_tiny_model
from tiny_server import TinyServer

USERS, TURNS = 6, 4
DEADLINES = {"lookup_timeout_seconds": 1, "timeout_seconds": 3}


class Users:
    """Each holds one conversation after another. All begin with the same system prompt."""

    def __init__(self, server):
        self.completions = []
        self._server = server
        self._seeds = itertools.count(1)
        self._stop = threading.Event()
        self._threads = concurrent.futures.ThreadPoolExecutor(USERS)
        self._users = [self._threads.submit(self._talk) for _ in range(USERS)]

    def _talk(self):
        while True:
            history = random_tokens(0, 70)
            for _ in range(TURNS):
                if self._stop.is_set():
                    return
                seed = next(self._seeds)
                completion = self._server.complete(
                    history + random_tokens(seed, 40 + seed % 50), 48
                )
                self.completions.append(completion)
                history = completion.prompt + completion.tokens

    def go_on_until(self, condition, what):
        def holds():
            for user in self._users:
                if user.done():
                    user.result()  # Which raises why its request failed.
            time.sleep(0.1)
            return condition()

        wait_until(holds, what, timeout_s=300)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        for user in self._users:
            user.result()


def go_on_through_preemptions(server, users):
    """Until there is another preemption, and requests that began after now have ended."""
    completed = len(users.completions) + 2 * USERS
    preempted = server.metric("vllm:num_preemptions_total")
    users.go_on_until(lambda: len(users.completions) >= completed, "requests to end")
    users.go_on_until(lambda: server.metric("vllm:num_preemptions_total") > preempted, "preemption")


def go_on_through_hits(server, users, daemon):
    before = daemon.status()["hit_tokens"]
    users.go_on_until(lambda: daemon.status()["hit_tokens"] >= before + 1000, "hits")
    go_on_through_preemptions(server, users)


def check_a_lone_request_waits_for_one_lookup(server, daemon):
    """On an idle engine no queue hides the wait."""
    usual_s = max(server.complete(random_tokens(f"usual {n}", 100), 1).took_s for n in range(3))
    daemon.freeze()
    waited_s = server.complete(random_tokens("frozen", 100), 1).took_s
    deadline_s = DEADLINES["lookup_timeout_seconds"]
    assert deadline_s <= waited_s < deadline_s + 1 + 3 * usual_s


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("gqa", "--num-gpu-blocks-override 32"),
        ("sliding_window", "--num-gpu-blocks-override 60 --async-scheduling"),
        ("mamba", "--num-gpu-blocks-override 26 --async-scheduling"),
    ],
    ids=["gqa", "sliding_window", "mamba"],
)
def test_every_request_is_answered_correctly_and_in_time_through_the_daemon_s_faults(
    tmp_path, request, architecture, flags
):
    daemon = Daemon(memory="256MiB")
    request.addfinalizer(daemon.close)
    model = write_tiny_model(tmp_path, architecture)
    settings = DEADLINES | {"chunk_tokens": 64}
    with TinyServer(model, daemon, settings, flags, forked="--async" in flags) as server:
        with Users(server) as users:
            users.go_on_until(lambda: len(users.completions) >= USERS * TURNS, "the longest turns")
            go_on_through_preemptions(server, users)
            assert "serving without the cache" in server.log()
            slowest_without_kvloft_s = max(each.took_s for each in users.completions)

            daemon.start()
            go_on_through_hits(server, users, daemon)
            for fault, repair in (
                (daemon.kill, daemon.start),
                (daemon.freeze, daemon.thaw),
                (daemon.freeze, daemon.restart),
            ):
                fault()
                go_on_through_preemptions(server, users)
                repair()
                go_on_through_hits(server, users, daemon)
            daemon.restart()
            go_on_through_hits(server, users, daemon)

        server.check(users.completions)
        slowest_s = max(each.took_s for each in users.completions)
        # The factor is for a machine whose load changes.
        assert slowest_s < sum(DEADLINES.values()) + 3 * slowest_without_kvloft_s
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "the blocks to be free")
        wait_until(lambda: daemon.status()["leases"] == 0, "every lease to end")
        check_a_lone_request_waits_for_one_lookup(server, daemon)


def test_data_parallel_replicas_share_a_prefix(daemon, tmp_path, monkeypatch):
    # Or each replica needs a NUMA node of its own, and several cores.
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    model = write_tiny_model(tmp_path, "gqa")
    settings = {"lookup_timeout_seconds": 30}
    with TinyServer(model, daemon, settings, "--data-parallel-size 2", forked=True) as server:
        for writer, reader in ((0, 1), (1, 0)):
            tokens, before = random_tokens(writer, 512 + 9), daemon.status()["hit_tokens"]
            assert server.complete(tokens, replica=writer).cached_tokens == 0
            expected = server.complete(tokens, replica=writer)
            server.forget()
            loaded = server.complete(tokens, replica=reader)
            assert daemon.status()["hit_tokens"] - before == loaded.cached_tokens == 512
            assert (loaded.tokens, loaded.logprobs) == (expected.tokens, expected.logprobs)

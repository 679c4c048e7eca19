"""The daemon dies, freezes and comes back under a running client."""

import concurrent.futures
import contextlib
import gc
import itertools
import subprocess
import sys
import threading
import time
import types
import weakref

import pytest
from chunks import chain, chunk, holds, open_cache, stored
from daemon import wait_until

import kvloft

TIMEOUT_S = 1.0
HANG_S = 10 * TIMEOUT_S

# Each returns whether its result is right for the two stored `keys`.
CALLS = {
    "lookup": lambda client, cache, buffer, keys: cache.lookup(keys).count == 2,
    "store": lambda client, cache, buffer, keys: cache.store(keys, buffer, [0, 1]).wait() == 2,
    "put": lambda client, cache, buffer, keys: cache.put(keys, map(chunk, keys)) == 2,
    "get": lambda client, cache, buffer, keys: cache.get(keys) == list(map(chunk, keys)),
    "open": lambda client, cache, buffer, keys: open_cache(client).name == "model",
    "host_buffer": lambda client, cache, buffer, keys: len(cache.host_buffer(3)) == 3,
    "status": lambda client, cache, buffer, keys: client.status()["attachments"] >= 1,
    "drain": lambda client, cache, buffer, keys: client.drain() is None,
}


def prepare(client):
    cache = open_cache(client)
    keys, buffer = stored(cache, 2), cache.host_buffer(4)
    buffer[0], buffer[1] = map(chunk, keys)
    client.drain()
    return client, cache, buffer, keys


def assert_unavailable(call, *arguments):
    began = time.monotonic()
    with pytest.raises(kvloft.Unavailable, match=r"kvloft\.sock"):
        call(*arguments)
    assert time.monotonic() - began < HANG_S


@pytest.fixture
def impatient(daemon):
    with kvloft.connect(daemon.address, timeout=TIMEOUT_S) as client:
        yield client


@pytest.mark.parametrize("call", CALLS)
def test_the_very_next_call_after_a_restart_works(daemon, client, call):
    _, cache, buffer, keys = arguments = prepare(client)
    daemon.restart()
    assert CALLS[call](*arguments)

    daemon.kill()
    for _ in range(3):  # These would start gRPC's backoff.
        assert_unavailable(CALLS[call], *arguments)
    daemon.start()
    assert CALLS[call](*arguments)
    assert cache.lookup(keys).load(buffer, [2, 3]).wait() == 2
    assert holds(buffer, [2, 3], keys)


def test_a_lease_from_before_a_restart_delivers_nothing(daemon, client):
    _, cache, buffer, keys = prepare(client)
    with cache.lookup(keys) as hit:
        daemon.restart()
        load = hit.load(buffer, [2, 3])
        assert load.wait() == 0
        assert "lease" in load.reason


def test_a_client_outlives_a_clean_stop(daemon, client):
    arguments = prepare(client)
    assert daemon.terminate() == 0
    assert_unavailable(CALLS["store"], *arguments)
    assert_unavailable(kvloft.connect, daemon.address)
    daemon.start()
    assert CALLS["store"](*arguments)


def test_every_call_to_a_frozen_daemon_times_out_and_leaks_no_lease(daemon, impatient):
    arguments = prepare(impatient)
    daemon.freeze()
    for call in CALLS.values():
        assert_unavailable(call, *arguments)
    assert_unavailable(kvloft.connect, daemon.address, TIMEOUT_S)
    daemon.thaw()
    assert all(call(*arguments) for call in CALLS.values())
    wait_until(lambda: daemon.status()["leases"] == 0)


def test_starting_a_call_does_not_wait_for_the_daemon(daemon, client):
    _, cache, buffer, keys = prepare(client)
    daemon.restart().freeze()  # So that each call would first have to attach and register.
    store, lookup = cache.store(keys, buffer, [0, 1]), cache.lookup_async(keys)
    assert not store.done() and not lookup.done()
    daemon.thaw()
    assert (store.wait(), lookup.wait().count) == (2, 2)


def test_a_cancelled_store_publishes_nothing_from_its_reused_slot(daemon, client):
    _, cache, buffer, _ = prepare(client)
    abandoned, later = chain(cache, 1, seed=1), chain(cache, 1, seed=2)
    daemon.freeze()
    store = cache.store(abandoned, buffer, [0])
    assert store.cancel()
    with pytest.raises(kvloft.Cancelled):
        store.wait()
    buffer[0] = chunk(later[0])
    daemon.thaw()
    assert cache.store(later, buffer, [0]).wait() == 1
    client.drain()
    wait_until(lambda: client.status()["transfers_in_flight"] == 0)
    assert cache.get(abandoned) == []


def test_a_cancelled_load_never_writes_to_its_reused_slot(daemon, client):
    _, cache, buffer, keys = prepare(client)
    with cache.lookup(keys) as hit:
        daemon.freeze()
        load = cache.load(hit.share(), buffer, [2, 3])
        assert load.cancel()
        buffer[2] = buffer[3] = chunk(b"reused")
        daemon.thaw()
        wait_until(lambda: client.status()["leases"] == 0, "the daemon to take the load")
    wait_until(lambda: client.status()["transfers_in_flight"] == 0)
    assert holds(buffer, [2, 3], [b"reused"] * 2)


@pytest.mark.parametrize("ending", ["thaw", "kill"])
def test_a_load_claimed_by_a_frozen_daemon_says_when_its_slots_are_free(daemon, client, ending):
    """The test writes to the fence page as a daemon does that freezes in its second batch.

    test_frozen_daemon.py catches a real one there.
    """
    _, cache, buffer, keys = prepare(client)
    hit, page = cache.lookup(keys), client._connection.current().fence
    client._connection.timeout_s = TIMEOUT_S  # Only the load is to run out of time.
    daemon.freeze()
    load = hit.load(buffer, [2, 3])
    _, slot = load._slot
    page._progress[2 * slot] = page._progress[2 * slot + 1] = page._words[2 * slot + 1] = 1
    with pytest.raises(kvloft.LoadClaimed) as raised:
        load.wait()
    assert not isinstance(raised.value, kvloft.Unavailable)
    assert load.arrived == 1
    client.close()
    assert not raised.value.blocks_free(timeout=0.1)  # A closed connection proves nothing.

    if ending == "thaw":
        page._words[2 * slot + 1] = 0
    getattr(daemon, ending)()
    assert raised.value.blocks_free(timeout=30)
    buffer[2] = buffer[3] = chunk(b"reused")
    wait_until(lambda: not daemon.running or daemon.status()["attachments"] == 0)
    assert holds(buffer, [2, 3], [b"reused"] * 2)


def test_closing_a_client_cancels_its_calls(daemon, client):
    _, cache, buffer, keys = prepare(client)
    daemon.freeze()
    calls = cache.store(keys, buffer, [0, 1]), cache.lookup_async(keys)
    client.close()
    for call in calls:
        with pytest.raises(kvloft.Cancelled, match="closed"):
            call.wait()


def test_closing_a_client_cancels_a_transfer_that_awaits_its_event(daemon):
    client, cache, buffer, keys = prepare(kvloft.connect(daemon.address, timeout=HANG_S))
    asked, closed = threading.Event(), threading.Event()

    def query():
        asked.set()
        closed.wait(HANG_S)
        return False

    store = cache.store(keys, buffer, [0, 1], event=types.SimpleNamespace(query=query))
    assert asked.wait(HANG_S)
    client.close()
    closed.set()
    with pytest.raises(kvloft.Cancelled, match="closed"):
        store.wait()


def test_threads_get_exact_bytes_or_a_miss_while_the_daemon_keeps_dying(daemon, client):
    cache = open_cache(client)
    buffer, loads, stop = cache.host_buffer(2 * 4), [0] * 4, threading.Event()

    def work(thread):
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            keys = chain(cache, 1, seed=(4 * turn + thread) % 50_000)
            buffer[2 * thread] = chunk(keys[0])
            with contextlib.suppress(kvloft.Unavailable):
                cache.store(keys, buffer, [2 * thread]).wait()
                assert cache.get(keys) in ([], [chunk(keys[0])])
                with cache.lookup(keys) as hit:
                    if hit.load(buffer, [2 * thread + 1][: hit.count]).wait():
                        assert holds(buffer, [2 * thread + 1], keys)
                        loads[thread] += 1

    def all_load_again():
        loads[:] = [0] * 4
        wait_until(lambda: all(loads) or any(each.done() for each in workers))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, thread) for thread in range(4)]
        try:
            for _ in range(10):
                daemon.restart()
                all_load_again()
        finally:
            stop.set()
    for each in workers:
        each.result()
    wait_until(lambda: (client.status()["leases"], client.status()["attachments"]) == (0, 1))


def test_calls_time_out_behind_a_write_that_a_frozen_daemon_does_not_read(start_daemon):
    daemon = start_daemon(memory="160MiB")
    with kvloft.connect(daemon.address, timeout=3 * TIMEOUT_S) as client:
        arguments = prepare(client)
        large = open_cache(client, chunk_bytes=4 << 20)
        for seed in range(8):  # Widens the HTTP/2 window beyond the socket's buffer.
            stored(large, 4, seed)
        daemon.freeze()
        rescue = threading.Timer(6 * HANG_S, daemon.thaw)
        rescue.start()
        try:
            assert_unavailable(large.put, chain(large, 8, seed=9), [bytes(4 << 20)] * 8)
            for name in ("get", "status", "store"):
                assert_unavailable(CALLS[name], *arguments)
            client.close()
            assert rescue.is_alive()
        finally:
            rescue.cancel()
            daemon.thaw()


FORKING_ENGINE = """
import os, sys, kvloft
cache = kvloft.connect(sys.argv[1]).open("model", chunk_bytes=4096, chunk_tokens=1)
keys, buffer = cache.keys([1, 2]), cache.host_buffer(2)
cache.store(keys, buffer, [0, 1]).wait()
with cache.lookup(keys) as hit:
    if os.fork() == 0:
        hit.release()
        os._exit(0)
    os.wait()
    print(hit.load(buffer, [0, 1]).wait())
"""


def test_a_forked_child_does_not_release_its_parent_s_lease(daemon):
    command = [sys.executable, "-c", FORKING_ENGINE, daemon.address]
    assert subprocess.check_output(command, text=True, timeout=60).strip() == "2"


def test_memory_that_is_dropped_after_its_client_closed_is_freed(daemon):
    threads = set(threading.enumerate())
    with kvloft.connect(daemon.address) as client:
        shared = kvloft.SharedMemory(4 * 4096)
        memory = client.open("model", 4096).register([memoryview(shared).cast("B", (4, 4096))])
    wait_until(lambda: set(threading.enumerate()) <= threads, "the client's threads to end")
    alive = weakref.ref(shared)
    del client, memory, shared
    gc.collect()
    assert alive() is None

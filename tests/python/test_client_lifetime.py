"""What only the Python client has: `close`, forking, garbage collection and `lookup_async`."""

import gc
import subprocess
import sys
import threading
import types
import weakref

import pytest
from chunks import prepare
from daemon import wait_until

import kvloft

HANG_S = 10


def test_starting_a_lookup_does_not_wait_for_the_daemon(daemon, client):
    _, cache, _, keys = prepare(client)
    daemon.restart().freeze()  # So that the lookup would first have to attach.
    lookup = cache.lookup_async(keys)
    assert not lookup.done()
    daemon.thaw()
    assert lookup.wait().count == 2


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

"""The calls of docs/python.md, on a daemon that works."""

import concurrent.futures
import errno
import gc
import os
import types

import pytest
from chunks import CHUNK_BYTES, Event, chain, chunk, holds, open_cache, stored
from daemon import wait_until

import kvloft


def test_stored_chunks_load_into_other_slots(client):
    cache = open_cache(client)
    keys, buffer = chain(cache, 3), cache.host_buffer(8)
    for slot, key in zip([5, 0, 2], keys, strict=True):
        buffer[slot][:] = chunk(key)
    assert cache.store(keys, buffer, [5, 0, 2], start=0).wait() == 3

    with cache.lookup(keys + chain(cache, 2, seed=1)) as hit:
        assert hit.count == 3
        assert hit.load(buffer, [7, 1, 4], start=0).wait() == 3
    assert holds(buffer, [7, 1, 4], keys)
    assert bytes(buffer[3]) == bytes(CHUNK_BYTES)
    assert cache.get(keys) == [chunk(key) for key in keys]


def test_start_and_limit_select_part_of_a_chain(client):
    cache = open_cache(client)
    keys, buffer = chain(cache, 5), cache.host_buffer(4)
    assert cache.put(keys, [chunk(key) for key in keys[:2]]) == 2
    assert cache.put(keys, [chunk(keys[2])], start=2) == 1
    buffer[0], buffer[1] = chunk(keys[3]), chunk(keys[4])
    assert cache.store(keys, buffer, [0, 1], start=3).wait() == 2
    assert cache.get(keys, start=3) == [chunk(key) for key in keys[3:]]

    with cache.lookup(keys, start=1, limit=4) as hit:
        assert hit.count == 4
        assert hit.load(buffer, [0]).wait() == 1
        assert hit.load(buffer, [1, 2], start=2).wait() == 2
    assert holds(buffer, [0, 1, 2], keys[1:4])
    assert cache.lookup(keys, limit=0).count == 0


def test_empty_lists_and_misses_are_results(client):
    cache = open_cache(client)
    buffer = cache.host_buffer(1)
    assert cache.keys([1, 2, 3]) == []
    for keys in ([], chain(cache, 2)):
        assert cache.store(keys, buffer, []).wait() == 0
        assert cache.put(keys, []) == 0
        assert cache.get(keys) == []
        with cache.lookup(keys) as hit:
            assert (hit.count, hit.load(buffer, []).wait()) == (0, 0)


def test_name_geometry_and_fingerprint_each_make_a_namespace(client):
    keys = stored(client.open("m", CHUNK_BYTES, 4, fingerprint={"a": "1", "b": [2]}), 1)
    same = client.open("m", CHUNK_BYTES, 4, fingerprint={"b": [2], "a": "1"})
    assert same.lookup(keys).count == 1
    for other in (
        client.open("n", CHUNK_BYTES, 4, fingerprint={"a": "1", "b": [2]}),
        client.open("m", CHUNK_BYTES, 8, fingerprint={"a": "1", "b": [2]}),
        client.open("m", CHUNK_BYTES, 4, fingerprint={"a": "1", "b": [3]}),
    ):
        assert other.lookup(keys).count == 0


@pytest.mark.parametrize(
    ("chunk_bytes", "count"), [(4096, 600), ((1 << 20) + 1, 3), (256 << 20, 1)]
)
def test_put_and_get_carry_any_chunk_size_over_tcp(start_daemon, chunk_bytes, count):
    daemon = start_daemon(memory="320MiB", tcp=True)
    with kvloft.connect(daemon.tcp_address, timeout=120) as client:
        cache = open_cache(client, chunk_bytes=chunk_bytes)
        keys = stored(cache, count)
        exact = cache.get(keys) == [chunk(key, chunk_bytes) for key in keys]
        assert exact
        with pytest.raises(kvloft.PermissionDenied, match="Unix socket"):
            cache.host_buffer(1)


def test_drain_waits_for_the_disk_and_status_is_the_command_s(start_daemon):
    daemon = start_daemon(disk="64MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        stored(open_cache(client), 8)
        client.drain()
        status = client.status()
        assert [tier["chunks"] for tier in status["tiers"]] == [8, 8]
        assert status.keys() == daemon.status().keys()


def test_no_way_of_abandoning_a_lookup_leaves_a_lease(client):
    cache = open_cache(client)
    keys = stored(cache, 2)

    def leases():
        return client.status()["leases"]

    kept = cache.lookup(keys)
    assert leases() == 1
    for _ in range(20):
        cache.lookup(keys)
        cache.lookup_async(keys)
        cache.lookup_async(keys).cancel()
    answered = cache.lookup_async(keys)
    wait_until(answered.done)
    answered.cancel()
    wait_until(lambda: leases() == 1, "all but the kept lease to end")
    kept.release()
    wait_until(lambda: leases() == 0)


def test_a_load_outlives_its_with_block(client):
    cache = open_cache(client)
    keys, buffer, event = stored(cache, 2), cache.host_buffer(2), Event()
    with cache.lookup(keys) as hit:
        load = hit.load(buffer, [0], event=event)
    assert client.status()["leases"] == 1
    event.fired = True
    assert load.wait() == 1
    wait_until(lambda: client.status()["leases"] == 0)


def test_closed_and_collected_buffers_leave_the_daemon(daemon, client):
    cache = open_cache(client)

    def mapped():
        with open(f"/proc/{daemon.pid}/maps") as maps:
            return sum("memfd:kvloft " in line for line in maps)

    closed, dropped = cache.host_buffer(1), cache.host_buffer(1)
    assert mapped() == 2
    assert cache.store(chain(cache, 1), dropped, [0]).wait() == 1
    closed.close()
    wait_until(lambda: mapped() == 1)
    del dropped
    wait_until(lambda: mapped() == 0)


def test_closed_and_collected_clients_detach(daemon):
    closed, dropped = kvloft.connect(daemon.address), kvloft.connect(daemon.address)
    assert daemon.status()["attachments"] == 2
    open_cache(dropped).host_buffer(1)
    closed.close()
    del dropped
    gc.collect()
    wait_until(lambda: daemon.status()["attachments"] == 0)
    with pytest.raises(kvloft.InvalidArgument, match="closed"):
        closed.status()


def test_threads_share_a_client_a_cache_and_a_buffer(client):
    cache = open_cache(client)
    buffer = cache.host_buffer(8 * 4)

    def work(thread):
        out, back = [4 * thread, 4 * thread + 1], [4 * thread + 2, 4 * thread + 3]
        for turn in range(25):
            keys = chain(cache, 2, seed=100 * thread + turn)
            buffer[out[0]], buffer[out[1]] = map(chunk, keys)
            assert cache.store(keys, buffer, out).wait() == 2
            with cache.lookup(keys) as hit:
                assert hit.load(buffer, back).wait() == 2
            assert holds(buffer, back, keys)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    wait_until(lambda: client.status()["leases"] == 0)


def test_a_fence_page_that_cannot_be_mapped_names_the_remedy(client, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    cache = open_cache(client)
    with monkeypatch.context() as patch:
        patch.setattr("kvloft._fence.mmap", types.SimpleNamespace(mmap=refuse))
        with pytest.raises(kvloft.ResourceExhausted, match="raise the open file limit"):
            cache.host_buffer(1)
    assert cache.store(chain(cache, 1), cache.host_buffer(1), [0]).wait() == 1


def test_fence_slots_are_reused(client):
    cache = open_cache(client)
    keys, buffer = chain(cache, 1), cache.host_buffer(1)
    for _ in range(11):
        stores = [cache.store(keys, buffer, []) for _ in range(100)]
        assert [store.wait() for store in stores] == [0] * 100

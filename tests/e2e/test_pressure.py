"""More work than there is room for."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
from oracle import CHUNK_TOKENS, KIB, MIB, chain, connect


def test_a_flood_of_stores_is_written_or_counted_and_loads_go_on(start_daemon):
    daemon = start_daemon(memory="32MiB", disk="128MiB")
    keys, rounds, chunks = chain("hot", 8), 200, 64
    flooding = threading.Event()

    def keep_loading():
        with connect(daemon) as client:
            cache = client.open("model", 64 * KIB)
            counts = [oracle.load(cache, keys)]
            while flooding.is_set():
                counts.append(oracle.load(cache, keys))
            return counts

    with connect(daemon) as client, ThreadPoolExecutor(1) as pool:
        hot = client.open("model", 64 * KIB)
        oracle.store_on_every_tier(client, hot, keys)
        flood = client.open("flood", 64 * KIB)
        buffer = flood.host_buffer(chunks)
        with hot.lookup(keys):  # Hot, however seldom the other thread gets to run.
            flooding.set()
            loads = pool.submit(keep_loading)
            try:
                stores = [
                    flood.store(chain(n, chunks), buffer, range(chunks)) for n in range(rounds)
                ]
                taken = sum(store.wait() for store in stores)
                assert client.status()["tiers"][1]["backlog_bytes"] <= 32 * MIB
            finally:
                flooding.clear()
            assert set(loads.result()) == {8}
        client.drain()

    memory, disk = oracle.wait_until_idle(daemon)["tiers"]
    assert taken >= chunks
    assert taken + sum(memory["dropped_chunks"].values()) == rounds * chunks
    assert disk["written_bytes"] // (64 * KIB) + sum(disk["dropped_chunks"].values()) == taken + 8
    assert disk["used_bytes"] <= 128 * MIB


def test_many_puts_at_once_share_a_bounded_amount_of_memory(start_daemon):
    daemon = start_daemon(memory="16MiB")
    with connect(daemon) as client, ThreadPoolExecutor(8) as pool:
        cache = client.open("model", MIB)
        data = [bytes(MIB)] * 96
        taken = list(pool.map(lambda n: cache.put(chain(n, 96), data), range(8)))
    assert max(taken) > 0
    oracle.wait_until_idle(daemon)
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    if "libasan" in (maps := Path(f"/proc/{daemon.pid}/maps").read_text()) or "libtsan" in maps:
        pytest.skip("a sanitizer keeps freed memory")
    assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * KIB < 400 * MIB


def test_stores_are_dropped_while_every_chunk_is_leased(start_daemon):
    daemon = start_daemon(memory="8MiB")
    leased, late = chain("leased", 8), chain("late", 3)
    with connect(daemon) as client:
        cache = client.open("model", MIB)
        buffer = cache.host_buffer(8)
        oracle.store_on_every_tier(client, cache, leased)
        with cache.lookup(leased) as hit:
            transfer = cache.store(late, buffer, range(3))
            assert transfer.wait() == 0
            assert oracle.put(cache, late) == 0
            assert oracle.nonzero(daemon.tier("memory")["dropped_chunks"]) == {transfer.reason: 6}
            assert hit.load(buffer, range(8)).wait() == 8
            oracle.check(cache, leased, (buffer[slot] for slot in range(8)))
        assert oracle.store(cache, late) == 3
        assert oracle.load(cache, late) == 3
    oracle.wait_until_idle(daemon)


def test_a_prefix_on_disk_loads_while_every_chunk_of_the_pool_is_leased(start_daemon):
    daemon = start_daemon(memory="8MiB", disk="32MiB")
    cold, leased = chain("cold", 6), chain("leased", 8)
    with connect(daemon) as client:
        cache = client.open("model", MIB)
        for keys in (cold, leased):
            oracle.store_on_every_tier(client, cache, keys, step=2)
        with cache.lookup(leased):
            assert oracle.load(cache, cold) == 6
    oracle.wait_until_idle(daemon)


@pytest.mark.parametrize("store", [oracle.store, oracle.put])
def test_tails_are_evicted_before_heads(start_daemon, store):
    daemon = start_daemon(memory="16MiB")
    with connect(daemon) as client:
        cache = client.open("model", MIB)
        first, second, long = chain("first", 12), chain("second", 9), chain("long", 40)
        assert store(cache, first) == 12
        client.drain()
        assert store(cache, second) == 9
        client.drain()
        assert (oracle.load(cache, first), oracle.load(cache, second)) == (7, 9)

        assert store(cache, long) == 16, "a chain does not push out its own head"
        assert oracle.load(cache, long) == 16


@pytest.mark.parametrize("load", [oracle.load, oracle.get])
def test_a_prefix_on_disk_that_is_larger_than_the_pool_hits_in_full(start_daemon, load):
    daemon = start_daemon(memory="8MiB", disk="80MiB")
    keys = chain("long", 128)
    with connect(daemon) as client:
        cache = client.open("model", 512 * KIB)
        oracle.store_on_every_tier(client, cache, keys, step=4)
        assert load(cache, keys) == 128
        oracle.reboot(daemon)
        assert load(cache, keys) == 128
    assert oracle.wait_until_idle(daemon)["tiers"][1]["hit_tokens"] == 128 * CHUNK_TOKENS


def test_many_long_promotions_all_finish_and_do_not_flush_the_pool(start_daemon):
    daemon = start_daemon(memory="16MiB", disk="128MiB")
    prompts, resident = [chain(n, 64) for n in range(12)], chain("resident", 32)
    with connect(daemon) as client, ThreadPoolExecutor(len(prompts)) as pool:
        cache = client.open("model", 128 * KIB)
        for keys in prompts:
            oracle.store_on_every_tier(client, cache, keys, step=32)
        oracle.reboot(daemon)
        oracle.store_on_every_tier(client, cache, resident)

        # Six pools' worth is asked for, and none of it loaded yet.
        hits = [cache.lookup(keys) for keys in prompts]
        assert [hit.count for hit in hits] == [64] * 12

        def finish(keys, hit):
            with cache.host_buffer(64) as buffer, hit:
                arrived = hit.load(buffer, range(64)).wait()
                return oracle.check(cache, keys, (buffer[slot] for slot in range(arrived)))

        assert list(pool.map(finish, prompts, hits)) == [64] * 12
        from_pool = daemon.tier("memory")["hit_tokens"]
        assert oracle.load(cache, resident) == 32
        assert daemon.tier("memory")["hit_tokens"] - from_pool == 32 * CHUNK_TOKENS
    oracle.wait_until_idle(daemon)


def test_a_put_far_longer_than_the_pool_counts_every_chunk_that_it_drops(start_daemon):
    with connect(start_daemon(memory="8MiB")) as client:
        cache = client.open("model", chunk_bytes=MIB, chunk_tokens=CHUNK_TOKENS)
        assert oracle.put(cache, chain("long", 40)) == 8
        assert oracle.nonzero(client.status()["tiers"][0]["dropped_chunks"]) == {"pool_full": 32}

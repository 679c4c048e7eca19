"""The daemon stays within the memory limit that it accepted at start-up."""

import concurrent.futures
import contextlib
import re
import socket
from pathlib import Path

import oracle
import pytest
from daemon import wait_until
from oracle import KIB, MIB, chain

import kvloft
from confined import WithMounts, cgroup_of


def limited(pool_mib, limit_mib, **options):
    return WithMounts(cgroup_of(limit_mib * MIB), memory=f"{pool_mib}MiB", **options)


def status_bytes(daemon, field):
    text = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) * KIB


def peak_bytes(daemon):
    """The most that it has had in memory, without its program's files, which can be dropped."""
    if re.search("lib[at]san", Path(f"/proc/{daemon.pid}/maps").read_text()):
        pytest.skip("a sanitizer takes memory of its own")
    return status_bytes(daemon, "VmHWM") - status_bytes(daemon, "RssFile")


@pytest.mark.parametrize(("clients", "chunk_mib", "chunks"), [(8, 32, 1), (48, 1, 8)])
def test_clients_of_put_and_get_take_turns_within_the_limit(clients, chunk_mib, chunks):
    def round_trip(number):
        with oracle.connect(daemon) as client:
            cache, keys = client.open("model", chunk_mib * MIB), chain(number % 4, chunks)
            return oracle.put(cache, keys), oracle.get(cache, keys)

    with limited(384, 512) as daemon, concurrent.futures.ThreadPoolExecutor(clients) as threads:
        wait_until(lambda: status_bytes(daemon, "RssShmem") >= 384 * MIB, "the pool's pages", 60)
        assert list(threads.map(round_trip, range(clients))) == [(chunks, chunks)] * clients
        assert peak_bytes(daemon) <= 512 * MIB


def test_connections_beyond_what_the_limit_holds_are_closed_and_logged():
    with limited(96, 128) as daemon, contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(daemon.socket_path))
        wait_until(lambda: "connections of a user is reached" in daemon.log(), "a refusal")


def test_a_chunk_for_which_the_limit_leaves_no_buffer_is_refused_only_inline():
    with limited(96, 128) as daemon, oracle.connect(daemon) as client:
        cache, keys = client.open("model", 32 * MIB), chain("prompt", 1)
        assert oracle.store(cache, keys) == oracle.load(cache, keys) == 1
        for call in (oracle.put, oracle.get):
            with pytest.raises(kvloft.Error, match="the daemon's memory limit leaves"):
                call(cache, keys)


def test_a_load_for_which_neither_the_pool_nor_the_limit_has_room_is_a_miss():
    with limited(96, 128, disk="256MiB") as daemon, oracle.connect(daemon) as client:
        cache = client.open("model", 32 * MIB)
        for keys in (chain("evicted", 1), chain("leased", 3)):
            oracle.store_on_every_tier(client, cache, keys, step=1)
        assert oracle.load(cache, chain("leased", 3)) == 3
        with cache.lookup(chain("leased", 3)):
            assert oracle.load(cache, chain("evicted", 1)) == 0
        wait_until(lambda: oracle.load(cache, chain("evicted", 1)) == 1, "room in the pool")


def test_an_index_that_would_outgrow_the_limit_evicts_and_the_newest_chunks_hit():
    with limited(96, 128, disk="256MiB") as daemon, oracle.connect(daemon) as client:
        cache = client.open("model", 4 * KIB)
        buffer, slots = cache.host_buffer(1024), list(range(1024))
        for number in range(24):
            assert cache.store(chain(number, 1024), buffer, slots).wait() == 1024
            client.drain()
        assert oracle.store(cache, chain("last", 8)) == oracle.get(cache, chain("last", 8)) == 8
        held = sum(tier["chunks"] for tier in daemon.status()["tiers"])
        assert 4 * MIB < 384 * held < 10 * MIB
        assert "index no room beyond" in daemon.log()

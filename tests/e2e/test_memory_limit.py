"""The daemon stays within the memory limit that it accepted at start-up."""

import concurrent.futures
import contextlib
import os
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


def store_small_chunks(client, prompts):
    """Stores prompts of 1,024 chunks of 4 KiB on every tier, and returns their cache."""
    cache = client.open("model", 4 * KIB)
    with cache.host_buffer(1024) as buffer:
        for number in range(prompts):
            assert cache.store(chain(number, 1024), buffer, range(1024)).wait() == 1024
            client.drain()
    return cache


def random_keys(count):
    return [os.urandom(16) for _ in range(count)]


def wait_for_pool(daemon, pool_mib):
    wait_until(lambda: status_bytes(daemon, "RssShmem") >= pool_mib * MIB, "the pool's pages", 60)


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
        wait_for_pool(daemon, 384)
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
        cache = store_small_chunks(client, 24)
        assert oracle.store(cache, chain("last", 8)) == oracle.get(cache, chain("last", 8)) == 8
        held = sum(tier["chunks"] for tier in daemon.status()["tiers"])
        assert 4 * MIB < 320 * held < 10 * MIB
        assert "index no room beyond" in daemon.log()


def test_the_history_of_many_keys_stays_within_the_limit():
    with limited(96, 128, disk="2GiB") as daemon, oracle.connect(daemon) as client:
        wait_for_pool(daemon, 96)
        cache = client.open("model", 4 * KIB)
        for _ in range(300):
            assert oracle.held(cache, random_keys(4096)) == 0
        assert peak_bytes(daemon) <= 128 * MIB


@pytest.mark.parametrize(("prompts", "warns"), [(8, False), (14, True), (24, True)])
def test_what_was_stored_under_a_higher_limit_opens_whole_and_puts_go_on(tmp_path, prompts, warns):
    limit = tmp_path / "limit"
    limit.write_text(str(1024 * MIB))
    with WithMounts(cgroup_of(f"$(cat {limit})"), memory="96MiB", disk="256MiB") as daemon:
        with oracle.connect(daemon) as client:
            store_small_chunks(client, prompts)
        limit.write_text(str(128 * MIB))
        daemon.restart()
        assert daemon.tier("disk")["chunks"] == prompts * 1024
        with oracle.connect(daemon) as client:
            cache = client.open("model", 4 * KIB)
            assert oracle.held(cache, chain(0, 1024)) == 1024
            assert oracle.put(cache, chain("new", 256)) == 256
            assert oracle.get(cache, chain("new", 256)) == 256
        assert ("may exceed its memory limit" in daemon.log()) == warns


def test_a_restart_during_a_shortage_keeps_the_pool_and_recovers_with_the_machine(tmp_path):
    def put_a_large_chunk():
        with contextlib.suppress(kvloft.Error):
            return oracle.put(large, chain("large", 1))

    meminfo = tmp_path / "meminfo"
    meminfo.write_text("MemAvailable: 1048576 kB\n")
    with WithMounts(f"mount --bind {meminfo} /proc/meminfo", memory="96MiB") as daemon:
        wait_for_pool(daemon, 96)
        with oracle.connect(daemon) as client:
            assert oracle.put(client.open("model", MIB), chain("old", 8)) == 8
        meminfo.write_text("MemAvailable: 8192 kB\n")
        daemon.restart()
        with oracle.connect(daemon) as client:
            assert oracle.load(client.open("model", MIB), chain("old", 8)) == 8
            large = client.open("large", 16 * MIB)
            assert not put_a_large_chunk()
            meminfo.write_text("MemAvailable: 1048576 kB\n")
            wait_until(put_a_large_chunk, "the budget to grow")


def test_a_chain_that_the_limit_cannot_hold_is_refused_with_a_remedy():
    with limited(96, 128, disk="256MiB") as daemon, oracle.connect(daemon) as client:
        wait_for_pool(daemon, 96)
        cache = client.open("model", groups=[kvloft.Group(4 * KIB)] * 64)
        with pytest.raises(kvloft.Error, match=r"8388608 chunks .* limit leaves .* larger chunks"):
            cache.lookup(random_keys(131_072))
        # Each of these takes most of the buffers, so it fits only if the one before has left.
        for _ in range(3):
            wait_until(lambda: lookup_is_answered(cache, random_keys(800)), "room for the chain")
        assert peak_bytes(daemon) <= 128 * MIB


def lookup_is_answered(cache, keys):
    with contextlib.suppress(kvloft.Error):
        return oracle.held(cache, keys) == 0


def test_large_namespaces_displace_idle_ones_and_are_refused_when_all_are_in_use():
    def open_large(number):
        return client.open(f"model-{number}", 4 * KIB, fingerprint={"config": "x" * 60_000})

    with limited(96, 128) as daemon, oracle.connect(daemon) as client:
        wait_for_pool(daemon, 96)
        first = open_large(0)
        assert oracle.put(first, chain("prompt", 1)) == 1
        for number in range(1, 1000):
            open_large(number)
        assert peak_bytes(daemon) <= 128 * MIB
        assert oracle.get(first, chain("prompt", 1)) == 1
        with pytest.raises(kvloft.Error, match=r"open namespaces, .* memory limit .* close some"):
            _ = [open_large(number).host_buffer(1) for number in range(100)]


def test_the_catalog_of_a_shared_tier_counts_against_the_limit(tmp_path):
    def buffer_mib():
        with pytest.raises(kvloft.Error) as refusal:
            oracle.put(client.open("large", 32 * MIB), chain("large", 1))
        return float(re.search(r"limit leaves ([\d.]+) MiB", str(refusal.value))[1])

    flags = ["--tier", f"type=fs,path={tmp_path},size=256MiB,admit=all"]
    daemon = limited(16, 48)
    daemon.flags = flags
    with daemon, oracle.connect(daemon) as client:
        store_small_chunks(client, 5)  # This fills the pool, so its index grows no further.
        before_mib = buffer_mib()
        store_small_chunks(client, 15)
        assert before_mib - buffer_mib() >= 10 * 1024 * 73 / MIB

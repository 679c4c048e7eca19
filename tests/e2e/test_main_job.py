"""An engine stores a prompt, the daemon cascades it, and a later lookup brings it back exactly."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from engines import Rank, Remote, call_all, open_hybrid
from oracle import CHUNK_TOKENS, KIB, MIB, chain, connect

import kvloft


@pytest.mark.parametrize("io", ["auto", "threads"])
def test_a_prompt_comes_back_from_disk_and_then_from_the_pool(start_daemon, tmp_path, io):
    daemon = start_daemon("--tier", f"type=disk,path={tmp_path},size=64MiB,io={io}")
    keys = chain("prompt", 24)
    with connect(daemon) as client:
        cache = client.open("model", MIB)
        assert oracle.load(cache, keys) == 0
        assert oracle.store(cache, keys) == 24
        client.drain()
        assert daemon.tier("disk")["written_bytes"] == 24 * MIB

        oracle.reboot(daemon)
        assert daemon.tier("memory")["chunks"] == 0
        assert oracle.load(cache, keys + chain("next turn", 4)) == 24
        assert oracle.load(cache, keys[:10]) == 10

    memory, disk = oracle.wait_until_idle(daemon)["tiers"]
    assert (disk["hit_tokens"], memory["hit_tokens"]) == (24 * CHUNK_TOKENS, 10 * CHUNK_TOKENS)
    assert (disk["read_bytes"], disk["written_bytes"]) == (24 * MIB, 0)


@pytest.mark.parametrize(
    ("chunk_bytes", "chunks", "size"),
    [
        (4 * KIB, 1500, "16MiB"),
        (100_003, 50, "16MiB"),
        (5 * MIB + 1, 3, "32MiB"),
        (256 * MIB, 1, "288MiB"),
    ],
)
def test_chunks_of_any_size_come_back_by_either_path(start_daemon, chunk_bytes, chunks, size):
    daemon = start_daemon(memory=size, disk=size, tcp=True)
    with connect(daemon) as local, kvloft.connect(daemon.tcp_address, timeout=60) as remote:
        shared, inline = (client.open("model", chunk_bytes) for client in (local, remote))
        first, second = chain("first", chunks), chain("second", chunks)

        assert oracle.store(shared, first) == chunks
        assert oracle.get(inline, first) == chunks
        local.drain()
        assert oracle.put(inline, second) == chunks
        local.drain()

        oracle.reboot(daemon)
        assert oracle.load(shared, second) == chunks
    oracle.wait_until_idle(daemon)


def test_several_models_use_the_same_keys_and_one_folder_at_once(start_daemon):
    daemon = start_daemon(disk="64MiB")
    models = [("a", 4 * KIB), ("b", 4 * KIB), ("c", 70_001), ("d", MIB)]
    keys = chain("the same tokens", 20)

    def run(action, model):
        with connect(daemon) as client:
            count = action(client.open(*model), keys)
            client.drain()
            return count

    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(run, [oracle.store] * 4, models)) == [20] * 4
        assert list(pool.map(run, [oracle.load] * 4, models)) == [20] * 4
        oracle.reboot(daemon)
        assert list(pool.map(run, [oracle.load] * 4, models)) == [20] * 4
    oracle.wait_until_idle(daemon)


def test_a_name_with_another_fingerprint_or_geometry_misses(client):
    keys = chain("prompt", 4)
    assert oracle.store(client.open("model", 8 * KIB, fingerprint={"kv": "bf16"}), keys) == 4
    assert oracle.load(client.open("model", 8 * KIB, fingerprint={"kv": "fp8"}), keys) == 0
    assert oracle.load(client.open("model", 4 * KIB, fingerprint={"kv": "bf16"}), keys) == 0
    assert oracle.load(client.open("model", 8 * KIB, 128, fingerprint={"kv": "bf16"}), keys) == 0
    assert oracle.load(client.open("model", 8 * KIB, fingerprint={"kv": "bf16"}), keys) == 4


def test_chunks_spread_over_drives_and_a_lost_drive_loses_only_its_own(start_daemon, tmp_path):
    drives = [tmp_path / name for name in "abc"]
    paths = ",".join(f"path={drive}" for drive in drives)
    daemon = start_daemon("--tier", f"type=disk,{paths},size=48MiB")
    keys = chain("prompt", 120)
    with connect(daemon) as client:
        cache = client.open("model", 64 * KIB)
        oracle.store_on_every_tier(client, cache, keys, step=40)
        oracle.reboot(daemon)
        assert oracle.load(cache, keys) == 120

        daemon.kill()
        shutil.rmtree(drives[1])
        oracle.reboot(daemon)
        left = sum(oracle.load(cache, [key]) for key in keys)
        assert 55 <= left <= 105
        assert daemon.tier("disk")["chunks"] == left
    oracle.wait_until_idle(daemon)


@contextlib.contextmanager
def engine(daemon, ranks, edition=b""):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Remote(Rank, daemon.address, rank, ranks, edition))
            for rank in range(ranks)
        ]


def test_two_ranks_store_two_groups_and_any_parallelism_loads_them(start_daemon):
    daemon = start_daemon(disk="16MiB")
    keys = chain("prompt", 10)
    with connect(daemon) as scheduler, engine(daemon, 2) as pair, engine(daemon, 1) as (single,):
        cache = open_hybrid(scheduler)
        assert pair[0].call("store", keys, {3, 7}, "store 1") == 10
        assert oracle.held(cache, keys) == 0, "half of each chunk is still missing"
        assert pair[1].call("store", keys, {3, 7}, "store 1") == 10
        scheduler.drain()
        oracle.reboot(daemon)

        # The attention goes on to 10, but a hit needs the state at its boundary too.
        lease = cache.lookup(keys, readers=2).share()
        assert call_all(pair, "load", keys, lease) == [[b""] * 8] * 2
        lease = cache.lookup(keys, limit=7).share()
        assert single.call("load", keys, lease) == [b""] * 4
        assert oracle.wait_until_idle(daemon)["hit_tokens"] == 12 * CHUNK_TOKENS


def test_two_engines_that_store_one_key_at_once_never_mix_their_bytes(daemon, client):
    cache = open_hybrid(client)
    editions = (b"pair", b"single")
    with engine(daemon, 2, b"pair") as pair, engine(daemon, 1, b"single") as (single,):
        for attempt in range(30):
            keys = chain(attempt, 8)
            stores = [(pair[0], "pair"), (single, "single"), (pair[1], "pair")]
            for rank, name in stores[attempt % 3 :] + stores[: attempt % 3]:
                rank.send("store", keys, {7}, f"{name} {attempt}")
            for rank, _ in stores:
                rank.receive()
            # The single rank sees whole chunks, so it would notice the halves of two editions.
            found = single.call("load", keys, cache.lookup(keys).share(), editions)
            assert len(found) == 8
            assert None not in found
    oracle.wait_until_idle(daemon)

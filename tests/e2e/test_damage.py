"""Damaged cache files give a miss or another tier's copy, and are counted."""

import os
import random

import oracle
import pytest
from oracle import KIB, chain

import kvloft

CHUNK_BYTES = 64 * KIB
CHUNKS = 32
KEYS = chain("prompt", CHUNKS)


def used_bytes(path):
    return len(path.read_bytes().rstrip(b"\0"))


def truncate(path, _):
    os.truncate(path, used_bytes(path) * 5 // 6)


def zero(path, _):
    data = bytearray(path.read_bytes())
    end = used_bytes(path)
    data[end - end // 6 : end] = bytes(end // 6)
    path.write_bytes(data)


def flip_bits(path, _):
    data = bytearray(path.read_bytes())
    rng = random.Random(8)
    for at in rng.sample([at for at in range(used_bytes(path)) if data[at]], 12):
        data[at] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def swap(path, other_daemons):
    path.write_bytes(other_daemons[path.name])


def fill(daemon, name, keys):
    with kvloft.connect(daemon.address, timeout=20) as client:
        oracle.store_on_every_tier(client, client.open(name, CHUNK_BYTES), keys, step=CHUNKS)
    daemon.kill()


def files_of_a_daemon_with_the_same_keys_in_another_order(start_daemon):
    other = start_daemon(memory="4MiB")
    fill(other, "model", KEYS[::-1])
    return {path.name: path.read_bytes() for path in other.memory_path.iterdir()}


@pytest.mark.parametrize("damage", [truncate, zero, flip_bits, swap])
@pytest.mark.parametrize("file", ["kvloft.data", "kvloft.table"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_damaged_file_loses_chunks_and_the_tier_works_on(start_daemon, tier, file, damage):
    daemon = start_daemon(memory="4MiB", disk="4MiB" if tier == "disk" else None)
    fill(daemon, "model", KEYS)
    others = damage is swap and files_of_a_daemon_with_the_same_keys_in_another_order(start_daemon)
    damage((daemon.disk_path if tier == "disk" else daemon.memory_path) / file, others)
    if tier == "disk":
        daemon.wipe_pool()
    daemon.start()

    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES)
        lost = CHUNKS - sum(oracle.get(cache, [key]) for key in KEYS)
        assert 0 < lost <= (CHUNKS if damage is swap else CHUNKS // 2 + 1)
        assert sum(client.status()["missed_tokens"].values()) == lost * oracle.CHUNK_TOKENS
        # Records that are zeroed or cut off look like slots that were never used.
        if file == "kvloft.data" or damage in (flip_bits, swap):
            assert daemon.tier(tier)["checksum_failures"] > 0

        oracle.store_on_every_tier(client, cache, KEYS)
        oracle.reboot(daemon) if tier == "disk" else daemon.restart()
        assert oracle.load(cache, KEYS) == CHUNKS
    oracle.wait_until_idle(daemon)


def corrupt_chunk(cache, folder, position):
    path = folder / "kvloft.data"
    at = path.read_bytes().index(oracle.content(cache, KEYS[position])[:64])
    with path.open("r+b") as file:
        file.seek(at + 1000)
        byte = file.read(1)[0]
        file.seek(at + 1000)
        file.write(bytes([byte ^ 1]))
        file.flush()
        os.fsync(file.fileno())


@pytest.mark.parametrize("path", [oracle.load, oracle.get])
def test_a_load_that_fails_half_way_delivers_exactly_the_chunks_before(start_daemon, path):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS)
        oracle.reboot(daemon)
        corrupt_chunk(cache, daemon.disk_path, 13)

        assert path(cache, KEYS) == 13
        status = oracle.wait_until_idle(daemon)
        assert status["hit_tokens"] == 13 * oracle.CHUNK_TOKENS
        assert status["tiers"][1]["checksum_failures"] == 1
        assert oracle.held(cache, KEYS) == 13, "the bad chunk is not offered again"

        assert oracle.store(cache, KEYS[:14], start=13) == 1
        assert path(cache, KEYS) == CHUNKS


def test_a_damaged_chunk_comes_from_the_next_tier_that_has_it(start_daemon, tmp_path):
    daemon = start_daemon(
        "--tier", f"type=disk,path={tmp_path},size=4MiB", memory="4MiB", disk="4MiB"
    )
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS)
        daemon.kill()
        for position in (5, 20):
            corrupt_chunk(cache, daemon.memory_path, position)
        corrupt_chunk(cache, daemon.disk_path, 20)
        daemon.start()
        assert oracle.load(cache, KEYS) == CHUNKS
    tiers = oracle.wait_until_idle(daemon)["tiers"]
    assert [tier["checksum_failures"] for tier in tiers] == [2, 1, 0]


def test_a_disk_file_that_is_truncated_under_the_daemon_gives_a_miss(start_daemon):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS)
        oracle.reboot(daemon)
        os.truncate(daemon.disk_path / "kvloft.data", 10 * CHUNK_BYTES + 100)
        assert sum(oracle.get(cache, [key]) for key in KEYS) == 10
        disk = oracle.wait_until_idle(daemon)["tiers"][1]
        assert disk["checksum_failures"] + disk["io_errors"] == CHUNKS - 10

"""What the daemon held before it was killed or stopped, it serves afterwards."""

import random
import threading
from pathlib import Path

import oracle
import pytest
from daemon import wait_until
from oracle import CHUNK_TOKENS, KIB, MIB, chain

import kvloft
from confined import WithMounts


def test_after_sigkill_each_tier_serves_what_it_held_to_the_same_client(start_daemon):
    daemon = start_daemon(memory="16MiB", disk="64MiB")
    old, recent = chain("old", 12), chain("recent", 16)
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", MIB)
        buffer = cache.host_buffer(16)
        oracle.store_on_every_tier(client, cache, old, step=4)
        oracle.store_on_every_tier(client, cache, recent, step=4)
        assert [tier["chunks"] for tier in daemon.status()["tiers"]] == [16, 28]

        daemon.kill()
        with pytest.raises(kvloft.Unavailable):
            cache.lookup(recent)
        daemon.start()

        for keys, tier in [(recent, "memory"), (old, "disk")]:
            with cache.lookup(keys) as hit:
                assert hit.load(buffer, range(hit.count)).wait() == len(keys)
            oracle.check(cache, keys, (buffer[slot] for slot in range(len(keys))))
            assert daemon.tier(tier)["hit_tokens"] == len(keys) * CHUNK_TOKENS
    oracle.wait_until_idle(daemon)


def test_after_sigkill_the_order_of_use_the_curve_and_a_budgets_debt_are_as_before(start_daemon):
    daemon = start_daemon(memory="256KiB")
    daemon.flags += ["--tier", f"type=disk,path={daemon.folder}/disk,size=4MiB,write-budget=128KiB"]
    daemon.restart()
    live = chain("live", 16)
    with oracle.connect(daemon) as client:
        cache = client.open("model", 4 * KIB)
        # This prompt takes the budget for half a day, so only the pool has the others.
        assert oracle.put(cache, chain("first", 16)) == 16
        client.drain()
        assert oracle.put(cache, live) == 16
        for number in range(12):
            assert oracle.put(cache, chain(f"stale {number}", 4)) == 4
            client.drain()
        assert oracle.get(cache, live) == 16
        client.drain()
        curve = daemon.tier("memory")["hit_rate_curve"]

        daemon.kill()
        daemon.start()

        assert daemon.tier("memory")["hit_rate_curve"] == curve
        assert daemon.tier("disk")["write_allowance_bytes"] < -60 * KIB
        for number in range(4):
            assert oracle.put(cache, chain(f"new {number}", 4)) == 4
            client.drain()
        assert oracle.get(cache, live) == 16


def test_the_access_log_takes_no_room_that_the_pool_needs():
    daemon = WithMounts('mount -t tmpfs -o size=5m tmpfs "$0"', memory="4MiB")
    with daemon, oracle.connect(daemon) as client:
        cache = client.open("model", 4 * KIB)
        for number in range(10):
            assert oracle.held(cache, chain(f"absent {number}", 8000)) == 0
        client.drain()
        assert oracle.put(cache, chain("all", 1024)) == 1024
        wait_until(lambda: "kvloft.accesses: its file system has no room" in daemon.log())
        file = Path(f"/proc/{daemon.pid}/root{daemon.memory_path}/kvloft.accesses")
        assert file.stat().st_size == 0


def test_a_restart_between_any_two_calls_goes_unnoticed_but_for_the_lease(daemon, client):
    keys = chain("prompt", 4)
    cache = client.open("model", 64 * KIB)
    daemon.restart()
    buffer = cache.host_buffer(8)
    oracle.fill(cache, buffer, keys)
    daemon.restart()
    assert cache.store(keys, buffer, range(4)).wait() == 4
    client.drain()
    daemon.restart()
    with cache.lookup(keys) as hit:
        assert hit.count == 4
        daemon.restart()
        assert hit.load(buffer, range(4, 8)).wait() == 0
    with cache.lookup(keys) as hit:
        assert hit.load(buffer, range(4, 8)).wait() == 4
    oracle.check(cache, keys, (buffer[slot] for slot in range(4, 8)))
    assert oracle.wait_until_idle(daemon)["attachments"] == 1


def test_a_clean_stop_writes_out_what_was_stored(start_daemon):
    daemon = start_daemon(disk="64MiB")
    keys = chain("prompt", 16)
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", MIB)
        assert oracle.store(cache, keys) == 16
        assert daemon.terminate() == 0
        oracle.reboot(daemon)
        assert oracle.load(cache, keys) == 16


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_resized_tier_serves_what_still_fits(start_daemon, tier):
    daemon = start_daemon(memory="16MiB", disk="16MiB" if tier == "disk" else None)
    keys = chain("prompt", 48)

    def restart_with(size):
        setattr(daemon, tier, size)
        oracle.reboot(daemon) if tier == "disk" else daemon.restart()

    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 256 * KIB)
        oracle.store_on_every_tier(client, cache, keys)
        restart_with("32MiB")
        assert oracle.load(cache, keys) == 48
        oracle.store_on_every_tier(client, cache, chain("more", 64))
        assert daemon.tier(tier)["chunks"] == 112

        restart_with("8MiB")
        assert daemon.tier(tier)["used_bytes"] <= daemon.tier(tier)["capacity_bytes"] == 8 * MIB
        assert oracle.load(cache, keys) + oracle.load(cache, chain("more", 64)) >= 28
        oracle.store_on_every_tier(client, cache, chain("after", 16))
        assert oracle.load(cache, chain("after", 16)) == 16
    folder = daemon.disk_path if tier == "disk" else daemon.memory_path
    assert sum(file.stat().st_blocks * 512 for file in folder.iterdir()) <= 8 * MIB * 1.03 + MIB


def test_kills_and_stops_in_the_middle_of_traffic_never_give_wrong_bytes(start_daemon):
    # Both tiers are smaller than the prompts, so each kill finds space being reused.
    daemon = start_daemon(memory="8MiB", disk="24MiB")
    stop = threading.Event()
    wrong = []
    served = [0, 0]

    def run_engine(index, chunk_bytes):
        rng = random.Random(index)
        cache = client.open(f"model {index}", chunk_bytes)
        while not stop.is_set():
            keys = chain(rng.randrange(24), rng.randint(1, 8))
            try:
                if oracle.load(cache, keys) > 0:
                    served[index] += 1
                oracle.store(cache, keys)
            except (kvloft.Unavailable, kvloft.LoadClaimed):
                stop.wait(0.005)
            except BaseException as error:
                wrong.append(error)
                return

    def wait_for_more_hits():
        goal = [count + 10 for count in served]
        wait_until(lambda: wrong or all(map(int.__ge__, served, goal)), "more hits")

    with kvloft.connect(daemon.address, timeout=20) as client:
        threads = [
            threading.Thread(target=run_engine, args=engine)
            for engine in enumerate([200 * KIB + 1, 64 * KIB])
        ]
        for thread in threads:
            thread.start()
        try:
            for kill in range(10):
                wait_for_more_hits()
                if kill % 4 == 1:
                    assert daemon.terminate() == 0
                daemon.restart() if kill % 3 else oracle.reboot(daemon)
            wait_for_more_hits()
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert wrong == []
    oracle.wait_until_idle(daemon)

"""What is restored, written and kept, through the real daemon and the public calls."""

import math

import oracle
import pytest
from daemon import wait_until
from oracle import CHUNK_TOKENS, KIB, chain

import kvloft

QUICK, SLOW = kvloft.PrefillCost(1e-15), kvloft.PrefillCost(1.0, 1e-3, 2, 0.5)


def with_tier(start_daemon, tmp_path, keys="", **options):
    return start_daemon("--tier", f"type=disk,path={tmp_path / 'disk'},size=2MiB{keys}", **options)


def test_the_engine_s_cost_decides_and_both_sides_estimates_show(start_daemon):
    daemon = start_daemon(disk="16MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 4 * KIB)
        first, second = chain("first", 4), chain("second", 40)
        oracle.put(cache, first), oracle.put(cache, second)
        client.drain()
        oracle.reboot(daemon)

        assert cache.lookup(first, prefill=QUICK).count == 4, "the disk has not been measured"
        assert oracle.load(cache, first) == 4
        assert cache.prefetch(second, prefill=QUICK).wait().count == 0
        count = cache.lookup(second, prefill=QUICK).count
        assert count <= 8, "at most a probe is in the pool"
        assert daemon.status()["missed_tokens"]["too_slow"] == (40 - count) * CHUNK_TOKENS
        assert cache.lookup(second, prefill=SLOW).count == 40

        oracle.wait_until_idle(daemon)
        disk, metrics = daemon.tier("disk"), daemon.metrics()
        for name in ("read_latency_seconds", "read_bytes_per_second"):
            assert disk[name] > 0
            assert metrics[f'kvloft_tier_estimated_{name}{{tier="disk"}}'] > 0
        assert daemon.status()["engines"][0]["prefill"] == vars(SLOW)
        table = daemon.run("status").stdout
        assert "  reads: " in table and "prefill: 1000.000 ms a token" in table


@pytest.mark.parametrize("wrong", [(-1,), (math.nan,), (0, math.inf), (0, 0, -1), (0, 0, 0, 1.1)])
def test_a_cost_without_sense_is_refused(client, wrong):
    with pytest.raises(kvloft.InvalidArgument):
        client.open("model", 4 * KIB).lookup(chain("a", 1), prefill=kvloft.PrefillCost(*wrong))


def test_a_router_prefetches_over_tcp_and_need_not_wait(start_daemon):
    daemon, keys = start_daemon(disk="16MiB", tcp=True), chain("prompt", 8)
    with kvloft.connect(daemon.tcp_address, timeout=20) as router:
        cache = router.open("model", 4 * KIB)
        oracle.put(cache, keys)
        router.drain()
        oracle.reboot(daemon)
        cache.locate(keys)

        cache.prefetch(keys)
        wait_until(lambda: daemon.tier("memory")["chunks"] == 8, "the promotion")
        assert (daemon.status()["leases"], daemon.status()["lookup_tokens"]) == (0, 0)
        assert oracle.get(cache, keys) == 8
        assert daemon.tier("memory")["hit_tokens"] == 8 * CHUNK_TOKENS


def serve_unread_prompts(daemon, count):
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 4 * KIB)
        for name in range(count):
            assert oracle.get(cache, chain(name, 1)) == 0
            oracle.put(cache, chain(name, 1))
            client.drain()
    return daemon.tier("disk")


@pytest.mark.parametrize("admit", ["auto", "all"])
def test_unread_writes_to_a_full_tier_stop_unless_it_admits_all(start_daemon, tmp_path, admit):
    tier = f"type=disk,path={tmp_path / 'disk'},size=1200KiB,admit={admit}"
    daemon = start_daemon("--tier", tier, memory="256KiB")
    disk = serve_unread_prompts(daemon, 360)
    assert disk["chunks"] == 300
    assert disk["evicted_chunks"] + disk["dropped_chunks"]["unread"] == 60
    assert disk["evicted_chunks"] in (range(5) if admit == "auto" else [60])
    assert daemon.metrics()['kvloft_tier_unread_namespaces{tier="disk"}'] == (admit == "auto")


def test_unread_writes_stop_when_the_first_of_several_drives_is_full(start_daemon, tmp_path):
    paths = ",".join(f"path={tmp_path / name}" for name in "abc")
    daemon = start_daemon("--tier", f"type=disk,{paths},size=1560KiB", memory="256KiB")
    disk = serve_unread_prompts(daemon, 450)
    assert any(drive["used_bytes"] == drive["capacity_bytes"] for drive in disk["drives"])
    assert disk["evicted_chunks"] < 5


def test_a_budget_takes_one_whole_prompt_and_then_is_overdrawn(start_daemon, tmp_path):
    daemon = with_tier(start_daemon, tmp_path, ",write-budget=1MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 4 * KIB)
        for name in range(3):
            assert oracle.put(cache, chain(name, 20)) == 20
            client.drain()
    disk = daemon.tier("disk")
    assert (disk["chunks"], disk["dropped_chunks"]["over_budget"]) == (20, 40)
    assert disk["write_allowance_bytes"] < -70 * KIB
    assert daemon.metrics()['kvloft_tier_write_allowance_bytes{tier="disk"}'] < -70 * KIB


def flood(cache, name):
    for number in range(8):
        assert oracle.put(cache, chain(f"{name} {number}", 32)) == 32


def test_a_kept_prompt_outlasts_a_flood_but_not_a_purge(start_daemon):
    daemon = start_daemon("--policy", "lru", memory="512KiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 4 * KIB)
        stored, put, plain = chain("stored", 4), chain("put", 4), chain("plain", 4)
        with cache.host_buffer(4) as buffer:
            oracle.fill(cache, buffer, stored)
            assert cache.store(stored, buffer, range(4), keep_seconds=600).wait() == 4
        oracle.put(cache, put), oracle.put(cache, plain)
        cache.put(put, [], keep_seconds=600)
        flood(cache, "first")
        assert [oracle.get(cache, keys) for keys in (stored, put, plain)] == [4, 4, 0]
        assert daemon.metrics()['kvloft_tier_kept_bytes{tier="memory"}'] == 32 * KIB

        assert daemon.run("purge", "--all").returncode == 0
        assert oracle.get(cache, stored) == 0
        assert oracle.wait_until_idle(daemon)["tiers"][0]["kept_bytes"] == 0


def test_one_client_pins_a_prompt_by_name_and_another_drops_it(start_daemon):
    daemon = start_daemon("--policy", "lru", memory="512KiB")
    with oracle.connect(daemon) as first, oracle.connect(daemon) as second:
        cache, same = (client.open("model", 4 * KIB) for client in (first, second))
        keys = chain("prompt", 4)
        ticket = cache.pin("session", keys, 600)
        oracle.put(cache, keys)
        flood(cache, "first")
        assert oracle.get(cache, keys) == 4

        assert sorted(same.unpin(b"session", drop=True)) == sorted(keys)
        assert oracle.get(cache, keys) == 0
        oracle.put(cache, keys)
        cache.pin("session", keys, 600, ticket=ticket)
        assert daemon.tier("memory")["kept_bytes"] == 0
        for name in ("", "n" * 257):
            with pytest.raises(kvloft.InvalidArgument, match="give 1 to 256"):
                cache.pin(name, keys, 600)


def test_a_kept_prompt_ends_with_the_ttl(start_daemon):
    daemon, keys = start_daemon("--ttl", "2s"), chain("prompt", 4)
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", 4 * KIB)
        assert cache.put(keys, [oracle.content(cache, key) for key in keys], keep_seconds=600) == 4
        wait_until(lambda: daemon.tier("memory")["used_bytes"] == 0, "the chunks to expire")
        assert oracle.get(cache, keys) == 0

"""The faults that every type of tier must survive, as tests of the real daemon.

A test module gets them by deriving a class from those below, beside a fixture `storage` that gives
a `Storage`. tests/e2e/test_disk_faults.py does so for the disk tier.
"""

import concurrent.futures
import time
from typing import Protocol

from daemon import wait_until

from e2e import oracle
from e2e.oracle import KIB, MIB, chain, connect

CHUNK_BYTES = 64 * KIB
KEYS = chain("stored before the fault", 24)
# Far longer than any call takes, for the steps in which no deadline may pass.
NEVER = "1h"


class Storage(Protocol):
    """What lies under one tier."""

    env: dict[str, str]  # For the daemon.

    def tier(self, **keys: str) -> str:
        """The text of --tier, with these keys added."""

    def hang(self) -> None:
        """Calls get no answer from now on, until `heal`."""

    def fail(self) -> None:
        """Calls fail from now on, until `heal`."""

    def heal(self) -> None: ...

    def files(self) -> dict[str, int]:
        """The bytes that each file takes."""

    def erase(self) -> None:
        """Deletes all that is stored, behind the daemon's back."""


def flags(storage, **keys):
    return ["--tier", storage.tier(**{"size": "16MiB", "admit": "all", "timeout": NEVER} | keys)]


def last_tier(daemon):
    return daemon.status()["tiers"][-1]


def start_with_keys_only_in_the_tier(start_daemon, storage, **keys):
    daemon = start_daemon(*flags(storage), memory="8MiB", env=storage.env)
    with connect(daemon) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS, step=len(KEYS))
    daemon.flags = flags(storage, **keys)
    oracle.reboot(daemon)
    wait_until(lambda: last_tier(daemon)["chunks"] == len(KEYS), "the tier's chunks")
    wait_until(lambda: last_tier(daemon)["healthy"], "the round trip at start-up")
    return daemon


def assert_writing_resumes(daemon, client, cache):
    """What is stored now reaches the tier, and is served from there after a restart."""
    keys = chain("stored after the fault", 8)

    def written():
        before = last_tier(daemon)["written_bytes"]
        oracle.store_on_every_tier(client, cache, keys)
        return last_tier(daemon)["written_bytes"] > before

    wait_until(lambda: last_tier(daemon)["healthy"], "the tier to be healthy", timeout_s=60)
    wait_until(written, "a write to reach the tier", timeout_s=60)
    oracle.store_on_every_tier(client, cache, keys)
    oracle.reboot(daemon)
    wait_until(lambda: oracle.load(cache, keys) == len(keys), "hits after the restart")


class HangingOrFailing:
    """Needs `hang`, `fail` and `heal`."""

    def test_a_hang_costs_misses_until_it_ends(self, start_daemon, storage):
        daemon = self._lose_and_regain(start_daemon, storage, storage.hang)
        assert "has had no answer" in daemon.log()

    def test_errors_cost_misses_until_they_end(self, start_daemon, storage):
        self._lose_and_regain(start_daemon, storage, storage.fail)

    def _lose_and_regain(self, start_daemon, storage, fault):
        daemon = start_with_keys_only_in_the_tier(start_daemon, storage, timeout="1s")
        with connect(daemon) as client:
            cache = client.open("model", CHUNK_BYTES)
            fault()
            assert oracle.load(cache, KEYS) == 0
            wait_until(lambda: last_tier(daemon)["breaker"] == "open", "the breaker to open")
            assert oracle.held(cache, KEYS) == 0
            during = chain("stored during the fault", 8)
            oracle.store_on_every_tier(client, cache, during)
            assert oracle.load(cache, during) == len(during)

            status, metrics = daemon.status(), daemon.metrics()
            tier = status["tiers"][-1]
            assert status["missed_tokens"]["tier_down"] >= len(KEYS) * oracle.CHUNK_TOKENS
            assert tier["dropped_chunks"]["tier_down"] == len(during)
            assert tier["last_error"]
            assert tier["backlog_bytes"] == 0
            assert status["tiers"][0]["pinned_bytes"] <= 8 * MIB // 4
            label = f'{{tier="{tier["name"]}"}}'
            assert metrics[f"kvloft_tier_healthy{label}"] == 0
            assert metrics[f"kvloft_tier_breaker_trips_total{label}"] >= 1

            storage.heal()
            wait_until(lambda: oracle.load(cache, KEYS) == len(KEYS), "hits to return", 60)
            assert oracle.wait_until_idle(daemon)["tiers"][-1]["checksum_failures"] == 0
            assert_writing_resumes(daemon, client, cache)
        return daemon

    def test_a_hang_holds_up_neither_memory_hits_nor_the_stop(self, start_daemon, storage):
        daemon = start_with_keys_only_in_the_tier(start_daemon, storage)
        with connect(daemon) as client, concurrent.futures.ThreadPoolExecutor() as threads:
            cache = client.open("model", CHUNK_BYTES)
            storage.hang()
            stuck = threads.submit(oracle.load, cache, KEYS)
            wait_until(lambda: last_tier(daemon)["queued_calls"], "a read to reach the tier")
            for number in range(20):  # More than the pool holds.
                keys = chain(f"in memory {number}", 8)
                assert oracle.store(cache, keys) == oracle.load(cache, keys) == len(keys)
            assert not stuck.done()
            memory, *_, tier = daemon.status()["tiers"]
            assert memory["pinned_bytes"] <= 8 * MIB * 3 // 8
            assert tier["backlog_bytes"] <= 8 * MIB
            assert tier["dropped_chunks"]["backlog"] > 0
            assert "not drained" in daemon.run("drain", "--timeout", "200ms").stderr
            began = time.monotonic()
            assert daemon.terminate() == 0
            assert time.monotonic() - began < 8, "it waited out its limit for draining"
            assert stuck.exception() or stuck.result() == 0

    def test_a_daemon_starts_while_it_hangs_and_uses_it_afterwards(self, start_daemon, storage):
        daemon = start_with_keys_only_in_the_tier(start_daemon, storage, timeout="1s")
        daemon.kill()
        storage.hang()
        daemon.storage_hangs = True
        daemon.start()
        daemon.storage_hangs = False
        assert not last_tier(daemon)["healthy"]
        assert last_tier(daemon)["last_error"]
        with connect(daemon) as client:
            cache = client.open("model", CHUNK_BYTES)
            during = chain("stored during the fault", 8)
            assert oracle.store(cache, during) == oracle.load(cache, during) == len(during)
            storage.heal()
            wait_until(lambda: oracle.load(cache, KEYS) == len(KEYS), "hits to return", 60)
            assert_writing_resumes(daemon, client, cache)


class WrittenForLong:
    """Needs `files`."""

    def test_it_stays_within_its_size(self, start_daemon, storage):
        size_bytes, most_files = 16 * MIB, 500
        daemon = start_daemon(*flags(storage), memory="8MiB", env=storage.env)
        peak_bytes = written_bytes = 0
        with connect(daemon) as client:
            # The smallest chunks have the most bookkeeping, and odd sizes fragment the space.
            caches = [client.open(f"{size}", size) for size in (4 * KIB, 100 * KIB + 1, 512 * KIB)]
            for number in range(120):
                cache = caches[0 if number < 10 else number % 3]
                keys = chain(number, 2 * MIB // cache.chunk_bytes)
                oracle.store_on_every_tier(client, cache, keys, step=len(keys))
                peak_bytes = max(peak_bytes, sum(storage.files().values()))
                if number % 50 == 49:
                    written_bytes += last_tier(daemon)["written_bytes"]
                    oracle.store(cache, chain(f"cut off by the kill {number}", len(keys)))
                    daemon.restart()
            assert written_bytes > 10 * size_bytes
            assert peak_bytes <= self.most_bytes(size_bytes)
            limit_bytes = size_bytes * 1.03 + MIB
            wait_until(lambda: sum(storage.files().values()) <= limit_bytes, "it to settle", 60)
            assert len(storage.files()) <= most_files
            oracle.reboot(daemon)
            wait_until(lambda: oracle.load(cache, keys) == len(keys), "the latest chunks to hit")
        # Space that held no chunk would be an orphan.
        assert size_bytes * 0.7 <= last_tier(daemon)["used_bytes"] <= size_bytes

    def most_bytes(self, size_bytes):
        """At any moment."""
        return size_bytes * 1.03 + MIB


class ErasedUnderTheDaemon:
    """Needs `erase`."""

    def test_serving_goes_on_and_writing_resumes(self, start_daemon, storage):
        daemon = start_with_keys_only_in_the_tier(start_daemon, storage)
        with connect(daemon) as client:
            cache = client.open("model", CHUNK_BYTES)
            assert oracle.load(cache, KEYS[:4]) == 4
            storage.erase()
            wait_until(lambda: oracle.load(cache, KEYS) >= 4 and self.shows_loss(daemon))
            assert_writing_resumes(daemon, client, cache)

    def shows_loss(self, daemon):
        name = last_tier(daemon)["name"]
        return daemon.metrics()[f'kvloft_tier_chunks{{tier="{name}"}}'] < len(KEYS)

"""Clients come and go for a long time, beside a tenant that floods the cache.

$KVLOFT_SOAK_SECONDS sets the length. Without it the soak is a short one with fewer clients.
"""

import collections
import contextlib
import json
import os
import random
import secrets
import signal
import statistics
import subprocess
import time
from pathlib import Path

import pytest
from daemon import BIN_DIR, wait_until

import kvloft

LONG = "KVLOFT_SOAK_SECONDS" in os.environ
SECONDS = float(os.environ.get("KVLOFT_SOAK_SECONDS", 12))
CLIENTS, REQUESTS_PER_SECOND, LIFETIME_S = (64, 2, 60) if LONG else (8, 30, 3)
# Together they take 25 MiB, and the steady tenant's half of the disk is 16 MiB.
CONVERSATIONS = 400
CHUNK_BYTES = 8192

# Each phase's fraction of the soak, and the flood's prompts a second. The warm-up fills the
# policy's histories of keys, which grow to their bound over the first 100,000 or so.
PHASES = {
    "warm-up": (0.2, 25),
    "recovery": (0.1, 0),
    "alone": (0.3, 0),
    "onset": (0.05, 5),
    "flooded": (0.35, 5),
}
# Flat means that the median of the last tenth exceeds that of the first tenth after the warm-up by
# no more than this.
SLACK = {"memory_kib": 4096, "descriptors": 8, "threads": 4}


class Node:
    """A daemon with the tenants `steady` and `flood`, each with a quota of half of each tier."""

    def __init__(self, start_daemon, folder, *flags, memory, disk=None):
        self.tokens = {name: folder / name for name in ("steady", "flood", "admin")}
        for path in self.tokens.values():
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32))
        for name, path in self.tokens.items():
            rule = "admin=true" if name == "admin" else "quota=50%"
            flags += ("--tenant", f"name={name},token-file={path},{rule}")
        self.daemon = start_daemon(*flags, memory=memory, disk=disk)

    def connect(self, tenant):
        return kvloft.connect(self.daemon.address, timeout=60, token_file=self.tokens[tenant])

    def spawn(self, tenant, *arguments):
        command = [BIN_DIR / "kvloft-soak-client", self.daemon.address, *map(str, arguments)]
        return subprocess.Popen(
            command, env=os.environ | {"KVLOFT_TOKEN_FILE": str(self.tokens[tenant])}
        )

    def resources(self):
        folder = Path(f"/proc/{self.daemon.pid}")
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        return {
            # The pool is shared memory of a fixed size, and does not count.
            "memory_kib": sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap")),
            "descriptors": len(os.listdir(folder / "fd")),
            "threads": int(status["Threads"]),
        }


class Crowd:
    """Keeps CLIENTS processes running. A third are killed, and the others leave by themselves."""

    def __init__(self, node):
        self.node = node
        self.random = random.Random(1)
        self.deaths = {}  # When each process is to be killed.
        self.flood = None
        self.counts = collections.Counter()

    def tend(self, floods_per_second):
        for process, death in list(self.deaths.items()):
            if time.monotonic() > death or process.poll() is not None:
                self.end(process)
                del self.deaths[process]
        while len(self.deaths) < CLIENTS:
            lifetime_s = self.random.uniform(0.1, 1.9) * LIFETIME_S
            killed = self.random.random() < 1 / 3
            process = self.spawn(
                "steady", lifetime_s * (2 if killed else 1), REQUESTS_PER_SECOND, CONVERSATIONS
            )
            self.deaths[process] = time.monotonic() + (lifetime_s if killed else 10 * SECONDS)
        if floods_per_second and self.flood is None:
            self.flood = self.spawn("flood", 2 * SECONDS, floods_per_second, 0)
        elif not floods_per_second and self.flood is not None:
            self.end(self.flood)
            self.flood = None

    def spawn(self, tenant, *arguments):
        return self.node.spawn(tenant, self.random.getrandbits(32), *arguments)

    def end(self, process):
        process.kill()
        assert process.wait() in (0, -signal.SIGKILL), "a client met a wrong byte or an error"
        self.counts["killed" if process.returncode else "left"] += 1

    def close(self):
        with contextlib.ExitStack() as stack:
            for process in filter(None, [*self.deaths, self.flood]):
                stack.callback(self.end, process)


def tokens_of(admin, tenant):
    spaces = [space for space in admin.status()["namespaces"] if space["tenant"] == tenant]
    return [sum(space[key] for space in spaces) for key in ("hit_tokens", "lookup_tokens")]


def soak(node, admin, crowd):
    """Returns the samples of each phase, and the steady tenant's hit rate in each."""
    samples, hit_rates = {}, {}
    crowd.tend(0)
    wait_until(lambda: admin.status()["attachments"] >= CLIENTS, "the clients", timeout_s=120)
    for phase, (fraction, floods_per_second) in PHASES.items():
        hits_before, lookups_before = tokens_of(admin, "steady")
        end = time.monotonic() + fraction * SECONDS
        while phase not in samples or time.monotonic() < end:
            samples.setdefault(phase, []).append(node.resources())
            crowd.tend(floods_per_second)
            time.sleep(min(0.25, SECONDS / 200))
        hits, lookups = tokens_of(admin, "steady")
        hit_rates[phase] = (hits - hits_before) / max(lookups - lookups_before, 1)
    return samples, hit_rates


def medians(samples):
    return {key: statistics.median(sample[key] for sample in samples) for key in SLACK}


def test_the_daemon_stays_flat_while_clients_come_and_go(start_daemon, tmp_path):
    node = Node(start_daemon, tmp_path, memory="8MiB", disk="32MiB")
    with node.connect("admin") as admin:
        idle_status = admin.status()
        idle = node.resources()
        with contextlib.closing(Crowd(node)) as crowd:
            samples, hit_rates = soak(node, admin, crowd)
        print(f"\nClients: {dict(crowd.counts)}. Idle at first: {json.dumps(idle)}")
        for phase, taken in samples.items():
            print(f"{phase:9} hit rate {hit_rates[phase]:.1%} {json.dumps(medians(taken))}")
        print(f"The flood looked up {tokens_of(admin, 'flood')[1] // 16} chunks")

        for key in ("attachments", "leases", "transfers_in_flight"):
            wait_until(lambda key=key: admin.status()[key] == idle_status[key], f"the {key} to go")
        # The first fence opens a descriptor that stays.
        wait_until(
            lambda: node.resources()["descriptors"] <= idle["descriptors"] + 1,
            "the descriptors to close",
        )
        print(f"Idle at last: {json.dumps(node.resources())}")
        assert tokens_of(admin, "steady")[0] > 0

    memory_kib = [sample["memory_kib"] for taken in samples.values() for sample in taken]
    print("Memory in KiB, through the soak:", *memory_kib[:: len(memory_kib) // 20 + 1])
    first = medians(samples["recovery"])
    last = medians(samples["flooded"][-len(samples["recovery"]) :])
    print(f"First tenth: {json.dumps(first)}\nLast tenth:  {json.dumps(last)}")
    for key, slack in SLACK.items():
        assert last[key] <= first[key] + slack, key
    # A short soak has too few requests for this, which the next test makes up for.
    if LONG:
        assert hit_rates["alone"] > 0.5
        assert hit_rates["alone"] - hit_rates["flooded"] < 0.05


def hit_rate_beside(node, flooder):
    """Of one fixed series of requests, with a flood of new prompts between them."""
    chunk = bytes(CHUNK_BYTES)
    order = random.Random(1)
    with node.connect("steady") as steady, node.connect(flooder or "flood") as flooding:
        cache, flood = (
            client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=1)
            for client in (steady, flooding)
        )
        hits = []
        for request in range(400):
            keys = cache.keys([order.randrange(40)] * 4)
            hits.append(len(cache.get(keys)) / len(keys))
            cache.put(keys, [chunk] * len(keys))
            if flooder and request % 2 == 0:
                keys = flood.keys([1000 + request] * 16)
                flood.put(keys, [chunk] * len(keys))
                flood.get(keys)
    return statistics.mean(hits[100:])


@pytest.mark.skipif(LONG, reason="the long soak measures this itself")
def test_a_flood_costs_another_tenant_under_5_points_and_its_own_tenant_far_more(
    start_daemon, tmp_path
):
    # The default policy resists a flood by itself, and would hide what the quotas do.
    alone, beside_another, beside_its_own = (
        hit_rate_beside(Node(start_daemon, tmp_path, "--policy=lru", memory="2MiB"), flooder)
        for flooder in (None, "flood", "steady")
    )
    print(f"alone {alone:.1%}, beside another {beside_another:.1%}, own {beside_its_own:.1%}")
    assert alone > 0.6
    assert alone - beside_another < 0.05
    assert alone - beside_its_own > 0.15

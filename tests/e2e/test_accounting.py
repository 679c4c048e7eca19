"""Nothing outlives its owner, and the operator's counts say what happened."""

from pathlib import Path

import oracle
import pytest
import wire
from daemon import wait_until
from engines import Rank, Remote, open_hybrid
from oracle import CHUNK_TOKENS, KIB, chain

import kvloft


def mapped_memfds(daemon):
    return Path(f"/proc/{daemon.pid}/maps").read_text().count("/memfd:")


def test_a_killed_engine_leaves_no_mapping_lease_or_reservation(daemon, client):
    cache = open_hybrid(client)
    whole, half = chain("whole", 4), chain("half", 6)
    mappings_before = mapped_memfds(daemon)
    with Remote(Rank, daemon.address, 0, 1) as single, Remote(Rank, daemon.address, 0, 2) as rank:
        assert single.call("store", whole, {3}, "") == 4
        used_bytes = daemon.tier("memory")["used_bytes"]
        assert rank.call("lease", whole).count == 4
        assert rank.call("store", half, {5}, "its other rank never comes") == 6
        status = daemon.status()
        assert (status["attachments"], status["leases"], status["transfers_in_flight"]) == (3, 1, 1)
        assert mapped_memfds(daemon) > mappings_before

    # Well before the lease (60 s) or the store (30 s) would expire.
    wait_until(lambda: daemon.status()["attachments"] == 1, "the engines to go", timeout_s=10)
    wait_until(lambda: mapped_memfds(daemon) == mappings_before, "their memory to go", timeout_s=10)
    assert oracle.wait_until_idle(daemon)["tiers"][0]["used_bytes"] == used_bytes
    assert (oracle.held(cache, whole), oracle.held(cache, half)) == (4, 0)


def test_clients_that_come_and_go_leave_no_descriptor_open(daemon):
    def open_descriptors():
        return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))

    def visit():
        with wire.Session(daemon.address) as session:
            assert session.call("Store", session.store_request()).count == wire.SLOTS

    visit()
    before = open_descriptors()
    for _ in range(20):
        visit()
    wait_until(lambda: open_descriptors() <= before, "the descriptors to be closed")


def test_lookups_that_are_abandoned_in_any_way_leave_no_lease(daemon, client):
    cache = client.open("model", 4 * KIB)
    keys = chain("prompt", 8)
    assert oracle.store(cache, keys) == 8

    hits = [cache.lookup(keys, request_id="asked again") for _ in range(20)]
    assert daemon.status()["leases"] == 1
    hits[-1].release()
    assert daemon.status()["leases"] == 0

    cache.lookup_async(keys).cancel()
    assert cache.prefetch(keys).wait().count == 8
    assert cache.lookup(keys, lease_seconds=0.1).share().count == 8
    with cache.lookup(keys) as hit:
        assert hit.load(cache.host_buffer(3), range(3)).wait() == 3
    oracle.wait_until_idle(daemon)


def test_a_request_counts_once_and_as_a_hit_only_when_it_is_delivered(daemon, client):
    def tokens():
        status = daemon.status()
        return status["lookup_tokens"] // CHUNK_TOKENS, status["hit_tokens"] // CHUNK_TOKENS

    cache = client.open("model", 4 * KIB)
    keys = chain("prompt", 10)
    assert oracle.store(cache, keys[:6]) == 6
    cache.prefetch(keys).wait()
    assert tokens() == (0, 0)

    hits = [cache.lookup(keys, request_id="request", readers=2) for _ in range(5)]
    assert tokens() == (10, 0)
    buffer = cache.host_buffer(6)
    for _ in range(2):
        assert hits[-1].load(buffer, range(6)).wait() == 6
    assert tokens() == (10, 6)


def test_each_miss_is_counted_with_its_reason(daemon, client):
    def missed_chunks():
        status = oracle.wait_until_idle(daemon)
        (namespace,) = status["namespaces"]
        assert namespace["missed_tokens"] == status["missed_tokens"]
        missed = oracle.nonzero(status["missed_tokens"])
        assert sum(missed.values()) == status["lookup_tokens"] - status["hit_tokens"]
        for reason, tokens in missed.items():
            assert daemon.metrics()[f'kvloft_missed_tokens_total{{reason="{reason}"}}'] == tokens
        return {reason: tokens // CHUNK_TOKENS for reason, tokens in missed.items()}

    cache = client.open("model", 4 * KIB)
    keys = chain("prompt", 10)
    assert oracle.store(cache, keys[:6]) == 6
    assert oracle.load(cache, keys) == 6
    assert missed_chunks() == {"never_seen": 4}
    assert oracle.held(cache, keys[:5]) == 5
    assert missed_chunks() == {"never_seen": 4, "not_loaded": 5}


def chunk_counts(daemon):
    """Looked up, hit and missed, which must add up, and how many requests were counted."""
    status = oracle.wait_until_idle(daemon)
    (namespace,) = status["namespaces"]
    counts = [status["lookup_tokens"], status["hit_tokens"], sum(status["missed_tokens"].values())]
    assert counts[0] == counts[1] + counts[2] == namespace["lookup_tokens"]
    return *(tokens // CHUNK_TOKENS for tokens in counts), namespace["lookups"]


def test_a_lookup_that_counts_no_misses_counts_only_what_is_loaded(daemon, client):
    cache = client.open("model", 4 * KIB)
    keys = chain("prompt", 10)
    assert oracle.store(cache, keys[:6]) == 6
    assert cache.lookup(keys, 10, counts_misses=False).count == 10
    assert cache.lookup(chain("unknown", 3), counts_misses=False).count == 0
    cache.lookup_async(keys, counts_misses=False).wait().release()
    assert chunk_counts(daemon) == (0, 0, 0, 0)
    with cache.lookup(keys, counts_misses=False) as hit:
        assert hit.load(cache.host_buffer(4), range(4)).wait() == 4
    assert chunk_counts(daemon) == (4, 4, 0, 0)
    with pytest.raises(kvloft.InvalidArgument, match="counts_misses"):
        cache.lookup(keys, counts_misses=None)


def test_a_partly_filled_last_chunk_counts_as_its_tokens(daemon, client):
    cache, keys = client.open("model", 4 * KIB), chain("prompt", 3)
    assert oracle.store(cache, keys) == 3
    with cache.lookup(keys, counts_misses=False, last_chunk_tokens=5) as hit:
        assert hit.load(cache.host_buffer(3), range(3)).wait() == 3
    status = oracle.wait_until_idle(daemon)
    assert status["lookup_tokens"] == status["hit_tokens"] == 2 * CHUNK_TOKENS + 5
    for counts_misses, tokens in (True, 5), (False, CHUNK_TOKENS + 1):
        with pytest.raises(kvloft.InvalidArgument, match="last_chunk_tokens"):
            cache.lookup(keys, counts_misses=counts_misses, last_chunk_tokens=tokens)


@pytest.mark.parametrize("releases_between", [False, True])
@pytest.mark.parametrize(
    ("first_counts", "loads", "expected"),
    [
        (True, False, (10, 0, 10, 1)),
        (True, True, (16, 6, 10, 1)),
        (False, False, (10, 0, 10, 1)),
        (False, True, (10, 6, 4, 1)),
    ],
)
def test_the_counts_add_up_when_a_request_has_lookups_of_both_kinds(
    daemon, client, releases_between, first_counts, loads, expected
):
    cache = client.open("model", 4 * KIB)
    keys = chain("prompt", 10)
    assert oracle.store(cache, keys[:6]) == 6
    first = cache.lookup(keys, request_id="request", counts_misses=first_counts)
    if releases_between:
        first.release()
    with cache.lookup(keys, request_id="request", counts_misses=not first_counts) as hit:
        if loads:
            assert hit.load(cache.host_buffer(6), range(6)).wait() == 6
    assert chunk_counts(daemon) == expected


@pytest.mark.parametrize(("tier", "source"), [("disk", "disk"), ("fs", "shared")])
def test_a_hit_says_where_its_chunks_come_from(start_daemon, tmp_path, tier, source):
    daemon = start_daemon("--tier", f"type={tier},path={tmp_path}/tier,size=64MiB,admit=all")
    keys = chain("prompt", 10)
    with oracle.connect(daemon) as client:
        cache = client.open("model", 4 * KIB)
        oracle.store_on_every_tier(client, cache, keys[:8])
        assert cache.lookup(keys).sources == {"memory": 8}
        assert cache.lookup(keys, 8).sources == cache.lookup(keys, 10).sources == {}
        oracle.reboot(daemon)
        wait_until(lambda: daemon.tier(tier)["chunks"] == 8, "the tier's chunks")
        assert oracle.load(cache, keys[:3]) == 3
        assert cache.lookup(keys, 1).sources == {"memory": 2, source: 5}

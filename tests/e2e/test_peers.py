"""The peer tier: daemons read each other's pools and disks."""

import contextlib
import pathlib
import time

import engines
import oracle
import pytest
from daemon import free_port, wait_until
from oracle import CHUNK_TOKENS, KIB, MIB, chain

import kvloft
import peers

CHUNK_BYTES = 64 * KIB + 100
KEYS = chain("prompt", 24)


@contextlib.contextmanager
def opened(daemon, name="model", chunk_bytes=CHUNK_BYTES, **options):
    with kvloft.connect(daemon.address, timeout=60, **options) as client:
        yield client.open(name, chunk_bytes)
        client.drain()


def store(daemon, keys=KEYS, **options):
    with opened(daemon, **options) as cache:
        assert oracle.store(cache, keys) == len(keys)


def load(daemon, keys=KEYS, **options):
    with opened(daemon, **options) as cache:
        return oracle.load(cache, keys)


def held(daemon, keys=KEYS, **options):
    with opened(daemon, **options) as cache:
        return oracle.held(cache, keys)


def hit_chunks(daemon):
    tiers = oracle.wait_until_idle(daemon)["tiers"]
    return oracle.nonzero({tier["type"]: tier["hit_tokens"] // CHUNK_TOKENS for tier in tiers})


def start_borrower(start_daemon, *addresses, keys=peers.PATIENT, **options):
    borrower = start_daemon(*peers.tier(*addresses, keys=keys), **options)
    peers.wait_for_peers(borrower, len(addresses))
    return borrower


def test_one_lookup_is_served_from_memory_disk_and_the_pools_and_disks_of_two_peers(start_daemon):
    ours, first, second = peers.start_mesh(start_daemon, 3, disk="16MiB")
    store(ours, KEYS[4:8])
    store(first, KEYS[6:16])
    store(second, KEYS[16:20])
    oracle.reboot(ours)
    oracle.reboot(second)
    store(ours, KEYS[:4])
    peers.wait_for_peers(ours, 2)

    with opened(ours) as cache, cache.lookup(KEYS) as hit:
        assert hit.sources == {"memory": 4, "disk": 4, "peer": 12}
        buffer = cache.host_buffer(20)
        assert hit.load(buffer, range(20)).wait() == oracle.check(cache, KEYS, buffer) == 20
    assert hit_chunks(ours) == {"memory": 4, "disk": 4, "peer": 12}
    # Lending is no hit, promotes nothing, and needs no open namespace.
    lender = second.status()
    assert (lender["namespaces"], lender["lookup_tokens"], lender["hit_tokens"]) == ([], 0, 0)
    assert second.tier("memory")["chunks"] == 0
    assert ours.tier("peer")["written_bytes"] == 0


@pytest.mark.parametrize(("chunk_bytes", "chunks"), [(4 * KIB, 3000), (9 * MIB + 1, 4)])
def test_get_streams_a_prefix_larger_than_the_pool_in_few_calls(start_daemon, chunk_bytes, chunks):
    keys = chain("long", chunks)
    lender = start_daemon(tcp=True)
    store(lender, keys, chunk_bytes=chunk_bytes)
    with peers.Relay(lender.tcp_address) as relay:
        borrower = start_borrower(start_daemon, relay.address, memory="10MiB")
        with opened(borrower, chunk_bytes=chunk_bytes) as cache:
            assert oracle.get(cache, keys) == chunks
        assert len(relay.questions) == 1
        assert relay.reads <= max(chunks // 3, 8)


def test_peers_are_asked_once_and_only_about_what_no_earlier_tier_holds(start_daemon):
    lender = start_daemon(tcp=True)
    with peers.Relay(lender.tcp_address) as relay:
        borrower = start_borrower(start_daemon, relay.address)
        store(borrower, KEYS[:10])
        assert held(borrower, KEYS[:10]) == 10
        assert relay.questions == []

        assert held(borrower) == 10
        assert [[each[16:] for each in question] for question in relay.questions] == [KEYS[10:]]
        assert relay.reads == 0


def test_a_model_with_a_window_hits_on_a_peer_and_then_asks_no_more(start_daemon):
    lender = start_daemon(tcp=True)
    keys = KEYS[:8]
    engines.Rank(lender.address, 0, 1).store(keys, {3, 5}, b"store")
    with peers.Relay(lender.tcp_address) as relay:
        borrower = start_borrower(start_daemon, relay.address)
        rank = engines.Rank(borrower.address, 0, 1)
        assert rank.load(keys, rank.lease(keys)) == [b""] * 6
        # The states before the last are absent here, and are not needed.
        assert rank.load(keys, rank.lease(keys[:6])) == [b""] * 6
        assert len(relay.questions) == 1


def test_peers_lend_neither_what_their_peers_hold_nor_a_shared_tier(start_daemon, tmp_path):
    shared = ("--tier", f"type=fs,path={tmp_path},size=64MiB")
    writer = start_daemon(*shared)
    far = start_daemon(tcp=True)
    store(writer, name="shared")
    store(far, name="far")
    near = start_daemon(*peers.tier(far.tcp_address), *shared, tcp=True)
    borrower = start_borrower(start_daemon, near.tcp_address)

    for name in ("shared", "far"):
        assert held(borrower, name=name) == 0
        wait_until(lambda name=name: load(near, KEYS[:1], name=name) == 1, "a hit one step away")
        assert load(borrower, name=name) == 1


def test_an_offered_chunk_is_stored_although_a_peer_holds_it(start_daemon):
    lender = start_daemon(tcp=True)
    store(lender)
    # Too small for all of the hit to be read ahead, and with room for the store beside those reads.
    borrower = start_borrower(start_daemon, lender.tcp_address, memory="3MiB")
    with opened(borrower) as cache, cache.lookup(KEYS) as hit:
        assert hit.count == len(KEYS)
        assert oracle.store(cache, KEYS) == len(KEYS)
    lender.kill()
    assert load(borrower) == len(KEYS)


def test_what_a_peer_has_evicted_is_a_miss_at_the_next_lookup(start_daemon):
    lender = start_daemon("--policy", "lru", tcp=True, memory="2MiB")
    store(lender)
    borrower = start_borrower(start_daemon, lender.tcp_address, memory="128KiB")
    assert held(borrower) == len(KEYS)
    for other in range(2):
        store(lender, chain(other, 24))
    assert held(borrower) == 0


def test_a_dns_name_is_followed_as_daemons_come_and_go(start_daemon, tmp_path):
    library = next(pathlib.Path("/usr/lib").glob("*/libnss_wrapper.so"), None)
    if library is None:
        pytest.skip("libnss-wrapper, which gives the daemon a hosts file, is not installed")
    hosts, port = tmp_path / "hosts", free_port()

    def publish(*numbers):
        (tmp_path / "new").write_text("".join(f"127.0.0.{n} peers.test\n" for n in numbers))
        (tmp_path / "new").rename(hosts)

    def start(*numbers):
        listen = [word for n in numbers for word in ("--listen", f"127.0.0.{n}:{port}")]
        env = {"LD_PRELOAD": str(library), "NSS_WRAPPER_HOSTS": str(hosts)}
        return start_daemon(*listen, *peers.tier(f"peers.test:{port}"), env=env)

    publish(1)
    ours = start(1)
    peers.wait_for_peers(ours, 0)
    assert ours.tier("peer")["healthy"]
    other = start(2, 3)
    store(other)
    publish(1, 2, 3)
    peers.wait_for_peers(ours, 1)
    assert load(ours, KEYS[:4]) == 4
    publish(1)
    peers.wait_for_peers(ours, 0)
    assert held(ours) == 4


def test_a_purge_reaches_peers_both_ways_and_one_that_was_down(start_daemon):
    ours, up, down = peers.start_mesh(start_daemon, 3, disk="16MiB")
    follower = start_borrower(start_daemon, ours.peer_address)  # Nobody has it as a peer.
    for daemon in (ours, up, down, follower):
        store(daemon)
    store(down, name="kept")
    down.kill()

    pending = ours.run("purge", "--namespace", "model")
    assert pending.returncode == 1
    assert down.peer_address in pending.stderr
    assert held(up) == 0
    assert held(down.start()) == 0
    wait_until(lambda: held(follower) == 0, "the purge to be fetched")
    peers.wait_for_peers(ours, 2)
    assert load(ours, name="kept") == len(KEYS)
    store(down)
    assert load(ours) == len(KEYS)

    assert follower.run("purge", "--all").returncode == 0
    assert held(ours, name="kept") == 0


def test_a_chunk_keeps_its_age_and_the_shorter_ttl_holds(start_daemon):
    lender = start_daemon(tcp=True)
    borrower = start_daemon("--ttl", "6s", *peers.tier(lender.tcp_address))
    peers.wait_for_peers(borrower, 1)
    store(lender)
    stored = time.monotonic()
    time.sleep(2)  # So that a copy with an age of its own would outlive the first.
    arrived = load(borrower, KEYS[:4])
    assert arrived == 4 or time.monotonic() - stored > 4
    time.sleep(max(stored + 6.2 - time.monotonic(), 0))
    assert held(borrower) == 0
    assert load(lender) == len(KEYS)

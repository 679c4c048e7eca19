"""A daemon that is stopped and continued, or killed, never touches blocks that were taken back."""

import contextlib
import select
import time

import oracle
import pytest
import wire
from daemon import wait_until
from oracle import KIB, MIB, chain

import kvloft

CHUNKS = 48
ATTEMPTS = 40
REUSED = b"\xa5"


def reuse(buffer):
    for slot in range(len(buffer)):
        buffer[slot][:] = REUSED * len(buffer[slot])


def untouched(buffer):
    return all(bytes(buffer[slot]) == REUSED * len(buffer[slot]) for slot in range(len(buffer)))


def test_calls_to_a_frozen_daemon_time_out_and_hits_return_when_it_continues(daemon):
    keys = chain("prompt", 4)
    with oracle.connect(daemon) as client:
        cache = client.open("model", 64 * KIB)
        buffer = cache.host_buffer(4)
        assert oracle.store(cache, keys) == 4
        hit = cache.lookup(keys)
        daemon.freeze()
        with oracle.impatient(client, 1):
            calls = [
                hit.load(buffer, range(4)),
                cache.store(chain("other", 4), buffer, range(4)),
                cache.lookup_async(keys),
            ]
        for call in calls:
            with pytest.raises(kvloft.Unavailable):
                call.wait()
        reuse(buffer)
        daemon.thaw()
        hit.release()

        assert oracle.load(cache, keys) == 4
        oracle.wait_until_idle(daemon)
        assert untouched(buffer)
        assert oracle.held(cache, chain("other", 4)) == 0


@pytest.mark.parametrize("method", ["Load", "Store"])
def test_a_request_that_waited_in_the_socket_is_void_once_its_fence_is_withdrawn(daemon, method):
    with wire.Session(daemon.address) as session:
        if method == "Load":
            assert session.call("Store", session.store_request()).count == wire.SLOTS
        request = session.load_request() if method == "Load" else session.store_request()
        daemon.freeze()
        call = session.stubs[method].future(request, timeout=wire.TIMEOUT_S)
        session.fence[0] = 0
        session.shared[:] = REUSED * len(session.shared)
        daemon.thaw()

        assert call.result().count == 0
        assert set(session.shared[:]) == set(REUSED)
        assert oracle.wait_until_idle(daemon)["tiers"][0]["chunks"] == wire.SLOTS * (
            method == "Load"
        )


def freeze_inside_a_load(daemon, client, cache, buffer, keys):
    """Returns the hit and a cancelled load of which the frozen daemon is copying a batch."""
    for _ in range(ATTEMPTS):
        reuse(buffer)
        hit = cache.lookup(keys)
        first = buffer[0][:64]
        with oracle.impatient(client, 1.5):
            transfer = hit.load(buffer, range(CHUNKS))
        while first == REUSED * 64 and not transfer.done():
            pass
        daemon.freeze()
        if not transfer.cancel():
            return hit, transfer
        # Between two batches, or after the last: the blocks are free although it is frozen.
        reuse(buffer)
        daemon.thaw()
        hit.release()
        oracle.wait_until_idle(daemon)
        assert untouched(buffer)
    raise AssertionError("the daemon was never caught in a copy")


@pytest.mark.parametrize("ending", ["thaw", "restart"])
def test_a_claimed_load_keeps_its_blocks_until_the_daemon_continues_or_dies(daemon, ending):
    keys = chain("prompt", CHUNKS)
    with oracle.connect(daemon) as client:
        cache = client.open("model", MIB)
        buffer = cache.host_buffer(CHUNKS)
        oracle.store_on_every_tier(client, cache, keys)
        hit, transfer = freeze_inside_a_load(daemon, client, cache, buffer, keys)
        with pytest.raises(kvloft.LoadClaimed) as claim:
            transfer.wait()
        assert not claim.value.blocks_free()

        getattr(daemon, ending)()
        assert claim.value.blocks_free(timeout=20)
        reuse(buffer)
        hit.release()
        oracle.wait_until_idle(daemon)
        assert untouched(buffer)
        assert oracle.load(cache, keys[:8]) == 8


def test_blocks_that_are_reused_under_a_frozen_store_are_never_published(daemon, client):
    cache = client.open("model", MIB)
    buffer = cache.host_buffer(CHUNKS)
    outcomes = set()
    pause_s = 0.0
    # The freeze comes at once until it has fallen before the end, and then later each time.
    for attempt in range(ATTEMPTS):
        keys = chain(attempt, CHUNKS)
        oracle.fill(cache, buffer, keys)
        transfer = cache.store(keys, buffer, range(CHUNKS))
        time.sleep(pause_s)
        daemon.freeze()
        assert transfer.cancel()
        reuse(buffer)
        daemon.thaw()
        with contextlib.suppress(kvloft.Cancelled):
            transfer.wait()
        oracle.wait_until_idle(daemon)
        outcomes.add(oracle.load(cache, keys) == CHUNKS)
        if outcomes == {False, True} or pause_s > 4:
            break
        if False in outcomes:
            pause_s = 1.6 * pause_s + 0.001
    assert outcomes == {False, True}


def test_the_exit_descriptor_becomes_readable_at_death_and_not_before(daemon):
    def readable():
        return select.select([session.exit_fd], [], [], 0)[0]

    with wire.Session(daemon.address) as session:
        daemon.freeze()
        assert not readable()
        daemon.kill()
        wait_until(readable, "the descriptor to become readable")

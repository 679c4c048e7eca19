"""The daemon is absent, killed, restarted or frozen under a running client.

The Python and C++ clients implement reconnection, deadlines and fencing separately, so every test
here runs against both.
"""

import concurrent.futures
import contextlib
import itertools
import mmap
import os
import threading
import time
from pathlib import Path

import pytest
from chunks import chain, chunk, holds, open_cache, prepare, stored
from cpp_client import CppLibrary
from daemon import wait_until

import kvloft

TIMEOUT_S = 1.0
HANG_S = 10 * TIMEOUT_S
FENCE_SLOTS = 1024
REUSED = b"reused"

# How each kind of failure is worded. Both name the daemon's socket.
ABSENT = r"kvloft\.sock.*kvloft serve"
FROZEN = r"kvloft\.sock did not answer"

# Each returns whether its result is right for the two stored `keys`.
CALLS = {
    "lookup": lambda client, cache, buffer, keys: cache.lookup(keys).count == 2,
    "load": lambda client, cache, buffer, keys: loads_exactly(cache, buffer, keys),
    "store": lambda client, cache, buffer, keys: cache.store(keys, buffer, [0, 1]).wait() == 2,
    "put": lambda client, cache, buffer, keys: cache.put(keys, map(chunk, keys)) == 2,
    "get": lambda client, cache, buffer, keys: cache.get(keys) == list(map(chunk, keys)),
    "open": lambda client, cache, buffer, keys: open_cache(client).name == "model",
    "host_buffer": lambda client, cache, buffer, keys: not any(cache.host_buffer(3)[2]),
    "status": lambda client, cache, buffer, keys: client.status()["tiers"][0]["chunks"] >= 2,
    "drain": lambda client, cache, buffer, keys: client.drain() is None,
}


@pytest.fixture(params=["python", "cpp"])
def library(request):
    with CppLibrary() if request.param == "cpp" else contextlib.nullcontext(kvloft) as library:
        yield library


@pytest.fixture
def client(daemon, library):
    """Its timeout outlasts the start of a transfer in each of the fence's slots."""
    with library.connect(daemon.address, timeout=100) as client:
        yield client


@pytest.fixture
def impatient(daemon, library):
    with eventually(library.connect, daemon.address, TIMEOUT_S) as client:
        yield client


def loads_exactly(cache, buffer, keys):
    """Loads the two `keys` into the last two of the buffer's four slots."""
    buffer[2] = buffer[3] = chunk(REUSED)
    with cache.lookup(keys) as hit:
        return hit.load(buffer, [2, 3]).wait() == 2 and holds(buffer, [2, 3], keys)


def assert_unavailable(message, call, *arguments):
    began = time.monotonic()
    with pytest.raises(kvloft.Unavailable, match=message):
        call(*arguments)
    assert time.monotonic() - began < HANG_S


def eventually(call, *arguments):
    """For a call that must work on a client whose timeout is too short for a busy machine."""
    deadline = time.monotonic() + 3 * HANG_S
    while time.monotonic() < deadline:
        with contextlib.suppress(kvloft.Unavailable):
            return call(*arguments)
    return call(*arguments)


def thaw_and_settle(daemon, client):
    """Returns when the daemon has dealt with all that the client sent while it was frozen."""
    daemon.thaw()
    client.drain()
    wait_until(lambda: client.status()["transfers_in_flight"] == 0, "the transfers to end")


# A daemon that is absent, or has restarted.


@pytest.mark.parametrize("call", CALLS)
def test_the_very_next_call_after_a_restart_works(daemon, client, call):
    _, cache, buffer, keys = arguments = prepare(client)
    daemon.restart()
    assert CALLS[call](*arguments)

    daemon.kill()
    for _ in range(5):  # These would start gRPC's backoff.
        assert_unavailable(ABSENT, CALLS[call], *arguments)
    daemon.start()
    assert CALLS[call](*arguments)
    assert loads_exactly(cache, buffer, keys)


def test_one_client_s_failed_calls_leave_no_backoff_for_another(daemon, library, client):
    arguments = prepare(client)
    with library.connect(daemon.address) as other:
        daemon.kill()
        for _ in range(5):
            assert_unavailable(ABSENT, other.status)
        daemon.start()
        assert CALLS["load"](*arguments)
        assert other.status()["attachments"] >= 1


def test_a_client_outlives_a_clean_stop(daemon, library, client):
    arguments = prepare(client)
    assert daemon.terminate() == 0
    assert_unavailable(ABSENT, CALLS["store"], *arguments)
    assert_unavailable(ABSENT, library.connect, daemon.address)
    daemon.start()
    assert CALLS["load"](*arguments)
    assert CALLS["store"](*arguments)


def test_a_lease_from_before_a_restart_delivers_nothing(daemon, client):
    _, cache, buffer, keys = prepare(client)
    with cache.lookup(keys) as hit:
        daemon.restart()
        load = hit.load(buffer, [2, 3])
        assert load.wait() == 0
        assert "lease" in load.reason


def test_a_namespace_that_the_daemon_has_evicted_is_reopened_without_ending_leases(client):
    idle = open_cache(client, "idle")
    idle_keys = stored(idle, 1)
    _, cache, buffer, keys = prepare(client)
    with cache.lookup(keys) as hit:
        for number in range(1030):
            open_cache(client, str(number))
        assert "idle" not in [each["name"] for each in client.status()["namespaces"]]
        assert idle.lookup(idle_keys).count == 1
        assert hit.load(buffer, [2, 3]).wait() == 2


def test_threads_get_exact_bytes_or_a_miss_while_the_daemon_keeps_dying(daemon, client):
    cache = open_cache(client)
    buffer, loads, stop = cache.host_buffer(2 * 4), [0] * 4, threading.Event()

    def work(thread):
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            keys = chain(cache, 1, seed=(4 * turn + thread) % 50_000)
            buffer[2 * thread] = chunk(keys[0])
            try:
                cache.store(keys, buffer, [2 * thread]).wait()
                assert cache.get(keys) in ([], [chunk(keys[0])])
                with cache.lookup(keys) as hit:
                    if hit.load(buffer, [2 * thread + 1][: hit.count]).wait():
                        assert holds(buffer, [2 * thread + 1], keys)
                        loads[thread] += 1
            except kvloft.Unavailable:
                pass
            except kvloft.LoadClaimed as claim:  # The killed daemon was slow to exit.
                assert claim.blocks_free(timeout=HANG_S)

    def all_load_again():
        loads[:] = [0] * 4
        wait_until(lambda: all(loads) or any(each.done() for each in workers))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, thread) for thread in range(4)]
        try:
            for _ in range(10):
                daemon.restart()
                all_load_again()
        finally:
            stop.set()
    for each in workers:
        each.result()
    wait_until(lambda: (client.status()["leases"], client.status()["attachments"]) == (0, 1))


# A daemon that is frozen.


def test_every_call_to_a_frozen_daemon_times_out_and_leaks_no_lease(daemon, library, impatient):
    arguments = eventually(prepare, impatient)
    daemon.freeze()
    for call in CALLS.values():
        assert_unavailable(FROZEN, call, *arguments)
    assert_unavailable(FROZEN, library.connect, daemon.address, TIMEOUT_S)
    daemon.thaw()
    assert all(eventually(call, *arguments) for call in CALLS.values())
    wait_until(lambda: daemon.status()["leases"] == 0)


def test_starting_a_transfer_does_not_wait_for_the_daemon(daemon, client):
    _, cache, buffer, keys = prepare(client)
    daemon.restart().freeze()  # So that the store would first have to attach and register.
    store = cache.store(keys, buffer, [0, 1])
    assert not store.done()
    daemon.thaw()
    assert store.wait() == 2


def test_transfers_beyond_the_fence_s_slots_are_refused_at_once(daemon, client):
    _, cache, buffer, keys = prepare(client)
    daemon.freeze()
    stores = [cache.store(keys, buffer, [0]) for _ in range(FENCE_SLOTS + 1)]
    assert not stores[-2].done() and stores[-1].done()
    with pytest.raises(kvloft.ResourceExhausted, match="1024 transfers"):
        stores[-1].wait()


def test_a_lookup_that_overfills_the_socket_still_times_out(daemon, library):
    with eventually(library.connect, daemon.address, 3 * TIMEOUT_S) as client:
        cache, longest = eventually(open_cache, client), [bytes(16)] * 131072
        assert eventually(cache.lookup, longest).count == 0
        daemon.freeze()
        assert_unavailable(FROZEN, cache.lookup, longest)
        eventually(thaw_and_settle, daemon, client)
        assert eventually(cache.lookup, longest).count == 0


def test_calls_time_out_behind_a_write_that_a_frozen_daemon_does_not_read(start_daemon, library):
    daemon = start_daemon(memory="160MiB")
    with eventually(library.connect, daemon.address, 3 * TIMEOUT_S) as client:
        arguments = eventually(prepare, client)
        large = eventually(open_cache, client, "model", 4 << 20)
        for seed in range(8):  # Widens the HTTP/2 window beyond the socket's buffer.
            eventually(stored, large, 4, seed)
        daemon.freeze()
        rescue = threading.Timer(6 * HANG_S, daemon.thaw)
        rescue.start()
        try:
            assert_unavailable(FROZEN, large.put, chain(large, 8, seed=9), [bytes(4 << 20)] * 8)
            for name in ("get", "status", "store"):
                assert_unavailable(FROZEN, CALLS[name], *arguments)
            client.close()
            assert rescue.is_alive()
        finally:
            rescue.cancel()
            daemon.thaw()


def test_a_put_over_tcp_to_a_frozen_daemon_times_out(start_daemon, library):
    daemon = start_daemon(tcp=True)
    with eventually(library.connect, daemon.tcp_address, TIMEOUT_S) as client:
        cache = eventually(open_cache, client)
        daemon.freeze()
        assert_unavailable("did not answer", stored, cache, 64)
        daemon.thaw()
        eventually(stored, cache, 64)


def test_memory_cannot_be_registered_over_tcp(start_daemon, library):
    with library.connect(start_daemon(tcp=True).tcp_address, timeout=20) as client:
        cache = open_cache(client)
        with pytest.raises(kvloft.PermissionDenied, match=r"(?i)put and get"):
            cache.host_buffer(1)


# Fencing: blocks that a client has taken back are safe from the daemon.


class FencePage:
    """The fence page of a daemon's only client, on which a test can play the daemon's part."""

    def __init__(self, daemon):
        # The daemon may not yet have closed the second descriptor, which it sent to the client.
        pages = {}
        for path in Path(f"/proc/{daemon.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "kvloft-fence" in os.readlink(path):
                    with path.open("r+b") as file:
                        pages[os.fstat(file.fileno()).st_ino] = mmap.mmap(file.fileno(), 0)
        (page,) = pages.values()
        words = memoryview(page).cast("Q")
        slots, progress = words[: 2 * FENCE_SLOTS], words[2 * FENCE_SLOTS :]
        self.generations, self.claims = slots[0::2], slots[1::2]
        self.arrived_chunks, self.batches = progress[0::2], progress[1::2]

    def wanted(self):
        """The generation in each slot whose transfer the daemon may carry out."""
        return {slot: each for slot, each in enumerate(self.generations) if each}


def freeze_with_a_claim(daemon, hit, buffer):
    """Starts a load, and marks it as a daemon does that freezes in its second batch."""
    daemon.freeze()
    page, load = FencePage(daemon), hit.load(buffer, [2, 3])
    (slot,) = page.wanted()
    page.arrived_chunks[slot] = page.batches[slot] = page.claims[slot] = 1
    return load, page, slot


def test_a_cancelled_store_publishes_nothing_from_its_reused_slot(daemon, client):
    _, cache, buffer, _ = prepare(client)
    abandoned, later = chain(cache, 1, seed=1), chain(cache, 1, seed=2)
    daemon.freeze()
    page, store = FencePage(daemon), cache.store(abandoned, buffer, [0])
    assert page.wanted()
    assert store.cancel()
    assert not page.wanted()
    with pytest.raises(kvloft.Cancelled):
        store.wait()
    buffer[0] = chunk(later[0])
    daemon.thaw()
    assert cache.store(later, buffer, [0]).wait() == 1
    thaw_and_settle(daemon, client)
    assert cache.get(abandoned) == []


@pytest.mark.parametrize("library", ["cpp"], indirect=True)  # A Python store goes on.
def test_a_destroyed_store_publishes_nothing_from_its_reused_slot(daemon, client):
    _, cache, buffer, _ = prepare(client)
    abandoned = chain(cache, 1, seed=1)
    daemon.freeze()
    with cache.store(abandoned, buffer, [0]) as store:
        assert not store.done()
    assert not FencePage(daemon).wanted()
    buffer[0] = chunk(REUSED)
    thaw_and_settle(daemon, client)
    assert cache.get(abandoned) == []


def test_a_cancelled_load_never_writes_to_its_reused_slots(daemon, library, client):
    _, cache, buffer, keys = prepare(client)
    with cache.lookup(keys) as hit:
        daemon.freeze()
        page, load = FencePage(daemon), hit.load(buffer, [2, 3])
        assert page.wanted() and not load.done()
        assert load.cancel()
        assert load.done() and not page.wanted()
        with pytest.raises(kvloft.Cancelled, match="cancelled"):
            load.wait()
        buffer[2] = buffer[3] = chunk(REUSED)
        thaw_and_settle(daemon, client)
        if library is kvloft:  # C++ also cancels the gRPC call, which then may never be served.
            wait_until(lambda: client.status()["leases"] == 0, "the daemon to take the load")
    thaw_and_settle(daemon, client)
    assert holds(buffer, [2, 3], [REUSED] * 2)


@pytest.mark.parametrize("ending", ["thaw", "kill"])
def test_a_claimed_load_that_times_out_says_when_its_slots_are_free(
    daemon, library, impatient, ending
):
    _, cache, buffer, keys = eventually(prepare, impatient)
    load, page, slot = freeze_with_a_claim(daemon, eventually(cache.lookup, keys), buffer)
    with pytest.raises(kvloft.LoadClaimed) as raised:
        load.wait()
    assert not isinstance(raised.value, kvloft.Unavailable)
    assert not page.wanted()
    if library is kvloft:  # C++ reports no progress, and a transfer keeps its connection open.
        assert load.arrived == 1
        impatient.close()  # A closed connection proves nothing.
    assert not raised.value.blocks_free(timeout=0.1)

    if ending == "thaw":
        page.claims[slot] = 0
    getattr(daemon, ending)()
    assert raised.value.blocks_free()
    buffer[2] = buffer[3] = chunk(REUSED)
    if daemon.running and library is kvloft:
        wait_until(lambda: daemon.status()["attachments"] == 0)
    elif daemon.running:
        eventually(thaw_and_settle, daemon, impatient)
    assert holds(buffer, [2, 3], [REUSED] * 2)


def test_a_fence_slot_is_not_reused_until_the_daemon_s_claim_on_it_ends(daemon, library, client):
    _, cache, buffer, keys = prepare(client)
    load, page, slot = freeze_with_a_claim(daemon, cache.lookup(keys), buffer)
    generation = page.wanted()[slot]
    assert not load.cancel()
    if library is not kvloft:
        load.close()  # A C++ transfer has its slot until it is destroyed.

    stores = [cache.store(keys, buffer, [0]) for _ in range(FENCE_SLOTS)]
    assert page.wanted().keys() == set(range(FENCE_SLOTS)) - {slot}
    with pytest.raises(kvloft.ResourceExhausted, match="1024"):
        stores[-1].wait()
    page.claims[slot] = 0
    stores.append(cache.store(keys, buffer, [0]))
    assert page.wanted()[slot] != generation


def freeze_inside_a_load(daemon, cache, keys):
    """Returns a buffer, and a cancelled load into it of which the daemon is copying a batch."""
    daemon.freeze()
    page = FencePage(daemon)
    for _ in range(50):  # The daemon may finish the batch before the signal arrives.
        daemon.thaw()
        buffer = cache.host_buffer(len(keys))  # Faulting its pages in makes the copy slow.
        with cache.lookup(keys) as hit:
            load = hit.load(buffer, range(len(keys)))
            while not any(page.claims) and not load.done():
                pass
            daemon.freeze()
            if not load.cancel():
                return buffer, load
    raise AssertionError("the daemon was never caught in a copy")


@pytest.mark.parametrize("ending", ["thaw", "kill"])
def test_a_daemon_that_freezes_in_a_copy_has_the_slots_until_it_continues_or_dies(
    daemon, library, ending
):
    with library.connect(daemon.address, timeout=5 * TIMEOUT_S) as client:
        cache = open_cache(client, chunk_bytes=8 << 20)
        keys, slots = chain(cache, 6), range(6)
        with cache.host_buffer(6) as source:
            for slot in slots:
                source[slot] = chunk(keys[slot], cache.chunk_bytes)
            assert cache.store(keys, source, slots).wait() == 6
        buffer, load = freeze_inside_a_load(daemon, cache, keys)
        with pytest.raises(kvloft.LoadClaimed) as raised:
            load.wait()
        assert load.done() and not raised.value.blocks_free(timeout=0.02)

        getattr(daemon, ending)()
        assert raised.value.blocks_free(timeout=20 if ending == "thaw" else 0)
        with pytest.raises(kvloft.Cancelled, match="cancelled"):
            load.wait()
        if ending == "thaw":
            for slot in reversed(slots):
                buffer[slot] = chunk(REUSED, cache.chunk_bytes)
            thaw_and_settle(daemon, client)
            assert holds(buffer, slots, [REUSED] * 6)
            assert cache.lookup(keys).load(buffer, slots).wait() == 6
            assert holds(buffer, slots, keys)

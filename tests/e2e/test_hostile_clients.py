"""A client that lies, floods or stops reading costs the daemon little, and others nothing."""

import contextlib
import fcntl
import mmap
import os
import random
import re
import resource
import select
import socket
import threading
from pathlib import Path

import grpc
import oracle
import pytest
import wire
from daemon import wait_until
from http2 import LARGEST_WINDOW_BYTES, Http2, framed
from oracle import KIB, MIB, chain
from test_bad_requests import changed, host, layouts
from wire import CHUNK_BYTES, SLOTS

import kvloft
from kvloft.v1 import kvloft_pb2 as pb
from tenants import OWN_USER_AS_ADMIN, token_file, token_of

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
KEYS = chain("bystander", 8)
# The limits on whole and on partial messages together. Each flood sends 1,500 MiB.
MAX_GROWTH_BYTES = 1024 * MIB


@pytest.fixture
def daemon(start_daemon, tmp_path):
    """The test's own user is the hostile one, and the bystander has a token."""
    token = token_file(tmp_path, "bystander")
    daemon = start_daemon(
        *OWN_USER_AS_ADMIN,
        "--tenant",
        f"name=bystander,token-file={token}",
        memory="32MiB",
        tcp=True,
    )
    daemon.token_file = token
    return daemon


@pytest.fixture
def bystander(daemon):
    """A function that makes another tenant's round trips."""
    with kvloft.connect(daemon.address, timeout=20, token_file=daemon.token_file) as client:
        cache = client.open("model", CHUNK_BYTES)

        def is_served():
            counts = [step(cache, KEYS) for step in (oracle.store, oracle.load, oracle.get)]
            return counts == [len(KEYS)] * 3

        assert is_served()
        yield is_served
        assert is_served()


def peak_bytes(daemon):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) * KIB
    )


@contextlib.contextmanager
def staying_bounded(daemon):
    before_bytes = peak_bytes(daemon)
    yield
    grown_bytes = peak_bytes(daemon) - before_bytes
    print(f"the daemon's peak memory grew by {grown_bytes // MIB} MiB")
    # A sanitizer keeps freed memory, and adds its own.
    sanitized = re.search(r"lib[at]san", Path(f"/proc/{daemon.pid}/maps").read_text())
    assert sanitized or grown_bytes < MAX_GROWTH_BYTES


@contextlib.contextmanager
def sealed(size_bytes, flags=0):
    with open(os.memfd_create("test", os.MFD_ALLOW_SEALING | flags), "r+b") as file:
        file.truncate(size_bytes)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        yield file.fileno()


def test_no_offset_reaches_beyond_the_region_or_brings_foreign_bytes(daemon, bystander):
    rng, size_bytes = random.Random(4), SLOTS * CHUNK_BYTES
    outside, inside = b"\xaa" * size_bytes, b"\x55" * size_bytes
    edges = [1, CHUNK_BYTES, size_bytes, 2**32, 2**63, 2**64 - CHUNK_BYTES, 2**64 - 1]
    honest = {
        "offset_bytes": 0,
        "block_stride_bytes": CHUNK_BYTES,
        "size_bytes": CHUNK_BYTES // 2,
        "part_offset_bytes": 0,
        "repeat_stride_bytes": CHUNK_BYTES // 2,
        "part_stride_bytes": CHUNK_BYTES // 2,
    }
    outcomes = set()
    with wire.Session(daemon.address) as session, sealed(3 * size_bytes) as fd:
        memory = mmap.mmap(fd, 0)
        memory[:] = outside + inside + outside
        for number in range(200):
            field = rng.choice(list(honest))
            lie = (rng.choice([0, honest[field]]) + rng.choice([-1, 1]) * rng.choice(edges)) % 2**64
            piece = honest | {field: lie, "repeat": 2}
            request = changed(
                session.registration(),
                regions=[host(offset_bytes=size_bytes)],
                layouts=layouts(block_count=rng.choice([1, 2, SLOTS]), **piece),
            )
            session.memory = (response := session.register(request, [fd])).memory
            if response.code != 0:
                outcomes.add("refused")
                continue
            session.keys = chain(number, 1)
            blocks = [pb.Blocks(ids=[rng.choice([0, request.layouts[0].block_count - 1, SLOTS])])]
            chunk = {"namespace_id": session.namespace_id, "keys": session.keys[0]}
            with contextlib.suppress(grpc.RpcError):
                session.call("Store", changed(session.store_request(), groups=blocks))
                outcomes.add("stored")
            assert not any(
                m.data.strip(b"\x55") for m in session.call("Get", pb.GetRequest(**chunk))
            )
            session.call("Put", iter([pb.PutRequest(**chunk, data=inside[:CHUNK_BYTES])]))
            with contextlib.suppress(grpc.RpcError):
                session.call("Load", changed(session.load_request(), groups=blocks))
                outcomes.add("loaded")
        unchanged = memory[:] == outside + inside + outside
        assert unchanged
    assert outcomes == {"refused", "stored", "loaded"}


def test_a_store_that_writes_half_of_a_chunk_never_shows_what_the_pool_held(daemon, bystander):
    with kvloft.connect(daemon.address, timeout=20, token_file=daemon.token_file) as client:
        for number in range(3):  # More than the pool, so that every page has been the bystander's.
            oracle.store(client.open("large", MIB), chain(number, 16))
    with wire.Session(daemon.address) as session:
        half = changed(session.registration(), layouts=layouts(size_bytes=CHUNK_BYTES // 2))
        store = changed(
            session.store_request(), memory=session.register(half, [session.shared.fd]).memory
        )
        with wire.refused(grpc.StatusCode.INVALID_ARGUMENT, "no slice writes"):
            session.call("Store", store)
        session.call("Store", changed(store, slices=2, store_id=b"twice"))
        with wire.refused(grpc.StatusCode.INVALID_ARGUMENT, "two slices"):
            session.call("Store", store)
        assert session.call("Lookup", session.lookup_request()).count == 0


def test_shared_memory_cannot_shrink_and_holes_in_it_harm_only_its_owner(daemon, bystander):
    with wire.Session(daemon.address) as session:
        _, (fence, exit_fd) = session.open_fence(session.attachment)
        for fd in (fence, session.shared.fd):
            with pytest.raises(PermissionError):
                os.ftruncate(fd, 0)
        os.close(fence)
        os.close(exit_fd)
        done, view = threading.Event(), mmap.mmap(session.shared.fd, 0)

        def punch():
            while not done.wait(0.0001):
                view.madvise(mmap.MADV_REMOVE)

        puncher = threading.Thread(target=punch)
        puncher.start()
        try:
            for number in range(50):
                session.keys = chain(number, SLOTS)
                assert session.call("Store", session.store_request()).count == SLOTS
                assert session.call("Load", session.load_request()).count == SLOTS
        finally:
            done.set()
            puncher.join()
        assert not any(session.shared[:])


def test_memory_on_huge_pages_is_refused(daemon):
    with contextlib.ExitStack() as stack:
        try:
            fd = stack.enter_context(sealed(1 << 30, os.MFD_HUGETLB))
        except OSError as error:
            pytest.skip(f"this kernel makes no memfd of huge pages: {error}")
        session = stack.enter_context(wire.Session(daemon.address))
        assert "MFD_HUGETLB" in session.register(session.registration(), [fd]).message


def test_registrations_cannot_use_up_the_mappings_or_the_address_space(daemon, bystander):
    def register_until_refused(fds):
        for _ in range(256):
            if (response := session.register(session.registration(), fds)).code != 0:
                break
        assert wire.CODES[response.code] == EXHAUSTED
        with kvloft.connect(daemon.address, timeout=20, token_file=daemon.token_file) as client:
            assert oracle.load(client.open("model", CHUNK_BYTES), KEYS) == len(KEYS)
        return response.message

    with wire.Session(daemon.address) as session, sealed(64 << 30) as sparse:
        with sealed(17 << 40) as vast:
            assert f"limit of {16 << 40} bytes" in register_until_refused([vast])
        assert session.register(session.registration(), [sparse]).code == 0
        assert "limit of 16384 files" in register_until_refused([session.shared.fd] * 253)


def test_the_refusal_of_too_many_descriptors_arrives_although_more_were_sent(daemon):
    request = pb.DescriptorRequest(more_descriptors=16385).SerializeToString()
    with wire.Wire(daemon.address) as raw, sealed(KIB) as fd:
        daemon.freeze()
        with raw.connect_for_descriptors() as peer:
            for packet in (request, b"+", b"+"):
                socket.send_fds(peer, [packet], [fd])
            daemon.thaw()
            watcher = select.poll()
            watcher.register(peer, select.POLLHUP)
            assert watcher.poll(wire.TIMEOUT_S * 1000)
            assert "at most 16384" in pb.DescriptorResponse.FromString(peer.recv(KIB)).message


def test_registrations_that_never_end_hold_up_only_their_own_user(daemon, bystander):
    request = pb.DescriptorRequest(more_descriptors=1).SerializeToString()
    with wire.Wire(daemon.address) as raw, contextlib.ExitStack() as stack:
        peers = [stack.enter_context(raw.connect_for_descriptors()) for _ in range(16)]
        for peer in peers:
            peer.send(request)
        # Over gRPC it takes its turn as the tenant.
        with wire.Wire(daemon.address, token=token_of(daemon.token_file)) as other:
            with wire.refused(grpc.StatusCode.INVALID_ARGUMENT, "attachment"):
                other.call("RegisterMemory", pb.RegisterMemoryRequest())
            answered, _, _ = select.select(peers, [], [], 0)
        assert len(answered) < 8


def test_connections_beyond_the_limit_are_closed_and_others_get_through(daemon):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("this process may not open 4,096 files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    port = int(daemon.tcp_address.split(":")[1])
    with contextlib.ExitStack() as stack:
        for _ in range(2049):
            last = socket.create_connection(("127.0.0.1", port), wire.TIMEOUT_S, ("127.0.0.2", 0))
            stack.enter_context(last)
        assert last.recv(1) == b""
        assert "refusing 127.0.0.2: the limit of 2048 connections" in daemon.log()
        for address in (daemon.address, daemon.tcp_address):
            with kvloft.connect(address, timeout=20, token_file=daemon.token_file) as client:
                assert oracle.put(client.open("model", CHUNK_BYTES), KEYS) == len(KEYS)


def test_messages_that_never_end_take_bounded_memory(daemon, bystander):
    most = framed(bytes(15 * MIB), announced_bytes=16 * MIB)
    with staying_bounded(daemon), Http2(daemon.socket_path, 0) as flood:
        for _ in range(100):
            flood.call("Cache/Lookup", most, end=False)
        assert flood.reset
        assert bystander()


def test_calls_whose_answers_are_never_read_take_bounded_memory(daemon, bystander):
    def large(size_bytes):
        # It is valid, but for a field that the daemon does not know.
        return pb.ReleaseRequest.FromString(
            pb.PutRequest(data=bytes(size_bytes)).SerializeToString()
        )

    request = large(15 * MIB)
    with staying_bounded(daemon), Http2(daemon.socket_path, 0) as flood:
        for _ in range(100):
            flood.call("Cache/Release", framed(request.SerializeToString()))
        with wire.Wire(daemon.address) as raw, wire.refused(EXHAUSTED, "of unfinished calls"):
            raw.call("Release", request)
        assert bystander()


def long_get(daemon):
    """A request whose answer is longer than a socket holds."""
    keys = chain("long", 128)
    with kvloft.connect(daemon.address, timeout=20) as client, wire.Wire(daemon.address) as raw:
        assert oracle.store(client.open("model", CHUNK_BYTES), keys) == len(keys)
        return framed(
            pb.GetRequest(namespace_id=raw.open(), keys=b"".join(keys)).SerializeToString()
        )


def test_streams_whose_ends_are_never_read_keep_only_their_tenants_threads(daemon, bystander):
    def refusal():
        return raw.stubs["Drain"].future(pb.DrainRequest(), timeout=wire.TIMEOUT_S).details()

    with wire.Wire(daemon.address) as raw, Http2(daemon.socket_path, LARGEST_WINDOW_BYTES) as deaf:
        deaf.call("Cache/Get", long_get(daemon))
        wait_until(lambda: deaf.unread_bytes() > 64 * KIB, "the socket to fill")
        for _ in range(500):
            deaf.call("Cache/Get", framed(b"\xff"))
        wait_until(lambda: "limit of 128 streams" in (refusal() or ""), "the tenant's limit")
        assert bystander()


def test_clients_that_stall_lose_what_they_hold_and_an_idle_one_does_not(daemon, bystander):
    """All at once, because each takes the limit of 30 s."""
    done = threading.Event()

    def trickle(data):
        yield pb.PutRequest(namespace_id=raw.open(), keys=b"".join(KEYS))
        while not done.wait(0.2):
            yield pb.PutRequest(data=data)

    def another_watch():
        with contextlib.suppress(kvloft.ResourceExhausted):
            return done.wait(0.2) or client.watch()

    def take_every_watch():
        for _ in range(32):
            watcher.call("Admin/WatchEvents", framed(b""))
        return not another_watch()

    with contextlib.ExitStack() as stack:
        stack.callback(done.set)
        client = stack.enter_context(kvloft.connect(daemon.address, timeout=20))
        idle = stack.enter_context(wire.Session(daemon.address))
        raw = stack.enter_context(wire.Wire(daemon.address))
        get = long_get(daemon)

        puts = [raw.stubs["Put"].future(trickle(data)) for data in (b"", b"1")]
        # One is stopped by flow control, and one by its full socket.
        for window_bytes in (0, LARGEST_WINDOW_BYTES):
            stack.enter_context(Http2(daemon.socket_path, window_bytes)).call("Cache/Get", get)
        watcher = stack.enter_context(Http2(daemon.socket_path, 0))
        wait_until(take_every_watch, "the watches to begin")
        wait_until(lambda: client.status()["leases"] == 2, "the Get calls to begin")
        assert bystander()

        for put in puts:
            assert "next to no data" in put.exception(timeout=50).details()
        wait_until(another_watch, "a watch to lose its place")
        oracle.wait_until_idle(daemon)  # Gives up before the leases would expire.
        assert daemon.log().count("has read nothing") == 1
        assert idle.call("Store", idle.store_request()).count == SLOTS

"""A bad request gets an error that names the cause, and the daemon keeps serving."""

import os
import random
import socket

import grpc
import oracle
import pytest
import wire
from daemon import Daemon
from oracle import KIB, MIB
from wire import CHUNK_BYTES, SLOTS

from kvloft.v1 import kvloft_pb2 as pb

INVALID = grpc.StatusCode.INVALID_ARGUMENT
NOT_FOUND = grpc.StatusCode.NOT_FOUND
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
UNKNOWN_ID = b"?" * 16


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon(tcp=True) as daemon:
        yield daemon


@pytest.fixture
def session(shared_daemon):
    """Afterwards, the same attachment must still make a round trip."""
    data = oracle.pattern(b"session", SLOTS * CHUNK_BYTES)
    with wire.Session(shared_daemon.address) as session:
        session.shared[:] = data
        assert session.call("Store", session.store_request()).count == SLOTS
        yield session
        session.shared[:] = bytes(len(data))
        assert session.call("Load", session.load_request()).count == SLOTS
        exact = session.shared[:] == data
        assert exact
    oracle.wait_until_idle(shared_daemon)


def changed(message, **fields):
    for name in fields:
        message.ClearField(name)
    message.MergeFrom(type(message)(**fields))
    return message


def valid_request(session, method):
    if method == "OpenNamespace":
        groups = [pb.Group(chunk_bytes=CHUNK_BYTES)]
        return pb.OpenNamespaceRequest(name="model", chunk_tokens=16, groups=groups)
    if method == "UnregisterMemory":
        return pb.UnregisterMemoryRequest(attachment=session.attachment, memory=session.memory)
    if method == "Release":
        return pb.ReleaseRequest()
    if method == "Get":
        return pb.GetRequest(namespace_id=session.namespace_id, keys=b"".join(session.keys))
    return getattr(session, f"{method.lower()}_request")()


def blocks(*ids):
    return [pb.Blocks(ids=ids)]


BAD_TRANSFERS = [
    ({"attachment": b"abc"}, INVALID, "attachment is 3 bytes"),
    ({"attachment": UNKNOWN_ID}, NOT_FOUND, "attachment"),
    ({"memory": 10**9}, NOT_FOUND, "memory"),
    ({"groups": []}, INVALID, "group"),
    ({"groups": blocks(0) * 2}, INVALID, "group"),
    ({"groups": blocks(SLOTS)}, INVALID, "block"),
    ({"groups": blocks(*[0] * (SLOTS + 1))}, INVALID, "chunks"),
    ({"start": 2**32 - 1}, INVALID, "4294967295"),
    ({"fence": pb.Fence(slot=1024, generation=1)}, INVALID, "slot"),
    ({"fence": pb.Fence()}, INVALID, "generation"),
]

BAD_CALLS = [
    ("OpenNamespace", {"name": ""}, INVALID, "name"),
    ("OpenNamespace", {"chunk_tokens": 0}, INVALID, "chunk_tokens"),
    ("OpenNamespace", {"groups": []}, INVALID, "group"),
    ("OpenNamespace", {"groups": [pb.Group(chunk_bytes=4 * KIB)] * 65}, INVALID, "64"),
    ("OpenNamespace", {"groups": [pb.Group(chunk_bytes=4 * KIB - 1)]}, INVALID, "4095"),
    ("OpenNamespace", {"groups": [pb.Group(chunk_bytes=256 * MIB + 1)]}, INVALID, "256 MiB"),
    ("OpenNamespace", {"fingerprint": {"field": "x" * 64 * KIB}}, INVALID, "fingerprint"),
    ("OpenNamespace", {"fingerprint": {str(n): "" for n in range(1025)}}, INVALID, "1024 fields"),
    ("UnregisterMemory", {"attachment": UNKNOWN_ID}, NOT_FOUND, "attachment"),
    ("Lookup", {"attachment": b""}, INVALID, "attachment is 0 bytes"),
    ("Lookup", {"attachment": UNKNOWN_ID}, NOT_FOUND, "attachment"),
    ("Lookup", {"namespace_id": b"model"}, INVALID, "namespace_id is 5 bytes"),
    ("Lookup", {"namespace_id": UNKNOWN_ID}, NOT_FOUND, "namespace"),
    ("Lookup", {"keys": bytes(17)}, INVALID, "keys is 17 bytes"),
    ("Lookup", {"keys": bytes(16 * 131_073)}, EXHAUSTED, "131072"),
    ("Lookup", {"start": SLOTS + 1}, INVALID, "start"),
    ("Lookup", {"lease_ms": 600_001}, INVALID, "lease"),
    ("Release", {"lease": b"abc"}, INVALID, "lease is 3 bytes"),
    ("Get", {"keys": bytes(15)}, INVALID, "keys is 15 bytes"),
    ("Get", {"namespace_id": UNKNOWN_ID}, NOT_FOUND, "namespace"),
    ("Get", {"start": SLOTS + 1}, INVALID, "start"),
    ("Load", {"lease": b""}, INVALID, "lease is 0 bytes"),
    ("Load", {"groups": blocks(-1)}, INVALID, "block"),
    ("Store", {"keys": bytes(17)}, INVALID, "keys is 17 bytes"),
    ("Store", {"slices": 2}, INVALID, "store_id"),
    ("Store", {"slices": 2, "store_id": bytes(65)}, INVALID, "store_id"),
    ("Store", {"slices": 1025, "store_id": b"id"}, INVALID, "slices"),
    *((method, *case) for method in ("Load", "Store") for case in BAD_TRANSFERS),
]


@pytest.mark.parametrize(
    ("method", "fields", "code", "cause"),
    BAD_CALLS,
    ids=[f"{method}-{'-'.join(fields)}" for method, fields, _, _ in BAD_CALLS],
)
def test_a_bad_field_is_named(session, method, fields, code, cause):
    request = changed(valid_request(session, method), **fields)
    with wire.refused(code, cause):
        response = session.call(method, request)
        if method == "Get":
            list(response)


def host(size_bytes=SLOTS * CHUNK_BYTES, offset_bytes=0, index=0):
    kind = pb.Region.Host(descriptor_index=index)
    return pb.Region(host=kind, offset_bytes=offset_bytes, size_bytes=size_bytes)


def layouts(block_count=SLOTS, blocks_per_chunk=1, **piece):
    piece = pb.Piece(**{"block_stride_bytes": CHUNK_BYTES, "size_bytes": CHUNK_BYTES, **piece})
    return [pb.Layout(blocks_per_chunk=blocks_per_chunk, block_count=block_count, pieces=[piece])]


GPU = pb.Region(cuda_ipc=pb.Region.CudaIpc(handle=b"short", gpu_uuid=bytes(16)), size_bytes=MIB)

BAD_REGISTRATIONS = [
    ({"attachment": UNKNOWN_ID}, NOT_FOUND, "attachment"),
    ({"namespace_id": UNKNOWN_ID}, NOT_FOUND, "namespace"),
    ({"regions": []}, INVALID, "regions is empty"),
    ({"regions": [pb.Region(size_bytes=MIB)]}, INVALID, "no kind"),
    ({"regions": [host(), GPU]}, INVALID, "mixes"),
    ({"regions": [GPU]}, INVALID, "handle"),
    ({"regions": [host(index=1)]}, INVALID, "descriptor"),
    ({"regions": [host(offset_bytes=1)]}, INVALID, "region 0"),
    ({"regions": [host(offset_bytes=2**64 - 1)]}, INVALID, "region 0"),
    ({"layouts": []}, INVALID, "layout"),
    ({"layouts": layouts(block_count=SLOTS + 1)}, INVALID, "region"),
    ({"layouts": layouts(blocks_per_chunk=0)}, INVALID, "blocks_per_chunk"),
    ({"layouts": layouts(region=1)}, INVALID, "region"),
    ({"layouts": layouts(block_stride_bytes=2**63)}, INVALID, "region"),
    ({"layouts": layouts(part_offset_bytes=1)}, INVALID, "runs past"),
    ({"layouts": layouts(size_bytes=1, repeat=2**32 - 1)}, EXHAUSTED, "65536"),
]


@pytest.mark.parametrize(("fields", "code", "cause"), BAD_REGISTRATIONS)
def test_a_bad_registration_is_named(session, fields, code, cause):
    response = session.register(changed(session.registration(), **fields), [session.shared.fd])
    assert wire.CODES[response.code] == code, response.message
    assert cause in response.message


def test_memory_that_could_shrink_is_refused_and_status_shows_why(shared_daemon, session):
    with open(os.memfd_create("unsealed"), "wb") as file:
        file.truncate(SLOTS * CHUNK_BYTES)
        response = session.register(session.registration(), [file.fileno()])
    assert wire.CODES[response.code] == INVALID
    assert "F_SEAL_SHRINK" in response.message
    errors = [engine["last_error"] for engine in shared_daemon.status()["engines"]]
    assert any(response.message in error for error in errors)


def test_memory_cannot_be_registered_over_tcp_or_without_its_descriptors(shared_daemon, session):
    denied = wire.refused(grpc.StatusCode.PERMISSION_DENIED, "unix://")
    with wire.Wire(shared_daemon.tcp_address) as remote, denied:
        remote.call("RegisterMemory", session.registration())
    with wire.refused(INVALID, "descriptor socket"):
        session.call("RegisterMemory", session.registration())


@pytest.mark.parametrize(
    ("packet", "cause"),
    [
        (b"\xff\xff\xff", "not a kvloft.v1.DescriptorRequest"),
        (b"\x78\x01", "no call"),
        (b"\x0a\x00", "attachment is 0 bytes"),
        (bytes(128 * KIB + 1), "at most 131072 bytes"),
    ],
    ids=["garbage", "unknown field", "empty call", "oversized"],
)
def test_a_malformed_packet_is_named(session, packet, cause):
    response, received = session.exchange(packet)
    assert (wire.CODES[response.code], received) == (INVALID, [])
    assert cause in response.message


def test_the_most_keys_and_millions_of_blocks_fit_in_a_message_and_more_is_refused(session):
    keys = b"".join(oracle.chain("longest", 131_072))
    groups = [pb.Blocks(ids=[2**31 - 1] * 131_072)] * 16
    assert session.call("Lookup", changed(session.lookup_request(), keys=keys)).count == 0
    with wire.refused(INVALID, "group"):
        session.call("Store", changed(session.store_request(), keys=keys, groups=groups))
    with wire.refused(EXHAUSTED, "larger than max"):
        session.call("Lookup", pb.LookupRequest(keys=bytes(17 * MIB)))


def test_bytes_that_are_not_the_protocol_end_only_their_own_call(shared_daemon, session):
    for method in ("Attach", "Lookup", "Store", "Get", "Put"):
        call = session.channel.unary_stream(f"/kvloft.v1.Cache/{method}")
        with pytest.raises(grpc.RpcError):
            list(call(b"\xff\xff\xff", timeout=wire.TIMEOUT_S))
    with wire.refused(grpc.StatusCode.UNIMPLEMENTED, ""):
        session.channel.unary_unary("/kvloft.v1.Cache/Nothing")(b"", timeout=wire.TIMEOUT_S)
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(wire.TIMEOUT_S)
        peer.connect(str(shared_daemon.socket_path))
        peer.sendall(b"GET / HTTP/1.1\r\n\r\n")
        while peer.recv(4096):
            pass


def test_random_changes_to_valid_requests_are_answered(session):
    rng = random.Random(7)
    session.keys, stored = oracle.chain("mutated", SLOTS), session.keys
    codes = set()
    for _ in range(600):
        method = rng.choice(["OpenNamespace", "Lookup", "Load", "Store"])
        data = bytearray(valid_request(session, method).SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        call = session.channel.unary_unary(f"/kvloft.v1.Cache/{method}")
        codes.add(call.future(bytes(data), timeout=wire.TIMEOUT_S).code())
    # INTERNAL is gRPC's word for a message that it cannot parse.
    assert codes == {grpc.StatusCode.OK, INVALID, NOT_FOUND, grpc.StatusCode.INTERNAL}
    session.keys = stored
